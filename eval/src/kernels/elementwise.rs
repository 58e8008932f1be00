//! Elementwise layers.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use rten_simd::SimdUnaryOp;
use rten_vecmath as vectors;
use trtforge_layers::{ActivationType, ElementWiseOperation, UnaryOperation};
use trtforge_tensor::{DType, Tensor, vectorized};

use super::erf::Erf;
use super::pieces;
use super::view::View;
use super::walk::{around, volume};
use crate::{EvalError, Result};

/// Unlike `f32::max`, this keeps a NaN. It has no branch, so that loops vectorize.
#[inline(always)]
pub fn maximum(a: f32, b: f32) -> f32 {
    let larger = if a > b { a } else { b };
    if a <= f32::INFINITY { larger } else { a }
}

#[inline(always)]
pub fn minimum(a: f32, b: f32) -> f32 {
    let smaller = if a < b { a } else { b };
    if a <= f32::INFINITY { smaller } else { a }
}

/// Replaces each value by what `function` makes of it and of its partner.
pub fn update(values: &mut [f32], partners: &[f32], function: impl Fn(f32, f32) -> f32) {
    vectorized(
        #[inline(always)]
        || values.iter_mut().zip(partners).for_each(|(a, &b)| *a = function(*a, b)),
    )
}

fn combine(results: &mut [f32], [left, right]: [&[f32]; 2], function: &impl Fn(f32, f32) -> f32) {
    vectorized(
        #[inline(always)]
        || results.iter_mut().zip(left).zip(right).for_each(|((to, &a), &b)| *to = function(a, b)),
    )
}

/// `compute` gets a piece of the input and of the result.
fn map_pieces(x: &Tensor, compute: impl Fn(&[f32], &mut [f32]) + Sync) -> Tensor {
    let view = View::broadcast(x, x.shape());
    pieces::floats(x.dtype(), x.shape(), 1, |first, values| {
        compute(&view.floats(first, values.len()), values)
    })
}

fn map(x: &Tensor, function: impl Fn(f32) -> f32 + Sync) -> Tensor {
    map_pieces(x, |x, values| update(values, x, |_, x| function(x)))
}

/// `after(x, function(before(x)))`.
fn wrapped(
    x: &Tensor,
    before: impl Fn(f32) -> f32 + Sync,
    function: impl SimdUnaryOp<f32> + Sync,
    after: impl Fn(f32, f32) -> f32 + Sync,
) -> Tensor {
    map_pieces(x, |x, values| {
        update(values, x, |_, x| before(x));
        function.map_mut(values);
        update(values, x, |y, x| after(x, y));
    })
}

fn map_vectors(x: &Tensor, function: impl SimdUnaryOp<f32> + Sync) -> Tensor {
    pieces::floats(x.dtype(), x.shape(), 1, |first, values| {
        pieces::read(x, first, values);
        function.map_mut(values);
    })
}

pub fn activation(x: &Tensor, function: ActivationType, alpha: f32, beta: f32) -> Tensor {
    use ActivationType::*;
    let gate = |x: f32, y: f32| 0.5 * x * (1.0 + y);
    match function {
        Relu => map(x, |x| maximum(x, 0.0)),
        Sigmoid => map_vectors(x, vectors::Sigmoid {}),
        Tanh => map_vectors(x, vectors::Tanh {}),
        LeakyRelu => map(x, move |x| if x >= 0.0 { x } else { alpha * x }),
        Elu => map(x, |x| if x >= 0.0 { x } else { alpha * x.exp_m1() }),
        Selu => map(x, |x| beta * if x > 0.0 { x } else { alpha * x.exp_m1() }),
        Softsign => map(x, |x| x / (1.0 + x.abs())),
        Softplus => wrapped(x, move |x| beta * x, vectors::Softplus {}, move |_, y| alpha * y),
        Clip => map(x, move |x| maximum(minimum(x, beta), alpha)),
        HardSigmoid => map(x, move |x| (alpha * x + beta).clamp(0.0, 1.0)),
        ScaledTanh => wrapped(x, move |x| beta * x, vectors::Tanh {}, move |_, y| alpha * y),
        ThresholdedRelu => map(x, move |x| if x > alpha { x } else { 0.0 }),
        GeluErf => wrapped(x, |x| x * FRAC_1_SQRT_2, Erf, gate),
        GeluTanh => {
            let cubic = |x: f32| FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (x + 0.044715 * x * x * x);
            wrapped(x, cubic, vectors::Tanh {}, gate)
        }
    }
}

pub fn unary(x: &Tensor, operation: UnaryOperation) -> Tensor {
    use UnaryOperation::*;
    let integers = |function: fn(i64) -> i64| {
        Tensor::from_i64(
            x.dtype(),
            x.shape(),
            x.to_i64().iter().map(|&value| function(value)).collect(),
        )
    };
    let test = |holds: fn(f32) -> bool| {
        Tensor::from_bools(x.shape(), x.to_f32().iter().map(|&value| holds(value)))
    };
    match operation {
        Not => integers(|value| 1 - value),
        Abs if x.dtype().is_integer() => integers(i64::wrapping_abs),
        Neg if x.dtype().is_integer() => integers(i64::wrapping_neg),
        Sign if x.dtype().is_integer() => integers(i64::signum),
        IsInf => test(f32::is_infinite),
        IsNan => test(f32::is_nan),
        Exp => map_vectors(x, vectors::Exp {}),
        Erf => map_vectors(x, super::erf::Erf),
        Log => map(x, f32::ln),
        Sqrt => map(x, f32::sqrt),
        Recip => map(x, f32::recip),
        Abs => map(x, f32::abs),
        Neg => map(x, |x| -x),
        Sin => map(x, f32::sin),
        Cos => map(x, f32::cos),
        Tan => map(x, f32::tan),
        Sinh => map(x, f32::sinh),
        Cosh => map(x, f32::cosh),
        Asin => map(x, f32::asin),
        Acos => map(x, f32::acos),
        Atan => map(x, f32::atan),
        Asinh => map(x, libm::asinhf),
        Acosh => map(x, libm::acoshf),
        Atanh => map(x, libm::atanhf),
        Ceil => map(x, f32::ceil),
        Floor => map(x, f32::floor),
        Sign => map(x, |x| if x == 0.0 { 0.0 } else { x.signum() }),
        Round => map(x, f32::round_ties_even),
    }
}

