//! Finds the first node whose result differs, and the smallest model that shows it.

use std::collections::{HashMap, HashSet};

use trtforge_fallback::Error;
use trtforge_fallback::onnx_runtime::{Session, Use};
use trtforge_graph::{DeclaredType, Graph, Model, Node, OpKind, ValueId};
use trtforge_runtime::{Profile, ShapeOptions, Unbounded};
use trtforge_tensor::{DType, Tensor};

use crate::{Difference, Tolerance};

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
    pub repro: Repro,
}

/// A model with one output, inputs for it, and what ONNX Runtime gives for those.
pub struct Repro {
    pub model: Model,
    pub profile: Profile,
    pub inputs: Vec<Tensor>,
    pub expected: Tensor,
}

/// Converts a model and runs it.
type Run<'r, E> = &'r mut dyn FnMut(&Model, Profile, &[Tensor]) -> Result<Vec<Tensor>, E>;

/// The model cut down to what these values need.
fn giving(model: &Model, outputs: Vec<ValueId>) -> Model {
    let mut cut = model.clone();
    outputs.iter().for_each(|&id| cut[id].declared = None);
    cut.graph.outputs = outputs;
    cut.normalize().expect("the model is sorted already");
    cut
}

/// Those of the values that are tensors, as ONNX Runtime computes them.
fn reference(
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

/// `None` if every node agrees once its result is an output, which keeps TensorRT from fusing it.
pub fn locate<E: From<Error>>(
    model: &Model,
    profile: &Profile,
    inputs: &[Tensor],
    tolerance: Tolerance,
    run: Run<E>,
) -> Result<Option<Divergence>, E> {
    let nodes = &model.graph.nodes;
    for round in nodes.chunks(FEWEST_PER_ROUND.max(nodes.len().div_ceil(ROUNDS))) {
        let expected = reference(model, round.iter().flat_map(Node::writes).collect(), inputs)?;
        if expected.is_empty() {
            continue;
        }
        let actual = run(
            &giving(model, expected.iter().map(|(id, _)| *id).collect()),
            profile.clone(),
            inputs,
        )?;
        for ((id, expected), actual) in expected.into_iter().zip(actual) {
            let difference = tolerance.compare(&actual, &expected);
            if !difference.is_tolerated() {
                let node = round
                    .iter()
                    .find(|node| node.writes().any(|own| own == id))
                    .expect("it is of this round");
                let whole = Repro {
                    model: giving(model, vec![id]),
                    profile: profile.clone(),
                    inputs: inputs.to_vec(),
                    expected,
                };
                let repro = shrink(whole, tolerance, run)?;
                return Ok(Some(Divergence {
                    node: node.name.clone(),
                    kind: node.kind,
                    output: model[id].name.clone(),
                    difference,
                    repro,
                }));
            }
        }
    }
    Ok(None)
}

/// Tries the last node alone, on ONNX Runtime's inputs to it, and then twice as many each time.
fn shrink<E: From<Error>>(whole: Repro, tolerance: Tolerance, run: Run<E>) -> Result<Repro, E> {
    let total = whole.model.graph.nodes.len();
    for count in (0..).map(|power| 1 << power).take_while(|&count| count < 2 * total) {
        let Some(repro) = tail(&whole, count.min(total))? else { continue };
        // A part that does not convert on its own shows nothing.
        let outputs = run(&repro.model, repro.profile.clone(), &repro.inputs);
        if outputs
            .is_ok_and(|outputs| !tolerance.compare(&outputs[0], &repro.expected).is_tolerated())
        {
            return Ok(repro);
        }
    }
    Ok(whole)
}

/// The last nodes, with fixed shapes. `None` if they read something that is not a tensor.
fn tail(whole: &Repro, count: usize) -> Result<Option<Repro>, Error> {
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
    let mut model = whole.model.extract(part);
    model
        .graph
        .nodes
        .clone()
        .iter()
        .flat_map(Node::writes)
        .for_each(|id| model[id].declared = None);
    let ports = model.graph.inputs.iter().chain(&model.graph.outputs).copied().collect::<Vec<_>>();
    for (id, tensor) in ports.into_iter().zip(inputs.iter().chain([&whole.expected])) {
        model[id].declared = Some(DeclaredType::of(tensor));
    }
    let profile = Profile::resolve(&model, &ShapeOptions::default(), Unbounded::Refuse)?;
    Ok(Some(Repro { model, profile, inputs, expected: whole.expected.clone() }))
}
