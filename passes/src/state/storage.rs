//! Keeps each cache in the type and at the scale in which it is read, so that no step converts it.

use trtforge_layers::{Network, Origins, SampleMode, TensorId, TensorType};

use crate::rewrite::prelude::*;

/// A cast or a factor that is applied to a whole cache: its layer, which of its inputs the cache is, and the
/// tensors from the cache's update to that input.
struct Conversion {
    layer: usize,
    operand: usize,
    views: Vec<TensorId>,
}

fn conversion_of(network: &Network, update: &Layer) -> Option<Conversion> {
    let (mut views, origins) = (vec![update.outputs[0]], Origins::of(network));
    loop {
        let view = views[views.len() - 1];
        let reads = |(_, layer): &(usize, &Layer)| layer.operands().any(|id| id == view);
        let mut readers = network.layers.iter().enumerate().filter(reads);
        let (index, layer) = readers.next().filter(|_| readers.next().is_none())?;
        if network.outputs.iter().any(|port| port.tensor == layer.outputs[0]) {
            return None;
        }
        let operand = layer.inputs.iter().position(|&id| id == Some(view))?;
        let is_factor = |id: Option<TensorId>| {
            let number = id.and_then(|id| origins.constant(id)).filter(|tensor| tensor.len() == 1);
            number.is_some_and(|number| number.to_f32()[0].is_finite())
        };
        match &layer.kind {
            LayerKind::Shuffle(_) => views.push(layer.outputs[0]),
            LayerKind::Slice(slice) if slice.outside == SampleMode::StrictBounds => {
                views.push(layer.outputs[0])
            }
            LayerKind::Cast(DType::Float32 | DType::Float16 | DType::BFloat16) => {
                return Some(Conversion { layer: index, operand, views });
            }
            LayerKind::ElementWise(Prod)
                if network[view].shape.len() == 4 && is_factor(layer.inputs[1 - operand]) =>
            {
                return Some(Conversion { layer: index, operand, views });
            }
            _ => return None,
        }
    }
}

/// Moves such conversions to the new tokens. That changes the types of inputs and outputs, which no rule can.
pub(crate) fn store_as_read(network: &mut Network) {
    let mut at = 0;
    while let Some(update) = network.layers.get(at).cloned() {
        let found =
            (update.kind == LayerKind::KvCacheUpdate).then(|| conversion_of(network, &update));
        let (Some(Conversion { layer, operand, views }), &[Some(cache), Some(new), _]) =
            (found.flatten(), &update.inputs[..])
        else {
            at += 1;
            continue;
        };
        let mut conversion = network.layers.remove(layer);
        let (converted, dtype) = (conversion.outputs[0], network[conversion.outputs[0]].dtype);
        let reads = network.layers.iter_mut().flat_map(|layer| layer.inputs.iter_mut().flatten());
        reads.filter(|id| **id == converted).for_each(|id| *id = views[views.len() - 1]);
        views.iter().chain([&cache]).for_each(|id| network.tensors[id.index()].dtype = dtype);

        let stored = network.add_tensor(TensorType { dtype, ..network[new].clone() });
        (conversion.inputs[operand], conversion.outputs[0]) = (Some(new), stored);
        network.layers[at].inputs[1] = Some(stored);
        // A factor's constant may come after the update.
        let is_its_input =
            |layer: &mut Layer| conversion.operands().any(|id| layer.outputs.contains(&id));
        let mut moved: Vec<_> = network.layers.extract_if(at.., is_its_input).collect();
        moved.push(conversion);
        network.layers.splice(at..at, moved);
    }
}
