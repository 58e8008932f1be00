//! What is inside an engine. Its figures stand in for speed, and do not measure it.

use std::fmt;

use serde::{Deserialize, Serialize};
use trtforge_tensor::{DType, ShapeText};

use super::units::bytes;
use super::{PartitionReport, PortReport, ReportedDim};
use crate::{Range, Shape};

/// The engines of a model or of an artifact.
#[derive(Clone, Debug, Default, Serialize)]
pub struct InspectReport {
    /// TensorRT's product and version.
    pub tensorrt: String,
    /// `None` if TensorRT does not list the kernels of every engine.
    pub totals: Option<EngineTotals>,
    /// In the order in which they run.
    pub engines: Vec<EngineReport>,
    /// What runs where, if the settings allow fallback.
    #[serde(rename = "split", skip_serializing_if = "Option::is_none")]
    pub partition: Option<PartitionReport>,
    /// With a context, the step for one token. The totals and the engine's kernels are then this step's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub decode: Option<StepReport>,
    /// With a context, the step for a chunk of a prompt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefill: Option<StepReport>,
}

/// One of a decoder's two steps.
#[derive(Clone, Debug, Serialize)]
pub struct StepReport {
    /// An update of a cache counts by the rows that it writes.
    pub totals: Option<EngineTotals>,
    /// In the order of their launches.
    pub kernels: Vec<Kernel>,
    /// What costs speed.
    pub findings: Vec<Finding>,
}

impl InspectReport {
    pub(crate) fn new(
        tensorrt: String,
        engines: Vec<EngineReport>,
        partition: Option<PartitionReport>,
    ) -> Self {
        let [decode, prefill] = [0, 1].map(|at| engines.first()?.steps.get(at).cloned());
        Self { tensorrt, totals: EngineTotals::of(&engines), engines, partition, decode, prefill }
    }
}

/// One engine.
#[derive(Clone, Debug, Default, Serialize)]
pub struct EngineReport {
    /// In order.
    pub inputs: Vec<PortReport>,
    /// In order.
    pub outputs: Vec<PortReport>,
    /// For each optimization profile, the inputs that may vary.
    pub profiles: Vec<Vec<InputRange>>,
    /// The GPUs that it runs on. Of a saved engine, only the one that loaded it is known.
    pub gpus: Vec<String>,
    /// On the GPU. `None` if TensorRT does not say.
    pub weight_bytes: Option<u64>,
    /// Of one execution context, for the largest shapes.
    pub activation_bytes: Option<u64>,
    /// In the order of their launches. `None` if TensorRT does not list them.
    pub kernels: Option<Vec<Kernel>>,
    /// What costs speed.
    pub findings: Vec<Finding>,
    /// The rewrites for fewer kernels that matched and did not apply. A saved engine does not know them.
    pub declined: Vec<DeclinedRewrite>,
    /// A decoder's two, for the [`InspectReport`].
    #[serde(skip)]
    pub(crate) steps: Vec<StepReport>,
}

/// The places where one rewrite did not apply, for one reason.
#[derive(Clone, Debug, Serialize)]
pub struct DeclinedRewrite {
    /// What it would do, such as `merge projections`.
    pub rewrite: String,
    /// Why it did not.
    pub reason: String,
    /// The model's names for the nodes.
    pub nodes: Vec<String>,
}

/// What an input may be.
#[derive(Clone, Debug, Serialize)]
pub struct InputRange {
    /// The engine's name for it.
    pub name: String,
    /// Its shapes.
    pub shape: Range<Shape>,
    /// Its elements, if they decide shapes.
    pub values: Option<Range<Shape<i64>>>,
}

/// One launch. A loop's body and each branch of a conditional are listed once.
#[derive(Clone, Debug, Serialize)]
pub struct Kernel {
    /// TensorRT's name for it.
    pub name: String,
    /// What it does.
    pub kind: KernelKind,
    /// The model's nodes in it.
    pub nodes: Vec<String>,
    /// The activations that it reads.
    pub inputs: Vec<KernelTensor>,
    /// Those that it writes.
    pub outputs: Vec<KernelTensor>,
    /// The size of both. `None` if a dimension is dynamic.
    pub bytes: Option<u64>,
}

/// The main work of a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum KernelKind {
    /// Two matmuls and the softmax between them.
    Attention,
    /// A convolution or a deconvolution.
    Convolution,
    /// A matmul, which may be a 1×1 convolution.
    Matmul,
    /// A softmax outside a fused attention.
    Softmax,
    /// A layer, group or RMS normalization, or the part of one that takes the mean.
    Normalization,
    /// Nothing but copies, transposes and casts.
    Movement,
    /// Anything else, or unknown.
    Other,
}

