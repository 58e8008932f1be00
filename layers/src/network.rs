use std::collections::HashMap;
use std::ops::Index;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use trtforge_tensor::{DType, Dim, Tensor};

use crate::{Assumptions, LayerKind, Region, State};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TensorId(u32);

impl TensorId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorType {
    pub dtype: DType,
    pub shape: Vec<Dim>,
}

impl TensorType {
    pub fn of(tensor: &Tensor) -> Self {
        Self {
            dtype: tensor.dtype(),
            shape: tensor.shape().iter().map(|&length| length.into()).collect(),
        }
    }

    /// The shape as numbers, if every dimension is fixed.
    pub fn fixed_shape(&self) -> Option<Vec<usize>> {
        self.shape.iter().map(|dim| usize::try_from(dim.fixed()?).ok()).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layer {
    pub kind: LayerKind,
    /// By TensorRT's input index, with `None` where an optional input is left out.
    pub inputs: Vec<Option<TensorId>>,
    pub outputs: Vec<TensorId>,
    /// The name of the model's node that this layer was made for.
    pub source: Arc<str>,
}

impl Layer {
    /// The tensors that it reads.
    pub fn operands(&self) -> impl Iterator<Item = TensorId> + Clone {
        self.inputs.iter().flatten().copied()
    }
}

/// An input or output of a network.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    pub name: String,
    pub tensor: TensorId,
}

/// Layers are in topological order, except that a recurrence reads its next value from a later
/// layer.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Network {
    pub tensors: Vec<TensorType>,
    pub layers: Vec<Layer>,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub assumptions: Assumptions,
    pub state: State,
}

/// Finds the layer that gives a tensor, in a network that does not change meanwhile.
pub struct Origins<'n> {
    layers: &'n [Layer],
    producers: Vec<Option<usize>>,
}

impl<'n> Origins<'n> {
    pub fn of(network: &'n Network) -> Self {
        Self { layers: &network.layers, producers: network.producers() }
    }

    /// `None` for an input of the network.
    pub fn producer(&self, id: TensorId) -> Option<&'n Layer> {
        Some(&self.layers[self.producers[id.index()]?])
    }

    pub fn constant(&self, id: TensorId) -> Option<&'n Tensor> {
        match &self.producer(id)?.kind {
            LayerKind::Constant(tensor) => Some(tensor),
            _ => None,
        }
    }
}

impl Network {
    pub fn add_tensor(&mut self, ty: TensorType) -> TensorId {
        self.tensors.push(ty);
        TensorId(u32::try_from(self.tensors.len() - 1).expect("memory runs out before ids do"))
    }

    /// For each tensor, the index of the layer that computes it.
    pub fn producers(&self) -> Vec<Option<usize>> {
        let mut producers = vec![None; self.tensors.len()];
        for (index, layer) in self.layers.iter().enumerate() {
            layer.outputs.iter().for_each(|output| producers[output.index()] = Some(index));
        }
        producers
    }

    /// For each region, the indices of its boundary layers.
    pub fn boundaries(&self) -> HashMap<Region, Vec<usize>> {
        let mut boundaries: HashMap<_, Vec<_>> = HashMap::new();
        for (index, layer) in self.layers.iter().enumerate() {
            if let Some(region) = layer.kind.region() {
                boundaries.entry(region).or_default().push(index);
            }
        }
        boundaries
    }

    /// Marks `seeds`, and what they are computed from by way of the inputs that `through` picks.
    pub fn upstream<'n>(
        &'n self,
        seeds: impl IntoIterator<Item = TensorId>,
        through: impl Fn(&'n Layer) -> Vec<TensorId>,
    ) -> Vec<bool> {
        let (producers, mut is_marked) = (self.producers(), vec![false; self.tensors.len()]);
        let mut pending = Vec::from_iter(seeds);
        while let Some(id) = pending.pop() {
            if !std::mem::replace(&mut is_marked[id.index()], true) {
                let layer = producers[id.index()].map(|index| &self.layers[index]);
                pending.extend(layer.into_iter().flat_map(&through));
            }
        }
        is_marked
    }

    /// Marks the results of the layers that `marks` picks. It is told whether a layer reads a marked tensor.
    pub fn downstream(&self, marks: impl Fn(&Layer, bool) -> bool) -> Vec<bool> {
        let mut is_marked = vec![false; self.tensors.len()];
        loop {
            let mut is_repeated = false;
            for layer in &self.layers {
                let reads_marked = layer.inputs.iter().flatten().any(|id| is_marked[id.index()]);
                if marks(layer, reads_marked) {
                    layer.outputs.iter().for_each(|id| is_marked[id.index()] = true);
                }
            }
            // A loop's next state comes after the layers that read the state.
            for layer in &self.layers {
                if let (LayerKind::Recurrence(_), &[_, Some(next)]) =
                    (&layer.kind, &layer.inputs[..])
                    && is_marked[next.index()]
                    && marks(layer, true)
                {
                    is_repeated |=
                        !std::mem::replace(&mut is_marked[layer.outputs[0].index()], true);
                }
            }
            if !is_repeated {
                return is_marked;
            }
        }
    }

    /// Removes the layers that no output or assertion needs. Tensors keep their ids.
    pub fn remove_dead_layers(&mut self) {
        let (producers, mut boundaries) = (self.producers(), self.boundaries());
        let mut live = vec![false; self.layers.len()];
        let mut pending: Vec<_> =
            self.outputs.iter().filter_map(|port| producers[port.tensor.index()]).collect();
        pending.extend(
            (0..live.len()).filter(|&index| self.layers[index].kind == LayerKind::Assertion),
        );
        while let Some(index) = pending.pop() {
            if std::mem::replace(&mut live[index], true) {
                continue;
            }
            let layer = &self.layers[index];
            pending
                .extend(layer.inputs.iter().flatten().filter_map(|input| producers[input.index()]));
            // Conditions and trip limits have no output, and live as long as their region does.
            let siblings = layer.kind.region().and_then(|region| boundaries.remove(&region));
            pending.extend(
                siblings
                    .into_iter()
                    .flatten()
                    .filter(|&other| self.layers[other].outputs.is_empty()),
            );
        }
        let mut live = live.into_iter();
        self.layers.retain(|_| live.next() == Some(true));
    }
}

impl Index<TensorId> for Network {
    type Output = TensorType;

    fn index(&self, id: TensorId) -> &TensorType {
        &self.tensors[id.index()]
    }
}
