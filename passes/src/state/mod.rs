//! Makes one step of a decoder: each cache that grows becomes a buffer that is updated in place.

mod attention;
mod last_position;
mod replay;
mod sampler;
mod storage;

pub(crate) use attention::{is_cache, multiply_shared_heads};
pub use sampler::{MOST_CANDIDATES, add_sampler, sampling};
pub(crate) use storage::store_as_read;
use trtforge_layers::Network;
use trtforge_tensor::Dim;

use crate::PassError;
use crate::rewrite::Graph;
use crate::rewrite::prelude::Rule;

/// The lengths of a recognised decoder. Its masks have the dimension `past + tokens`.
pub struct Lengths {
    /// Of the caches that grow.
    pub past: Dim,
    pub tokens: Dim,
    pub capacity: usize,
}

/// `caches` are the inputs that hold one. A text decoder gets logits for its last position only.
pub fn keep_caches(
    network: &Network,
    caches: &[&str],
    lengths: &Lengths,
) -> Result<Network, PassError> {
    let mut step = replay::with_buffers(network, caches, lengths).map_err(PassError::State)?;
    crate::verify(&step, "state")?;
    Graph::rewrite(&mut step, "state", rules(lengths.capacity))?;
    Ok(step)
}

pub(crate) fn rules(capacity: usize) -> Vec<Rule<'static>> {
    vec![attention::read_shared_heads(), multiply_shared_heads(), attention::drop_guard(capacity)]
}
