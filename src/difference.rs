//! How far two tensors are apart, and how far they may be.

use std::fmt;

use serde::Serialize;
use trtforge_converters::rounds_to_quantized;
use trtforge_graph::{Model, Node};
use trtforge_layers::TensorType;
use trtforge_tensor::{DType, Tensor};

const FLOAT32: f64 = 1e-3;
/// For float16, and for TF32, which has as many digits.
const FLOAT16: f64 = 1e-2;
const BFLOAT16: f64 = 4e-2;
const QUANTIZED: f64 = 5e-2;

/// Sizes below this count as this, so that the last bit of a number near 1 never fails a result of zeros.
const SMALLEST_SIZE: f64 = 1e-4;
/// Values from this size on are judged by themselves, if they lie `FILL_GAP` times above all others.
const SMALLEST_FILL: f64 = 64.0;
const FILL_GAP: f64 = 24.0;
/// An output that hardly varies is judged against this share of its size.
pub(crate) const LEAST_SPREAD: f64 = 0.01;
/// Fewer elements show little of how an output varies.
const FEWEST_TO_CENTRE: usize = 16;
/// Rounding numbers of ordinary size can leave this much where they cancel.
const LARGEST_RESIDUE: f64 = 3e-5;

/// Float32 results are compared element by element. Coarser ones are compared by their norm, since
/// rounding to few levels turns a last-bit difference into a whole step.
#[derive(Clone, Copy, Debug)]
pub struct Tolerance {
    /// The largest relative error that passes.
    pub limit: f64,
    is_by_norm: bool,
    /// Whether the norm is taken about the mean, as for quantization's budget.
    pub(crate) is_centred: bool,
    pub(crate) is_quantized: bool,
}

/// Whether a magnitude is that of a mask's fill value, given the next smaller one.
pub(crate) fn is_fill_beside(size: f64, smaller: f64) -> bool {
    size >= SMALLEST_FILL && size >= smaller * FILL_GAP
}

fn limit_for(dtype: DType) -> f64 {
    match dtype {
        DType::Float16 => FLOAT16,
        DType::BFloat16 => BFLOAT16,
        _ => FLOAT32,
    }
}

impl Tolerance {
    /// By the coarsest type that the model or the engine computes in.
    pub fn of(model: &Model, engine_type: DType) -> Self {
        let is_quantized = model
            .graph
            .nodes
            .iter()
            .flat_map(Node::with_inner_nodes)
            .any(|node| rounds_to_quantized(node.kind));
        let declared = model.values.iter().filter_map(|info| Some(info.declared.as_ref()?.dtype));
        let types = declared
            .chain(model.graph.constants.iter().map(|(_, tensor)| tensor.dtype()))
            .chain([engine_type]);
        let limit =
            types.map(limit_for).fold(if is_quantized { QUANTIZED } else { FLOAT32 }, f64::max);
        Self { limit, is_by_norm: limit > FLOAT32, is_centred: false, is_quantized }
    }

    /// For the part of a quantized model that lies between two roundings.
    pub(crate) fn between_roundings(self, engine_type: DType) -> Self {
        Self { limit: (self.limit / 10.0).max(limit_for(engine_type)), ..self }
    }

