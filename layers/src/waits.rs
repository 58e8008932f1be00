//! The places at which an engine's host thread waits for the GPU.

use std::sync::Arc;

use crate::{LayerKind, Network, Origins, TensorId};

/// The source node of each layer at which the host reads something that the GPU has computed.
#[derive(Debug, Default)]
pub struct Waits {
    /// One for each dimension that data decides and that is not padded.
    pub dimensions: Vec<Arc<str>>,
    /// One for each loop and conditional that is not fixed. TensorRT-RTX reads even what follows from shapes back from the GPU.
    pub conditions: Vec<Arc<str>>,
}

impl Network {
    /// `is_on_host` tells whether the input at an index decides shapes, and so is given on the host.
    pub fn waits(&self, is_on_host: impl Fn(usize) -> bool) -> Waits {
        let mut is_data = vec![false; self.tensors.len()];
        for (index, port) in self.inputs.iter().enumerate() {
            is_data[port.tensor.index()] = !is_on_host(index);
        }
        let (mut waits, origins) = (Waits::default(), Origins::of(self));
        for layer in &self.layers {
            let reads_data = |id: &TensorId| is_data[id.index()];
            match (&layer.kind, layer.inputs.first().copied().flatten()) {
                (LayerKind::Fill(_), Some(shape)) if reads_data(&shape) => {
                    waits.dimensions.push(layer.source.clone())
                }
                (LayerKind::Condition(_) | LayerKind::TripLimit(..), Some(control))
                    if origins.constant(control).is_none() =>
                {
                    waits.conditions.push(layer.source.clone())
                }
                _ => {}
            }
            let is_computed = match layer.kind {
                LayerKind::Shape => false,
                LayerKind::Random(_)
                | LayerKind::Recurrence(_)
                | LayerKind::ConditionalOutput(_) => true,
                _ => layer.inputs.iter().flatten().any(reads_data),
            };
            layer.outputs.iter().for_each(|id| is_data[id.index()] = is_computed);
        }
        waits
    }
}
