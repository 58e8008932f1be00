//! Compares a compiled model's results with a reference's, and finds the node at which they part.

mod divergence;
mod evidence;
mod judge;
mod noise;
mod repro;
mod rounding;
mod steps;
mod verdict;

use std::path::Path;

use serde::{Deserialize, Serialize};
use trtforge_formats::check_unchanged;
use trtforge_graph::{Model, Node, SourceFile};
use trtforge_tensor::{DType, Tensor};

pub use crate::difference::{Blank, Comparison, Difference, Excuse};
pub use repro::Repro;
pub use verdict::{Divergence, Finding, Mismatch, Reference, Verdict};

use crate::made_up::{Generated, Generator};
use crate::onnx_runtime::{OrtModel, Purpose};
use crate::partition::in_onnx_operators;
use crate::reports::some_of;
use crate::samples::Sample;
use crate::{
    Compiled, Device, Error, Notice, Precision, Profiles, Result, Session, SessionSettings,
};
use judge::{Case, Judge};

/// Why ONNX Runtime cannot be a model's reference.
fn why_no_reference(model: &Model) -> Option<String> {
    let mut nodes = model.graph.nodes.iter().flat_map(Node::with_inner_nodes);
    let (what, with) = match nodes.find(|node| trtforge_converters::is_plugin(node.kind)) {
        _ if model.header.format.expands_to_onnx() => {
            ("read TensorFlow models".into(), "in TensorFlow")
        }
        Some(node) => (format!("have the plugin {}", node.kind), "in its framework"),
        None => return None,
    };
    Some(format!(
        "there is no independent reference, and nothing is verified: ONNX Runtime does not {what}. Run the model \
         {with}, and save its inputs and outputs in one folder"
    ))
}

/// The inputs that a model is verified on. A slice of tensors converts to this.
#[derive(Clone, Copy, Debug)]
pub enum TestData<'t> {
    /// Made up at the ends of each profile's ranges, and compared with ONNX Runtime's results. A model
    /// that was quantized on samples gets those that were set aside instead.
    Generated {
        /// For the random values.
        seed: u64,
    },
    /// One tensor for each input, compared with ONNX Runtime's results.
    Inputs(&'t [Tensor]),
    /// The inputs, and the outputs to expect. A TensorFlow model needs this, and so does one with plugin nodes.
    Stored(&'t [Tensor], &'t [Tensor]),
}

impl<'t, T: AsRef<[Tensor]> + ?Sized> From<&'t T> for TestData<'t> {
    fn from(inputs: &'t T) -> Self {
        Self::Inputs(inputs.as_ref())
    }
}

/// The outputs that a place holds beside the inputs, if ONNX Runtime cannot be the model's reference.
pub fn stored_outputs(model: &Model, place: Option<&Path>) -> Result<Option<Vec<Tensor>>> {
    // Registering the converters declares which operators are plugins.
    crate::converters()?;
    let Some(no_reference) = why_no_reference(model) else { return Ok(None) };
    // An archive of inputs could have an output's name for one of them.
    let Some(place) = place.filter(|place| place.is_dir()) else {
        return Err(Error::Unverified(no_reference));
    };
    let outputs = crate::read_outputs(place, &model.names(&model.graph.outputs));
    outputs.map(Some).map_err(|error| Error::Unverified(format!("{error}, so {no_reference}")))
}

/// How a model is verified. A [`Device`] converts to this.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct VerifySettings {
    /// Where the compiled model runs.
    pub session: SessionSettings,
    /// The largest relative error. By default it follows from the coarsest type that is computed in.
    pub tolerance: Option<f64>,
}

impl From<Device> for VerifySettings {
    fn from(device: Device) -> Self {
        Self { session: device.into(), tolerance: None }
    }
}

