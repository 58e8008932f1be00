//! Decides on which side each node runs.

use trtforge_graph::{Model, ValueId};

use super::Departure;
use super::levels::{Side, levels};
use super::survey::Survey;
use super::wiring::Wiring;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Role {
    /// Its results are constants, or only their shapes are needed.
    Folded,
    /// It computes with shapes. An engine cannot take a shape as data, so each reader repeats it.
    Repeated,
    TensorRt,
    OnnxRuntime(Departure),
}

pub(crate) struct Placement<'p> {
    pub model: &'p Model,
    pub survey: &'p Survey,
    pub wiring: Wiring,
    pub roles: Vec<Role>,
}

impl<'p> Placement<'p> {
    /// `departures` are the nodes that cannot be on TensorRT for reasons of their own.
    pub fn new(model: &'p Model, survey: &'p Survey, departures: Vec<(usize, Departure)>) -> Self {
        let (mut wiring, mut roles) =
            (Wiring::of(model), vec![Role::TensorRt; model.graph.nodes.len()]);
        departures
            .iter()
            .for_each(|(node, departure)| roles[*node] = Role::OnnxRuntime(departure.clone()));
        for (index, node) in model.graph.nodes.iter().enumerate() {
            if roles[index] != Role::TensorRt
                || node.writes().any(|id| wiring.outputs.contains(&id))
            {
                continue;
            }
            let constant = |id| Some((id, survey.constant(id)?.clone()));
            wiring.constants.extend(node.writes().filter_map(constant));
            let is_shape =
                |id| survey.value(id).is_some_and(|value| value.known_elements().is_some());
            if node.writes().all(|id| wiring.constants.contains_key(&id)) {
                roles[index] = Role::Folded;
            } else if node.writes().all(is_shape)
                && wiring.reads[index].iter().all(|&id| survey.obstacle(id).is_none())
            {
                roles[index] = Role::Repeated;
            }
        }
        for (index, node) in model.graph.nodes.iter().enumerate().rev() {
            let is_needed = |id: ValueId| {
                wiring.outputs.contains(&id)
                    || wiring.readers[id.index()]
                        .iter()
                        .any(|&reader| roles[reader] != Role::Folded)
            };
            if !node.writes().any(is_needed) {
                roles[index] = Role::Folded;
            }
        }
        let mut placement = Self { model, survey, wiring, roles };
        // An output needs bounds only if a part of the model runs elsewhere.
        let is_tensor = |id: &ValueId| survey.value(*id).is_some_and(|value| value.is_tensor());
        let outputs =
            model.graph.outputs.iter().filter(|id| !(departures.is_empty() && is_tensor(id)));
        let ports = model.graph.inputs.iter().chain(outputs).copied();
        let touched = departures.iter().flat_map(|(node, _)| placement.touched(*node));
        placement.move_out_tied(ports.chain(touched).collect());
        placement
    }

    /// The values that a node reads and writes, unless it is folded.
    fn touched(&self, node: usize) -> Vec<ValueId> {
        let is_live = self.roles[node] != Role::Folded;
        self.wiring.reads[node]
            .iter()
            .copied()
            .chain(self.model.graph.nodes[node].writes())
            .filter(|_| is_live)
            .collect()
    }

    pub fn is_outside(&self, node: usize) -> bool {
        matches!(self.roles[node], Role::OnnxRuntime(_))
    }

    pub fn move_out(&mut self, nodes: impl IntoIterator<Item = (usize, Departure)>) {
        let mut touched = Vec::new();
        for (node, departure) in nodes {
            touched.extend(self.touched(node));
            self.roles[node] = Role::OnnxRuntime(departure);
        }
        self.move_out_tied(touched);
    }

    /// Moves the producer and the consumers of each of these values that cannot be an engine's input
    /// or output to ONNX Runtime, and so on from those nodes. Returns true if any node moved.
    pub fn move_out_tied(&mut self, mut crossing: Vec<ValueId>) -> bool {
        let (mut is_done, mut has_moved) = (vec![false; self.model.values.len()], false);
        while let Some(id) = crossing.pop() {
            if is_done[id.index()] || self.wiring.constants.contains_key(&id) {
                continue;
            }
            let Some(obstacle) = self.survey.obstacle(id) else { continue };
            let is_from_engine = self.wiring.producer[id.index()]
                .is_some_and(|node| self.roles[node] == Role::TensorRt);
            if is_from_engine && self.survey.can_be_output(id) {
                continue;
            }
            is_done[id.index()] = true;
            for &node in
                self.wiring.producer[id.index()].iter().chain(&self.wiring.readers[id.index()])
            {
                if matches!(self.roles[node], Role::TensorRt | Role::Repeated) {
                    self.roles[node] = Role::OnnxRuntime(obstacle.clone());
                    crossing.extend(self.touched(node));
                    has_moved = true;
                }
            }
        }
        has_moved
    }

    pub fn producers(&self, node: usize) -> Vec<usize> {
        let computed =
            self.wiring.reads[node].iter().filter(|id| !self.wiring.constants.contains_key(id));
        computed.filter_map(|id| self.wiring.producer[id.index()]).collect()
    }

    pub fn levels(&self) -> Vec<usize> {
        let side = |role: &Role| match role {
            Role::TensorRt => Side::TensorRt,
            Role::OnnxRuntime(_) => Side::OnnxRuntime,
            Role::Folded | Role::Repeated => Side::Either,
        };
        let producers: Vec<_> = (0..self.roles.len()).map(|node| self.producers(node)).collect();
        levels(&self.roles.iter().map(side).collect::<Vec<_>>(), &producers)
    }
}
