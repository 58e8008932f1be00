//! Values that a model's inputs can take.

use std::collections::{HashMap, HashSet};

use trtforge_graph::{Attribute, DeclaredDim, Model, Node, ValueId};
use trtforge_tensor::{DType, Tensor};

use crate::Input;
use crate::shapes::sample_tensor;

/// Operators whose first output holds only elements of their first input.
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

/// The largest integer to give an input whose meaning is unknown.
const LARGEST_INTEGER: i64 = 100;

/// The most elements of a float input that holds settings, and the most channels of an image.
pub(super) const MOST_SETTINGS: usize = 4;
const MOST_COLOURS: usize = 4;

const ELLIPSES: usize = 150;
const GRAIN: f32 = 0.06;

/// How varied the values are. A model may reject the first ones, or give NaN for them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Style {
    /// Floats from -1 to 1, and integers of both signs.
    Signed,
    /// The same floats, and small positive integers.
    SmallIntegers,
    /// The same floats, and integers that are 1.
    Ones,
    /// The same floats, and integers that are this length, as far as their type allows.
    Length(i64),
    /// Floats from 0.1 to 0.9, and integers that are 1.
    Positive,
    /// What real inputs are likeliest to resemble. A few floats are positive settings, and one
    /// integer for each row is this length.
    Typical(i64),
}

/// What the nodes do with the inputs.
pub(crate) struct Uses {
    /// For each input that holds indices, the length of the shortest table that they index.
    tables: HashMap<ValueId, usize>,
    /// Inputs of operators outside ONNX's standard, whose kernels may trust their values.
    trusted: HashSet<ValueId>,
    /// ONNX Runtime may crash on an integer division by zero.
    divides: bool,
    pub has_pictures: bool,
}

