//! Rules after which TensorRT's builder makes fewer kernels, or kernels that move fewer bytes. Only padding
//! adds arithmetic to a matmul. They follow the choice of types, which thus judges the model's own tensors.
//!
//! What the builder makes of each form was read from the log of TensorRT-RTX 1.7.

mod attention;
mod blocks;
mod broadcasts;
mod heads;
mod matrix;
mod padding;
mod projections;
mod quantized_weights;
mod reductions;
mod rotations;
mod rows;
mod scales;
mod unbiased;

pub(crate) use heads::Heads;
pub(crate) use scales::into_convolution;
use trtforge_layers::Network;

use crate::Options;
use crate::rewrite::prelude::*;
use crate::state::multiply_shared_heads;

/// The plainest lowering has only the rule without which TensorRT's builder fails.
pub(crate) fn rules(network: &Network, options: &Options) -> Vec<Rule<'static>> {
    let has_caches = network.state.context.is_some();
    let for_speed = [
        blocks::concatenate(),
        broadcasts::delay(),
        attention::mask_as_logarithm(),
        scales::join_biases(),
        into_convolution(false),
        scales::into_quantized_kernel(),
        scales::into_matmul(),
        unbiased::biases_from_normalization(),
        projections::take_columns_first(),
        projections::merge(has_caches),
        padding::single_channel(),
        padding::heads(),
        padding::odd_columns(),
        reductions::normalize_images(),
        reductions::along_last_axis(),
        reductions::squares_of_pixels(),
        reductions::matrix_by_vector(),
        rows::flatten(),
    ];
    let for_caches = |rules: Vec<Rule<'static>>| rules.into_iter().filter(|_| has_caches);
    let for_speed =
        for_caches(vec![multiply_shared_heads(), quantized_weights::untranspose_int4()])
            .chain(for_speed)
            .chain(for_caches(vec![rotations::join(), quantized_weights::second_row_for_int8()]))
            .filter(|_| !options.is_plain);
    [attention::in_pieces(network, options)].into_iter().chain(for_speed).collect()
}

fn is_16_bit(dtype: DType) -> bool {
    matches!(dtype, DType::Float16 | DType::BFloat16)
}

/// Whether a constant differs only along its last axis.
pub(crate) fn is_row(tensor: &Tensor) -> bool {
    tensor.shape().last() == Some(&tensor.len())
}
