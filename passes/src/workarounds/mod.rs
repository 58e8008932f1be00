//! Rewrites that avoid faults of TensorRT's builder. None changes a result by more than
//! rounding, and each returns whether it changed the network.
//!
//! The faults were seen in TensorRT-RTX 1.7. TensorRT 11 is untested and gets the rewrites too. The
//! test cases are in `tests/generate/written/workarounds.txt`, and the random kinds
//! `products_with_shared_weights` and `scaled_convolution`.

mod convolution_constants;
mod layer_forms;
mod region_outputs;
mod shared_inputs;
mod shared_weights;

use trtforge_layers::{LayerKind, TensorId, UnaryOperation};

use crate::edit::Editor;
pub(crate) use convolution_constants::combine_convolution_constants;
pub(crate) use layer_forms::{widen_bfloat16_deconvolutions, write_elu_as_selu};
pub(crate) use region_outputs::{copy_repeated_branch_results, separate_region_outputs};
pub(crate) use shared_inputs::separate_shared_inputs;
pub(crate) use shared_weights::copy_shared_weights;

impl Editor<'_> {
    /// The same values, bit for bit, in a tensor that the builder neither takes for `x` nor folds
    /// constants across.
    fn opaque_copy(&mut self, x: TensorId) -> TensorId {
        (0..2).fold(x, |x, _| self.add(LayerKind::Unary(UnaryOperation::Neg), &[x]))
    }
}
