//! The driver's `Model`, `Compiled` and `Artifact`, with a method for each of its verbs.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use serde_json::json;
use trtforge::verify::Repro;
use trtforge::{
    BenchResults, Benchmark, Compiler, Direction, OutputFile, SessionSettings, Settings,
    StageCosts, TensorFiles, TensorFormat, TestData, VerifySettings,
};

use crate::errors::bad_option;
use crate::observer::{Logging, released};
use crate::refit::Change;
use crate::sessions::Session;
use crate::tensors::Packed;
use crate::{from_json, to_json};

fn compiler(settings: &str) -> PyResult<Compiler> {
    Ok(Compiler::new(from_json::<Settings>(settings)?).observer(Arc::new(Logging::default())))
}

/// Writes one calibration sample into a folder of its own.
#[pyfunction]
pub fn write_sample(
    py: Python,
    folder: PathBuf,
    names: Vec<String>,
    tensors: Vec<Packed>,
) -> PyResult<()> {
    let (names, tensors): (Vec<_>, _) =
        (names.iter().map(String::as_str).collect(), Packed::all(tensors)?);
    released(py, || {
        TensorFiles::new(&folder, TensorFormat::Onnx, Direction::Input, &names)?
            .write(&tensors, &())
    })
}

#[derive(FromPyObject)]
enum Source {
    Bytes(PyBackedBytes),
    Path(PathBuf),
}

#[pyclass]
pub struct Model(trtforge::Model);

impl Model {
    /// Checks an output's path before the work.
    fn claim(&self, compiler: &Compiler, path: Option<&Path>) -> trtforge::Result<()> {
        path.map_or(Ok(()), |path| compiler.claims(&self.0).write(path))
    }

    fn write_page(&self, path: &Path, page: impl FnOnce(&str) -> String) -> trtforge::Result<()> {
        let title =
            self.0.files.first().and_then(|file| file.path.file_name()).unwrap_or("model".as_ref());
        OutputFile::write(path, &[page(&title.to_string_lossy())])
    }
}

#[pymethods]
impl Model {
    #[new]
    fn new(py: Python, source: Source, settings: &str) -> PyResult<Self> {
        let compiler = compiler(settings)?;
        let read = || match &source {
            Source::Bytes(bytes) => Ok(trtforge::parse_model(bytes.to_vec())?),
            Source::Path(path) => compiler.open(path)?.into_model(),
        };
        released(py, read).map(Self)
    }

    /// Makes ordinary inputs of those with a default that are named. Returns the names of those that hold no state.
    fn take_inputs(&mut self, names: Vec<String>, settings: &str) -> PyResult<Vec<String>> {
        self.0.override_defaults(|name| names.iter().any(|given| given == name));
        Ok(compiler(settings)?.given_inputs(&self.0).into_iter().map(String::from).collect())
    }

    fn check(&self, py: Python, settings: &str, html: Option<PathBuf>) -> PyResult<String> {
        let compiler = compiler(settings)?;
        released(py, || {
            self.claim(&compiler, html.as_deref())?;
            let report = compiler.check_each_node(&self.0)?;
            if let Some((path, partition)) = html.zip(report.partition.as_ref()) {
                self.write_page(&path, |title| partition.to_html(title))?;
            }
            Ok(to_json(&report))
        })
    }

    fn compile(
        &self,
        py: Python,
        settings: &str,
        inputs: Option<Vec<Packed>>,
    ) -> PyResult<Compiled> {
        let (compiler, inputs) = (compiler(settings)?, inputs.map(Packed::all).transpose()?);
        let compile = || {
            inputs.map_or_else(
                || compiler.compile(&self.0),
                |inputs| compiler.compile_for(&self.0, &inputs),
            )
        };
        released(py, compile).map(Compiled)
    }

    fn export(
        &self,
        py: Python,
        settings: &str,
        path: PathBuf,
        tensorrt: &str,
    ) -> PyResult<String> {
        let (compiler, parser) = (compiler(settings)?, tensorrt.parse().map_err(bad_option)?);
        released(py, || {
            self.claim(&compiler, Some(&path))?;
            Ok(to_json(&compiler.export(&self.0, parser)?.save(path)?))
        })
    }

    fn triton(
        &self,
        py: Python,
        settings: &str,
        repository: PathBuf,
        name: &str,
        device: &str,
    ) -> PyResult<String> {
        let (compiler, device) = (compiler(settings)?, from_json(device)?);
        released(py, || Ok(to_json(&compiler.triton(&self.0, &repository, name, device)?)))
    }

