//! What avoids the faults of TensorRT-RTX 1.7's builder. None of it changes a result.
//!
//! Each item states its fault. Their cases are in `tests/generate/written/workarounds.txt`, and
//! that of `own_weights` is the random kind `products_with_shared_weights`. Two are applied where
//! their decisions are made: `tensorrt/src/definition.rs` names every dynamic input dimension, and
//! `precision/src/choose.rs` puts a softmax's guard against NaN into 16 bits.

mod attention;
mod conditions;
mod layer_choice;
mod mixed_attention;
mod nested_regions;
mod own_weights;
mod region_outputs;

use trtforge_layers::Network;

pub(crate) use attention::Fusion;
pub use layer_choice::fails_beside_regions;
pub use mixed_attention::unfuse_float32_attention;

/// Applies the workarounds that need the whole network, and removes its dead layers.
pub(crate) fn apply(network: &mut Network, fusions: &[Fusion]) {
    attention::unfuse_where_scores_are_read(network, fusions);
    network.remove_dead_layers();
    unfuse_float32_attention(network);
    own_weights::give_products_their_own_weights(network);
    region_outputs::give_each_its_own_tensor(network);
    region_outputs::separate_from_their_readers(network);
}
