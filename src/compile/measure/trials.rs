//! Runs a model's float32 network and reduced forms of it on the same inputs.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use trtforge_eval::Evaluator;
use trtforge_layers::{TensorId, ValueRange};
use trtforge_passes::precision::{self, largest_finite};
use trtforge_tensor::Tensor;

use super::ranges::Meter;
use super::steering::{Choices, Steering};
use crate::compile::Conversion;
use crate::difference::{Expected, Ties, Tolerance, UsualScales};
use crate::error::{bad_inputs, bad_setting};
use crate::observer::Phase;
use crate::partition::{Executor, Partition};
use crate::samples::Sample;
use crate::segment::flops::flops_per_element;
use crate::{Error, Profiles, Result, Segment};

/// Of all outputs on all samples, about this many elements are kept and compared.
const KEPT_ELEMENTS: usize = 1 << 24;
pub(super) const FEWEST_KEPT: usize = 1 << 14;
/// On made-up values a loop may never end, so a run stops after this many layers more than the network has.
const MOST_REPEATS: usize = 1 << 22;
/// Writing and reading an element counts as this many FLOPs.
const FLOPS_OF_TRAFFIC: f64 = 32.0;

/// Sees each tensor, with the number of its segment.
pub(crate) type Watch<'w> = &'w mut (dyn FnMut(usize, TensorId, &Tensor) + Send);

pub(crate) struct Trials<'t> {
    pub conversion: &'t Conversion<'t>,
    /// After the stage `recognise`, and for `profiles`.
    pub float: &'t Partition,
    pub profiles: &'t Profiles,
    pub tolerance: Tolerance,
    pub samples: Vec<Sample>,
    /// The float32 network's outputs, for each sample that it has run.
    pub expected: Vec<Option<Expected>>,
    pub are_generated: bool,
    /// For each generated sample, what the float32 network chose, and the scores that it chose by.
    pub(super) choices: Vec<(Choices, Expected)>,
    ties: Vec<Ties>,
    executor: RefCell<Executor>,
    /// That of the inputs which are being generated.
    pub(super) magnitude: Cell<f32>,
    /// The most elements that one run of the float32 network has read and written. It stands for time, and
    /// is the same on every machine.
    work: Cell<usize>,
    /// What each node costs in FLOPs, in all float32 runs together.
    pub costs: RefCell<HashMap<Arc<str>, f64>>,
}

impl<'t> Trials<'t> {
    pub fn new(
        conversion: &'t Conversion<'t>,
        (profiles, float): (&'t Profiles, &'t Partition),
        tolerance: Tolerance,
        samples: Vec<Sample>,
    ) -> Self {
        Self {
            expected: samples.iter().map(|_| None).collect(),
            are_generated: samples.is_empty(),
            choices: Vec::new(),
            ties: float.ties(),
            executor: Executor::new(float.outer.clone()).into(),
            work: Cell::new(1),
            magnitude: Cell::new(1.0),
            costs: RefCell::default(),
            conversion,
            float,
            profiles,
            tolerance,
            samples,
        }
    }

