//! What half precision did to a model.

use serde::Serialize;

/// What half precision did to a model. It is empty for float32.
#[derive(Clone, Debug, Default, Serialize)]
pub struct PrecisionReport {
    /// The nodes that stay in float32, grouped by why.
    pub float32: Vec<Float32Group>,
    /// What must hold for the results to be right.
    pub assumptions: Vec<Assumption>,
    /// `None` if the model has no matmul, convolution or attention.
    #[serde(rename = "product_flops", skip_serializing_if = "Option::is_none")]
    pub matmul_flops: Option<MatmulFlops>,
    /// Whether a good part of those FLOPs stays in float32 for want of a bound, which samples can give.
    #[serde(skip)]
    pub may_gain_from_calibration: bool,
    /// The error beside the float32 model. `None` if nothing is reduced, or nothing could be measured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub measured: Option<MeasuredError>,
    /// Why the model ran on no generated inputs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub not_measured: Option<String>,
    /// `None` unless the precision is a quantized one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quantization: Option<super::QuantizationReport>,
}

/// What the check of the final network against the float32 one found.
#[derive(Clone, Debug, Serialize)]
pub struct MeasuredError {
    /// Where the inputs came from.
    pub on: MeasuredOn,
    /// How many sets of inputs there were.
    pub sets: usize,
    /// Of the worst output, on the worst set.
    pub error: f64,
    /// What verification allows.
    pub limit: f64,
    /// The nodes that were put in float32 to get there.
    pub widened: Vec<String>,
    /// Whether an earlier check was used.
    pub cached: bool,
}

/// The inputs of a check.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum MeasuredOn {
    /// The user's.
    Samples,
    /// Small random ones.
    GeneratedInputs,
}

/// Nodes that stay in float32 for one reason.
#[derive(Clone, Debug, Serialize)]
pub struct Float32Group {
    /// The reason.
    pub reason: String,
    /// Their names.
    pub nodes: Vec<String>,
}

/// Something that must hold for 16-bit results to be right.
#[derive(Clone, Debug, Serialize)]
pub struct Assumption {
    /// What must hold.
    pub assumption: String,
    /// The inputs, nodes or outputs that it is about.
    pub names: Vec<String>,
}

/// The FLOPs of matmuls, convolutions and attention, at the OPT shapes.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct MatmulFlops {
    /// Those in float16 or bfloat16.
    pub in_16_bits: u64,
    /// All of them.
    pub all: u64,
    /// False if data decides a dimension that nothing bounds. It then counts as 1, so the two give no share.
    pub is_complete: bool,
}

impl MatmulFlops {
    /// Rounded down, so that 100 means all.
    pub fn percent_in_16_bits(self) -> u128 {
        u128::from(self.in_16_bits) * 100 / u128::from(self.all.max(1))
    }
}
