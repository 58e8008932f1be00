//! Rules after which TensorRT's builder makes fewer kernels, or kernels that move fewer bytes. None adds
//! arithmetic to a matmul. They follow the choice of types, which thus judges the model's own tensors.
//!
//! What the builder makes of each form was read from the log of TensorRT-RTX 1.7.

mod attention;
mod heads;
mod matrix;
mod projections;
mod scales;
mod unbiased;

pub(crate) use heads::Heads;
use trtforge_layers::Network;

use crate::Options;
use crate::rewrite::prelude::*;

/// The plainest lowering has only the rule without which TensorRT's builder fails.
pub(crate) fn rules(network: &Network, options: &Options) -> Vec<Rule<'static>> {
    let for_speed = [
        attention::mask_as_logarithm(),
        scales::join_biases(),
        scales::into_convolution(),
        scales::into_quantized_kernel(),
        scales::into_matmul(),
        unbiased::biases_from_normalization(),
        projections::merge(),
    ];
    let for_speed = for_speed.into_iter().filter(|_| !options.is_plain);
    [attention::in_pieces(network, options)].into_iter().chain(for_speed).collect()
}

/// Whether a constant differs only along its last axis.
pub(crate) fn is_row(tensor: &Tensor) -> bool {
    tensor.shape().last() == Some(&tensor.len())
}