    /// How far `actual` is from `expected`.
    pub fn compare(&self, actual: &Tensor, expected: &Tensor) -> Difference {
        if (actual.dtype(), actual.shape()) != (expected.dtype(), expected.shape()) {
            return Difference::Type(
                [actual, expected].map(|tensor| TensorType::of(tensor).to_string()),
            );
        }
        let is_code = self.is_quantized
            && (2..=16).contains(&expected.dtype().bits())
            && expected.dtype() != DType::Bool;
        let total = expected.len();
        if total == 0 {
            return Difference::Nothing(Blank::Empty);
        }
        if !expected.dtype().is_float() && !is_code {
            let wrong =
                actual.to_i64().iter().zip(&*expected.to_i64()).filter(|(a, b)| a != b).count();
            return match wrong == 0 && expected.bytes().iter().all(|&byte| byte == 0) {
                true => Difference::Nothing(Blank::Zeros),
                false => Difference::Integers { wrong, total },
            };
        }
        let gap = |a: f64, b: f64| match a == b || (a.is_nan() && b.is_nan()) {
            true => 0.0,
            false => Some((a - b).abs()).filter(|gap| !gap.is_nan()).unwrap_or(f64::INFINITY),
        };
        let (got, want) = (actual.to_f64(), expected.to_f64());
        let elements = || {
            got.iter().zip(&*want).map(|(&a, &b)| Element {
                value: b,
                size: b.abs(),
                gap: gap(a, b),
            })
        };
        let largest_gap = elements().map(|element| element.gap).fold(0.0, f64::max);
        let mut finite: Vec<_> = elements().filter(|element| element.size.is_finite()).collect();
        if finite.is_empty() && largest_gap == 0.0 {
            return Difference::Nothing(Blank::NotFinite);
        }
        if largest_gap == 0.0 && finite.iter().all(|element| element.size == 0.0) {
            return Difference::Nothing(Blank::Zeros);
        }
        // A mask's fill values must not set the scale for the others, so they form groups of their own.
        finite.sort_unstable_by(|a, b| a.size.total_cmp(&b.size));
        let is_together = |a: &Element, b: &Element| {
            is_code || !is_fill_beside(b.size, a.size) || (a.size == 0.0 && self.is_by_norm)
        };
        let error = finite.chunk_by(is_together).map(|group| self.error(group)).fold(0.0, f64::max);
        let error = if largest_gap.is_finite() { error } else { f64::INFINITY };
        Difference::Floats { error, largest_gap, limit: self.limit }
    }

    /// `group` is sorted by size.
    fn error(&self, group: &[Element]) -> f64 {
        if self.is_by_norm {
            let is_centred = self.is_centred && group.len() >= FEWEST_TO_CENTRE;
            let mean =
                group.iter().filter(|_| is_centred).map(|element| element.value).sum::<f64>()
                    / group.len() as f64;
            let root_mean_square = |of: &dyn Fn(&Element) -> f64| {
                (group.iter().map(|element| of(element).powi(2)).sum::<f64>() / group.len() as f64)
                    .sqrt()
            };
            return root_mean_square(&|element| element.gap)
                / root_mean_square(&|element| element.value - mean)
                    .max(mean.abs() * LEAST_SPREAD)
                    .max(SMALLEST_SIZE);
        }
        let nonzero = &group[group.partition_point(|element| element.size == 0.0)..];
        let median = nonzero.get(nonzero.len() / 2).map_or(0.0, |element| element.size);
        group
            .iter()
            .map(|element| element.gap / (element.size + median).max(SMALLEST_SIZE))
            .fold(0.0, f64::max)
    }
}

struct Element {
    /// The expected one.
    value: f64,
    /// Of the expected value.
    size: f64,
    gap: f64,
}

/// Why two equal tensors show nothing of how they were computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Blank {
    /// They have no elements.
    Empty,
    /// Every element is NaN or infinite.
    NotFinite,
    /// Every finite element is 0.
    Zeros,
}

/// Why a difference beyond the limit is no fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Excuse {
    /// Numbers cancel, and rounding is all that is left.
    Cancellation,
    /// Rounding to quantized steps adds up.
    Quantization,
}

/// How far an output is from the expected one.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Difference {
    /// The actual type and shape, and the expected ones.
    Type([String; 2]),
    /// Integers must be equal.
    Integers {
        /// How many differ.
        wrong: usize,
        /// How many there are.
        total: usize,
    },
    /// Floats must be close.
    Floats {
        /// The relative error.
        error: f64,
        /// The largest absolute difference of an element.
        largest_gap: f64,
        /// The largest relative error that passes.
        limit: f64,
    },
    /// The tensors are equal, and show nothing.
    Nothing(Blank),
    /// The difference is beyond the limit, and is no fault.
    Rounding(Box<Difference>, Excuse),
}

