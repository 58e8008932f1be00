//! Writes a model into a repository for Triton Inference Server.

pub(crate) mod config;
mod repository;

use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::json;
use trtforge_graph::{Model, ValueId};

use crate::reports::{PartitionReport, PortReport, PrecisionReport, ReportedDim};
use crate::{
    Artifact, Compiled, Compiler, Device, Error, Fallback, Input, OutputFile, ParserVersion,
    Profile, Result, Settings,
};
use config::Config;
pub use config::TritonBackend;
use repository::{NewVersion, PLAN};

/// Of `trtforge.json`, which `python/trtforge/triton.py` reads. Users keep repositories, so a change
/// to its meaning needs a new number.
const FORMAT: u32 = 1;
const MODEL_PY: &str =
    "from trtforge.triton import TritonPythonModel\n\n__all__ = [\"TritonPythonModel\"]\n";

/// What was written for Triton.
#[derive(Clone, Debug, Serialize)]
pub struct TritonReport {
    /// The model's folder in the repository.
    pub folder: PathBuf,
    /// The new version.
    pub version: u64,
    /// What runs it.
    pub backend: TritonBackend,
    /// The most rows that requests are batched to, or 0.
    pub max_batch_size: usize,
    /// Why requests are not batched.
    pub not_batched: Option<String>,
    /// Where the model's earlier configuration is now, if the new version needed another.
    pub earlier_config: Option<PathBuf>,
    /// What is in 16 bits or quantized.
    pub precision: PrecisionReport,
    /// What runs where, if the settings allow fallback.
    #[serde(rename = "split", skip_serializing_if = "Option::is_none")]
    pub partition: Option<PartitionReport>,
}

pub(crate) fn model_folder(repository: &Path, name: &str) -> Result<PathBuf> {
    match name.is_empty() || name.starts_with('.') || name.contains(['/', '\0']) {
        true => Err(Error::Triton(format!("`{name}` is no name for a model's folder"))),
        false => Ok(repository.join(name)),
    }
}

impl Compiler {
    /// Adds a model to a repository as the next version of `name`. For a GPU that builds its engines.
    pub fn triton(
        &self,
        model: &Model,
        repository: &Path,
        name: &str,
        device: Device,
    ) -> Result<TritonReport> {
        self.settings.refuse_state("Triton")?;
        self.settings.refuse_stripping("Triton")?;
        let folder = model_folder(repository, name)?;
        self.claims(model).fill(&folder)?;
        let compiled = self.compile(model)?;
        let mut batching = compiled.largest_batch();
        let (inputs, outputs) = compiled.ports()?;
        let mut config = Config {
            name: name.into(),
            backend: TritonBackend::Python,
            is_on_gpu: device != Device::Cpu,
            max_batch_size: *batching.as_ref().unwrap_or(&0),
            inputs,
            outputs,
            shape_tensors: Vec::new(),
            profiles: compiled.profiles.each().len(),
        };
        let (version, partition) = match device {
            Device::Cpu => (compiled.write_for_cpu(&folder, &config)?, compiled.partition()),
            Device::Gpu(_) => compiled.write_for_gpu(&folder, &mut config)?,
        };
        let publication = version.take_turn()?;
        if let Some(earlier) = publication.unbatched_plan()
            && batching.is_ok()
            && config.backend == TritonBackend::TensorrtPlan
        {
            config.max_batch_size = 0;
            batching =
                Err(format!("version {earlier} may mix the rows, and shares the configuration"));
        }
        let published = publication.publish(&config.text()?)?;
        Ok(TritonReport {
            folder,
            version: published.version,
            backend: config.backend,
            max_batch_size: config.max_batch_size,
            not_batched: batching.err(),
            earlier_config: published.earlier_config,
            precision: compiled.precision().clone(),
            partition,
        })
    }
}

/// `settings` are those to convert the file with, or `None` if it is built.
fn write_python_files(
    version: &NewVersion,
    config: &Config,
    file: &str,
    settings: Option<serde_json::Value>,
) -> Result<()> {
    let is_batched = config.max_batch_size > 0;
    let scalars = config.inputs.iter().filter(|port| port.shape.len() == usize::from(is_batched));
    let manifest = json!({
        "format": FORMAT,
        "file": file,
        "convert": settings,
        "batched": is_batched,
        "scalars": scalars.map(|port| &port.name).collect::<Vec<_>>(),
        "outputs": config.outputs.iter().map(|port| &port.name).collect::<Vec<_>>(),
    });
    OutputFile::write(&version.path("trtforge.json"), &[format!("{manifest:#}\n")])?;
    OutputFile::write(&version.path("model.py"), &[MODEL_PY])
}

