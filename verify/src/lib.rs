//! Compares a converted model's results with ONNX Runtime's, and finds where they part.

mod compare;
mod inputs;
mod locate;

pub use compare::{Difference, Tolerance};
pub use inputs::generate_inputs;
pub use locate::{Divergence, Repro, locate};
