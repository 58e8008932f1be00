//! Rewrites a float32 network to compute in 16 bits, wherever that keeps its results.

mod assumed;
mod bounds;
mod choose;
mod masks;
mod narrow;
mod needs;
mod other_type;
mod plan;
mod report;
mod scaling;

use std::collections::{BTreeMap, HashMap, HashSet};

use trtforge_layers::{Assumptions, Layer, Network, ValueRange};
use trtforge_tensor::{DType, Tensor};

pub use bounds::is_bounded;
pub use choose::Reason;
pub(crate) use narrow::narrow;
pub use other_type::widen_other_type;
pub use plan::{KeptTypes, TypePlan};
pub use report::Report;

/// The least that masks are filled with.
pub const MASK_FILL: f64 = 1e4;
/// What a model's float inputs are taken to stay within, without samples. It covers
/// pixels from 0 to 255.
const INPUT_BOUND: f64 = 256.0;
/// A tensor that stays below this keeps fewer than 7 bits in float16.
const LEAST_PEAK: f64 = 1.0 / (1 << 17) as f64;
/// How many times its estimated size a tensor may get, where it has no useful bound.
const ESTIMATE_MARGIN: f64 = 1024.0;
/// Other inputs may give larger values than the samples do.
const SAMPLE_MARGIN: f64 = 4.0;
/// Real inputs may give far larger values than generated ones do.
const GENERATED_MARGIN: f64 = 64.0;

#[derive(Clone, Debug)]
pub struct Policy {
    /// Float16 or bfloat16.
    pub dtype: DType,
    /// Nodes that a user keeps in float32.
    pub pinned: HashSet<String>,
    /// Nodes that stay in float32 because a check found them at fault.
    pub widened: HashSet<String>,
    pub samples: Samples,
    /// The least and the greatest value that a user has declared for an input.
    pub input_ranges: BTreeMap<String, [f64; 2]>,
    /// The model's inputs, if the network may be only a part of it. Nothing is assumed of its others.
    pub model_inputs: Option<HashSet<String>>,
    /// Whether float32 inputs and outputs get the 16-bit type too.
    pub narrows_ports: bool,
}

/// What the choice of types means for quantizing a layer.
#[derive(Clone, Copy, Default)]
pub(crate) struct Scaling {
    /// Its first two operands are multiplied by these powers of two.
    pub exponents: [i32; 2],
    /// Whether it stays in float32 because rounding would change its readers' results.
    pub needs_digits: bool,
}

/// The largest finite values that the float32 network had on some inputs.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Samples {
    /// Made-up inputs show how large a model's values usually are, and nothing of the real inputs.
    pub are_generated: bool,
    pub inputs: HashMap<String, f32>,
    /// By [`Samples::key`].
    pub layers: HashMap<String, f32>,
    /// By the same key, the size of the numbers whose rounding a saturating function shows: the scores that
    /// take a softmax's weight, and the median input of a sigmoid or a tanh. For a softmax, this includes the
    /// generated inputs that are far larger or smaller than 1.
    pub saturations: HashMap<String, f32>,
    /// For an attention layer, by the same key, a bound on its scores.
    pub scores: HashMap<String, f32>,
}

impl Samples {
    /// A node's layers of one kind are measured together, so the key holds in any conversion of the model.
    pub fn key(layer: &Layer) -> String {
        format!("{} {}", layer.kind.name(), layer.source)
    }

    fn of_input(&self, name: &str) -> Option<f64> {
        self.inputs.get(name).copied().map(f64::from).filter(|_| !self.are_generated)
    }

    fn of_layer(&self, layer: &Layer) -> Option<f64> {
        self.layers.get(&Self::key(layer)).copied().map(f64::from)
    }
}

/// 0 for a tensor that is not float32.
pub fn largest_finite(tensor: &Tensor) -> f32 {
    if tensor.dtype() != DType::Float32 {
        return 0.0;
    }
    // The bits of positive floats have their order, and integers compare faster.
    let values = tensor.to_f32();
    trtforge_tensor::vectorized(
        #[inline(always)]
        || {
            // Adding one to the exponent makes what is not finite negative.
            let (one, mut largest) = (1 << 23, 1 << 23);
            for value in &*values {
                largest = i32::max(largest, (value.abs().to_bits() as i32).wrapping_add(one));
            }
            f32::from_bits((largest - one) as u32)
        },
    )
}

impl Policy {
    pub fn new(dtype: DType) -> Self {
        let (pinned, widened, samples, input_ranges) = Default::default();
        Self {
            dtype,
            pinned,
            widened,
            samples,
            input_ranges,
            model_inputs: None,
            narrows_ports: false,
        }
    }

    /// The largest finite number of the 16-bit type.
    pub fn largest(&self) -> f32 {
        if self.dtype == DType::Float16 { 65504.0 } else { f32::from_bits(0x7f7f_0000) }
    }

    /// The ranges that a user has declared.
    pub fn declared_ranges(&self) -> Assumptions {
        let range = |(name, &[low, high]): (&String, &[f64; 2])| {
            (name.clone(), ValueRange { low, high, least_peak: 0.0 })
        };
        Assumptions { inputs: self.input_ranges.iter().map(range).collect(), ..Default::default() }
    }

    /// What an input is taken to stay within, and its usual size. `None` if nothing is assumed.
    fn input_range(&self, name: &str, dtype: DType) -> Option<(ValueRange, f64)> {
        let sampled = self.samples.of_input(name).filter(|&peak| peak > 0.0);
        let is_the_models = self.model_inputs.as_ref().is_none_or(|names| names.contains(name));
        let [low, high] = match (self.input_ranges.get(name), sampled) {
            (Some(&range), _) => range,
            // Exporters give masks as int64. Other integers may be counts or times of any size.
            _ if dtype.is_integer()
                && dtype.bits() > 8
                && is_the_models
                && name.to_lowercase().contains("mask") =>
            {
                [-INPUT_BOUND, INPUT_BOUND]
            }
            _ if !dtype.is_float() => return None,
            (_, Some(peak)) => {
                let room = if is_the_models { INPUT_BOUND * peak.min(1.0) } else { 0.0 };
                [-1.0, 1.0].map(|sign| sign * rounded_up(room.max(peak * SAMPLE_MARGIN)))
            }
            _ if is_the_models => [-INPUT_BOUND, INPUT_BOUND],
            _ => return None,
        };
        let usual = sampled.unwrap_or(high.max(-low)).min(1.0);
        let can_underflow = dtype.is_float() && self.dtype == DType::Float16;
        let least_peak = if can_underflow { LEAST_PEAK.min(usual / 128.0) } else { 0.0 };
        Some((ValueRange { low, high, least_peak }, usual))
    }

    /// For each tensor, by its index, the absolute value that no element exceeds while the inputs
    /// stay within their assumed size.
    pub fn bounds(&self, network: &Network) -> Vec<f64> {
        bounds::sizes(network, self).bounds()
    }
}

/// To three digits, since users read it.
fn rounded_up(bound: f64) -> f64 {
    let exponent = bound.log10().floor() as i32 - 2;
    let digits = (bound / 10f64.powi(exponent)).ceil();
    format!("{digits}e{exponent}").parse().expect("it is a number")
}
