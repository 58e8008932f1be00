//! Rewrites after which TensorRT's builder makes fewer kernels, or kernels that move fewer bytes.
//! None adds arithmetic to a matmul. Each returns whether it changed the network.
//!
//! What the builder makes of each form was read from the log of TensorRT-RTX 1.7.

mod heads;
mod key_bias;
mod masks;
mod matrix;
mod projections;
mod scales;
mod unbiased;

pub(crate) use key_bias::drop_key_biases;
pub(crate) use masks::compact_masks;
pub(crate) use projections::merge_projections;
pub(crate) use scales::fold_scales;
