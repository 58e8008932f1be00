//! What can go wrong. No message names a command-line option: the command line adds those.

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};

use serde::Serialize;
use trtforge_formats::{Direction, ReadError};
use trtforge_graph::DeclaredDim;
use trtforge_lower::Remedy;
use trtforge_registry::Refusal;
use trtforge_tensor::ShapeText;

use crate::text::some_of;
use crate::{Range, StartupError};

/// The result of everything in the driver.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a step of the driver failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A model, an engine or a tensor file cannot be used.
    #[error(transparent)]
    Read(#[from] ReadError),
    /// A file cannot be written.
    #[error("cannot write {}: {problem}", .path.display())]
    Write {
        /// As the caller gave it.
        path: PathBuf,
        /// The cause.
        problem: String,
    },
    /// The converters cannot be registered together.
    #[error(transparent)]
    Startup(#[from] StartupError),
    /// A setting does not fit the model, or another setting.
    #[error("{1}")]
    Setting(Setting, String),
    /// Neither the model nor the settings bound these inputs.
    #[error("an engine needs bounds for the dynamic inputs {}", OpenInput::list(.0))]
    Unbounded(Vec<OpenInput>),
    /// The tensors do not fit the model's inputs.
    #[error("{0}")]
    Inputs(String),
    /// The model breaks its format's rules.
    #[error("the model is invalid: {0}")]
    InvalidModel(String),
    /// A node is invalid, or its converter has a bug.
    #[error(transparent)]
    Fault(#[from] trtforge_registry::Fault),
    /// The network is malformed, or needs a newer GPU than the target.
    #[error(transparent)]
    Pass(#[from] trtforge_passes::PassError),
    /// Some nodes do not convert.
    #[error(transparent)]
    Refused(#[from] Refused),
    /// Some nodes do not convert, and have no form in ONNX's operators either.
    #[error("{0}\nFallback does not help, since ONNX Runtime cannot run these either.")]
    Stranded(Refused),
    /// The CPU evaluator cannot compute a layer.
    #[error("the network fails at {0}")]
    Evaluation(#[from] trtforge_eval::Failure),
    /// A library, or a feature of this build of trtforge, is missing.
    #[error("{0}")]
    Unavailable(String),
    /// ONNX Runtime cannot load or run a model.
    #[error("ONNX Runtime fails: {0}")]
    OnnxRuntime(String),
    /// The model cannot be partitioned, or stored as ONNX.
    #[error("{0}")]
    Partition(String),
    /// The converted model cannot be written as ONNX.
    #[error("{0}")]
    Export(String),
    /// Triton cannot serve the model.
    #[error("{0}")]
    Triton(String),
    /// Every node would run on ONNX Runtime.
    #[error("no node of the model can run on TensorRT, so there is no engine to build")]
    NoEngine(Box<crate::reports::PartitionReport>),
    /// The file holds engines, where a model to convert is needed.
    #[error("{} is a TensorRT engine or holds some, and those run only on a GPU; give the model that it was built from", .0.display())]
    AlreadyBuilt(PathBuf),
    /// TensorRT's builder fails or crashes, even on the plainest lowering.
    #[error("TensorRT's builder fails{}: {reason}", at_nodes(.nodes))]
    Rejected {
        /// Empty if no node is at fault.
        nodes: Vec<String>,
        /// TensorRT's words.
        reason: String,
        /// Whether fallback has not been tried.
        can_fall_back: bool,
    },
    /// TensorRT lacks memory or workspace, or cannot load or run an engine.
    #[cfg(feature = "tensorrt")]
    #[error(transparent)]
    TensorRt(#[from] trtforge_tensorrt::Error),
    /// There is no GPU to use, or CUDA fails.
    #[cfg(feature = "cuda")]
    #[error(transparent)]
    Cuda(#[from] trtforge_cuda::Error),
    /// No layer has float weights that the precision suits.
    #[error("the model has no layer to quantize to {precision}{}", if *.is_quantized { ", since it is quantized already" } else { ": that takes a matmul or a convolution with float weights and at least 16 channels, or a large table; 4 bits take matmuls" })]
    NothingToQuantize {
        /// As in the settings.
        precision: crate::Precision,
        /// Whether the model has quantized weights of its own.
        is_quantized: bool,
    },
    /// The error stays beyond the budget as long as any matmul or convolution is quantized.
    #[error(
        "quantization cannot keep the error within {allowed}: the least that it reached on the samples set aside is {least:.4}"
    )]
    TooInaccurate {
        /// The least error of the plans that were tried.
        least: f64,
        /// The budget.
        allowed: f64,
    },
    /// The error stays beyond the limit with every layer in float32.
    #[error(
        "the error is {error:.1e} even with every layer in float32, where {limit} is allowed, so the inputs or outputs need a wider type"
    )]
    PortsTooNarrow {
        /// Of the worst output.
        error: f64,
        /// What verification allows.
        limit: f64,
    },
    /// A run's inputs are not as the 16-bit layers assume.
    #[error(transparent)]
    BrokenAssumption(#[from] trtforge_layers::BrokenAssumption),
    /// A run would add more tokens than the caches have room for.
    #[error("that makes {length} tokens, and the context is {capacity}")]
    ContextFull {
        /// With those of the run.
        length: usize,
        /// As in the settings.
        capacity: usize,
    },
    /// The model, or what came with it, does not suit the generation of text.
    #[error("{0}")]
    Text(String),
    /// Other weights do not fit the model or its engine.
    #[error("{0}")]
    Refit(String),
    /// The model was not compiled for its weights to change.
    #[error("the model was not compiled as refittable")]
    NotRefittable,
    /// The observer has cancelled a build, a calibration or a run on the CPU.
    #[error("the build was cancelled")]
    Cancelled,
    /// Verification had nothing to compare, and needs other inputs or stored outputs.
    #[error("{0}")]
    Unverified(String),
    /// A benchmark's baseline cannot be compared with.
    #[error("{0}")]
    Baseline(String),
}

#[cfg(feature = "tensorrt")]
impl From<trtforge_tensorrt::LibraryError> for Error {
    fn from(error: trtforge_tensorrt::LibraryError) -> Self {
        Self::Unavailable(error.to_string())
    }
}

fn at_nodes(nodes: &[String]) -> String {
    if nodes.is_empty() { String::new() } else { format!(" at node {}", some_of(nodes)) }
}

impl Error {
    pub(crate) fn write(path: &Path, problem: impl fmt::Display) -> Self {
        Self::Write { path: path.to_owned(), problem: problem.to_string() }
    }

    #[cfg(not(feature = "tensorrt"))]
    pub(crate) fn no_tensorrt() -> Self {
        Self::Unavailable(
            "this trtforge has no TensorRT; compile it with the feature `tensorrt`".into(),
        )
    }

    #[cfg(not(gpu))]
    pub(crate) fn no_gpu() -> Self {
        Self::Unavailable(
            "this trtforge cannot use a GPU; compile it with the features `cuda` and `tensorrt`"
                .into(),
        )
    }
}

/// The most inputs that an error lists.
const MOST_LISTED: usize = 3;

/// An input with a dimension that has no range.
#[derive(Clone, Debug)]
pub struct OpenInput {
    /// The model's name for it.
    pub name: String,
    /// Its dimensions as the model declares them. `None` if even their number is unknown.
    pub declared: Option<Vec<DeclaredDim>>,
    /// For each dimension, the range that is known.
    pub ranges: Vec<Option<Range<usize>>>,
}

impl OpenInput {
    pub(crate) fn list(inputs: &[Self]) -> String {
        let text = |input: &Self| match &input.declared {
            Some(dims) => format!("`{}` {}", input.name, ShapeText(dims)),
            None => format!("`{}`, which the model gives no shape", input.name),
        };
        let (shown, rest) = inputs.split_at(inputs.len().min(MOST_LISTED));
        let more = (!rest.is_empty()).then(|| format!(" and {} more", rest.len()));
        shown.iter().map(text).collect::<Vec<_>>().join(", ") + &more.unwrap_or_default()
    }
}

/// The part of [`Settings`](crate::Settings) that an error is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Setting {
    /// [`ShapeOptions::shapes`](crate::ShapeOptions::shapes).
    Shapes,
    /// [`ShapeOptions::dims`](crate::ShapeOptions::dims).
    Dims,
    /// [`ShapeOptions::values`](crate::ShapeOptions::values).
    Values,
    /// [`Settings::precision`](crate::Settings::precision).
    Precision,
    /// [`Settings::calibration`](crate::Settings::calibration).
    Calibration,
    /// [`Settings::quantization`](crate::Settings::quantization).
    Quantization,
    /// [`Settings::target`](crate::Settings::target).
    Target,
    /// The TensorRT that [`Compiler::export`](crate::Compiler::export) writes for.
    ParserVersion,
    /// [`HalfSettings::inputs_and_outputs`](crate::HalfSettings::inputs_and_outputs).
    HalfInputsAndOutputs,
    /// [`HalfSettings::input_ranges`](crate::HalfSettings::input_ranges).
    InputRanges,
    /// [`Settings::port_types`](crate::Settings::port_types).
    PortTypes,
    /// [`Settings::fallback`](crate::Settings::fallback).
    Fallback,
    /// [`Settings::context`](crate::Settings::context).
    Context,
    /// [`Settings::state`](crate::Settings::state).
    State,
    /// [`Settings::weights`](crate::Settings::weights).
    Weights,
    /// [`GenerationSettings`](crate::GenerationSettings).
    Generation,
    /// The names in a [`Selector`](crate::Selector).
    NodeNames,
    /// The kinds in a [`Selector`](crate::Selector).
    OperatorKinds,
}

/// Returns [`Error::Setting`] with a formatted message.
macro_rules! bad_setting {
    ($setting:ident, $($message:tt)+) => {
        return Err($crate::Error::Setting($crate::Setting::$setting, format!($($message)+)))
    };
}

/// Returns [`Error::Inputs`] with a formatted message.
macro_rules! bad_inputs {
    ($($message:tt)+) => { return Err($crate::Error::Inputs(format!($($message)+))) };
}

pub(crate) use {bad_inputs, bad_setting};

/// Everything that keeps a model from becoming one engine.
#[derive(Clone, Debug, Default, Serialize, thiserror::Error)]
pub struct Refused {
    /// The inputs and outputs that an engine cannot have.
    #[serde(rename = "refused_ports")]
    pub ports: Vec<PortRefusal>,
    /// The nodes that no converter takes.
    #[serde(rename = "refusals")]
    pub nodes: Vec<Refusal>,
    /// Nodes that have a converter, but read a refused node's output of unknown type.
    pub unchecked: Vec<String>,
}

/// An input or output that an engine cannot have.
#[derive(Clone, Debug, Serialize, thiserror::Error)]
#[error("{direction} `{name}`: {reason}")]
pub struct PortRefusal {
    /// Whether it is an input or an output.
    pub direction: Direction,
    /// The model's name for it.
    pub name: String,
    /// The cause.
    pub reason: String,
    /// The settings that would allow it.
    pub remedies: BTreeSet<Remedy>,
}

impl PortRefusal {
    pub(crate) fn new(direction: Direction, name: &str, error: trtforge_lower::Error) -> Self {
        let remedies = match error {
            trtforge_lower::Error::DeclinedUnless(remedy, _) => [remedy].into(),
            _ => BTreeSet::new(),
        };
        Self { direction, name: name.into(), reason: error.to_string(), remedies }
    }
}

/// The most causes that a message shows.
const MOST_CAUSES: usize = 10;

/// The line of the first item of each cause, with the names of the others.
fn by_cause<'n, C: PartialEq>(items: impl Iterator<Item = (C, &'n String, String)>) -> Vec<String> {
    let (mut groups, mut hidden) = (Vec::<(C, String, Vec<&str>)>::new(), 0);
    for (cause, name, line) in items {
        match groups.iter().position(|group| group.0 == cause) {
            Some(at) => groups[at].2.push(name),
            None if groups.len() < MOST_CAUSES => groups.push((cause, line, Vec::new())),
            None => hidden += 1,
        }
    }
    let line = |(_, line, others): (C, String, Vec<&str>)| {
        if others.is_empty() { line } else { format!("{line}; likewise {}", some_of(&others)) }
    };
    groups
        .into_iter()
        .map(line)
        .chain((hidden > 0).then(|| format!("and {hidden} more, for other reasons")))
        .collect()
}

impl Refused {
    /// A line for each cause for which inputs or outputs are refused.
    pub(crate) fn port_lines(&self, hint: &dyn Fn(&BTreeSet<Remedy>) -> String) -> Vec<String> {
        let ports = self.ports.iter().map(|port| {
            ((port.direction, &port.reason), &port.name, format!("{port}{}", hint(&port.remedies)))
        });
        by_cause(ports)
    }

    /// The message, with the text that `hint` gives for its remedies after each reason. Of the nodes
    /// that are refused for one cause, it shows the first.
    pub fn explained(&self, hint: impl Fn(&BTreeSet<Remedy>) -> String) -> String {
        let ports = self.port_lines(&hint).into_iter();
        let nodes = by_cause(self.nodes.iter().map(|node| {
            ((node.kind, &node.reasons), &node.node, format!("{node}{}", hint(&node.remedies)))
        }));
        let unchecked = Some(self.unchecked.len()).filter(|&count| count > 0).map(|count| {
            format!(
                "not checked, as the types of their inputs are unknown: {count} nodes after these"
            )
        });
        // A name must not be able to start a line.
        let lines = ports
            .chain(nodes)
            .chain(unchecked)
            .map(|line| format!("\n  {}", line.replace('\n', "\\n")));
        format!("the model does not convert:{}", lines.collect::<String>())
    }
}

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.explained(|_| String::new()))
    }
}