/// Two operands that broadcast to a shape.
pub struct Pair<'a>(pub [&'a Tensor; 2], pub &'a [usize]);

impl Pair<'_> {
    pub fn floats(&self, to: DType, function: impl Fn(f32, f32) -> f32 + Sync) -> Tensor {
        let [left, right] = self.0.map(|x| View::broadcast(x, self.1));
        pieces::floats(to, self.1, 1, |first, values| {
            let [left, right] = [&left, &right].map(|x| x.floats(first, values.len()));
            combine(values, [&left, &right], &function);
        })
    }

    fn integers(&self, to: DType, function: impl Fn(i64, i64) -> i64 + Sync) -> Tensor {
        let [left, right] = self.0.map(|x| View::broadcast(x, self.1));
        pieces::bytes(to, self.1, 1, |first, bytes| {
            let count = bytes.len() * 8 / to.bits();
            let [left, right] = [&left, &right].map(|x| x.integers(first, count));
            let values = left.iter().zip(&*right).map(|(&a, &b)| function(a, b)).collect();
            bytes.copy_from_slice(Tensor::from_i64(to, &[count], values).bytes());
        })
    }
}

pub fn binary(
    a: &Tensor,
    b: &Tensor,
    operation: ElementWiseOperation,
    shape: &[usize],
) -> Result<Tensor> {
    use ElementWiseOperation::*;
    let (pair, same) = (Pair([a, b], shape), a.dtype());
    if same.is_float() {
        return Ok(match operation {
            Sum => pair.floats(same, |a, b| a + b),
            Prod => pair.floats(same, |a, b| a * b),
            Max => pair.floats(same, maximum),
            Min => pair.floats(same, minimum),
            Sub => pair.floats(same, |a, b| a - b),
            Div => pair.floats(same, |a, b| a / b),
            Pow if b.len() == 1 && b.to_f32()[0] == 2.0 => pair.floats(same, |a, _| a * a),
            Pow => pair.floats(same, f32::powf),
            FloorDiv => pair.floats(same, |a, b| (a / b).floor()),
            Equal => pair.floats(DType::Bool, |a, b| f32::from(a == b)),
            Greater => pair.floats(DType::Bool, |a, b| f32::from(a > b)),
            Less => pair.floats(DType::Bool, |a, b| f32::from(a < b)),
            And | Or | Xor => unreachable!("the rules allow only booleans"),
        });
    }
    Ok(match operation {
        Div | FloorDiv if volume(shape) > 0 && b.to_i64().contains(&0) => {
            return Err(EvalError::Undefined("an integer is divided by zero".into()));
        }
        And => pair.floats(same, |a, b| a * b),
        Or => pair.floats(same, |a, b| a + b),
        Xor => pair.floats(same, |a, b| a - b),
        Sum => pair.integers(same, i64::wrapping_add),
        Prod => pair.integers(same, i64::wrapping_mul),
        Max => pair.integers(same, i64::max),
        Min => pair.integers(same, i64::min),
        Sub => pair.integers(same, i64::wrapping_sub),
        Div => pair.integers(same, i64::wrapping_div),
        FloorDiv => pair.integers(same, |a, b| {
            a.wrapping_div(b) - i64::from(a.wrapping_rem(b) != 0 && (a < 0) != (b < 0))
        }),
        Equal => pair.integers(DType::Bool, |a, b| i64::from(a == b)),
        Greater => pair.integers(DType::Bool, |a, b| i64::from(a > b)),
        Less => pair.integers(DType::Bool, |a, b| i64::from(a < b)),
        Pow => pair.integers(same, |a, b| (a as f64).powf(b as f64) as i64),
    })
}

pub fn parametric_relu(x: &Tensor, slopes: &Tensor) -> Tensor {
    Pair([x, slopes], x.shape()).floats(x.dtype(), |x, slope| if x >= 0.0 { x } else { slope * x })
}

pub fn scale(x: &Tensor, axis: usize, scale: Option<&Tensor>, shift: Option<&Tensor>) -> Tensor {
    let (outer, channels, inner) = around(x.shape(), axis);
    let given = [(scale, 1.0f32), (shift, 0.0)].map(|(given, default)| {
        given.map_or(Tensor::new(&[1; 3], vec![default]), |given| {
            given.reshaped(&[1, given.len(), 1])
        })
    });
    let [scales, shifts] = given.each_ref().map(|x| View::broadcast(x, &[outer, channels, inner]));
    pieces::floats(x.dtype(), x.shape(), 1, |first, values| {
        pieces::read(x, first, values);
        scale_and_shift(values, first, &scales, &shifts);
    })
}

/// `values` start at element `first` of the views.
pub fn scale_and_shift(values: &mut [f32], first: usize, scales: &View, shifts: &View) {
    update(values, &scales.floats(first, values.len()), |x, scale| x * scale);
    update(values, &shifts.floats(first, values.len()), |x, shift| x + shift);
}
