//! Changes the layers' types, with one cast for each tensor that is read in the other type.

use std::collections::HashMap;
use std::sync::Arc;

use trtforge_layers::{ElementWiseOperation, Layer, LayerKind, Network, TensorId, TensorType};
use trtforge_tensor::{DType, Tensor};

use crate::Policy;
use crate::choose::Choice;

struct Rewriter<'n> {
    network: &'n mut Network,
    policy: &'n Policy,
    /// Which tensors were float32 to begin with.
    was_float32: Vec<bool>,
    constants: HashMap<TensorId, Tensor>,
    /// Each tensor's copy in the other type.
    casts: HashMap<TensorId, TensorId>,
    masks: HashMap<TensorId, TensorId>,
}

pub(crate) fn rewrite(network: &mut Network, choices: &[Choice], policy: &Policy) {
    let (layers, mut outputs) =
        (std::mem::take(&mut network.layers), std::mem::take(&mut network.outputs));
    let was_float32: Vec<_> = network.tensors.iter().map(|ty| ty.dtype == DType::Float32).collect();
    let port_type = if policy.narrows_ports { policy.dtype } else { DType::Float32 };
    for port in network.inputs.iter().filter(|port| was_float32[port.tensor.index()]) {
        network.tensors[port.tensor.index()].dtype = port_type;
    }
    let mut rewriter = Rewriter {
        network,
        policy,
        was_float32,
        constants: HashMap::new(),
        casts: HashMap::new(),
        masks: HashMap::new(),
    };
    let mut recurrences = Vec::new();
    for (layer, &choice) in layers.into_iter().zip(choices) {
        let is_recurrence = matches!(layer.kind, LayerKind::Recurrence(_));
        rewriter.add(layer, choice);
        recurrences.extend(is_recurrence.then(|| rewriter.network.layers.len() - 1));
    }
    // A recurrence's next value is computed after it, so its type is known only now.
    for index in recurrences {
        let Layer { inputs, source, .. } = rewriter.network.layers[index].clone();
        rewriter.network.layers[index].inputs = inputs
            .iter()
            .map(|id| id.map(|id| rewriter.in_type(id, DType::Float32, &source)))
            .collect();
    }
    for port in &mut outputs {
        port.tensor = rewriter.in_type(port.tensor, port_type, &port.name.as_str().into());
    }
    network.outputs = outputs;
    network.remove_dead_layers();
}

impl Rewriter<'_> {
    fn add(&mut self, mut layer: Layer, choice: Choice) {
        let dtype = if choice == Choice::Narrow { self.policy.dtype } else { DType::Float32 };
        if let (LayerKind::Attention(_), Choice::Narrow, Some(Some(mask))) =
            (&layer.kind, choice, layer.inputs.get_mut(3))
        {
            *mask = self.clamped(*mask, &layer.source);
        }
        for id in layer.inputs.iter_mut().flatten() {
            let takes_either = layer.kind == LayerKind::Shape;
            *id = if takes_either { *id } else { self.in_type(*id, dtype, &layer.source) };
        }
        if let LayerKind::Constant(tensor) = &layer.kind {
            self.constants.insert(layer.outputs[0], tensor.clone());
        }
        if choice == Choice::Narrow {
            let weights = match &mut layer.kind {
                LayerKind::Convolution(own) | LayerKind::Deconvolution(own) => {
                    vec![&mut own.kernel, &mut own.bias]
                }
                LayerKind::Scale { scale, shift, .. } => vec![scale, shift],
                _ => Vec::new(),
            };
            weights.into_iter().flatten().for_each(|tensor| *tensor = tensor.cast(dtype));
            for id in layer.outputs.iter().filter(|id| self.was_float32[id.index()]) {
                self.network.tensors[id.index()].dtype = dtype;
            }
        }
        self.network.layers.push(layer);
    }

    fn emit(
        &mut self,
        kind: LayerKind,
        inputs: &[TensorId],
        ty: TensorType,
        source: &Arc<str>,
    ) -> TensorId {
        self.was_float32.push(true);
        let output = self.network.add_tensor(ty);
        let inputs = inputs.iter().copied().map(Some).collect();
        self.network.layers.push(Layer {
            kind,
            inputs,
            outputs: vec![output],
            source: source.clone(),
        });
        output
    }

    fn in_type(&mut self, id: TensorId, dtype: DType, source: &Arc<str>) -> TensorId {
        if !self.was_float32[id.index()] || self.network[id].dtype == dtype {
            return id;
        }
        if let Some(&cast) = self.casts.get(&id) {
            return cast;
        }
        let ty = TensorType { dtype, ..self.network[id].clone() };
        let cast = match self.constants.get(&id) {
            Some(tensor) => self.emit(LayerKind::Constant(tensor.cast(dtype)), &[], ty, source),
            None => self.emit(LayerKind::Cast(dtype), &[id], ty, source),
        };
        *self.casts.entry(id).or_insert(cast)
    }

    /// A mask's huge numbers would become infinite, and a row of those gives NaN.
    fn clamped(&mut self, mask: TensorId, source: &Arc<str>) -> TensorId {
        let ty = self.network[mask].clone();
        if ty.dtype != DType::Float32 {
            return mask;
        }
        if let Some(&clamped) = self.masks.get(&mask) {
            return clamped;
        }
        let floor =
            Tensor::from_f32(DType::Float32, &vec![1; ty.shape.len()], vec![-self.policy.limit()]);
        let floor =
            self.emit(LayerKind::Constant(floor.clone()), &[], TensorType::of(&floor), source);
        let clamped = self.emit(
            LayerKind::ElementWise(ElementWiseOperation::Max),
            &[mask, floor],
            ty,
            source,
        );
        *self.masks.entry(mask).or_insert(clamped)
    }
}
