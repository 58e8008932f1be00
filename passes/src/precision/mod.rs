//! Rewrites a float32 network to compute in 16 bits, wherever that keeps its results.

mod bounds;
mod choose;
mod masks;
mod narrow;
mod needs;
mod report;
mod scaling;

use std::collections::{HashMap, HashSet};

use trtforge_layers::Network;
use trtforge_tensor::{DType, Tensor};

pub use choose::Reason;
pub(crate) use narrow::narrow;
pub use report::Report;

/// What a model's float inputs are taken to stay within, unless samples are larger. It covers
/// pixels from 0 to 255.
const INPUT_BOUND: f64 = 256.0;
/// How many times its estimated size a tensor may get, where it has no useful bound.
const ESTIMATE_MARGIN: f64 = 1024.0;
/// Other inputs may give larger values than the samples do.
const SAMPLE_MARGIN: f64 = 4.0;

#[derive(Clone, Debug)]
pub struct Policy {
    /// Float16 or bfloat16.
    pub dtype: DType,
    /// Nodes that a user keeps in float32.
    pub pinned: HashSet<String>,
    pub samples: Samples,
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

/// The largest finite values that calibration saw, by name.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Samples {
    pub inputs: HashMap<String, f32>,
    pub nodes: HashMap<String, f32>,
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
        let (pinned, samples) = Default::default();
        Self { dtype, pinned, samples, model_inputs: None, narrows_ports: false }
    }

    /// The largest finite number of the 16-bit type.
    pub fn largest(&self) -> f32 {
        if self.dtype == DType::Float16 { 65504.0 } else { f32::from_bits(0x7f7f_0000) }
    }

    fn measured(&self, node: &str) -> Option<f64> {
        self.samples.nodes.get(node).copied().map(f64::from)
    }

    fn input_bound(&self, name: &str) -> Option<f64> {
        let sampled =
            self.samples.inputs.get(name).map(|&largest| f64::from(largest) * SAMPLE_MARGIN);
        let assumed = self
            .model_inputs
            .as_ref()
            .is_none_or(|names| names.contains(name))
            .then_some(INPUT_BOUND);
        assumed.into_iter().chain(sampled).reduce(f64::max)
    }

    /// For each tensor, by its index, the absolute value that no element exceeds while the inputs
    /// stay within their assumed size.
    pub fn bounds(&self, network: &Network) -> Vec<f64> {
        bounds::sizes(network, &|name| self.input_bound(name)).bounds()
    }
}
