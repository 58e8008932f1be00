//! How a program follows the driver's work.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use trtforge_logger::{Logger, Tracing};
use trtforge_profiler::cost::{Context, Costs, Request};

use crate::difference::Comparison;
use crate::text::some_of;

/// Follows the driver's work. Each method has a default, and `()` takes them all.
pub trait Observer: Send + Sync {
    /// Something that the user should know, and that stops nothing. By default a `tracing` warning.
    fn notice(&self, notice: &Notice) {
        tracing::warn!("{notice}");
    }

    /// Gets TensorRT's messages. Return the same one each time.
    fn logger(&self) -> Arc<dyn Logger> {
        static DEFAULT: LazyLock<Arc<dyn Logger>> = LazyLock::new(|| Arc::new(Tracing));
        DEFAULT.clone()
    }

    /// Where the cost of each stage is added up.
    fn costs(&self) -> Option<&StageCosts> {
        None
    }

    /// A step of TensorRT's builder, or of a calibration.
    fn progress(&self, _progress: Progress) {}

    /// Asked about ten times a second during a build, and between the steps of a calibration. Either
    /// ends if this is true.
    fn is_cancelled(&self) -> bool {
        false
    }

    /// Verification has tried one set of inputs.
    fn compared(&self, _comparison: &Comparison) {}
}

impl Observer for () {}

/// Passes on all but the costs, for work that is no part of what is measured.
pub(crate) struct Unmeasured(pub Arc<dyn Observer>);

impl Observer for Unmeasured {
    fn notice(&self, notice: &Notice) {
        self.0.notice(notice);
    }

    fn logger(&self) -> Arc<dyn Logger> {
        self.0.logger()
    }

    fn progress(&self, progress: Progress) {
        self.0.progress(progress);
    }

    fn is_cancelled(&self) -> bool {
        self.0.is_cancelled()
    }
}

/// A step of TensorRT's builder. A calibration has phases too.
#[derive(Clone, Copy, Debug)]
pub enum Progress<'p> {
    /// The builder starts on one network.
    Started,
    /// A phase starts, with this many steps. Phases nest.
    PhaseStarted(&'p str, u64),
    /// A phase has completed this many steps.
    PhaseAdvanced(&'p str, u64),
    /// A phase has ended.
    PhaseFinished(&'p str),
    /// The builder has ended, with or without an engine.
    Finished,
}

/// Something that the user should know, and that stops nothing.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Notice {
    /// TensorRT's builder failed with these words.
    #[error("TensorRT's builder failed, so it tries again with the plainest lowering: {0}")]
    Retrying(String),
    /// These nodes leave TensorRT, and the model is partitioned again.
    #[error("TensorRT's builder fails at node {}, which moves to ONNX Runtime", some_of(.0))]
    MovedOut(Vec<String>),
    /// The cache's folder, and why it cannot be written.
    #[error("the result is not cached in {}: {}", .0.display(), .1)]
    NotCached(PathBuf, String),
    /// This file is neither read nor written.
    #[error("{} is no runtime cache that this TensorRT reads, so it is left as it is and no kernels are kept", .0.display())]
    ForeignRuntimeCache(PathBuf),
    /// The kernels in this runtime cache are of no use here.
    #[error("the kernels in {} are for another GPU, driver or TensorRT, and are replaced", .0.display())]
    StaleRuntimeCache(PathBuf),
    /// Verification replaces these random nodes.
    #[error("both sides get the same fixed noise in place of {}, so the random numbers themselves are not verified", some_of(.0))]
    FixedNoise(Vec<String>),
    /// A setting, and why it changes nothing here.
    #[error("{0} has no effect, since {1}")]
    NoEffect(&'static str, &'static str),
    /// A place with tensors, and those in it that the model does not take.
    #[error("{} also holds {}, which the model does not take", .0.display(), some_of(.1))]
    UnusedTensors(PathBuf, Vec<String>),
    /// A folder of outputs, and the files in it that an earlier run wrote.
    #[error("{} also holds {}, which this run did not write", .0.display(), some_of(.1))]
    StaleOutputs(PathBuf, Vec<String>),
    /// These nodes quantize in a way that TensorRT has no layer for.
    #[error("the engine computes {} in float arithmetic, so it is no faster than a float model; TensorRT accelerates pairs of QuantizeLinear and DequantizeLinear in int8 or float8, with one constant scale and a zero point of 0", some_of(.0))]
    QuantizedInFloats(Vec<String>),
    /// A decoder's float weights are too large to store once for each optimization profile.
    #[error(
        "a profile for single tokens would store the float weights twice, so the engine has none, and each step copies the caches; quantized weights allow it"
    )]
    OneProfile,
    /// A stripped engine's model now converts to another network than its plan's.
    #[error(
        "this trtforge converts the stripped engine's model in another way, so the plan is built anew; build it again to skip that"
    )]
    Rebuilding,
    /// A calibration starts, with this many samples to fit and to set aside.
    #[error("calibrating on {0} samples, with {1} more set aside to measure the error")]
    Calibrating(usize, usize),
    /// The oldest GPU that has all of the engine's types.
    #[error("the engine's quantized types run only on {0} and newer")]
    OldestGpu(crate::Architecture),
    /// Why an engine's kernels are missing from a report.
    #[error("the kernels are not known, since {0}")]
    NoKernels(String),
    /// Why a benchmark has no GPU.
    #[error("latency is not measured: {0}")]
    NoLatency(String),
    /// A cost measurement, and why it declined or failed.
    #[error("the cost `{0}` was not measured: {1}")]
    NoCost(String, String),
}

