//! How far two tensors are apart, and how far they may be.

mod expected;
mod parts;
mod rows;
#[cfg(test)]
mod tests;

use std::fmt;

use serde::Serialize;
use trtforge_converters::rounds_to_quantized;
use trtforge_graph::{Model, Node};
use trtforge_layers::TensorType;
use trtforge_tensor::{DType, Tensor};

use expected::gap;
pub(crate) use expected::{Expected, UsualScales, median};
pub(crate) use rows::{Ties, choosing_layers};

const FLOAT32: f64 = 1e-3;
/// For float16, and for TF32, which has as many digits.
const FLOAT16: f64 = 1e-2;
const BFLOAT16: f64 = 4e-2;
const QUANTIZED: f64 = 5e-2;

/// An output that hardly varies is judged against this share of its size.
const LEAST_SPREAD: f64 = 0.01;
/// A budget holds for samples on average, and one input may be worse.
const BUDGET_MARGIN: f64 = 2.0;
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
    is_centred: bool,
    pub(crate) is_quantized: bool,
    /// Whether the inputs stand for others, on which an output's scales may be less kind.
    is_for_generated: bool,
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
        Self {
            limit,
            is_by_norm: limit > FLOAT32,
            is_centred: false,
            is_quantized,
            is_for_generated: false,
        }
    }

    /// For the part of a quantized model that lies between two roundings.
    pub(crate) fn between_roundings(self, engine_type: DType) -> Self {
        Self { limit: (self.limit / 10.0).max(limit_for(engine_type)), ..self }
    }

    pub(crate) fn for_generated_inputs(self) -> Self {
        Self { is_for_generated: true, ..self }
    }

    /// For an engine that is quantized within this budget.
    pub(crate) fn with_budget(self, budget: f64) -> Self {
        Self { limit: self.limit.max(budget * BUDGET_MARGIN), is_centred: true, ..self }
    }

    /// Codes and pixels that come from rounded numbers may be a step off. Other integers must be equal.
    fn takes_as_numbers(self, dtype: DType) -> bool {
        let most_bits = if self.is_quantized { 16 } else { 8 };
        dtype.is_float() || (self.is_by_norm && dtype.is_integer() && dtype.bits() <= most_bits)
    }

    /// How far `actual` is from `expected`.
    pub fn compare(&self, actual: &Tensor, expected: &Tensor) -> Difference {
        let [actual, expected] = [actual, expected].map(std::slice::from_ref);
        self.compare_all(actual, expected, (&[], &Vec::new())).remove(0)
    }

    /// How far each output is from the expected one. `ties` and `scales` may be empty.
    pub(crate) fn compare_all(
        &self,
        actual: &[Tensor],
        expected: &[Tensor],
        (ties, scales): (&[Ties], &UsualScales),
    ) -> Vec<Difference> {
        let mut measure = Expected::new(expected, ties, *self, usize::MAX);
        measure.use_scales(scales);
        let pairs = || actual.iter().zip(expected);
        let mut differences: Vec<_> = (pairs().zip(measure.errors_in_place(actual)))
            .map(|((actual, expected), error)| self.difference(actual, expected, error))
            .collect();
        let types_agree = pairs().all(|(actual, expected)| actual.dtype() == expected.dtype());
        if types_agree && !differences.iter().all(Difference::is_tolerated) {
            for ((difference, error), output) in
                differences.iter_mut().zip(measure.errors(actual)).zip(&measure.outputs)
            {
                let may_differ = output.ties != Ties::None || self.is_centred;
                if !difference.is_tolerated() && may_differ && error <= self.limit {
                    let excuse =
                        if output.ties == Ties::None { Excuse::Budget } else { Excuse::Ties };
                    *difference = Difference::Rounding(difference.clone().into(), excuse);
                }
            }
        }
        differences
    }

    fn difference(&self, actual: &Tensor, expected: &Tensor, error: f64) -> Difference {
        if (actual.dtype(), actual.shape()) != (expected.dtype(), expected.shape()) {
            return Difference::Type(
                [actual, expected].map(|tensor| TensorType::of(tensor).to_string()),
            );
        }
        let total = expected.len();
        if total == 0 {
            return Difference::Nothing(Blank::Empty);
        }
        if !self.takes_as_numbers(expected.dtype()) {
            let wrong =
                actual.to_i64().iter().zip(&*expected.to_i64()).filter(|(a, b)| a != b).count();
            return match wrong == 0 && expected.bytes().iter().all(|&byte| byte == 0) {
                true => Difference::Nothing(Blank::Zeros),
                false => Difference::Integers { wrong, total },
            };
        }
        let (got, want) = (actual.to_f64(), expected.to_f64());
        let largest_gap = got.iter().zip(&*want).map(|(&a, &b)| gap(a, b)).fold(0.0, f64::max);
        let mut finite = want.iter().filter(|value| value.is_finite()).peekable();
        match (largest_gap, finite.peek().is_some()) {
            (0.0, false) => Difference::Nothing(Blank::NotFinite),
            (0.0, _) if finite.all(|&value| value == 0.0) => Difference::Nothing(Blank::Zeros),
            _ => Difference::Floats { error, largest_gap, limit: self.limit },
        }
    }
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
    /// Rows whose scores nearly tie have changed places, and agree once they are matched.
    Ties,
    /// The share of the integers that differ is within a quantization's budget.
    Budget,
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
            Self::Rounding(difference, Excuse::Ties) => {
                write!(
                    f,
                    "{difference}; that comes from scores that nearly tie, and the rest agrees"
                )
            }
            Self::Rounding(difference, Excuse::Budget) => {
                write!(f, "{difference}; that is within the quantization's budget")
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
