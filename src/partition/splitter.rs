//! Turns a placement into segments that convert and that pay for their transfers.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use trtforge_formats::Direction;
use trtforge_graph::{Graph, Model, Node, ValueId};

use super::place::{Placement, Role};
use super::{Cause, Constraints, Departure, NodeReport, Place, SEGMENT_OPERATOR, segment_name};
use crate::reports::StaticCost;
use crate::{Error, Refused, Result, Segment};

// Rough rates, which only have to tell a few elementwise nodes from a matmul.
const CPU_FLOPS_PER_SECOND: f64 = 2e10;
const TRANSFER_BYTES_PER_SECOND: f64 = 1e10;
const LAUNCH_SECONDS: f64 = 3e-5;

/// A segment before it is compiled.
pub(crate) struct Part {
    level: usize,
    members: Vec<usize>,
    graph: Graph,
}

pub(crate) struct Splitter<'s> {
    pub placement: Placement<'s>,
    pub constraints: &'s Constraints<'s>,
    pub owners: &'s HashMap<String, usize>,
    pub costs: &'s [StaticCost],
}

impl Splitter<'_> {
    /// Moves nodes to ONNX Runtime until every segment converts and pays.
    pub fn segments(&mut self) -> Result<(Vec<Part>, Vec<Segment>)> {
        loop {
            let parts = self.parts();
            if !self.move_out_tied(&parts)
                && !self.drop_unprofitable(&parts)
                && let Some(segments) = self.compile(&parts)?
            {
                return Ok((parts, segments));
            }
        }
    }

    fn slice(&self, members: &[usize]) -> Graph {
        let Placement { model, wiring, roles, .. } = &self.placement;
        wiring.slice(model, members, |_, source| roles[source] == Role::Repeated)
    }

    /// The graph that ONNX Runtime computes.
    fn rest(&self) -> Graph {
        self.slice(
            &(0..self.costs.len())
                .filter(|&node| self.placement.is_outside(node))
                .collect::<Vec<_>>(),
        )
    }

    pub fn parts(&self) -> Vec<Part> {
        let (graph, mut by_level) = (&self.placement.model.graph, BTreeMap::<_, Vec<_>>::new());
        for (node, level) in self.placement.levels().into_iter().enumerate() {
            if self.placement.roles[node] == Role::TensorRt {
                by_level.entry(level).or_default().push(node);
            }
        }
        let part = |(level, members): (usize, Vec<usize>)| Part {
            level,
            graph: self.slice(&members),
            members,
        };
        let mut parts: Vec<Part> = by_level.into_iter().map(part).collect();
        let taken = parts.iter().flat_map(|part| &part.graph.inputs).chain(&graph.outputs).copied();
        let taken: HashSet<ValueId> = taken.chain(self.rest().inputs).collect();
        for part in &mut parts {
            part.graph.outputs = part
                .members
                .iter()
                .flat_map(|&node| graph.nodes[node].writes())
                .filter(|id| taken.contains(id))
                .collect();
        }
        parts
    }

    fn move_out_tied(&mut self, parts: &[Part]) -> bool {
        let inputs = || parts.iter().flat_map(|part| &part.graph.inputs).copied();
        if self.placement.move_out_tied(inputs().collect()) {
            return true;
        }
        // What is left are tensors that one engine can output, and another cannot take.
        let Placement { survey, wiring, roles, .. } = &self.placement;
        let mut leaving = Vec::new();
        for (part, id) in
            parts.iter().flat_map(|part| part.graph.inputs.iter().map(move |&id| (part, id)))
        {
            let Some(obstacle) = survey.obstacle(id) else { continue };
            let reads_here =
                |node: &&usize| roles[**node] == Role::Repeated || part.members.contains(node);
            leaving.extend(
                wiring.readers[id.index()]
                    .iter()
                    .filter(reads_here)
                    .map(|&node| (node, obstacle.clone())),
            );
        }
        let has_moved = !leaving.is_empty();
        self.placement.move_out(leaving);
        has_moved
    }

    fn drop_unprofitable(&mut self, parts: &[Part]) -> bool {
        if !(0..self.costs.len()).any(|node| self.placement.is_outside(node)) {
            return false;
        }
        let flops = |part: &Part| {
            part.members.iter().map(|&node| self.costs[node].flops as f64).sum::<f64>()
        };
        let heaviest =
            parts.iter().max_by(|a, b| flops(a).total_cmp(&flops(b))).map(|part| part.level);
        let why_not = |part: &Part| match self.constraints.fallback.min_segment_size {
            Some(size) => (part.members.len() < size)
                .then(|| format!("its segment would have fewer than {size} nodes")),
            None => {
                let bytes: f64 = part
                    .graph
                    .inputs
                    .iter()
                    .chain(&part.graph.outputs)
                    .map(|&id| self.placement.survey.bytes(id))
                    .sum();
                let pays = flops(part) / CPU_FLOPS_PER_SECOND
                    > LAUNCH_SECONDS + bytes / TRANSFER_BYTES_PER_SECOND;
                // The user asked for an engine, so the heaviest segment stays in any case.
                (!pays && Some(part.level) != heaviest)
                    .then(|| "its segment would compute too little to pay for its transfers".into())
            }
        };
        let leaving = parts.iter().filter_map(|part| {
            Some((&part.members, Departure::new(Cause::Unprofitable, why_not(part)?)))
        });
        let leaving: Vec<_> = leaving
            .flat_map(|(members, why)| members.iter().map(move |&node| (node, why.clone())))
            .collect();
        let has_moved = !leaving.is_empty();
        self.placement.move_out(leaving);
        has_moved
    }

    /// `None` if some nodes converted within the whole model and do not within their segment. They move out.
    fn compile(&mut self, parts: &[Part]) -> Result<Option<Vec<Segment>>> {
        let (model, mut segments, mut leaving) = (self.placement.model, Vec::new(), Vec::new());
        let Constraints { lowering, registry, .. } = *self.constraints;
        for (number, part) in parts.iter().enumerate() {
            let profile = self.placement.survey.profile(model, &part.graph.inputs);
            match Segment::convert(
                &model.extract(part.graph.clone()),
                profile.into(),
                lowering,
                registry,
                |_, _, _| {},
            ) {
                Ok(segment) => segments.push(with_retyped_ports_renamed(segment, number)),
                Err(Error::Refused(refused)) => {
                    leaving.extend(self.refused_nodes(part, &refused));
                    if leaving.is_empty() {
                        return Err(refused.into());
                    }
                }
                Err(error) => return Err(error),
            }
        }
        let is_done = leaving.is_empty();
        self.placement.move_out(leaving);
        Ok(is_done.then_some(segments))
    }

    /// The refused nodes of a segment, and the producers of its refused outputs.
    fn refused_nodes(&self, part: &Part, refused: &Refused) -> Vec<(usize, Departure)> {
        let Placement { model, wiring, .. } = &self.placement;
        let nodes = refused.nodes.iter().map(|refusal| {
            (
                self.owners[&refusal.node],
                Departure::refused(refusal.reasons.join("; "), &refusal.remedies),
            )
        });
        let outputs = refused.ports.iter().filter(|port| port.direction == Direction::Output);
        let producers = outputs.filter_map(|port| {
            let id = part.graph.outputs.iter().find(|&&id| model[id].name == port.name)?;
            Some((
                wiring.producer[id.index()]?,
                Departure::refused(port.reason.clone(), &port.remedies),
            ))
        });
        nodes.chain(producers).collect()
    }

    pub fn reports(&self, parts: &[Part], unknown_costs: &HashSet<&str>) -> Vec<NodeReport> {
        let numbered = parts
            .iter()
            .enumerate()
            .flat_map(|(number, part)| part.members.iter().map(move |&node| (node, number)));
        let segment_of: HashMap<usize, usize> = numbered.collect();
        let report = |(index, node): (usize, &Node)| NodeReport {
            name: node.name.clone(),
            kind: node.kind,
            place: match &self.placement.roles[index] {
                Role::Folded | Role::Repeated => Place::Resolved,
                Role::TensorRt => Place::Segment(segment_of[&index]),
                Role::OnnxRuntime(departure) => Place::OnnxRuntime(departure.clone()),
            },
            cost: self.costs[index],
            is_cost_known: !node
                .with_inner_nodes()
                .iter()
                .any(|inner| unknown_costs.contains(&*inner.name)),
            producers: self.placement.producers(index),
        };
        self.placement.model.graph.nodes.iter().enumerate().map(report).collect()
    }

    /// The model with one node in place of each segment.
    pub fn outer(&self, parts: &[Part]) -> Model {
        let (model, levels, rest) = (self.placement.model, self.placement.levels(), self.rest());
        let outside =
            rest.nodes.into_iter().map(|node| ((levels[self.owners[&node.name]], false), node));
        let stand_ins = parts.iter().enumerate().map(|(number, part)| {
            (
                (part.level, true),
                Node::new(
                    &segment_name(number),
                    SEGMENT_OPERATOR,
                    1,
                    &part.graph.inputs,
                    &part.graph.outputs,
                ),
            )
        });
        let mut nodes: Vec<_> = outside.chain(stand_ins).collect();
        nodes.sort_by_key(|(turn, _)| *turn);
        let constants: BTreeSet<ValueId> =
            rest.constants.iter().map(|(id, _)| id).chain(&model.graph.outputs).copied().collect();
        model.extract(Graph {
            inputs: model.graph.inputs.clone(),
            constants: constants
                .into_iter()
                .filter_map(|id| Some((id, self.placement.wiring.constants.get(&id)?.clone())))
                .collect(),
            nodes: nodes.into_iter().map(|(_, node)| node).collect(),
            outputs: model.graph.outputs.clone(),
        })
    }
}

/// In a saved model a Cast lies between such a port and the model's value, so it needs another name.
fn with_retyped_ports_renamed(mut segment: Segment, number: usize) -> Segment {
    let retyped: HashSet<String> =
        segment.retyped_ports().iter().map(|port| port.0.into()).collect();
    let ports = segment.network.inputs.iter_mut().chain(&mut segment.network.outputs);
    let inputs = segment.profiles.span.inputs.iter_mut().map(|input| &mut input.name);
    for name in
        ports.map(|port| &mut port.name).chain(inputs).filter(|name| retyped.contains(*name))
    {
        *name = format!("{name}~{}", segment_name(number));
    }
    segment
}
