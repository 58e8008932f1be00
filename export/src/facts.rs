//! What the writer must know of a network's tensors beforehand.

use std::collections::HashMap;

use trtforge_layers::ElementWiseOperation::{Div, FloorDiv, Max, Min, Prod, Sum};
use trtforge_layers::{Layer, LayerKind, Nesting, Network, Origins, Region, TensorId};
use trtforge_tensor::{Dim, Tensor};

pub(super) struct Facts<'n> {
    network: &'n Network,
    origins: Origins<'n>,
    boundaries: HashMap<Region, Vec<usize>>,
    nesting: Nesting,
    is_never_negative: Vec<bool>,
}

impl<'n> Facts<'n> {
    pub fn of(network: &'n Network) -> Self {
        let count = network.tensors.len();
        let mut facts = Self {
            network,
            origins: Origins::of(network),
            boundaries: network.boundaries(),
            nesting: Nesting::of(network),
            is_never_negative: vec![false; count],
        };
        for layer in &network.layers {
            let is_never_negative = facts.gives_no_negative(layer);
            layer
                .outputs
                .iter()
                .for_each(|id| facts.is_never_negative[id.index()] = is_never_negative);
        }
        facts
    }

    /// Follows arithmetic on shapes only, which is too small to overflow.
    fn gives_no_negative(&self, layer: &Layer) -> bool {
        let mut inputs = layer.inputs.iter().flatten().map(|&id| self.is_never_negative(id));
        match &layer.kind {
            LayerKind::Shape => true,
            LayerKind::Constant(tensor) => {
                tensor.dtype().is_integer()
                    && tensor.len() <= 8
                    && tensor.to_i64().iter().all(|number| (0..1 << 31).contains(number))
            }
            LayerKind::Gather { .. } | LayerKind::Shuffle(_) => inputs.next() == Some(true),
            LayerKind::Concatenation { .. }
            | LayerKind::ElementWise(Div | FloorDiv | Max | Min | Prod | Sum) => {
                inputs.all(|holds| holds)
            }
            _ => false,
        }
    }

    pub fn is_never_negative(&self, id: TensorId) -> bool {
        self.is_never_negative[id.index()]
    }

    pub fn has_regions(&self) -> bool {
        !self.boundaries.is_empty()
    }

    pub fn regions(&self, id: TensorId) -> &[Region] {
        self.nesting.regions(id)
    }

    pub fn boundary(&self, region: Region) -> impl Iterator<Item = &'n Layer> {
        let layers = &self.network.layers;
        self.boundaries[&region].iter().map(move |&index| &layers[index])
    }

    pub fn producer(&self, id: TensorId) -> Option<&'n Layer> {
        self.origins.producer(id)
    }

    pub fn constant(&self, id: TensorId) -> Option<&'n Tensor> {
        self.origins.constant(id)
    }

    /// The value of a tensor of one element, if that is a constant or another tensor's dimension.
    pub fn dimension(&self, id: TensorId) -> Option<Dim> {
        let (layer, number) =
            (self.producer(id)?, |id| self.constant(id)?.to_i64().first().copied());
        let of_shape = |id, axis: i64| {
            let measured =
                self.producer(id).filter(|layer| layer.kind == LayerKind::Shape)?.inputs[0]?;
            self.network[measured].shape.get(usize::try_from(axis).ok()?).cloned()
        };
        match layer.kind {
            LayerKind::Constant(_) => number(id).map(Dim::from),
            LayerKind::Shuffle(_) => self.dimension(layer.inputs[0]?),
            LayerKind::Shape => of_shape(id, 0),
            LayerKind::Gather { .. } => of_shape(layer.inputs[0]?, number(layer.inputs[1]?)?),
            _ => None,
        }
    }

    /// The elements of a vector of integers, as far as they are constants.
    pub fn elements(&self, id: TensorId) -> Vec<Option<i64>> {
        match self.producer(id).map(|layer| (&layer.kind, &layer.inputs)) {
            Some((LayerKind::Constant(tensor), _)) => {
                tensor.to_i64().iter().copied().map(Some).collect()
            }
            Some((LayerKind::Concatenation { .. }, parts)) => {
                parts.iter().flatten().flat_map(|&part| self.elements(part)).collect()
            }
            _ => vec![
                None;
                self.network[id]
                    .fixed_shape()
                    .expect("a shape has a fixed length")
                    .iter()
                    .product()
            ],
        }
    }
}