/// A part of the work whose cost is measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Stage {
    /// Reading and converting the model, and handing every layer to TensorRT.
    Convert,
    /// TensorRT's builder.
    Build,
    /// The engines or the CPU evaluator, and ONNX Runtime.
    Run,
}

/// The totals of some of the registered cost measurements, for each stage.
#[derive(Default)]
pub struct StageCosts {
    names: Vec<String>,
    stages: [Request; 3],
}

impl StageCosts {
    /// `names` are those of measurements in [`Costs::global`].
    pub fn new(mut names: Vec<String>) -> Self {
        names.sort();
        names.dedup();
        Self { names, ..Self::default() }
    }

    /// In seconds, by stage and measurement.
    pub fn totals(&self) -> BTreeMap<String, BTreeMap<String, f64>> {
        let stages = <Stage as strum::VariantArray>::VARIANTS.iter().zip(&self.stages);
        let in_seconds = |(stage, request): (&Stage, &Request)| {
            let totals =
                request.totals().into_iter().map(|(name, cost)| (name, cost.as_secs_f64()));
            (stage.to_string(), totals.collect::<BTreeMap<_, _>>())
        };
        stages.map(in_seconds).filter(|(_, totals)| !totals.is_empty()).collect()
    }

    /// A notice for each measurement that has no total in any stage.
    pub fn problems(&self) -> Vec<Notice> {
        let mut problems: BTreeMap<_, _> = self.stages.iter().flat_map(Request::problems).collect();
        problems
            .retain(|name, _| !self.stages.iter().any(|stage| stage.totals().contains_key(name)));
        problems.into_iter().map(|(name, problem)| Notice::NoCost(name, problem)).collect()
    }
}

/// A part of the driver's own work, which ends when this is dropped.
pub(crate) struct Phase<'o> {
    observer: &'o dyn Observer,
    name: &'static str,
    completed: u64,
}

impl Phase<'_> {
    /// Completes a step, and fails if the observer has cancelled the work.
    pub fn advance(&mut self) -> crate::Result<()> {
        self.completed += 1;
        self.observer.progress(Progress::PhaseAdvanced(self.name, self.completed));
        if self.observer.is_cancelled() { Err(crate::Error::Cancelled) } else { Ok(()) }
    }
}

impl Drop for Phase<'_> {
    fn drop(&mut self) {
        self.observer.progress(Progress::PhaseFinished(self.name));
    }
}

impl dyn Observer + '_ {
    pub(crate) fn phase(&self, name: &'static str, steps: usize) -> Phase<'_> {
        self.progress(Progress::PhaseStarted(name, steps as u64));
        Phase { observer: self, name, completed: 0 }
    }

    /// Adds work on the CPU to a stage's costs.
    pub(crate) fn measure<T>(&self, stage: Stage, work: impl FnOnce() -> T) -> T {
        self.measure_queued(stage, &Context::default(), |_| work())
    }

    /// See [`Request::measure_queued`].
    pub(crate) fn measure_queued<T>(
        &self,
        stage: Stage,
        context: &Context,
        work: impl FnOnce(&mut dyn FnMut()) -> T,
    ) -> T {
        let Some(costs) = self.costs() else { return work(&mut || {}) };
        costs.stages[stage as usize].measure_queued(Costs::global(), &costs.names, context, work)
    }

    /// See [`Request::measure_host_part`].
    pub(crate) fn measure_host_part<T>(&self, stage: Stage, work: impl FnOnce() -> T) -> T {
        let Some(costs) = self.costs() else { return work() };
        costs.stages[stage as usize].measure_host_part(Costs::global(), &costs.names, work)
    }
}
