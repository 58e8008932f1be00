//! Writes layer networks as standard ONNX, for a TensorRT that trtforge cannot load.

mod assemble;
mod conditionals;
mod facts;
mod guard;
mod layers;
mod loops;
mod opsets;
mod writer;

pub use assemble::assemble;
use trtforge_graph::{Model, OpKind};
use trtforge_layers::Network;
use trtforge_tensor::Bounds;

/// A model in which one node stands for each network.
pub struct Outer<'o> {
    pub model: &'o Model,
    /// The operator of those nodes.
    pub placeholder: OpKind,
    /// In the order of those nodes.
    pub parts: Vec<Part<'o>>,
    /// Whether the one network's inputs and outputs are the file's, in its own types.
    pub is_whole: bool,
    /// Whether any other node computes, so that the model keeps its own opset and IR version.
    pub has_own_nodes: bool,
}

pub struct Part<'p> {
    pub network: &'p Network,
    /// One for each of the network's inputs.
    pub inputs: Vec<Limits>,
}

/// What conversion took for granted of one input. The exported model checks it.
pub struct Limits {
    /// For each axis, its name if it is dynamic, and its range unless it may have any size.
    pub dims: Vec<(String, Option<Bounds>)>,
    /// The range of each element, for an input that decides shapes.
    pub values: Vec<Bounds>,
}
