//! Gives each matrix product and convolution its own copy of compressed weights.
//!
//! TensorRT-RTX 1.7 crashes when it merges products that read one input, if other products read the
//! same compressed constants. It stores equal constants once, so the copies cost nothing.

use std::collections::{HashMap, HashSet};

use trtforge_layers::{Layer, LayerKind, Network, TensorId};

/// The tensors that are computed from constants alone, each with its layer.
type Recipes = HashMap<TensorId, Layer>;

pub(crate) fn give_products_their_own_weights(network: &mut Network) {
    let (mut recipes, mut decompressed, mut taken) =
        (Recipes::new(), HashSet::new(), HashSet::new());
    for mut layer in std::mem::take(&mut network.layers) {
        if matches!(
            layer.kind,
            LayerKind::MatrixMultiply(..) | LayerKind::Convolution(_) | LayerKind::Deconvolution(_)
        ) {
            for input in layer.inputs.iter_mut().flatten() {
                if decompressed.contains(input) && !taken.insert(*input) {
                    *input = copy(network, &recipes, *input, &mut HashMap::new());
                }
            }
        } else if let [output] = layer.outputs[..]
            && layer.kind.region().is_none()
            && layer.inputs.iter().flatten().all(|input| recipes.contains_key(input))
        {
            if matches!(layer.kind, LayerKind::Dequantize { .. })
                || layer.inputs.iter().flatten().any(|input| decompressed.contains(input))
            {
                decompressed.insert(output);
            }
            recipes.insert(output, layer.clone());
        }
        network.layers.push(layer);
    }
}

fn copy(
    network: &mut Network,
    recipes: &Recipes,
    id: TensorId,
    copies: &mut HashMap<TensorId, TensorId>,
) -> TensorId {
    if let Some(&done) = copies.get(&id) {
        return done;
    }
    let mut layer = recipes[&id].clone();
    for input in layer.inputs.iter_mut().flatten() {
        *input = copy(network, recipes, *input, copies);
    }
    let output = network.add_tensor(network[id].clone());
    network.layers.push(Layer { outputs: vec![output], ..layer });
    copies.insert(id, output);
    output
}
