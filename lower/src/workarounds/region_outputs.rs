//! The builder fails ("No nesting relationship") if a loop's body directly reads the output of an
//! earlier loop or conditional.

use trtforge_layers::{Layer, LayerKind, Network};

/// Puts an Identity layer after each such output. TensorRT removes it once it has the nesting.
pub(super) fn separate_from_their_readers(network: &mut Network) {
    if network.boundaries().len() < 2 {
        return;
    }
    let mut is_read = vec![false; network.tensors.len()];
    let reads = network.layers.iter().flat_map(|layer| layer.inputs.iter().flatten());
    reads.for_each(|id| is_read[id.index()] = true);
    for layer in std::mem::take(&mut network.layers) {
        match (&layer.kind, &layer.outputs[..]) {
            (LayerKind::LoopOutput { .. } | LayerKind::ConditionalOutput(_), &[output])
                if is_read[output.index()] =>
            {
                let inner = network.add_tensor(network[output].clone());
                network.layers.push(Layer { outputs: vec![inner], ..layer.clone() });
                let (kind, inputs) = (LayerKind::Identity, vec![Some(inner)]);
                network.layers.push(Layer { kind, inputs, ..layer });
            }
            _ => network.layers.push(layer),
        }
    }
}
