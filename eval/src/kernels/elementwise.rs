//! Elementwise layers.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use rayon::prelude::*;
use trtforge_layers::{ActivationType, ElementWiseOperation, UnaryOperation};
use trtforge_tensor::Tensor;

use super::walk::{volume, zip_broadcast};
use crate::{EvalError, Result};

/// Fewer elements than this are not worth another thread.
const PARALLEL_CHUNK: usize = 1 << 14;

/// Unlike `f32::max`, this keeps a NaN.
pub fn maximum(a: f32, b: f32) -> f32 {
    if a > b || a.is_nan() { a } else { b }
}

pub fn minimum(a: f32, b: f32) -> f32 {
    if a < b || a.is_nan() { a } else { b }
}

fn map(x: &Tensor, function: impl Fn(f32) -> f32 + Sync) -> Tensor {
    let mut values = x.to_f32().into_owned();
    let apply = |chunk: &mut [f32]| chunk.iter_mut().for_each(|value| *value = function(*value));
    if values.len() > PARALLEL_CHUNK {
        values.par_chunks_mut(PARALLEL_CHUNK).for_each(apply);
    } else {
        apply(&mut values);
    }
    Tensor::from_f32(x.dtype(), x.shape(), values)
}

pub fn activation(x: &Tensor, function: ActivationType, alpha: f32, beta: f32) -> Tensor {
    use ActivationType::*;
    match function {
        Relu => map(x, |x| maximum(x, 0.0)),
        Sigmoid => map(x, |x| 1.0 / (1.0 + (-x).exp())),
        Tanh => map(x, f32::tanh),
        LeakyRelu => map(x, |x| if x >= 0.0 { x } else { alpha * x }),
        Elu => map(x, |x| if x >= 0.0 { x } else { alpha * x.exp_m1() }),
        Selu => map(x, |x| beta * if x > 0.0 { x } else { alpha * x.exp_m1() }),
        Softsign => map(x, |x| x / (1.0 + x.abs())),
        Softplus => {
            map(x, |x| alpha * (maximum(beta * x, 0.0) + (-(beta * x).abs()).exp().ln_1p()))
        }
        Clip => map(x, |x| maximum(minimum(x, beta), alpha)),
        HardSigmoid => map(x, |x| (alpha * x + beta).clamp(0.0, 1.0)),
        ScaledTanh => map(x, |x| alpha * (beta * x).tanh()),
        ThresholdedRelu => map(x, |x| if x > alpha { x } else { 0.0 }),
        GeluErf => map(x, |x| 0.5 * x * (1.0 + libm::erff(x * FRAC_1_SQRT_2))),
        GeluTanh => map(x, |x| {
            0.5 * x * (1.0 + (FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (x + 0.044715 * x * x * x)).tanh())
        }),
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
    let function: fn(f32) -> f32 = match operation {
        Not => return integers(|value| 1 - value),
        Abs if x.dtype().is_integer() => return integers(i64::wrapping_abs),
        Neg if x.dtype().is_integer() => return integers(i64::wrapping_neg),
        Sign if x.dtype().is_integer() => return integers(i64::signum),
        IsInf => return test(f32::is_infinite),
        IsNan => return test(f32::is_nan),
        Exp => f32::exp,
        Log => f32::ln,
        Sqrt => f32::sqrt,
        Recip => f32::recip,
        Abs => f32::abs,
        Neg => |x| -x,
        Sin => f32::sin,
        Cos => f32::cos,
        Tan => f32::tan,
        Sinh => f32::sinh,
        Cosh => f32::cosh,
        Asin => f32::asin,
        Acos => f32::acos,
        Atan => f32::atan,
        Asinh => libm::asinhf,
        Acosh => libm::acoshf,
        Atanh => libm::atanhf,
        Ceil => f32::ceil,
        Floor => f32::floor,
        Erf => libm::erff,
        Sign => |x| if x == 0.0 { 0.0 } else { x.signum() },
        Round => f32::round_ties_even,
    };
    map(x, function)
}

struct Pair<'a, T> {
    values: [&'a [T]; 2],
    shapes: [&'a [usize]; 2],
    shape: &'a [usize],
}

impl<T: Copy + PartialOrd> Pair<'_, T> {
    fn zip<U>(&self, function: impl Fn(T, T) -> U) -> Vec<U> {
        zip_broadcast(self.shape, self.shapes, self.values, function)
    }

    fn compare(&self, operation: ElementWiseOperation) -> Tensor {
        let wanted = match operation {
            ElementWiseOperation::Less => std::cmp::Ordering::Less,
            ElementWiseOperation::Greater => std::cmp::Ordering::Greater,
            _ => std::cmp::Ordering::Equal,
        };
        Tensor::from_bools(self.shape, self.zip(|a, b| a.partial_cmp(&b) == Some(wanted)))
    }
}

pub fn binary(
    a: &Tensor,
    b: &Tensor,
    operation: ElementWiseOperation,
    shape: &[usize],
) -> Result<Tensor> {
    use ElementWiseOperation::*;
    let shapes = [a.shape(), b.shape()];
    if a.dtype().is_float() {
        let pair = Pair { values: [&a.to_f32(), &b.to_f32()], shapes, shape };
        let values = match operation {
            Sum => pair.zip(|a, b| a + b),
            Prod => pair.zip(|a, b| a * b),
            Max => pair.zip(maximum),
            Min => pair.zip(minimum),
            Sub => pair.zip(|a, b| a - b),
            Div => pair.zip(|a, b| a / b),
            Pow => pair.zip(f32::powf),
            FloorDiv => pair.zip(|a, b| (a / b).floor()),
            Equal | Greater | Less => return Ok(pair.compare(operation)),
            And | Or | Xor => unreachable!("the rules allow only booleans"),
        };
        return Ok(Tensor::from_f32(a.dtype(), shape, values));
    }
    let pair = Pair { values: [&a.to_i64(), &b.to_i64()], shapes, shape };
    let values = match operation {
        Div | FloorDiv if volume(shape) > 0 && pair.values[1].contains(&0) => {
            return Err(EvalError::Undefined("an integer is divided by zero".into()));
        }
        Sum => pair.zip(i64::wrapping_add),
        Prod | And => pair.zip(i64::wrapping_mul),
        Max | Or => pair.zip(i64::max),
        Min => pair.zip(i64::min),
        Sub => pair.zip(i64::wrapping_sub),
        Div => pair.zip(i64::wrapping_div),
        FloorDiv => pair.zip(|a, b| {
            a.wrapping_div(b) - i64::from(a.wrapping_rem(b) != 0 && (a < 0) != (b < 0))
        }),
        Xor => pair.zip(|a, b| a ^ b),
        Equal | Greater | Less => return Ok(pair.compare(operation)),
        Pow => pair.zip(|a, b| (a as f64).powf(b as f64) as i64),
    };
    Ok(Tensor::from_i64(a.dtype(), shape, values))
}

pub fn parametric_relu(x: &Tensor, slopes: &Tensor) -> Tensor {
    let pair = Pair {
        values: [&x.to_f32(), &slopes.to_f32()],
        shapes: [x.shape(), slopes.shape()],
        shape: x.shape(),
    };
    Tensor::from_f32(
        x.dtype(),
        x.shape(),
        pair.zip(|x, slope| if x >= 0.0 { x } else { slope * x }),
    )
}

pub fn scale(x: &Tensor, axis: usize, scale: Option<&Tensor>, shift: Option<&Tensor>) -> Tensor {
    let [scales, shifts] = [(scale, 1.0), (shift, 0.0)]
        .map(|(given, default)| given.map_or(vec![default], |weights| weights.to_f32().into()));
    let mut values = x.to_f32().into_owned();
    for (channel, plane) in values.chunks_mut(volume(&x.shape()[axis + 1..]).max(1)).enumerate() {
        plane.iter_mut().for_each(|value| {
            *value = *value * scales[channel % scales.len()] + shifts[channel % shifts.len()]
        });
    }
    Tensor::from_f32(x.dtype(), x.shape(), values)
}
