//! Rewrites a float32 network to compute in 16 bits, wherever that keeps its results.

mod choose;
mod rewrite;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use trtforge_layers::Network;
use trtforge_tensor::{DType, Tensor};

pub use choose::Reason;

#[derive(Clone, Debug)]
pub struct Policy {
    /// Float16 or bfloat16.
    pub dtype: DType,
    /// Nodes that a user keeps in float32.
    pub pinned: HashSet<String>,
    /// Nodes whose results left the range on sample inputs; see [`Policy::overflows`].
    pub overflowing: HashSet<String>,
    /// Whether float32 inputs and outputs get the 16-bit type too.
    pub narrows_ports: bool,
}

/// Other inputs may give larger values than the samples do.
const HEADROOM: f32 = 2.0;

fn largest_finite(tensor: &Tensor) -> f32 {
    // The bits of positive floats have their order, and integers compare faster.
    let sizes = tensor.to_f32();
    let bits = sizes.iter().map(|value| value.abs().to_bits());
    f32::from_bits(
        bits.map(|own| if own < f32::INFINITY.to_bits() { own } else { 0 }).max().unwrap_or(0),
    )
}

impl Policy {
    pub fn new(dtype: DType) -> Self {
        Self { dtype, pinned: HashSet::new(), overflowing: HashSet::new(), narrows_ports: false }
    }

    fn limit(&self) -> f32 {
        (if self.dtype == DType::Float16 { 65504.0 } else { f32::MAX }) / HEADROOM
    }

    pub fn overflows(&self, tensor: &Tensor) -> bool {
        tensor.dtype() == DType::Float32 && largest_finite(tensor) > self.limit()
    }

    /// Gives the nodes that stay in float32 for a reason of their own.
    pub fn apply(&self, network: &mut Network) -> BTreeMap<Reason, Vec<Arc<str>>> {
        let choices = choose::choose(network, self);
        let (mut kept, mut seen) = (BTreeMap::<_, Vec<_>>::new(), HashSet::new());
        for (layer, choice) in network.layers.iter().zip(&choices) {
            if let choose::Choice::Keep(reason) = *choice
                && seen.insert((reason, &layer.source))
            {
                kept.entry(reason).or_default().push(layer.source.clone());
            }
        }
        rewrite::rewrite(network, &choices, self);
        kept
    }
}
