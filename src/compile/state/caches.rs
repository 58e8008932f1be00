//! Finds the inputs that may be a decoder's caches, and what its dimensions mean. The stage `state` proves it.

use std::collections::HashMap;

use trtforge_graph::{Attribute, DeclaredDim, Model, Node, OpKind, ValueId};
use trtforge_layers::State;

use crate::shapes::state::{PAST, TOKENS, TOTAL};

/// The operators that add new tokens to a cache, with the inputs that hold it.
const WRITERS: [(&str, &[usize]); 5] = [
    ("Concat", &[0]),
    ("Attention", &[4, 5]),
    ("TensorScatter", &[0]),
    ("com.microsoft::GroupQueryAttention", &[3, 4]),
    ("com.microsoft::MultiHeadAttention", &[6, 7]),
];
/// The name for the length of a cache that does not grow.
pub(super) const CAPACITY: &str = "capacity";

pub(super) struct Cache {
    pub input: ValueId,
    pub axis: usize,
    /// Whether its output is longer. Otherwise the model writes into a buffer of its own.
    pub grows: bool,
    /// The length that the model declares for its output.
    total: Option<DeclaredDim>,
    /// The outputs that may hold its new value.
    pub outputs: Vec<ValueId>,
}

fn declared(model: &Model, id: ValueId) -> &[DeclaredDim] {
    model[id].declared.as_ref().and_then(|ty| ty.shape.as_deref()).unwrap_or_default()
}

pub(super) fn find(model: &Model) -> Vec<Cache> {
    let nodes: Vec<_> = model.graph.nodes.iter().flat_map(Node::with_inner_nodes).collect();
    // For each value that only passes another on, that one.
    let mut sources = HashMap::new();
    for node in &nodes {
        if ["Cast", "Identity"].map(OpKind::named).contains(&node.kind) {
            sources.extend(node.writes().zip(node.reads()));
        } else if let Some(Attribute::Graph(branch)) = node.attribute("then_branch") {
            let pairs = node.outputs.iter().zip(&branch.outputs);
            sources.extend(pairs.filter_map(|(outer, inner)| Some(((*outer)?, *inner))));
        }
    }
    let source = |id| std::iter::successors(Some(id), |id| sources.get(id).copied()).last();
    let cache = |node: &Node, place: usize, written: Option<ValueId>| {
        let input =
            source((*node.inputs.get(place)?)?).filter(|id| model.graph.inputs.contains(id))?;
        let dims = declared(model, input);
        let axis = match node.attribute("axis") {
            Some(&Attribute::Int(axis)) => axis.checked_rem_euclid(dims.len() as i64)? as usize,
            _ => dims.len().checked_sub(2)?,
        };
        let is_written = |id: &ValueId| source(*id) == written;
        let outputs: Vec<_> = model.graph.outputs.iter().copied().filter(is_written).collect();
        let is_float = model[input].declared.as_ref()?.dtype.is_float();
        let is_concat = node.kind == OpKind::named("Concat");
        let grows = node.kind != OpKind::named("TensorScatter") && dims[axis].fixed().is_none();
        let total = outputs.first().and_then(|&id| declared(model, id).get(axis).cloned());
        (is_float && (grows || !is_concat)).then_some(Cache { input, axis, grows, total, outputs })
    };
    let mut caches: Vec<Cache> = Vec::new();
    for node in nodes {
        let places = WRITERS.iter().find(|(name, _)| node.kind == OpKind::named(name));
        for (index, &place) in places.iter().flat_map(|(_, places)| places.iter().enumerate()) {
            let written =
                node.outputs.get(if place == 0 { 0 } else { index + 1 }).copied().flatten();
            caches.extend(cache(node, place, written));
        }
    }
    // A streaming convolution joins its input with a tail too, and gives back only a part of that.
    let has_proper_ones = caches.iter().any(|cache| !cache.outputs.is_empty());
    caches.retain(|cache| !(has_proper_ones && cache.outputs.is_empty()));
    caches
}

/// Names the lengths of a decoder's inputs by what they count. Returns what the new tokens were declared as.
pub(super) fn name_lengths(model: &mut Model, caches: &[Cache]) -> Option<DeclaredDim> {
    let is_cache = |id: &ValueId| caches.iter().any(|cache| cache.input == *id);
    let (first, grows) = (caches.first()?, caches.iter().any(|cache| cache.grows));
    let past = declared(model, first.input)[first.axis].clone();
    let batch = declared(model, first.input)[0].clone();
    let is_total = |id: ValueId, axis: usize| {
        let (dims, name) = (declared(model, id), &model[id].name);
        let is_mask = name.ends_with("attention_mask") && !name.starts_with("encoder");
        let says_so = matches!(&dims[axis], DeclaredDim::Named(dim) if dim.contains('+') || Some(&dims[axis]) == first.total.as_ref());
        dims[axis].fixed().is_none() && (says_so || (is_mask && axis + 1 == dims.len()))
    };
    let mut others: Vec<_> =
        model.graph.inputs.iter().copied().filter(|id| !is_cache(id)).collect();
    others.sort_by_key(|&id| {
        !model[id].name.ends_with(State::INPUT_IDS) && model[id].name != "inputs_embeds"
    });
    let (id, dims) =
        others.iter().map(|&id| (id, declared(model, id))).find(|(_, dims)| dims.len() > 1)?;
    let varies =
        |&axis: &usize| dims[axis].fixed().is_none() && dims[axis] != batch && !is_total(id, axis);
    let token_axis = (id, (1..dims.len()).find(varies).unwrap_or(dims.len() / 2));
    let tokens = dims[token_axis.1].clone();

    let mut names = Vec::new();
    for &id in &model.graph.inputs {
        for (axis, dim) in declared(model, id).iter().enumerate() {
            let is_named = matches!(dim, DeclaredDim::Named(_));
            let is_position =
                model[id].name.contains("position") && axis + 1 == declared(model, id).len();
            let name = match caches.iter().find(|cache| (cache.input, cache.axis) == (id, axis)) {
                Some(cache) if cache.grows => PAST,
                Some(_) if dim.fixed().is_none() => CAPACITY,
                _ if is_cache(&id) => continue,
                _ if (id, axis) == token_axis => TOKENS,
                _ if is_total(id, axis) => {
                    if grows {
                        TOTAL
                    } else {
                        CAPACITY
                    }
                }
                _ if *dim == tokens && (is_named || is_position) => TOKENS,
                _ if *dim == past && is_named => {
                    if grows {
                        PAST
                    } else {
                        CAPACITY
                    }
                }
                _ => continue,
            };
            names.push((id, axis, name));
        }
    }
    for (id, axis, name) in names {
        model[id].declared.as_mut()?.shape.as_mut()?[axis] = DeclaredDim::Named(name.into());
    }
    Some(tokens)
}
