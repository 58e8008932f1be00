//! How far two tensors are apart, and how far they may be.

use std::fmt;

use trtforge_graph::Model;
use trtforge_layers::TensorType;
use trtforge_tensor::{DType, Tensor};

const FLOAT32: f64 = 1e-3;
/// For float16, and for TF32, which has as many digits.
const FLOAT16: f64 = 1e-2;
const BFLOAT16: f64 = 4e-2;
const QUANTIZED: f64 = 5e-2;

/// Float32 results are compared element by element. Coarser ones are compared by their norm, since
/// rounding to few levels turns a last-bit difference into a whole step.
#[derive(Clone, Copy, Debug)]
pub struct Tolerance {
    pub limit: f64,
    is_by_norm: bool,
    is_quantized: bool,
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
        let rounds = |key: &str| {
            key.contains("QLinear")
                || key.starts_with("tf::FakeQuant")
                || key.starts_with("tf::QuantizeAndDequantize")
                || key.contains("DynamicQuantize")
                || key.ends_with("QuantizeLinear")
                || key.ends_with("MatMulNBits")
        };
        let is_quantized = model.graph.nodes.iter().any(|node| rounds(&node.kind.key()));
        let declared = model.values.iter().filter_map(|info| Some(info.declared.as_ref()?.dtype));
        let types = declared
            .chain(model.graph.constants.iter().map(|(_, tensor)| tensor.dtype()))
            .chain([engine_type]);
        let limit =
            types.map(limit_for).fold(if is_quantized { QUANTIZED } else { FLOAT32 }, f64::max);
        Self { limit, is_by_norm: limit > FLOAT32, is_quantized }
    }

    pub fn compare(&self, actual: &Tensor, expected: &Tensor) -> Difference {
        if (actual.dtype(), actual.shape()) != (expected.dtype(), expected.shape()) {
            return Difference::Type([actual, expected].map(TensorType::of));
        }
        let is_code = self.is_quantized
            && (2..=16).contains(&expected.dtype().bits())
            && expected.dtype() != DType::Bool;
        let total = expected.len();
        if !expected.dtype().is_float() && !is_code {
            let wrong =
                actual.to_i64().iter().zip(&*expected.to_i64()).filter(|(a, b)| a != b).count();
            return Difference::Integers { wrong, total };
        }
        let (got, want) = (actual.to_f64(), expected.to_f64());
        let gap = |(&a, &b): (&f64, &f64)| match a == b || (a.is_nan() && b.is_nan()) {
            true => 0.0,
            false => Some((a - b).abs()).filter(|gap| !gap.is_nan()).unwrap_or(f64::INFINITY),
        };
        let gaps = || got.iter().zip(&*want).map(gap);
        let size = |value: &f64| if value.is_finite() { value.abs() } else { 0.0 };
        // The floor keeps rounding noise around a result of zeros from counting.
        let floored = |size: f64| size.max(1e-4);
        let error = if self.is_by_norm {
            let root_mean_square = |values: &mut dyn Iterator<Item = f64>| {
                (values.map(|value| value * value).sum::<f64>() / total.max(1) as f64).sqrt()
            };
            root_mean_square(&mut gaps()) / floored(root_mean_square(&mut want.iter().map(size)))
        } else {
            // The median, since a mask's huge constants would make any mean excuse every error.
            let mut sizes: Vec<f64> = want.iter().map(size).filter(|&size| size > 0.0).collect();
            let middle = sizes.len() / 2;
            let typical = if sizes.is_empty() {
                0.0
            } else {
                *sizes.select_nth_unstable_by(middle, f64::total_cmp).1
            };
            gaps()
                .zip(&*want)
                .map(|(gap, value)| gap / floored(size(value) + typical))
                .fold(0.0, f64::max)
        };
        Difference::Floats { error, largest_gap: gaps().fold(0.0, f64::max), limit: self.limit }
    }
}

#[derive(Clone, Debug)]
pub enum Difference {
    /// Ours, and the expected one.
    Type([TensorType; 2]),
    Integers {
        wrong: usize,
        total: usize,
    },
    Floats {
        error: f64,
        largest_gap: f64,
        limit: f64,
    },
}

impl Difference {
    pub fn is_tolerated(&self) -> bool {
        match *self {
            Self::Type(_) => false,
            Self::Integers { wrong, .. } => wrong == 0,
            Self::Floats { error, limit, .. } => error <= limit,
        }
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
        }
    }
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
    fn a_huge_element_excuses_no_other() {
        assert!(!agrees(&[-1e30, 1.0, 2.1], &[-1e30, 1.0, 2.0]));
    }
}
