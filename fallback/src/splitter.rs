//! Turns a placement into segments that pay and that convert.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use trtforge_graph::{Graph, Model, Node, ValueId};
use trtforge_runtime::{self as runtime, StaticCost};

use crate::place::{Placement, Role};
use crate::{Cause, Departure, NodeReport, Place, Request, Result, SEGMENT_OPERATOR, Segment};

// Rough rates, which only have to tell a few elementwise nodes from a matrix product.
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
    pub request: &'s Request<'s>,
    pub owners: &'s HashMap<String, usize>,
    pub costs: &'s [StaticCost],
}

impl Splitter<'_> {
    /// Each round that fails moves a node out.
    pub fn settle(&mut self) -> Result<(Vec<Part>, Vec<Segment>)> {
        loop {
            let parts = self.parts();
            if !self.untie(&parts)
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

    /// What ONNX Runtime computes.
    fn rest(&self) -> Graph {
        self.slice(
            &(0..self.costs.len())
                .filter(|&node| self.placement.is_outside(node))
                .collect::<Vec<_>>(),
        )
    }

    fn parts(&self) -> Vec<Part> {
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

    fn untie(&mut self, parts: &[Part]) -> bool {
        self.placement.untie(parts.iter().flat_map(|part| &part.graph.inputs).copied().collect())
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
        let why_not = |part: &Part| match self.request.min_segment_size {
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
            Some((&part.members, Departure { cause: Cause::Unprofitable, reason: why_not(part)? }))
        });
        let leaving: Vec<_> = leaving
            .flat_map(|(members, why)| members.iter().map(move |&node| (node, why.clone())))
            .collect();
        let has_moved = !leaving.is_empty();
        self.placement.move_out(leaving);
        has_moved
    }

    /// `None` if a node converts within the whole model, but not within its segment.
    fn compile(&mut self, parts: &[Part]) -> Result<Option<Vec<Segment>>> {
        let (model, mut segments, mut leaving) = (self.placement.model, Vec::new(), Vec::new());
        for (number, part) in parts.iter().enumerate() {
            let profile = self.placement.survey.profile(model, &part.graph.inputs);
            match runtime::compile(
                &model.extract(part.graph.clone()),
                profile,
                self.request.options,
                self.request.registry,
            ) {
                Ok(compiled) => segments.push(Segment::new(number, compiled)),
                Err(runtime::Error::Refused(refused)) => {
                    let departure = |reason| Departure { cause: Cause::Refused, reason };
                    leaving.extend(
                        refused
                            .nodes
                            .iter()
                            .map(|own| (self.owners[&own.node], departure(own.reasons.join("; ")))),
                    );
                    for (&id, port) in part
                        .graph
                        .outputs
                        .iter()
                        .flat_map(|id| refused.ports.iter().map(move |port| (id, port)))
                    {
                        if let Some(reason) =
                            port.strip_prefix(&format!("output `{}`: ", model[id].name))
                        {
                            leaving.extend(
                                self.placement.wiring.producer[id.index()]
                                    .map(|node| (node, departure(reason.into()))),
                            );
                        }
                    }
                    if leaving.is_empty() {
                        return Err(runtime::Error::Refused(refused).into());
                    }
                }
                Err(error) => return Err(error.into()),
            }
        }
        let is_done = leaving.is_empty();
        self.placement.move_out(leaving);
        Ok(is_done.then_some(segments))
    }

    pub fn reports(&self, parts: &[Part]) -> Vec<NodeReport> {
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
                Role::Runtime(departure) => Place::Runtime(departure.clone()),
            },
            cost: self.costs[index],
            producers: self.placement.producers(index),
        };
        self.placement.model.graph.nodes.iter().enumerate().map(report).collect()
    }

    pub fn outer(&self, parts: &[Part], segments: &[Segment]) -> Model {
        let (model, levels, rest) = (self.placement.model, self.placement.levels(), self.rest());
        let own =
            rest.nodes.into_iter().map(|node| ((levels[self.owners[&node.name]], false), node));
        let stand_ins = parts.iter().zip(segments).map(|(part, segment)| {
            (
                (part.level, true),
                Node::new(
                    &segment.name,
                    SEGMENT_OPERATOR,
                    1,
                    &part.graph.inputs,
                    &part.graph.outputs,
                ),
            )
        });
        let mut nodes: Vec<_> = own.chain(stand_ins).collect();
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
