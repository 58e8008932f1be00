//! Turns the settings for 16 bits into a policy.

use std::collections::HashSet;

use trtforge_graph::{Model, Node, Selector};
use trtforge_layers::State;
use trtforge_passes::precision::Policy;

use super::Conversion;
use crate::Profiles;

impl Conversion<'_> {
    /// `None` unless the precision has 16 bits. Nothing has been measured for it.
    pub fn policy(&self, profiles: &Profiles) -> Option<Policy> {
        let settings = &self.compiler.settings;
        let (mut inputs, state) =
            (profiles.span.names(), super::state::carried::inputs(self.model));
        inputs.retain(|name| !state.contains(name));
        let mut input_ranges = settings.half.input_ranges.clone();
        input_ranges
            .extend(settings.context.map(|most| (State::LENGTH.into(), [0.0, most as f64])));
        Some(Policy {
            pinned: pinned_nodes(&settings.half.float32, self.model),
            narrows_ports: settings.half.inputs_and_outputs,
            input_ranges,
            widened: self.kept.iter().flat_map(|kept| kept.layout.widened.clone()).collect(),
            model_inputs: Some(inputs.into_iter().map(String::from).collect()),
            ..Policy::new(settings.precision.half_type()?)
        })
    }
}

pub(crate) fn pinned_nodes(selector: &Selector, model: &Model) -> HashSet<String> {
    if selector.is_empty() {
        return HashSet::new();
    }
    // Partitioning renames the nodes that share a name.
    let mut renamed = model.clone();
    renamed.make_names_unique();
    let nodes = model.graph.nodes.iter().chain(&renamed.graph.nodes);
    let pinned = nodes.flat_map(Node::with_inner_nodes).filter(|node| selector.matches(node));
    pinned.flat_map(Node::with_inner_nodes).map(|node| node.name.clone()).collect()
}
