//! The kernels on tensors that span several pieces, blocks and threads, which the converters' tests are
//! too small for.

mod kernels;
mod packing;

use fastrand::Rng;
use trtforge_layers::LayerKind;
use trtforge_tensor::{DType, Tensor};

/// Small whole numbers, whose sums are exact in any order.
fn whole(rng: &mut Rng, dtype: DType, shape: &[usize]) -> Tensor {
    let values = (0..shape.iter().product()).map(|_: usize| f32::from(rng.i8(-4..=4)));
    Tensor::from_f32(dtype, shape, values.collect())
}

fn fractions(rng: &mut Rng, dtype: DType, shape: &[usize]) -> Tensor {
    let values = (0..shape.iter().product()).map(|_: usize| rng.f32() - 0.5);
    Tensor::from_f32(dtype, shape, values.collect())
}

fn computed(kind: &LayerKind, inputs: &[&Tensor]) -> Tensor {
    crate::evaluate(kind, &inputs.iter().copied().map(Some).collect::<Vec<_>>()).unwrap().remove(0)
}