impl Compiled {
    /// The most rows that requests can be joined to, or why they cannot. Triton itself takes any
    /// dynamic first axis for a batch, and would then mix the data of different clients.
    fn largest_batch(&self) -> std::result::Result<usize, String> {
        let whole = self
            .as_whole()
            .map_err(|_| "some nodes do not convert, so what they do with the rows is unknown")?;
        whole.network.check_batch_axis().map_err(|reason| reason.to_string())?;
        let rows = |profile: &Profile| profile.inputs[0].dims[0].range;
        let others = |profile: &Profile| {
            let ranges = profile.inputs.iter().flat_map(|input| &input.dims[1..]);
            ranges.map(|dim| (dim.range.min, dim.range.max)).collect::<Vec<_>>()
        };
        let (each, span) = (self.profiles.each(), &self.profiles.span);
        let is_taken = |count| {
            each.iter().any(|profile| {
                (rows(profile).min..=rows(profile).max).contains(&count)
                    && others(profile) == others(span)
            })
        };
        let mut starts = each.iter().map(|profile| rows(profile).max + 1).chain([1]);
        match starts.find(|&count| count <= rows(span).max && !is_taken(count)) {
            Some(count) => Err(format!("no profile takes every request of {count} rows")),
            None => Ok(rows(span).max),
        }
    }

    /// The inputs and outputs of what is saved.
    fn ports(&self) -> Result<(Vec<PortReport>, Vec<PortReport>)> {
        if self.partition.is_whole {
            let network = &self.segments()[0].network;
            return Ok((
                PortReport::list(network, &network.inputs),
                PortReport::list(network, &network.outputs),
            ));
        }
        let (outer, open) = (&self.partition.outer, || ReportedDim::Dynamic("?".into()));
        let input = |input: &Input| {
            let sizes = input.dims.iter().map(|dim| {
                if dim.range.min == dim.range.max {
                    ReportedDim::Fixed(dim.range.min as i64)
                } else {
                    open()
                }
            });
            PortReport { name: input.name.clone(), dtype: input.dtype, shape: sizes.collect() }
        };
        let output = |&id: &ValueId| {
            let name = outer[id].name.clone();
            let Some((dtype, dims)) =
                outer[id].declared.as_ref().and_then(|ty| Some((ty.dtype, ty.shape.as_ref()?)))
            else {
                return Err(Error::Triton(format!(
                    "Triton needs the type and the number of axes of output `{name}`; declare them in the model"
                )));
            };
            // A declared size may be only that of the exporter's example.
            Ok(PortReport { name, dtype, shape: vec![open(); dims.len()] })
        };
        Ok((
            self.profiles.span.inputs.iter().map(input).collect(),
            outer.graph.outputs.iter().map(output).collect::<Result<_>>()?,
        ))
    }

    /// The exported model needs no samples, custom converters or files of the original.
    fn write_for_cpu(&self, folder: &Path, config: &Config) -> Result<NewVersion> {
        let exported = self.compiler.export(&self.model, ParserVersion::TRIED_RTX)?;
        config.text()?;
        let version = NewVersion::start(folder)?;
        exported.save(version.path("model.onnx"))?;
        let Settings { fallback, narrow_float64, .. } = &*self.compiler.settings;
        let shapes: Vec<_> = self.profiles.each().iter().map(Profile::options).collect();
        let fallback = fallback
            .as_ref()
            .filter(|_| self.partition.has_nodes_outside())
            .map(|_| Fallback::default());
        let settings =
            json!({ "shapes": shapes, "fallback": fallback, "narrow_float64": narrow_float64 });
        write_python_files(&version, config, "model.onnx", Some(settings)).map(|()| version)
    }

    fn write_for_gpu(
        &self,
        folder: &Path,
        config: &mut Config,
    ) -> Result<(NewVersion, Option<PartitionReport>)> {
        let artifact = self.build()?;
        let file = match (&artifact.model, is_tensorrt_11()) {
            (Some(_), _) => "model.onnx",
            (None, false) => "model.engine",
            (None, true) => {
                config.backend = TritonBackend::TensorrtPlan;
                config.shape_tensors = self.shape_tensors(&artifact)?;
                PLAN
            }
        };
        config.text()?;
        let version = NewVersion::start(folder)?;
        let report = artifact.save(version.path(file))?;
        if config.backend == TritonBackend::Python {
            write_python_files(&version, config, file, None)?;
        }
        Ok((version, report.partition))
    }

    /// The inputs that the engine takes as shape tensors. One with a range for its values may be read
    /// as data only, and Triton refuses a wrong flag.
    #[doc(hidden)]
    pub fn shape_tensors(&self, artifact: &Artifact) -> Result<Vec<String>> {
        if self.profiles.span.inputs.iter().all(|input| input.values.is_empty()) {
            return Ok(Vec::new());
        }
        artifact.shape_inputs(self.compiler.settings.target.current_gpu)
    }
}

fn is_tensorrt_11() -> bool {
    #[cfg(feature = "tensorrt")]
    return trtforge_tensorrt::Library::load()
        .is_ok_and(|library| library.version.product == trtforge_tensorrt::Product::Enterprise);
    #[cfg(not(feature = "tensorrt"))]
    false
}