/// An activation.
#[derive(Clone, Debug, Serialize)]
pub struct KernelTensor {
    /// `None` for a type that trtforge does not know.
    #[serde(rename = "type")]
    pub dtype: Option<DType>,
    /// One for each axis.
    pub shape: Vec<ReportedDim>,
}

/// Something that costs speed, with all the places that have it.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    /// What it is.
    pub kind: FindingKind,
    /// How often it occurs.
    pub count: usize,
    /// Indices into [`EngineReport::kernels`]. A wait has none.
    pub kernels: Vec<usize>,
    /// The model's nodes behind it.
    pub nodes: Vec<String>,
}

/// What costs speed.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::VariantArray,
)]
#[serde(rename_all = "snake_case")]
pub enum FindingKind {
    /// The GPU is idle meanwhile, and the engine cannot be a CUDA graph.
    #[strum(to_string = "Waits between the host and the GPU")]
    HostWait,
    /// Its scores are written to memory, and read twice.
    #[strum(to_string = "Attention that is not fused")]
    UnfusedAttention,
    /// Tensor cores do 16 bits several times as fast.
    #[strum(to_string = "Matmuls and convolutions in 32 bits")]
    Float32Matmul,
    /// The activation is dequantized first, which is slower than a float layer.
    #[strum(to_string = "Matmuls and convolutions whose quantization is not fused")]
    UnfusedQuantization,
    /// They cost a launch and memory traffic, and compute nothing.
    #[strum(to_string = "Kernels that only move or cast data")]
    OnlyMoves,
    /// Each run writes them as floats and reads them again, which is slower than storing floats.
    #[strum(to_string = "Weights that are expanded on every run")]
    ExpandedWeights,
    /// The count is that of the copies.
    #[strum(to_string = "Copies of the weights, for several optimization profiles")]
    RepeatedWeights,
}

impl FindingKind {
    /// As in JSON.
    pub fn name(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().into()
    }
}

/// The sums over all engines. A `bench` baseline stores them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EngineTotals {
    /// The kernels of one inference.
    pub launches: u64,
    /// The activations that they read and write. `None` if a dimension is dynamic.
    pub traffic_bytes: Option<u64>,
    /// See [`EngineReport::activation_bytes`].
    pub activation_bytes: Option<u64>,
    /// See [`EngineReport::weight_bytes`].
    pub weight_bytes: Option<u64>,
}

impl EngineTotals {
    /// `None` unless every engine has its kernels listed.
    pub fn of(engines: &[EngineReport]) -> Option<Self> {
        let kernels =
            engines.iter().map(|engine| engine.kernels.as_ref()).collect::<Option<Vec<_>>>()?;
        let kernels = || kernels.iter().copied().flatten();
        Some(Self {
            launches: kernels().count() as u64,
            traffic_bytes: kernels().map(|kernel| kernel.bytes).sum(),
            activation_bytes: engines.iter().map(|engine| engine.activation_bytes).sum(),
            weight_bytes: engines.iter().map(|engine| engine.weight_bytes).sum(),
        })
    }
}

impl fmt::Display for EngineTotals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} launches", self.launches)?;
        let sizes = [
            (self.traffic_bytes, "traffic"),
            (self.activation_bytes, "activation memory"),
            (self.weight_bytes, "weights"),
        ];
        sizes.into_iter().try_for_each(|(size, what)| {
            size.map_or(Ok(()), |size| write!(f, ", {} of {what}", bytes(size)))
        })
    }
}

impl fmt::Display for InputRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.values {
            Some(values) => write!(f, "{} with the values {values}", self.name),
            None => write!(f, "{}={}", self.name, self.shape),
        }
    }
}

impl Kernel {
    /// Such as `float16[8, 64] -> float32[8]`.
    pub fn signature(&self) -> String {
        let text = |tensor: &KernelTensor| {
            format!(
                "{}{}",
                tensor.dtype.map_or("?".into(), |dtype| dtype.to_string()),
                ShapeText(&tensor.shape)
            )
        };
        let list =
            |tensors: &[KernelTensor]| tensors.iter().map(text).collect::<Vec<_>>().join(" ");
        format!("{} -> {}", list(&self.inputs), list(&self.outputs)).trim_start().into()
    }
}
