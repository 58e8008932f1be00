//! Finds the first node whose result differs, and the smallest model that shows it.

use std::collections::{HashMap, HashSet};

use trtforge_fallback::Error;
use trtforge_fallback::onnx_runtime::{Session, Use};
use trtforge_graph::{Graph, Model, Node, OpKind, ValueId};
use trtforge_tensor::{DType, Tensor};

use crate::{Case, Difference, Judge};

/// The results of a share of the nodes are compared at a time, as all may not fit into memory.
const ROUNDS: usize = 16;
const FEWEST_PER_ROUND: usize = 200;
/// Integer tensors this small are shapes or axes, which a converter needs to know.
const LARGEST_SHAPE: usize = 16;

pub struct Divergence {
    pub node: String,
    pub kind: OpKind,
    pub output: String,
    pub difference: Difference,
    /// The smallest part found that ends in the node, and that `verify` fails on.
    pub repro: Option<Case>,
}

/// The model cut down to what these values need.
fn giving(model: &Model, outputs: Vec<ValueId>) -> Model {
    let mut cut = model.clone();
    outputs.iter().for_each(|&id| cut[id].declared = None);
    cut.graph.outputs = outputs;
    cut.normalize().expect("the model is sorted already");
    cut
}

/// Those of the values that are tensors, as ONNX Runtime computes them.
pub(crate) fn reference(
    model: &Model,
    values: Vec<ValueId>,
    inputs: &[Tensor],
) -> Result<Vec<(ValueId, Tensor)>, Error> {
    if values.is_empty() {
        return Ok(Vec::new());
    }
    let results = Session::of(&giving(model, values.clone()), Use::Reference)?.run(inputs)?;
    Ok(values.into_iter().zip(results).filter_map(|(id, tensor)| Some((id, tensor?))).collect())
}

impl<E: From<Error>> Judge<'_, E> {
    /// `None` if every node agrees once its result is an output, which keeps it from being fused.
    pub fn locate(&mut self, whole: &Case) -> Result<Option<Divergence>, E> {
        let mut tolerance = self.tolerance(&whole.model);
        // Accumulated rounding must not take the blame for a fault further on.
        let parts = tolerance.is_quantized.then(|| whole.cut_at_roundings()).transpose()?.flatten();
        if parts.is_some() {
            tolerance = tolerance.between_roundings(self.engine_type);
        }
        let Case { model, profile, inputs, .. } = parts.as_ref().unwrap_or(whole);
        let nodes = &model.graph.nodes;
        for round in nodes.chunks(FEWEST_PER_ROUND.max(nodes.len().div_ceil(ROUNDS))) {
            let expected = reference(model, round.iter().flat_map(Node::writes).collect(), inputs)?;
            if expected.is_empty() {
                continue;
            }
            let outputs = expected.iter().map(|(id, _)| *id).collect();
            let actual = (self.run)(&giving(model, outputs), profile.clone(), inputs)?;
            for ((id, expected), actual) in expected.into_iter().zip(actual) {
                let difference = tolerance.compare(&actual, &expected);
                if difference.is_tolerated() || difference.residue().is_some() {
                    continue;
                }
                let node = round.iter().find(|node| node.writes().any(|own| own == id));
                let Node { name, kind, .. } = node.expect("it is of this round");
                let (profile, inputs) = (profile.clone(), inputs.clone());
                let head = Case {
                    model: giving(model, vec![id]),
                    profile,
                    inputs,
                    expected: vec![expected],
                };
                let (output, repro) = (model[id].name.clone(), self.shrink(head)?);
                return Ok(Some(Divergence {
                    node: name.clone(),
                    kind: *kind,
                    output,
                    difference,
                    repro,
                }));
            }
        }
        Ok(None)
    }

    /// Tries the last node alone, on ONNX Runtime's inputs to it, and then twice as many each time.
    /// The last try keeps the dynamic shapes.
    fn shrink(&mut self, head: Case) -> Result<Option<Case>, E> {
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
        let actual = (self.run)(&part.model, part.profile.clone(), &part.inputs);
        let differences = actual.and_then(|actual| self.compare(part, &actual));
        differences.is_ok_and(|own| !own.iter().all(Difference::is_tolerated))
    }
}

/// The last nodes, with fixed shapes. `None` if they read something that is not a tensor.
fn tail(whole: &Case, count: usize) -> Result<Option<Case>, Error> {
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
