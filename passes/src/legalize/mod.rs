//! Rules that give a network the forms that TensorRT's builder takes. None changes a result by more than
//! rounding.
//!
//! The faults were seen in TensorRT-RTX 1.7. TensorRT 11 is untested, and gets the rules that cost no
//! speed. The builds are tested by `tests/generate/written/workarounds.txt`, and by the random kinds
//! `products_with_shared_weights` and `scaled_convolution`.

mod layer_forms;
pub(crate) mod ports;
mod region_outputs;
mod shared_inputs;
mod shared_weights;

use trtforge_layers::{Network, Release};

use crate::Options;
use crate::rewrite::prelude::*;

pub(crate) fn rules(network: &Network, options: &Options) -> Vec<Rule<'static>> {
    let (regions, is_plain) = (network.boundaries().len(), options.is_plain);
    let avoids_rtx_faults = is_plain || options.target.release != Release::Enterprise11;
    let rules = [
        (true, crate::recognise::cancel_casts()),
        (true, layer_forms::sum_as_image()),
        (avoids_rtx_faults, layer_forms::widen_bfloat16_deconvolution()),
        (true, layer_forms::lengthen_scattered_axis()),
        (regions > 0, layer_forms::elu_as_selu()),
        (avoids_rtx_faults, shared_inputs::separate(is_plain)),
        (true, shared_weights::copy()),
        (regions > 0, region_outputs::copy_repeated_results()),
        (regions > 1, region_outputs::separate()),
    ];
    rules.into_iter().filter_map(|(applies, rule)| applies.then_some(rule)).collect()
}

/// The same values, bit for bit, in a tensor that the builder neither takes for `x` nor folds constants
/// across.
pub(crate) fn opaque_copy(b: &Builder, x: &Value) -> Result<Value> {
    b.neg(&b.neg(x)?)
}