impl Compiled {
    /// Runs the model and its reference on the same inputs. After a mismatch, it searches for the
    /// first node that diverges. If some output never had a finite value, that is an error.
    pub fn verify<'t>(
        &self,
        data: impl Into<TestData<'t>>,
        settings: impl Into<VerifySettings>,
    ) -> Result<Verdict> {
        let (data, settings, random) =
            (data.into(), &settings.into(), noise::random_nodes(&self.model));
        let verdict = match data {
            _ if random.is_empty() => self.verify_on(data, settings),
            TestData::Stored(..) => Err(Error::Unverified(format!(
                "stored outputs cannot be reproduced, since the model draws random numbers at {}",
                some_of(&random)
            ))),
            _ if self.model.header.format.expands_to_onnx() => self.verify_on(data, settings),
            _ => {
                self.compiler.observer.notice(&Notice::FixedNoise(random));
                // Without its files, the model itself is the reference's.
                let fixed = Model { files: Vec::new(), ..noise::with_fixed_noise(&self.model)? };
                self.compile_part(&fixed, self.profiles.clone())?.verify_on(data, settings)
            }
        };
        check_unchanged(&self.model.files)?;
        verdict
    }

    fn verify_on(&self, data: TestData, settings: &VerifySettings) -> Result<Verdict> {
        let (device, precision) = (settings.session.device, self.compiler.settings.precision);
        let uses_tf32 = (precision == Precision::Tf32 || self.compiler.settings.builder.tf32)
            && device != Device::Cpu;
        let engine_type = precision.half_type().unwrap_or(if uses_tf32 {
            DType::Float16
        } else {
            DType::Float32
        });
        let run = &mut |part: &Model, profiles: Profiles, inputs: &[Tensor]| {
            self.compile_part(part, profiles)?.session(device)?.run(inputs)
        };
        let mut judge = Judge {
            engine_type,
            limit: settings.tolerance,
            max_error: self.precision().quantization.as_ref().map(|report| report.max_error),
            compiled: self,
            run,
            registry: self.compiler.registry()?,
        };
        let is_stored = matches!(data, TestData::Stored(..));
        let mut reference = (!is_stored).then(|| self.reference()).transpose()?;
        let mut comparer = Comparer {
            compiled: self,
            session: self.session(settings.session.clone())?,
            judge: &mut judge,
            case: Case {
                model: Model::clone(&self.model),
                profiles: self.profiles.clone(),
                inputs: Vec::new(),
                expected: Vec::new(),
            },
            comparisons: Vec::new(),
        };
        let set_aside = self.compiler.measurement.as_ref().map_or(&[][..], |all| &all.set_aside);
        let has_state = self.compiler.settings.has_state();
        let agrees = match (data, &mut reference) {
            (_, reference) if has_state => comparer.on_steps(reference.as_mut(), data)?,
            (TestData::Generated { .. }, Some(reference)) if !set_aside.is_empty() => {
                comparer.on_samples(reference, set_aside)?
            }
            (TestData::Generated { seed }, Some(reference)) => {
                comparer.on_generated_inputs(reference, seed)?
            }
            (TestData::Inputs(inputs), Some(reference)) => {
                let inputs = self.profiles.fit(inputs)?;
                let outputs = reference.run(&inputs)?;
                comparer.compare(inputs, outputs)?
            }
            (TestData::Stored(inputs, outputs), _) => comparer
                .compare(self.profiles.fit(inputs)?, outputs.iter().cloned().map(Some).collect())?,
            (_, None) => unreachable!("it is loaded above"),
        };
        comparer.session.save_runtime_cache()?;
        if agrees {
            let are_inputs_given =
                !matches!(data, TestData::Generated { .. }) || !set_aside.is_empty();
            evidence::require(
                self,
                &comparer.comparisons,
                &comparer.case.expected,
                are_inputs_given,
            )?;
        }
        // The search needs the memory.
        let Comparer { case, comparisons, session, .. } = comparer;
        drop((reference, session));
        Ok(Verdict {
            reference: if is_stored { Reference::Stored } else { Reference::OnnxRuntime },
            comparisons,
            mismatch: (!agrees).then(|| match has_state {
                true => {
                    let advice = "it does not cover state, so verify the model without that too";
                    Mismatch { finding: Finding::SearchFailed(advice.into()), repro: None }
                }
                false => self.explain(case, is_stored, &mut judge),
            }),
        })
    }

    fn reference(&self) -> Result<OrtModel> {
        let model = &*self.model;
        if let Some(no_reference) = why_no_reference(model) {
            return Err(Error::Unverified(no_reference));
        }
        // The file itself, so that a fault of our reader's shows too. It will not do if its path
        // leads elsewhere now, after a refit, or if a default has become an input.
        let file =
            model.files.first().filter(|file| SourceFile::at(&file.path).inode() == file.inode());
        let file = file.filter(|_| self.given.is_as_stored);
        // A model with carried state has other outputs too.
        let file = file.filter(|_| self.state().carried.iter().all(|pair| pair.is_cache));
        let file = file.map(|file| OrtModel::open(&file.path, Purpose::Reference)).transpose()?;
        match file.filter(|file| file.input_count() == model.graph.inputs.len()) {
            Some(file) => Ok(file),
            None => OrtModel::of(model, Purpose::Reference),
        }
    }

    /// The mismatch is the result, even if the search for its cause fails.
    fn explain(&self, mut case: Case, is_stored: bool, judge: &mut Judge) -> Mismatch {
        let expands = case.model.header.format.expands_to_onnx();
        let search = || -> Result<_> {
            if expands {
                case.model = in_onnx_operators(&case.model, &case.profiles.span, judge.registry)?;
            }
            let (finding, part) = match judge.first_divergence(&case)? {
                Some((divergence, part)) => (Finding::Diverges(divergence), part),
                None if expands => return Ok((Finding::AgreesInOnnxOperators, None)),
                None if is_stored => return Ok((Finding::AgreesWithOnnxRuntime, None)),
                None => (Finding::AgreesUnfused, None),
            };
            Ok((finding, part.or_else(|| Some(case).filter(|whole| judge.fails(whole)))))
        };
        let one_line =
            |error: Error| error.to_string().lines().map(str::trim).collect::<Vec<_>>().join(" ");
        let (finding, part) =
            search().unwrap_or_else(|error| (Finding::SearchFailed(one_line(error)), None));
        // A repro has no samples to be quantized by.
        let part = part.filter(|_| {
            self.precision().quantization.is_none() || self.compiler.settings.calibration.is_none()
        });
        Mismatch { finding, repro: part.map(|part| Repro::new(part, &self.compiler.settings)) }
    }
}

