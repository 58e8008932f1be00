//! What a run must check, so that a broken assumption is an error and no wrong result.

use trtforge_layers::{Assumptions, Layer, LayerKind, Network, Port, UnaryOperation};
use trtforge_tensor::DType;

use super::TypePlan;
use super::bounds::is_bounded;
use super::choose::Choice;
use super::scaling::Evidence;

impl TypePlan {
    pub(crate) fn assumptions(&self, network: &Network) -> Assumptions {
        let resting_on = |least: Evidence| {
            let layers = network.layers.iter().zip(&self.choices);
            layers.filter(move |(_, choice)| matches!(choice, Choice::Narrow(_, evidence) if *evidence >= least))
        };
        // An attention's mask may hold anything.
        let sized_by_inputs = |layer: &Layer| {
            let count =
                if matches!(layer.kind, LayerKind::Attention { .. }) { 3 } else { usize::MAX };
            layer
                .operands()
                .take(count)
                .filter(|&id| self.sizes[id].depth.is_some())
                .collect::<Vec<_>>()
        };
        let seeds = resting_on(Evidence::InputSize).flat_map(|(layer, _)| sized_by_inputs(layer));
        let is_assumed = network.upstream(seeds, sized_by_inputs);
        // State never reaches the host, which checks these.
        let is_seen = |port: &&Port| !network.state.hides(&port.name);
        let inputs = network.inputs.iter().filter(is_seen).filter_map(|port| {
            let (mut range, _) = self.policy.input_range(&port.name, network[port.tensor].dtype)?;
            let is_assumed =
                is_assumed[port.tensor.index()] && !self.sizes[port.tensor].is_unbounded;
            range.least_peak *= f64::from(is_assumed);
            (is_assumed || self.policy.input_ranges.contains_key(&port.name))
                .then(|| (port.name.clone(), range))
        });

        let is_unproven = resting_on(Evidence::Estimate).next().is_some()
            || !self.unbounded_outputs(network).is_empty();
        let may_be_infinite = network.downstream(|layer, follows| match layer.kind {
            LayerKind::Constant(_) => self.sizes[layer.outputs[0]].bound == f64::INFINITY,
            LayerKind::Unary(UnaryOperation::Log) => {
                self.sizes[layer.outputs[0]].bound == f64::INFINITY
            }
            LayerKind::Attention { .. } => false,
            ref kind => follows && !is_bounded(kind),
        });
        let finite = network.outputs.iter().filter(is_seen).filter(|port| {
            is_unproven
                && network[port.tensor].dtype.is_float()
                && !may_be_infinite[port.tensor.index()]
        });
        Assumptions {
            inputs: inputs.collect(),
            finite_outputs: finite.map(|port| port.name.clone()).collect(),
        }
    }

    /// The float16 outputs that no bound keeps in range.
    pub(super) fn unbounded_outputs(&self, network: &Network) -> Vec<String> {
        let largest = f64::from(self.policy.largest());
        let outputs = network.outputs.iter().filter(|port| {
            self.policy.narrows_ports
                && self.policy.dtype == DType::Float16
                && network[port.tensor].dtype == DType::Float32
                && self.sizes[port.tensor].bound > largest
        });
        outputs.map(|port| port.name.clone()).collect()
    }
}
