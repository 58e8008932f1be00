//! Finds the first node whose result differs, and the smallest model that shows it.

use std::collections::{HashMap, HashSet};

use trtforge_graph::{Graph, Model, Node, ValueId};
use trtforge_tensor::{DType, Tensor};

use super::judge::{Case, Judge};
use super::{Difference, Divergence};
use crate::onnx_runtime::{OrtModel, Purpose};
use crate::partition::value_bytes;
use crate::{Error, Profile, Profiles, Result};

/// Nodes are compared in rounds, since all their results together may not fit into memory. A round has
/// up to this many bytes of results, or as many as a few of the largest.
const ROUND_BYTES: f64 = 128e6;
const LARGEST_PER_ROUND: f64 = 4.0;
/// The sizes of some results are unknown, so a round also has only a share of the nodes.
const FEWEST_ROUNDS: usize = 16;
const NODES_PER_ROUND: usize = 200;
/// Integer tensors this small are shapes or axes, which a converter needs to know.
const LARGEST_SHAPE: usize = 16;

/// The model cut down to what these values need.
fn with_outputs(model: &Model, outputs: Vec<ValueId>) -> Model {
    let mut cut = model.clone();
    outputs.iter().for_each(|&id| cut[id].declared = None);
    cut.graph.outputs = outputs;
    cut.normalize().expect("the model is sorted already");
    cut
}

/// What ONNX Runtime computes for each of the values that is a tensor.
pub(crate) fn reference(
    model: &Model,
    values: Vec<ValueId>,
    inputs: &[Tensor],
) -> Result<Vec<(ValueId, Tensor)>> {
    if values.is_empty() {
        return Ok(Vec::new());
    }
    let results =
        OrtModel::of(&with_outputs(model, values.clone()), Purpose::Reference)?.run(inputs)?;
    Ok(values.into_iter().zip(results).filter_map(|(id, tensor)| Some((id, tensor?))).collect())
}

