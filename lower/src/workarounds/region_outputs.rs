//! Identity layers around the outputs of loops and conditionals. TensorRT removes them again.

use rustc_hash::FxHashSet;
use trtforge_layers::{Layer, LayerKind, Network};

/// The builder loses a tensor's type ("myelinTypeNone") if it is several outputs of a branch.
pub(super) fn give_each_its_own_tensor(network: &mut Network) {
    let mut is_taken = FxHashSet::default();
    for mut layer in std::mem::take(&mut network.layers) {
        let is_output = matches!(layer.kind, LayerKind::ConditionalOutput(_));
        for input in layer.inputs.iter_mut().flatten().filter(|_| is_output) {
            if !is_taken.insert(*input) {
                let copy = network.add_tensor(network[*input].clone());
                let inputs = vec![Some(std::mem::replace(input, copy))];
                let (kind, source) = (LayerKind::Identity, layer.source.clone());
                network.layers.push(Layer { kind, inputs, outputs: vec![copy], source });
            }
        }
        network.layers.push(layer);
    }
}

/// The builder fails ("No nesting relationship") if a loop's body directly reads the output of an
/// earlier loop or conditional.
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
