//! A finished network, opened again so that rewrites emit layers as converters do.

use std::cell::{Ref, RefMut};

use trtforge_layers::{Layer, LayerKind, Network, TensorId};

use crate::emit::Emitter;
use crate::{Builder, Lowering, Result, Value};

#[doc(hidden)]
impl Builder {
    /// New layers come after all others. Whoever makes a layer read them must order the layers again.
    pub fn reopen(network: Network) -> Self {
        let builder = Self::unlimited();
        builder.emitter.replace(Emitter::holding(network));
        builder
    }

    /// For the layers of a finished network, which has kept to the limits of a conversion.
    pub fn unlimited() -> Self {
        let builder = Self::new(Lowering::default());
        builder.allow_for(usize::MAX, usize::MAX);
        builder
    }

    /// Folds or emits a layer of another network, on these operands.
    pub fn replay(&self, kind: LayerKind, inputs: &[Option<Value>]) -> Result<Vec<Value>> {
        self.apply(kind, &inputs.iter().map(Option::as_ref).collect::<Vec<_>>())
    }

    pub fn network(&self) -> Ref<'_, Network> {
        Ref::map(self.emitter.borrow(), |emitter| &emitter.network)
    }

    pub fn network_mut(&self) -> RefMut<'_, Network> {
        RefMut::map(self.emitter.borrow_mut(), |emitter| &mut emitter.network)
    }

    /// The index of the layer that computes a tensor.
    pub fn producer_index(&self, id: TensorId) -> Option<usize> {
        self.emitter.borrow().producer(id)
    }

    /// Makes the next layers stand for this one. They get its node's name, and read dynamic dimensions
    /// from what it reads, so they stay in its loop or branch.
    pub fn replacing(&self, index: usize) {
        self.emitter.borrow_mut().replacing(index);
    }

    /// Gives the layers that `emit` adds the node of the layer that computes `x`.
    pub fn beside<T>(&self, x: &Value, emit: impl FnOnce() -> T) -> T {
        let index = x.tensor_id().and_then(|id| self.producer_index(id));
        let node = index.map(|index| self.network().layers[index].source.clone());
        let (earlier, result) = (node.map(|node| self.set_source(node)), emit());
        earlier.map(|node| self.set_source(node));
        result
    }

    /// A tensor of the network, as a constant if it is one.
    pub fn value(&self, id: TensorId) -> Value {
        let emitter = self.emitter.borrow();
        match emitter.producer(id).map(|index| &emitter.network.layers[index].kind) {
            Some(LayerKind::Constant(tensor)) => tensor.clone().into(),
            _ => emitter.value(id),
        }
    }

    /// The network's tensor for a value.
    pub fn tensor(&self, value: &Value) -> Result<TensorId> {
        self.emitter.borrow_mut().tensor(value)
    }

    pub fn is_from_shapes(&self, id: TensorId) -> bool {
        self.emitter.borrow().is_from_shapes(id)
    }

    /// Folds or emits exactly this layer, on TensorRT's own types.
    pub fn emit(&self, kind: LayerKind, inputs: &[&Value]) -> Result<Value> {
        Ok(self.emit_outputs(kind, inputs)?.swap_remove(0))
    }

    pub fn emit_outputs(&self, kind: LayerKind, inputs: &[&Value]) -> Result<Vec<Value>> {
        self.apply(kind, &inputs.iter().copied().map(Some).collect::<Vec<_>>())
    }

    /// Emits a layer that has one result, with some inputs replaced. The result keeps its shape.
    pub fn like(&self, layer: &Layer, inputs: &[(usize, &Value)]) -> Result<Value> {
        let mut layer = layer.clone();
        for &(index, input) in inputs {
            layer.inputs.resize(layer.inputs.len().max(index + 1), None);
            layer.inputs[index] = Some(self.tensor(input)?);
        }
        let mut emitter = self.emitter.borrow_mut();
        let mut ty = emitter.network[layer.outputs[0]].clone();
        let constant = |id| emitter.constant(id);
        ty.dtype = emitter.network.infer_outputs(&layer, &constant)?[0].dtype;
        let source = std::mem::replace(&mut emitter.source, layer.source);
        let id = emitter.share(layer.kind, layer.inputs, vec![ty])[0];
        emitter.source = source;
        Ok(emitter.value(id))
    }

    /// Emits a layer that nothing shares, whose result has the type of `like`.
    pub fn unshared(
        &self,
        kind: LayerKind,
        inputs: Vec<Option<TensorId>>,
        like: TensorId,
    ) -> TensorId {
        let mut emitter = self.emitter.borrow_mut();
        let ty = emitter.network[like].clone();
        emitter.append(kind, inputs, vec![ty])[0]
    }
}
