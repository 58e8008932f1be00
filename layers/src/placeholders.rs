//! A network without its weights, for an engine that takes them after it is built.

use std::collections::HashSet;

use trtforge_tensor::{DType, Tensor};

use crate::{Layer, LayerKind, Network, Origins, TensorId};

/// TensorRT's limit for a tensor that decides shapes.
const MOST_SHAPE_ELEMENTS: usize = 64;
/// The builder simplifies gathers by their indices' values. A larger int32 tensor is as a rule a table of packed codes.
const MOST_INDICES: usize = 1 << 16;

impl Network {
    /// The same network with placeholders, and the weight behind each, by the name that TensorRT knows.
    pub fn stripped(&self) -> (Self, Vec<(String, Tensor)>) {
        let (mut stripped, mut weights) = (self.clone(), Vec::new());
        let origins = Origins::of(self);
        let scales = self.layers.iter().filter(|layer| {
            use LayerKind::*;
            matches!(layer.kind, Dequantize { .. } | DynamicQuantize { .. } | Quantize { .. })
        });
        let scales: HashSet<_> = scales.filter_map(|layer| *layer.inputs.get(1)?).collect();
        let of_shapes = self.deciding_shapes(&origins);
        for (index, layer) in stripped.layers.iter_mut().enumerate() {
            let Some(result) = layer.outputs.first().filter(|id| !of_shapes.contains(id)) else {
                continue;
            };
            let has_first = match &layer.kind {
                LayerKind::Convolution(layer) | LayerKind::Deconvolution(layer) => {
                    layer.kernel.is_some()
                }
                LayerKind::Scale { scale, .. } => scale.is_some(),
                _ => true,
            };
            for (weight, slot) in
                layer.kind.weights_mut().into_iter().zip(usize::from(!has_first)..)
            {
                // A lone number is as a rule an operator's own, which the builder fuses by its value.
                let is_learned =
                    weight.len() > 1 || weight.is_variable() || scales.contains(result);
                let dtype = weight.dtype();
                let is_codes = matches!(dtype, DType::Int4 | DType::Int8)
                    || (dtype == DType::Int32 && weight.len() > MOST_INDICES);
                if is_learned && !weight.is_empty() && (dtype.is_float() || is_codes) {
                    let name = format!("#{index}.{slot}");
                    let placeholder = Tensor::placeholder(dtype, weight.shape());
                    weights.push((name, std::mem::replace(weight, placeholder)));
                }
            }
        }
        (stripped, weights)
    }

    /// The tensors that TensorRT computes shapes from, and so needs while it builds.
    fn deciding_shapes(&self, origins: &Origins) -> HashSet<TensorId> {
        let shape_inputs = |layer: &Layer| {
            use LayerKind::*;
            let places = match layer.kind {
                Assertion | Condition(_) | Fill(_) | Random(_) | TripLimit(..) => 0..1,
                LoopOutput { .. } | Resize(_) | Shuffle(_) | TopK { .. } => 1..2,
                Slice(_) => 1..4,
                _ => 0..0,
            };
            Vec::from_iter(places.filter_map(|at| *layer.inputs.get(at)?))
        };
        // What follows from a large tensor is known only when the engine runs.
        let mut of_data = HashSet::new();
        for layer in self.layers.iter().filter(|layer| layer.kind != LayerKind::Shape) {
            let is_small =
                |shape: Vec<usize>| shape.iter().product::<usize>() <= MOST_SHAPE_ELEMENTS;
            let is_data =
                |id| of_data.contains(&id) || !self[id].fixed_shape().is_some_and(is_small);
            if layer.kind.is_product() || layer.operands().any(is_data) {
                of_data.extend(layer.outputs.iter().copied());
            }
        }
        let mut pending = Vec::from_iter(self.layers.iter().flat_map(shape_inputs));
        let mut found = HashSet::new();
        while let Some(id) = pending.pop() {
            if !of_data.contains(&id) && found.insert(id) {
                let layer = origins.producer(id).filter(|layer| layer.kind != LayerKind::Shape);
                pending.extend(layer.into_iter().flat_map(Layer::operands));
            }
        }
        found
    }
}