struct Comparer<'c, 'j> {
    compiled: &'c Compiled,
    session: Session,
    judge: &'c mut Judge<'j>,
    /// With the last inputs.
    case: Case,
    comparisons: Vec<Comparison>,
}

impl Comparer<'_, '_> {
    fn record(
        &mut self,
        shapes: Vec<Vec<usize>>,
        outputs: Vec<(String, Difference)>,
        skipped: Option<String>,
    ) {
        let inputs = self
            .compiled
            .profiles()
            .span
            .names()
            .into_iter()
            .map(String::from)
            .zip(shapes)
            .collect();
        self.compiled.compiler.observer.compared(self.comparisons.push_mut(Comparison {
            inputs,
            outputs,
            skipped,
        }));
    }

    /// Returns true if every output agrees.
    fn compare(&mut self, inputs: Vec<Tensor>, outputs: Vec<Option<Tensor>>) -> Result<bool> {
        let names = self.compiled.model.names(&self.compiled.model.graph.outputs);
        if outputs.len() != names.len() {
            return Err(Error::Inputs(format!(
                "the model has {} outputs, not {}",
                names.len(),
                outputs.len()
            )));
        }
        let expected = names.iter().zip(outputs).map(|(name, output)| {
            output.ok_or_else(|| {
                Error::Partition(format!("output `{name}` is not a tensor of numbers"))
            })
        });
        (self.case.inputs, self.case.expected) = (inputs, expected.collect::<Result<_>>()?);
        let actual = self.session.run(&self.case.inputs)?;
        let differences = self.judge.compare(&self.case, &actual)?;
        let agrees = differences.iter().all(Difference::is_tolerated);
        let shapes = self.case.inputs.iter().map(|input| input.shape().to_vec()).collect();
        self.record(shapes, names.into_iter().map(String::from).zip(differences).collect(), None);
        Ok(agrees)
    }

    fn on_generated_inputs(&mut self, reference: &mut OrtModel, seed: u64) -> Result<bool> {
        for profile in self.compiled.profiles.each() {
            let mut has_run = false;
            let (run, segments) =
                (&mut |inputs: &[Tensor]| reference.run(inputs), self.compiled.segments());
            let assumptions = segments.iter().map(|segment| &segment.network.assumptions);
            let mut generator = Generator::new(&self.compiled.model, profile, run, seed);
            if self.compiled.policy().is_some() {
                generator = generator.for_reduced(assumptions);
            }
            for generated in generator {
                match generated {
                    Generated::Accepted { inputs, outputs } => {
                        has_run = true;
                        if !self.compare(inputs, outputs)? {
                            return Ok(false);
                        }
                    }
                    Generated::Rejected { shapes, error } => {
                        self.record(shapes, Vec::new(), Some(error.to_string()))
                    }
                }
            }
            if !has_run {
                let problem = "nothing is verified, since ONNX Runtime rejects all generated inputs; real ones are needed";
                return Err(Error::Unverified(problem.into()));
            }
        }
        Ok(true)
    }

    /// A quantized model is right only on inputs like its samples, so made-up ones would say nothing.
    fn on_samples(&mut self, reference: &mut OrtModel, samples: &[Sample]) -> Result<bool> {
        let profiles = &self.compiled.profiles;
        let first = profiles.span.inputs.first().and_then(|input| input.dims.first());
        let rows = first.map_or(1, |dim| dim.range.max);
        for sample in samples {
            let Ok(inputs) = profiles.fit(&sample.first_rows(rows).read()?) else { continue };
            let outputs = reference.run(&inputs)?;
            if !self.compare(inputs, outputs)? {
                return Ok(false);
            }
        }
        match self.comparisons.is_empty() {
            true => Err(Error::Unverified("a quantized model is verified on real inputs, and none of the samples set aside lies within the engine's shapes".into())),
            false => Ok(true),
        }
    }
}