    /// Returns the results, and a line for each figure that is worse than the baseline's.
    #[staticmethod]
    fn bench(
        py: Python,
        path: PathBuf,
        settings: &str,
        benchmark: &str,
        costs: Vec<String>,
        baseline: Option<(PathBuf, f64, f64)>,
    ) -> PyResult<(String, Vec<String>)> {
        let observer = Logging { costs: Some(StageCosts::new(costs)), ..Logging::default() };
        let (compiler, benchmark) =
            (compiler(settings)?.observer(Arc::new(observer)), from_json::<Benchmark>(benchmark)?);
        released(py, || {
            let earlier =
                baseline.as_ref().map(|(path, ..)| BenchResults::read(path)).transpose()?;
            let (results, mut worse) = (compiler.bench(&path, &benchmark)?, Vec::new());
            if let Some((earlier, (_, of_times, of_engines))) = earlier.zip(baseline) {
                worse.extend(
                    results
                        .compare(&earlier, of_times)?
                        .iter()
                        .filter(|change| change.is_regression())
                        .map(ToString::to_string),
                );
                worse.extend(
                    results
                        .compare_engines(&earlier, of_engines)
                        .iter()
                        .filter(|change| change.is_regression())
                        .map(ToString::to_string),
                );
            }
            Ok((to_json(&results), worse))
        })
    }
}

#[pyclass(frozen)]
pub struct Compiled(pub trtforge::Compiled);

#[pymethods]
impl Compiled {
    /// The inputs with their ranges, the precision and the partition.
    fn describe(&self) -> String {
        let input = |input: &trtforge::Input| json!({ "name": input.name, "type": input.dtype, "shape": input.range() });
        let inputs: Vec<_> = self.0.profiles().span.inputs.iter().map(input).collect();
        to_json(
            &json!({ "inputs": inputs, "precision": self.0.precision(), "split": self.0.partition() }),
        )
    }

    fn session(&self, py: Python, settings: &str) -> PyResult<Session> {
        let settings: SessionSettings = from_json(settings)?;
        released(py, || self.0.session(settings)).map(Session::from)
    }

    fn refit(&self, py: Python, change: Change) -> PyResult<Self> {
        let refit = change.read(py)?;
        released(py, || self.0.refit(&refit)).map(Self)
    }

    /// With the weights that it has now.
    fn model(&self) -> Model {
        Model(self.0.model().clone())
    }

    fn build(&self, py: Python) -> PyResult<Artifact> {
        released(py, || self.0.build()).map(Artifact)
    }

    fn inspect(&self, py: Python, model: &Model, html: Option<PathBuf>) -> PyResult<String> {
        released(py, || {
            model.claim(self.0.compiler(), html.as_deref())?;
            let report = self.0.inspect()?;
            html.map(|path| model.write_page(&path, |title| report.to_html(title, None)))
                .transpose()?;
            Ok(to_json(&report))
        })
    }

    /// Returns the verdict, and the same in words.
    fn verify(
        &self,
        py: Python,
        settings: &str,
        data: (Option<Vec<Packed>>, Option<Vec<Packed>>, u64),
        repro: Option<PathBuf>,
    ) -> PyResult<(String, String)> {
        let (settings, (inputs, outputs, seed)) = (from_json::<VerifySettings>(settings)?, data);
        let (inputs, outputs) =
            (inputs.map(Packed::all).transpose()?, outputs.map(Packed::all).transpose()?);
        let data = match (&inputs, &outputs) {
            (None, _) => TestData::Generated { seed },
            (Some(inputs), None) => TestData::Inputs(inputs),
            (Some(inputs), Some(outputs)) => TestData::Stored(inputs, outputs),
        };
        released(py, || {
            repro.as_deref().map(Repro::check_folder).transpose()?;
            let verdict = self.0.verify(data, settings)?;
            let found = verdict.mismatch.as_ref().and_then(|mismatch| mismatch.repro.as_ref());
            found.zip(repro).map(|(found, folder)| found.save(&folder)).transpose()?;
            let outputs = verdict.comparisons.iter().flat_map(|comparison| &comparison.outputs);
            let wrong = outputs.filter(|(_, difference)| !difference.is_tolerated());
            let lines: String =
                wrong.map(|(name, difference)| format!("`{name}`: {difference}\n")).collect();
            Ok((to_json(&verdict), format!("{lines}{verdict}")))
        })
    }

    fn output_names(&self) -> Vec<String> {
        self.0.output_names().into_iter().map(String::from).collect()
    }
}

#[pyclass(frozen)]
pub struct Artifact(trtforge::Artifact);

#[pymethods]
impl Artifact {
    #[new]
    fn new(py: Python, path: PathBuf) -> PyResult<Self> {
        released(py, || {
            Ok(Self(trtforge::Artifact::load(path)?.observer(Arc::new(Logging::default()))))
        })
    }

    fn report(&self) -> String {
        to_json(self.0.report())
    }

    /// Also returns the model that now has the weights.
    fn refit(&self, py: Python, change: Change) -> PyResult<(Self, Compiled)> {
        let refit = change.read(py)?;
        released(py, || {
            let artifact = self.0.refit(&refit)?;
            let compiled = artifact.compiled()?.expect("it is refittable").clone();
            Ok((Self(artifact), Compiled(compiled)))
        })
    }

    fn save(&self, py: Python, path: PathBuf) -> PyResult<String> {
        released(py, || Ok(to_json(&self.0.save(path)?)))
    }

    fn session(&self, py: Python, settings: &str) -> PyResult<Session> {
        let settings: SessionSettings = from_json(settings)?;
        released(py, || self.0.session(settings)).map(Session::from)
    }

    fn inspect(&self, py: Python, gpu: usize) -> PyResult<String> {
        released(py, || Ok(to_json(&self.0.inspect(gpu)?)))
    }
}
