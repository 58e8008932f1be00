//! Inputs that a model can make sense of.

use std::collections::HashMap;

use trtforge_graph::{Attribute, DeclaredDim, Model, Node, ValueId};
use trtforge_runtime::{Input, Profile, Shape, sample_tensor};
use trtforge_tensor::{DType, Tensor};

/// Their first output holds only elements of their first input.
const REARRANGING: [&str; 12] = [
    "Cast",
    "CastLike",
    "Expand",
    "Flatten",
    "Gather",
    "Identity",
    "Reshape",
    "Slice",
    "Squeeze",
    "Tile",
    "Transpose",
    "Unsqueeze",
];

/// An operator, its input that holds indices, and the input whose rows they pick.
const LOOKUPS: [(&str, usize, usize); 7] = [
    ("Gather", 1, 0),
    ("RotaryEmbedding", 3, 1),
    ("com.microsoft::EmbedLayerNormalization", 0, 2),
    ("com.microsoft::EmbedLayerNormalization", 1, 4),
    ("com.microsoft::EmbedLayerNormalization", 8, 3),
    ("com.microsoft::GroupQueryAttention", 9, 7),
    ("com.microsoft::RotaryEmbedding", 1, 2),
];

/// For each input that holds indices, the length of the shortest table that they index.
fn table_lengths(model: &Model) -> HashMap<ValueId, usize> {
    let mut shapes: HashMap<ValueId, Vec<Option<usize>>> = HashMap::new();
    let mut origins: HashMap<_, _> = model.graph.inputs.iter().map(|&id| (id, id)).collect();
    shapes.extend(model.graph.inputs.iter().filter_map(|&id| {
        Some((
            id,
            model[id].declared.as_ref()?.shape.as_ref()?.iter().map(DeclaredDim::fixed).collect(),
        ))
    }));
    let lengths_of = |tensor: &Tensor| tensor.shape().iter().copied().map(Some).collect();
    shapes.extend(model.graph.constants.iter().map(|(id, tensor)| (*id, lengths_of(tensor))));
    let mut tables = HashMap::new();
    for node in &model.graph.nodes {
        let (key, input) = (node.kind.key(), |index: usize| *node.inputs.get(index)?);
        for (_, indices, table) in LOOKUPS.iter().filter(|lookup| *lookup.0 == *key) {
            let length =
                input(*table).and_then(|table| length_along_axis(node, shapes.get(&table)?));
            if let Some((origin, length)) =
                input(*indices).and_then(|id| origins.get(&id)).zip(length)
            {
                tables
                    .entry(*origin)
                    .and_modify(|known: &mut usize| *known = length.min(*known))
                    .or_insert(length);
            }
        }
        let Some(output) = node.outputs.first().copied().flatten() else { continue };
        let shape = match (&*key, node.attribute("value")) {
            ("Constant", Some(Attribute::Tensor(tensor))) => Some(lengths_of(tensor)),
            ("Cast" | "DequantizeLinear" | "Identity", _) => {
                input(0).and_then(|id| shapes.get(&id).cloned())
            }
            _ => None,
        };
        shapes.extend(shape.map(|shape| (output, shape)));
        let origin = input(0)
            .and_then(|id| origins.get(&id).copied())
            .filter(|_| REARRANGING.contains(&&*key));
        origins.extend(origin.map(|origin| (output, origin)));
    }
    tables
}

fn length_along_axis(node: &Node, shape: &[Option<usize>]) -> Option<usize> {
    let axis = if let Some(&Attribute::Int(axis)) = node.attribute("axis") { axis } else { 0 };
    *shape.get(axis.checked_rem_euclid(shape.len() as i64)? as usize)?
}

/// Each row is ones and then zeros, and the first row is all ones.
fn padding_mask(shape: &[usize], rng: &mut fastrand::Rng) -> Vec<i64> {
    let (width, count) =
        (shape.last().copied().unwrap_or(1).max(1), shape.iter().product::<usize>());
    let kept = (0..count / width).map(|row| if row == 0 { width } else { rng.usize(1..=width) });
    kept.flat_map(|kept| (0..width).map(move |place| i64::from(place < kept))).collect()
}

/// Indices lie within the table that they index, and an input with `mask` in its name pads a batch.
/// Other floats are from -1 to 1, booleans are random, and other integers are 1.
pub fn generate_inputs(model: &Model, profile: &Profile, at_max: bool, seed: u64) -> Vec<Tensor> {
    let (tables, mut rng) = (table_lengths(model), fastrand::Rng::with_seed(seed));
    let generate = |(id, input): (&ValueId, &Input)| {
        let Shape(shape) = if at_max { input.range().max } else { input.range().min };
        let below = |limit: usize, rng: &mut fastrand::Rng| {
            (0..shape.iter().product()).map(|_| rng.i64(0..limit.max(1) as i64)).collect()
        };
        let numbers: Vec<i64> = match (tables.get(id), input.dtype.integer_range()) {
            _ if !input.values.is_empty() => input
                .values
                .iter()
                .map(|range| if at_max { range.max } else { range.min })
                .collect(),
            (Some(&length), Some((_, largest))) => {
                below(length.min(largest.try_into().unwrap_or(usize::MAX)), &mut rng)
            }
            _ if input.name.to_lowercase().contains("mask") => padding_mask(&shape, &mut rng),
            _ if input.dtype == DType::Bool => below(2, &mut rng),
            _ => return sample_tensor(input.dtype, &shape, rng.u64(..)),
        };
        Tensor::from_i64(DType::Int64, &shape, numbers).cast(input.dtype)
    };
    model.graph.inputs.iter().zip(&profile.inputs).map(generate).collect()
}
