//! A network in a form that can be serialized, for another process or for a hash.

use serde::{Deserialize, Serialize};
use trtforge_tensor::{Bounds, DType, Dim, Tensor};

use crate::{Assumptions, Layer, Network, Port, State, TensorType};

/// All that TensorRT is told of a network, apart from the bytes of its weights. It is no stored format.
#[derive(Serialize, Deserialize)]
pub struct Outline {
    tensors: Vec<(DType, Vec<OutlinedDim>)>,
    layers: Vec<Layer>,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    assumptions: Assumptions,
    state: State,
    /// The type and shape of each of [`Network::weights`].
    pub weights: Vec<(DType, Vec<usize>)>,
}

/// TensorRT computes dynamic dimensions itself, so an expression is reduced to its bounds.
#[derive(Serialize, Deserialize)]
enum OutlinedDim {
    Fixed(i64),
    Dynamic { name: Option<String>, min: i64, max: i64 },
}

impl Network {
    /// The weights of all layers, in order.
    pub fn weights(&self) -> impl Iterator<Item = &Tensor> {
        self.layers.iter().flat_map(|layer| layer.kind.weights())
    }

    pub fn outline(&self) -> Outline {
        let dim = |dim: &Dim| match dim.fixed() {
            Some(size) => OutlinedDim::Fixed(size),
            None => {
                let name = dim.as_symbol().and_then(|symbol| symbol.name()).map(String::from);
                OutlinedDim::Dynamic { name, min: dim.bounds().min, max: dim.bounds().max }
            }
        };
        let tensor = |ty: &TensorType| (ty.dtype, ty.shape.iter().map(dim).collect());
        Outline {
            tensors: self.tensors.iter().map(tensor).collect(),
            layers: self.layers.clone(),
            inputs: self.inputs.clone(),
            outputs: self.outputs.clone(),
            assumptions: self.assumptions.clone(),
            state: self.state.clone(),
            weights: self.weights().map(|tensor| (tensor.dtype(), tensor.shape().into())).collect(),
        }
    }
}

impl Outline {
    /// `weights` has a tensor for each of [`Outline::weights`].
    pub fn into_network(self, weights: Vec<Tensor>) -> Network {
        let Self { tensors, mut layers, inputs, outputs, assumptions, state, .. } = self;
        let places = layers.iter_mut().flat_map(|layer| layer.kind.weights_mut());
        places.zip(weights).for_each(|(place, tensor)| *place = tensor);
        let dim = |dim: OutlinedDim| match dim {
            OutlinedDim::Fixed(size) => size.into(),
            OutlinedDim::Dynamic { name, min, max } => {
                Dim::symbol(name.as_deref(), Bounds::new(min, max))
            }
        };
        let tensor = |(dtype, shape): (DType, Vec<OutlinedDim>)| TensorType {
            dtype,
            shape: shape.into_iter().map(dim).collect(),
        };
        Network {
            tensors: tensors.into_iter().map(tensor).collect(),
            layers,
            inputs,
            outputs,
            assumptions,
            state,
        }
    }
}

fn placeholder() -> Tensor {
    Tensor::vector(Vec::<f32>::new())
}

/// A layer's serialized form keeps only the place of a weight.
pub(crate) mod weight {
    use super::*;

    pub fn serialize<S: serde::Serializer>(_: &Tensor, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_unit()
    }

    pub fn deserialize<'d, D: serde::Deserializer<'d>>(from: D) -> Result<Tensor, D::Error> {
        <()>::deserialize(from).map(|()| placeholder())
    }
}

pub(crate) mod optional_weight {
    use super::*;

    pub fn serialize<S: serde::Serializer>(
        weight: &Option<Tensor>,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        to.serialize_bool(weight.is_some())
    }

    pub fn deserialize<'d, D: serde::Deserializer<'d>>(
        from: D,
    ) -> Result<Option<Tensor>, D::Error> {
        bool::deserialize(from).map(|is_present| is_present.then(placeholder))
    }
}
