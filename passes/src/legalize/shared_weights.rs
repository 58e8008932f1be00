//! Gives each matmul and convolution its own copy of compressed weights.
//!
//! TensorRT-RTX 1.7 crashes when it merges matmuls that read one input, if other matmuls read the
//! same compressed constants. TensorRT stores equal constants once, so the copies cost nothing.

use rustc_hash::{FxHashMap, FxHashSet};
use trtforge_layers::TensorId;

use crate::rewrite::prelude::*;

pub(super) fn copy() -> Rule<'static> {
    let (pattern, mut taken) =
        (layer!(MatrixMultiply(..) | Convolution(_) | Deconvolution(_)), FxHashSet::default());
    rule("copy shared quantized weights", pattern, move |m, b| {
        let mut product = m.layer.clone();
        for input in product.inputs.iter_mut().flatten() {
            let layers = decompression(b, *input).unwrap_or_default();
            let is_shared =
                layers.iter().filter(|layer| !taken.insert(layer.outputs[0])).count() > 0;
            let mut copies = FxHashMap::default();
            for Layer { kind, inputs, outputs, .. } in layers.into_iter().filter(|_| is_shared) {
                let inputs = inputs.into_iter().map(|id| Some(copies[&id?])).collect();
                *input = *copies.entry(outputs[0]).or_insert(b.unshared(kind, inputs, outputs[0]));
            }
        }
        if product == m.layer { Ok(m.result.clone()) } else { b.like(&product, &[]) }
    })
}

/// The layers that compute a tensor, each after its inputs, if they dequantize constants.
fn decompression(b: &Builder, weights: TensorId) -> Option<Vec<Layer>> {
    let (mut layers, mut is_listed, mut pending) =
        (Vec::new(), FxHashSet::default(), vec![weights]);
    // An explicit stack, since recursion on a long chain could overflow the thread's.
    while let Some(&id) = pending.last() {
        let layer =
            b.network().layers[b.producer_index(id).filter(|_| b.is_from_shapes(id))?].clone();
        match layer.inputs.iter().flatten().find(|input| !is_listed.contains(*input)) {
            _ if layer.kind.is_product()
                || layer.kind == LayerKind::Shape
                || layer.outputs.len() > 1 =>
            {
                return None;
            }
            Some(&input) => pending.push(input),
            None => {
                is_listed.extend(pending.pop());
                layers.push(layer);
            }
        }
    }
    layers.iter().any(|layer| matches!(layer.kind, LayerKind::Dequantize { .. })).then_some(layers)
}
