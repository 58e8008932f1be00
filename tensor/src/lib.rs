//! Element types, shared tensor data and symbolic dimensions.

mod cast;
mod dim;
mod dtype;
mod minifloat;
mod recipe;
mod runs;
mod tensor;
mod threads;

pub use dim::{Atom, Bounds, Dim, Symbol, Term};
pub use dtype::{DType, Element};
pub use minifloat::Minifloat;
pub use recipe::Recipe;
pub use runs::{WHOLE_NUMBERS, vectorized};
pub use tensor::{Tensor, TensorError};
pub use threads::{in_pool, with_threads};

use std::fmt;

/// Prints a shape as `[1, batch, 768]`.
pub struct ShapeText<'a, T>(pub &'a [T]);

impl<T: fmt::Display> fmt::Display for ShapeText<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dims: Vec<String> = self.0.iter().map(T::to_string).collect();
        write!(f, "[{}]", dims.join(", "))
    }
}