pub(crate) fn uses(model: &Model) -> Uses {
    let mut shapes: HashMap<ValueId, Vec<Option<usize>>> = HashMap::new();
    let mut origins: HashMap<_, _> = model.graph.inputs.iter().map(|&id| (id, id)).collect();
    shapes.extend(model.graph.inputs.iter().filter_map(|&id| {
        Some((
            id,
            model[id].declared.as_ref()?.shape.as_ref()?.iter().map(DeclaredDim::fixed).collect(),
        ))
    }));
    let lengths_of = |tensor: &Tensor| tensor.shape().iter().copied().map(Some).collect();
    let nodes = || model.graph.nodes.iter().flat_map(Node::with_inner_nodes);
    let constants =
        nodes().flat_map(Node::subgraphs).chain([&model.graph]).flat_map(|graph| &graph.constants);
    shapes.extend(constants.map(|(id, tensor)| (*id, lengths_of(tensor))));
    let (mut tables, mut trusted) = (HashMap::new(), HashSet::new());
    for node in nodes() {
        let (key, input) = (node.kind.key(), |index: usize| *node.inputs.get(index)?);
        if key.contains("::") {
            trusted.extend(node.inputs.iter().flatten().filter_map(|id| origins.get(id)));
        }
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
    Uses {
        tables,
        trusted,
        has_pictures: false,
        divides: nodes().any(|node| matches!(&*node.kind.key(), "Div" | "Mod")),
    }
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

/// The planes of one image: ever smaller ellipses that overlap, as a photo's objects do, and a little grain. In
/// their flat colours rounding errors do not average out, and white noise would drive a trained network far
/// beyond its usual values. From 0 to 1 is a usual range for an image whether it is normalized or not.
fn picture(planes: usize, [height, width]: [usize; 2], rng: &mut fastrand::Rng) -> Vec<f32> {
    let mut image = vec![0.5; planes * height * width];
    for number in 1..=ELLIPSES {
        let (radius, stretch) = (0.5 / (number as f32).powf(0.6), 0.5 + rng.f32());
        let (centre_x, centre_y, grey) = (rng.f32(), rng.f32(), rng.f32());
        for plane in image.chunks_mut(height * width) {
            let colour = 0.7 * grey + 0.3 * rng.f32();
            for (y, row) in plane.chunks_mut(width).enumerate() {
                let down = ((y as f32 + 0.5) / height as f32 - centre_y) * stretch;
                let half = (radius * radius - down * down).max(0.0).sqrt() * stretch;
                let column = |x: f32| (x.clamp(0.0, 1.0) * width as f32).round() as usize;
                row[column(centre_x - half)..column(centre_x + half)].fill(colour);
            }
        }
    }
    image.iter().map(|value| value * (1.0 - GRAIN) + rng.f32() * GRAIN).collect()
}

impl Uses {
    fn is_mask(input: &Input) -> bool {
        input.name.to_lowercase().contains("mask")
    }

    /// Whether it is a single boolean, which may choose a branch.
    pub fn is_flag(input: &Input) -> bool {
        input.dtype == DType::Bool
            && input.dims.iter().all(|dim| dim.range.min == 1)
            && !Self::is_mask(input)
    }

    /// Whether it is an integer input whose values depend on the style.
    pub fn is_free(&self, id: ValueId, input: &Input) -> bool {
        input.dtype.is_integer()
            && input.values.is_empty()
            && !(self.tables.contains_key(&id)
                || self.trusted.contains(&id)
                || Self::is_mask(input))
    }

    /// Indices lie within the table that they index, and an input with `mask` in its name pads a
    /// batch. A single boolean is `flag`.
    pub fn values(
        &self,
        (id, input): (ValueId, &Input),
        shape: &[usize],
        (style, flag): (Style, bool),
        rng: &mut fastrand::Rng,
    ) -> Tensor {
        let count: usize = shape.iter().product();
        let mut between =
            |low: i64, high: i64| (0..count).map(|_| rng.i64(low..=high)).collect::<Vec<_>>();
        let numbers = match (self.tables.get(&id), input.dtype.integer_range(), style) {
            (Some(&length), Some((_, largest)), _) => {
                between(0, (length as i64 - 1).clamp(0, largest))
            }
            _ if Self::is_flag(input) && count == 1 => vec![flag.into()],
            _ if Self::is_mask(input) => padding_mask(shape, rng),
            _ if input.dtype == DType::Bool => between(0, 1),
            (_, Some((least, largest)), Style::Signed) if self.is_free(id, input) => {
                let mut numbers =
                    between(least.max(-LARGEST_INTEGER), largest.min(LARGEST_INTEGER));
                // Small numbers have the special cases.
                numbers.iter_mut().skip(1).step_by(2).for_each(|number| *number %= 4);
                numbers
                    .iter_mut()
                    .filter(|number| self.divides && **number == 0)
                    .for_each(|number| *number = 1);
                numbers
            }
            (_, Some((_, largest)), Style::Typical(length))
                if self.is_free(id, input) && shape.len() < 2 =>
            {
                vec![length.min(largest); count]
            }
            (_, None, Style::Typical(_)) if count <= MOST_SETTINGS => {
                return Tensor::from_f32(
                    input.dtype,
                    shape,
                    (0..count).map(|_| 0.5 + rng.f32() / 2.0).collect(),
                );
            }
            (_, None, _)
                if let (&[batch, ..=MOST_COLOURS, .., height, width], true) =
                    (shape, self.has_pictures && count > 0) =>
            {
                let planes = count / (batch * height * width);
                let images = (0..batch).flat_map(|_| picture(planes, [height, width], rng));
                return Tensor::from_f32(input.dtype, shape, images.collect());
            }
            (_, Some((_, largest)), Style::SmallIntegers | Style::Typical(_))
                if self.is_free(id, input) =>
            {
                between(1, largest.min(3))
            }
            (_, Some((_, largest)), Style::Length(length)) if self.is_free(id, input) => {
                vec![length.min(largest); count]
            }
            (_, None, Style::Positive) => {
                let floats = (0..count).map(|_| 0.1 + 0.8 * rng.f32());
                return Tensor::from_f32(input.dtype, shape, floats.collect());
            }
            _ => return sample_tensor(input.dtype, shape, rng.u64(..)),
        };
        Tensor::from_i64(DType::Int64, shape, numbers).cast(input.dtype)
    }
}
