//! The types of the tensors that come from nodes outside TensorRT.
//!
//! What ONNX Runtime infers is proven. What the file declares is only a hint: exporters give
//! unrelated dimensions one name, and leave stale numbers behind.

use std::collections::{HashMap, HashSet};

use trtforge_graph::{DeclaredDim, DeclaredType, Model, Node, ValueId};

use crate::onnx_runtime::{OrtModel, Purpose};
use crate::{Dimension, Input, Profile, Result};

pub(crate) fn declared_type(input: &Input) -> DeclaredType {
    let dim = |dim: &Dimension| match &dim.name {
        Some(name) if dim.range.min != dim.range.max => DeclaredDim::Named(name.clone()),
        _ => DeclaredDim::Fixed(dim.range.min),
    };
    DeclaredType { dtype: input.dtype, shape: Some(input.dims.iter().map(dim).collect()) }
}

fn computed(model: &Model) -> Vec<ValueId> {
    model.graph.nodes.iter().flat_map(Node::writes).collect()
}

/// The model with ONNX Runtime's type on each node's output.
pub(crate) fn with_inferred_types(model: &Model, profile: &Profile) -> Result<Model> {
    let (mut probe, mut typed) = (model.clone(), model.clone());
    probe.graph.outputs = computed(model);
    for (&id, input) in model.graph.inputs.iter().zip(&profile.inputs) {
        probe[id].declared = Some(declared_type(input));
    }
    let inferred = OrtModel::of(&probe, Purpose::Reference)?.output_types();
    probe.graph.outputs.into_iter().zip(inferred).for_each(|(id, ty)| typed[id].declared = ty);
    Ok(typed)
}

/// Fills what `inferred` leaves unknown from the types that `model` declares. Without `inferred`,
/// those are all there is.
///
/// A name that is taken over stands for one axis alone: its repeats get `~2`, `~3` and so on.
pub(crate) fn merge_types(model: &mut Model, inferred: Option<&Model>, profile: &Profile) {
    let dims = profile.inputs.iter().flat_map(|input| &input.dims);
    let of_inputs: HashSet<_> = dims.filter_map(|dim| dim.name.clone()).collect();
    let mut uses: HashMap<_, _> = of_inputs.iter().map(|name| (name.clone(), 1)).collect();
    let mut make_unique = |dim: DeclaredDim| {
        let DeclaredDim::Named(name) = dim else { return dim };
        let count = uses.entry(name.clone()).and_modify(|count| *count += 1).or_insert(1);
        DeclaredDim::Named(if *count == 1 { name } else { format!("{name}~{count}") })
    };
    for id in computed(model) {
        let declared = model[id].declared.take();
        let mut merged = match inferred {
            Some(inferred) => inferred[id].declared.clone(),
            None => declared.as_ref().map(|ty| DeclaredType { dtype: ty.dtype, shape: None }),
        };
        match (merged.as_mut().map(|ty| &mut ty.shape), declared.and_then(|ty| ty.shape)) {
            (Some(Some(shape)), Some(hints)) => {
                for (dim, hint) in shape.iter_mut().zip(hints) {
                    if *dim == DeclaredDim::Unknown
                        && matches!(&hint, DeclaredDim::Named(name) if !of_inputs.contains(name))
                    {
                        *dim = make_unique(hint);
                    }
                }
            }
            (Some(shape), Some(hints)) => {
                *shape = Some(hints.into_iter().map(&mut make_unique).collect())
            }
            _ => {}
        }
        model[id].declared = merged;
    }
}

/// Names each dimension that a node's data decides, so that an option can bound it.
pub(crate) fn name_unknown_dims(model: &mut Model) {
    for id in computed(model) {
        let info = &mut model.values[id.index()];
        let shape = info.declared.iter_mut().flat_map(|declared| &mut declared.shape).flatten();
        for (axis, dim) in shape.enumerate().filter(|(_, dim)| **dim == DeclaredDim::Unknown) {
            *dim = DeclaredDim::Named(format!("{}_{axis}", info.name));
        }
    }
}

/// The name of each dimension that the model's types have.
pub(crate) fn dim_names(model: &Model) -> HashSet<&str> {
    let dims = model.values.iter().filter_map(|info| info.declared.as_ref()?.shape.as_ref());
    dims.flatten()
        .filter_map(
            |dim| if let DeclaredDim::Named(name) = dim { Some(name.as_str()) } else { None },
        )
        .collect()
}
