//! Tells what a quantized model's engine is not: fast, or for every GPU.

use std::collections::HashSet;

use trtforge_layers::{Architecture, LayerKind, Target};

use crate::{Compiled, Notice};

/// The operators that quantize an activation, or compute on one that is quantized.
const ON_ACTIVATIONS: [&str; 6] = [
    "ConvInteger",
    "DynamicQuantizeLinear",
    "MatMulInteger",
    "QLinearConv",
    "QLinearMatMul",
    "QuantizeLinear",
];

impl Compiled {
    pub(super) fn quantization_notices(&self, target: &Target) -> Vec<Notice> {
        let layers = || self.segments().iter().flat_map(|segment| &segment.network.layers);
        let is_arithmetic = |kind: &LayerKind| matches!(kind, LayerKind::ElementWise(_));
        let in_floats: HashSet<_> = layers()
            .filter(|layer| is_arithmetic(&layer.kind))
            .map(|layer| &*layer.source)
            .collect();
        let nodes = self.model.graph.nodes.iter().flat_map(|node| node.with_inner_nodes());
        let nodes = nodes.filter(|node| {
            in_floats.contains(&*node.name) && ON_ACTIVATIONS.contains(&&*node.kind.key())
        });
        let nodes: Vec<_> = nodes.map(|node| node.name.clone()).collect();

        // With no target named, TensorRT-RTX leaves out the GPUs that lack a type, and does not warn.
        let oldest =
            self.segments().iter().map(|segment| target.gpus_for(&segment.network)[0]).max();
        let is_chosen = target.gpus.as_ref().is_some_and(|gpus| !gpus.is_empty());
        let is_known = is_chosen || self.precision().quantization.is_some();
        let oldest = oldest.filter(|&gpu| !is_known && gpu > Architecture::Sm80);
        (!nodes.is_empty())
            .then_some(Notice::QuantizedInFloats(nodes))
            .into_iter()
            .chain(oldest.map(Notice::OldestGpu))
            .collect()
    }
}
