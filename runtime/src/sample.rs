//! Inputs for when the user gives none.

use trtforge_tensor::{DType, Tensor};

/// Floats from -1 to 1, and ones for other types: a 1 is a valid token id, and masks nothing.
pub fn sample_tensor(dtype: DType, shape: &[usize], seed: u64) -> Tensor {
    let (mut rng, count) = (fastrand::Rng::with_seed(seed), shape.iter().product());
    let values = (0..count).map(|_| if dtype.is_float() { rng.f32() * 2.0 - 1.0 } else { 1.0 });
    Tensor::from_f32(dtype, shape, values.collect())
}
