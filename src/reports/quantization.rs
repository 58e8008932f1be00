//! What quantization did to a model.

use std::collections::BTreeMap;

use serde::Serialize;
use trtforge_layers::Architecture;

/// What quantization did to a model.
#[derive(Clone, Debug, Default, Serialize)]
pub struct QuantizationReport {
    /// Of the worst output, on the samples that were set aside. `None` without samples.
    pub error: Option<f64>,
    /// The budget.
    pub max_error: f64,
    /// How many samples the error was measured on.
    pub set_aside: usize,
    /// Whether an earlier calibration was used.
    pub cached: bool,
    /// The FLOPs of matmuls, convolutions and attention at the OPT shapes, by a name such as `int8`,
    /// `int4 weights` or `float16`.
    pub flops: BTreeMap<String, u64>,
    /// The size of the weights, by their type.
    pub weight_bytes: BTreeMap<String, u64>,
    /// The nodes that are wider than the precision asks.
    pub kept_wide: Vec<WideGroup>,
    /// The oldest GPU that has all the types.
    pub oldest_gpu: Option<Architecture>,
    /// Where the engine is smaller and no faster, by NVIDIA's documentation.
    pub not_accelerated: Vec<String>,
}

/// Nodes that are kept in one wider type for one reason.
#[derive(Clone, Debug, Serialize)]
pub struct WideGroup {
    /// As in [`QuantizationReport::flops`], or `floats`.
    #[serde(rename = "type")]
    pub kind: String,
    /// The reason.
    pub reason: String,
    /// The model's names for them.
    pub nodes: Vec<String>,
}