impl Judge<'_> {
    /// The nodes in order, in groups whose results fit into memory together.
    fn rounds<'c>(&self, case: &'c Case) -> Result<Vec<&'c [Node]>> {
        let (profile, mut nodes) =
            (Profile::fixed_at(&case.profiles.span, &case.inputs), &case.model.graph.nodes[..]);
        let bytes = value_bytes(&case.model, &profile, self.registry)?;
        let bytes_of = |node: &Node| node.writes().map(|id| bytes[id.index()]).sum::<f64>();
        let budget =
            nodes.iter().map(|node| bytes_of(node) * LARGEST_PER_ROUND).fold(ROUND_BYTES, f64::max);
        let (most_nodes, mut rounds) =
            (NODES_PER_ROUND.max(nodes.len().div_ceil(FEWEST_ROUNDS)), Vec::new());
        while !nodes.is_empty() {
            let totals = nodes.iter().take(most_nodes).scan(0.0, |total, node| {
                *total += bytes_of(node);
                Some(*total)
            });
            let count = totals.take_while(|&total| total <= budget).count().max(1);
            rounds.extend(nodes.split_off(..count));
        }
        Ok(rounds)
    }

    /// The first node whose result differs, and the smallest part found that ends in it and fails too.
    /// `None` if every node agrees once its result is an output, which keeps it from being fused.
    pub fn first_divergence(&mut self, whole: &Case) -> Result<Option<(Divergence, Option<Case>)>> {
        let mut tolerance = self.tolerance(&whole.model);
        // Accumulated rounding must not take the blame for a fault further on.
        let parts = tolerance.is_quantized.then(|| whole.cut_at_roundings()).transpose()?.flatten();
        if parts.is_some() {
            tolerance = tolerance.between_roundings(self.engine_type);
        }
        let case @ Case { model, profiles, inputs, .. } = parts.as_ref().unwrap_or(whole);
        for round in self.rounds(case)? {
            let mut expected =
                reference(model, round.iter().flat_map(Node::writes).collect(), inputs)?;
            let actual = self.run_for_values(model, profiles, inputs, &mut expected)?;
            for ((id, expected), actual) in expected.into_iter().zip(actual) {
                let difference = tolerance.compare(&actual, &expected);
                if difference.is_tolerated()
                    || (self.limit.is_none() && difference.residue().is_some())
                {
                    continue;
                }
                let node = round.iter().find(|node| node.writes().any(|written| written == id));
                let Node { name, kind, .. } = node.expect("it is of this round");
                let (profiles, inputs) = (profiles.clone(), inputs.clone());
                let head = Case {
                    model: with_outputs(model, vec![id]),
                    profiles,
                    inputs,
                    expected: vec![expected],
                };
                let divergence = Divergence {
                    node: name.clone(),
                    kind: *kind,
                    output: model[id].name.clone(),
                    difference,
                };
                return Ok(Some((divergence, self.shrink(head)?)));
            }
        }
        Ok(None)
    }

    /// Computes the values of `expected`, and drops those that an engine cannot output, such as float64
    /// ones. A fault in one of those shows in the next value that it can.
    fn run_for_values(
        &mut self,
        model: &Model,
        profiles: &Profiles,
        inputs: &[Tensor],
        expected: &mut Vec<(ValueId, Tensor)>,
    ) -> Result<Vec<Tensor>> {
        while !expected.is_empty() {
            let (count, outputs) = (expected.len(), expected.iter().map(|(id, _)| *id).collect());
            let result = (self.run)(&with_outputs(model, outputs), profiles.clone(), inputs);
            if let Err(Error::Refused(refused)) = &result {
                expected.retain(|(id, _)| {
                    refused.ports.iter().all(|port| port.name != model[*id].name)
                });
            }
            if expected.len() == count {
                return result;
            }
        }
        Ok(Vec::new())
    }

    /// Tries the last node alone, on ONNX Runtime's inputs to it, and then twice as many each time.
    /// The last try keeps the dynamic shapes.
    fn shrink(&mut self, head: Case) -> Result<Option<Case>> {
        let total = head.model.graph.nodes.len();
        for count in (0..).map(|power| 1 << power).take_while(|&count| count < 2 * total) {
            if let Some(part) = tail(&head, count.min(total))?.filter(|part| self.fails(part)) {
                return Ok(Some(part));
            }
        }
        Ok(Some(head).filter(|head| self.fails(head)))
    }

    /// Whether `verify` finds a mismatch in the case. One that does not convert shows nothing.
    pub fn fails(&mut self, part: &Case) -> bool {
        let actual = (self.run)(&part.model, part.profiles.clone(), &part.inputs);
        let differences = actual.and_then(|actual| self.compare(part, &actual));
        differences.is_ok_and(|differences| !differences.iter().all(Difference::is_tolerated))
    }
}

/// The last nodes, with fixed shapes. `None` if they read something that is not a tensor.
fn tail(whole: &Case, count: usize) -> Result<Option<Case>> {
    let graph = &whole.model.graph;
    let (before, nodes) = graph.nodes.split_at(graph.nodes.len() - count);
    let mut part =
        Graph { nodes: nodes.to_vec(), outputs: graph.outputs.clone(), ..Graph::default() };
    let read = part.captures();
    let mut fixed: HashSet<ValueId> = graph.constants.iter().map(|(id, _)| *id).collect();
    for node in before {
        if node.reads().all(|id| fixed.contains(&id)) {
            fixed.extend(node.writes());
        }
    }
    let mut known: HashMap<_, _> = graph
        .inputs
        .iter()
        .copied()
        .zip(whole.inputs.clone())
        .chain(graph.constants.clone())
        .collect();
    let computed = read.iter().copied().filter(|id| !known.contains_key(id)).collect();
    known.extend(reference(&whole.model, computed, &whole.inputs)?);
    let mut inputs = Vec::new();
    for id in read {
        let Some(tensor) = known.remove(&id) else { return Ok(None) };
        let is_shape = matches!(tensor.dtype(), DType::Int32 | DType::Int64)
            && tensor.rank() < 2
            && tensor.len() <= LARGEST_SHAPE;
        if fixed.contains(&id) || (is_shape && !graph.inputs.contains(&id)) {
            part.constants.push((id, tensor));
        } else {
            part.inputs.push(id);
            inputs.push(tensor);
        }
    }
    Case::with_fixed_shapes(&whole.model.extract(part), inputs, whole.expected.clone()).map(Some)
}
