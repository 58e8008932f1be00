//! A model that is saved in one 16-bit type, and wanted in the other.

use trtforge_layers::{LayerKind, Network};
use trtforge_tensor::DType;

/// Makes every tensor of the type `from` float32, inputs and outputs too. Types are then chosen as for any
/// float32 model.
pub fn widen_other_type(network: &mut Network, from: DType) {
    let widen = |dtype: &mut DType| *dtype = if *dtype == from { DType::Float32 } else { *dtype };
    network.tensors.iter_mut().for_each(|ty| widen(&mut ty.dtype));
    for layer in &mut network.layers {
        for weights in layer.kind.weights_mut().into_iter().filter(|x| x.dtype() == from) {
            *weights = trtforge_eval::fold_cast(weights, DType::Float32);
        }
        if let LayerKind::Cast(to) | LayerKind::Dequantize { to, .. } | LayerKind::Fill(to) =
            &mut layer.kind
        {
            widen(to);
        }
    }
}