    pub fn phase(&self, name: &'static str, steps: usize) -> Phase<'t> {
        self.conversion.compiler.observer.phase(name, steps)
    }

    pub fn work(&self) -> usize {
        self.work.get()
    }

    /// `run_segment` gets the number of a segment and its inputs.
    pub fn run(
        &self,
        sample: &Sample,
        run_segment: impl FnMut(usize, &[Tensor]) -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        if self.conversion.compiler.observer.is_cancelled() {
            return Err(Error::Cancelled);
        }
        let inputs = sample.blame(self.profiles.fit(&sample.read()?))?;
        sample.blame(self.executor.borrow_mut().run(&inputs, &(), run_segment))
    }

    fn evaluate(
        &self,
        segment: &Segment,
        inputs: &[Tensor],
        observe: trtforge_eval::Observe,
    ) -> Result<Vec<Tensor>> {
        let (observer, layers) = (&self.conversion.compiler.observer, AtomicUsize::new(0));
        let most = if self.are_generated {
            segment.network.tensors.len() + MOST_REPEATS
        } else {
            usize::MAX
        };
        segment.evaluate(
            &mut Evaluator::new(Cow::Borrowed(&segment.network)),
            &segment.profiles.fit(inputs)?,
            &mut |id, tensor| {
                layers.fetch_add(1, Relaxed);
                observe(id, tensor)
            },
            (&**observer, &|| layers.load(Relaxed) > most),
        )
    }

    /// The float32 network's outputs. `ranges` learns the largest values, if it is given.
    pub(super) fn run_float(
        &self,
        sample: &Sample,
        mut ranges: Option<&mut precision::Samples>,
        watch: Watch,
    ) -> Result<(Vec<Tensor>, Choices)> {
        let (mut work, mut choices) = (0, Choices::default());
        let outputs = self.run(sample, |number, inputs| {
            let segment = &self.float.segments[number];
            let mut meter = ranges.is_some().then(|| Meter::new(&segment.network));
            let mut steering = self.are_generated.then(|| Steering::new(&segment.network));
            work += segment.network.weights().map(Tensor::len).sum::<usize>();
            let mut elements = vec![0; segment.network.tensors.len()];
            let outputs = self.evaluate(segment, inputs, &mut |id, tensor| {
                elements[id.index()] += tensor.len();
                watch(number, id, tensor);
                meter.iter_mut().for_each(|meter| meter.see(id, tensor));
                steering.iter_mut().for_each(|steering| steering.see(id, tensor, None));
            })?;
            meter
                .zip(ranges.as_deref_mut())
                .into_iter()
                .for_each(|(meter, ranges)| meter.add_to(ranges, self.magnitude.get() == 1.0));
            work += elements.iter().sum::<usize>();
            for layer in segment.network.layers.iter().filter(|layer| !layer.inputs.is_empty()) {
                let is_float = |id: &&TensorId| segment.network[**id].dtype.is_float();
                let Some(result) = layer.outputs.first().filter(is_float) else { continue };
                let flops = if layer.kind.is_product() {
                    flops_per_element(&segment.network, layer)
                } else {
                    0.0
                };
                *self.costs.borrow_mut().entry(layer.source.clone()).or_default() +=
                    elements[result.index()] as f64 * (flops + FLOPS_OF_TRAFFIC);
            }
            steering.into_iter().for_each(|steering| choices.add(steering.seen));
            Ok(outputs)
        })?;
        self.work.set(self.work().max(work));
        Ok((outputs, choices))
    }

    /// The float32 network's outputs on other inputs than the samples.
    pub fn expected_on(&self, sample: &Sample) -> Result<Expected> {
        Ok(self.kept(&self.run_float(sample, None, &mut |_, _, _| {})?.0))
    }

    pub(super) fn kept(&self, outputs: &[Tensor]) -> Expected {
        let most = KEPT_ELEMENTS / (self.samples.len().max(4) * outputs.len().max(1));
        Expected::new(outputs, &self.ties, self.tolerance, most.max(FEWEST_KEPT))
    }

    /// Runs the float32 network on one sample, and keeps its outputs.
    pub fn measure(
        &mut self,
        at: usize,
        ranges: &mut precision::Samples,
        watch: Watch,
    ) -> Result<()> {
        let sample = &self.samples[at];
        let (outputs, _) = self.run_float(sample, Some(ranges), watch)?;
        if self.expected[at].is_none() {
            sample.blame(self.check_ports(&sample.read()?, &outputs))?;
            self.expected[at] = Some(self.kept(&outputs));
        }
        Ok(())
    }

    /// Fails if a sample contradicts what the settings say of the inputs and outputs.
    fn check_ports(&self, inputs: &[Tensor], outputs: &[Tensor]) -> Result<()> {
        let (model, Some(policy)) = (self.conversion.model, self.conversion.policy(self.profiles))
        else {
            return Ok(());
        };
        let (inputs, declared) =
            (|| self.profiles.span.names().into_iter().zip(inputs), policy.declared_ranges());
        for (name, tensor) in inputs() {
            let Some(range @ ValueRange { low, high, .. }) = declared.inputs.get(name) else {
                continue;
            };
            if let Some(value) = range.outlier(tensor) {
                bad_inputs!(
                    "input `{name}` holds {value}, and its range is declared as {low} to {high}"
                );
            }
        }
        let mut ports = inputs().chain(model.names(&model.graph.outputs).into_iter().zip(outputs));
        if policy.narrows_ports
            && let Some((name, _)) =
                ports.find(|(_, tensor)| largest_finite(tensor) > policy.largest())
        {
            bad_setting!(
                HalfInputsAndOutputs,
                "on the samples, `{name}` is too large for {}",
                policy.dtype
            );
        }
        Ok(())
    }

    /// Call it once the float32 network has run every sample.
    pub fn share_scales(&mut self) -> UsualScales {
        let mut all: Vec<_> = self.expected.drain(..).flatten().collect();
        let scales = Expected::usual_scales(&all);
        all.iter_mut().for_each(|expected| expected.use_scales(&scales));
        self.expected = all.into_iter().map(Some).collect();
        scales
    }

    pub fn expected(&self, at: usize) -> &Expected {
        self.expected[at].as_ref().expect("the float32 network runs first")
    }

    /// The error of each output of a reduced form of the model, on one sample. On generated inputs, that of
    /// the worst scores follows.
    pub fn errors(&self, reduced: &Partition, at: usize) -> Result<Vec<f64>> {
        let (mut has_failed, given, mut seen) = (false, self.choices.get(at), Choices::default());
        let outputs = self.run(&self.samples[at], |number, inputs| {
            let segment = &reduced.segments[number];
            let mut steering = given.map(|(choices, _)| (Steering::new(&segment.network), choices));
            let outputs = self.evaluate(segment, inputs, &mut |id, tensor| {
                steering
                    .iter_mut()
                    .for_each(|(steering, given)| steering.see(id, tensor, Some(given)))
            });
            steering.into_iter().for_each(|(steering, _)| seen.add(steering.seen));
            has_failed = matches!(outputs, Err(Error::Evaluation(_)));
            outputs
        });
        let mut errors = match outputs {
            // A wrong number may have become an index or a dimension.
            Err(_) if has_failed => vec![f64::INFINITY; self.ties.len()],
            outputs => self.expected(at).errors(&outputs?),
        };
        errors.extend(given.map(|(choices, scores)| {
            scores.errors(&choices.scores_in(&seen)).into_iter().fold(0.0, f64::max)
        }));
        Ok(errors)
    }
}