impl Difference {
    /// Whether it is no mismatch.
    pub fn is_tolerated(&self) -> bool {
        match *self {
            Self::Type(_) => false,
            Self::Integers { wrong, .. } => wrong == 0,
            Self::Floats { error, limit, .. } => error <= limit,
            Self::Nothing(_) | Self::Rounding(..) => true,
        }
    }

    pub(crate) fn blank(&self) -> Option<Blank> {
        if let Self::Nothing(blank) = self { Some(*blank) } else { None }
    }

    /// The largest difference, if it is beyond the limit only because the values are near zero.
    pub(crate) fn residue(&self) -> Option<f64> {
        let Self::Floats { largest_gap, .. } = *self else { return None };
        (!self.is_tolerated() && largest_gap <= LARGEST_RESIDUE).then_some(largest_gap)
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Type([actual, expected]) => write!(f, "it is {actual}, not {expected}"),
            Self::Integers { wrong, total } => write!(f, "{wrong} of {total} elements differ"),
            Self::Floats { error, largest_gap, limit } => write!(
                f,
                "relative error {error:.1e} (limit {limit:.0e}), largest difference {largest_gap:.1e}"
            ),
            Self::Nothing(Blank::Empty) => {
                f.write_str("it is empty on both sides, which proves nothing")
            }
            Self::Nothing(Blank::NotFinite) => {
                f.write_str("it is all NaN or infinite on both sides, which proves nothing")
            }
            Self::Nothing(Blank::Zeros) => {
                f.write_str("it is all zeros on both sides, which proves little")
            }
            Self::Rounding(difference, Excuse::Cancellation) => {
                write!(f, "{difference}; that is rounding near zero")
            }
            Self::Rounding(difference, Excuse::Quantization) => {
                write!(
                    f,
                    "{difference}; that is rounding that adds up, as each part between quantizations agrees"
                )
            }
        }
    }
}

/// One set of inputs, and how far the outputs were from the reference's.
#[derive(Clone, Debug, Serialize)]
pub struct Comparison {
    /// Each input's name and shape.
    pub inputs: Vec<(String, Vec<usize>)>,
    /// By name. Empty if the inputs were skipped.
    pub outputs: Vec<(String, Difference)>,
    /// Why the reference takes no inputs at or near these shapes.
    pub skipped: Option<String>,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn agrees(actual: &[f32], expected: &[f32]) -> bool {
        let [actual, expected] = [actual, expected].map(|values| Tensor::vector(values.to_vec()));
        Tolerance::of(&Model::default(), DType::Float32).compare(&actual, &expected).is_tolerated()
    }

    #[test]
    fn special_values_must_match() {
        assert!(agrees(&[f32::NAN, f32::INFINITY, 1.0001], &[f32::NAN, f32::INFINITY, 1.0]));
        assert!(!agrees(&[f32::NAN], &[1.0]) && !agrees(&[1.0], &[f32::NAN]));
        assert!(!agrees(&[f32::INFINITY], &[f32::NEG_INFINITY]) && !agrees(&[1.0], &[1.0, 1.0]));
    }

    #[test]
    fn a_mask_excuses_no_other_element() {
        for fill in [-1e30, -1e9, -1e4, -100.0] {
            let masked = |last: f32| [fill, fill + 0.5, fill, fill - 1.0, 1.0, last];
            assert!(!agrees(&masked(2.01), &masked(2.0)) && agrees(&masked(2.001), &masked(2.0)));
            let [actual, expected] = [2.2, 2.0].map(|last| Tensor::vector(masked(last).to_vec()));
            let by_norm = Tolerance::of(&Model::default(), DType::Float16);
            assert!(!by_norm.compare(&actual, &expected).is_tolerated());
        }
    }
}
