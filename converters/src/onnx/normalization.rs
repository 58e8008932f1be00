//! Operators that rescale by statistics of their input.

use trtforge_layers::UnaryOperation;

use super::{dtype_attribute, to_float32};
use crate::prelude::*;

/// Before opset 13, these act on everything from the axis on as one row.
fn along_rows(
    compute: fn(&Builder, &Value, usize) -> Result<Value>,
) -> impl Fn(&Op, &Builder) -> Result<Value> {
    move |op, b| {
        let x = op.input(0)?;
        if op.opset() >= 13 {
            return compute(b, &x, op.axis_or("axis", -1, x.rank())?);
        }
        let axis = op.axis_or("axis", 1, x.rank())?;
        b.reshape(&compute(b, &b.merge_axes(&x, axis..x.rank())?, axis)?, x.shape())
    }
}

/// Not the logarithm of a softmax, which underflows.
pub(crate) fn log_softmax(b: &Builder, x: &Value, axis: usize) -> Result<Value> {
    super::in_float32(b, x, |x| {
        let shifted = b.sub(x, b.reduce(ReduceOperation::Max, x, &[axis], true)?)?;
        b.sub(&shifted, b.log(&b.sum(&b.exp(&shifted)?, &[axis])?)?)
    })
}

/// The type of a normalization's statistics. They are computed in float32, which is no less exact.
fn stash_type(op: &Op, b: &Builder) -> Result<DType> {
    let dtype = dtype_attribute(op, "stash_type")?.unwrap_or(DType::Float32);
    b.carrier(dtype).map(|_| dtype)
}

/// Normalises over `axes` in float32, and gives the type of `x` back.
pub(crate) fn normalize(
    b: &Builder,
    x: &Value,
    scale: &Value,
    bias: Option<&Value>,
    axes: &[usize],
    epsilon: f32,
) -> Result<Value> {
    let bias = bias.map_or(Ok(Value::number(DType::Float32, 0.0)), |bias| to_float32(b, bias))?;
    super::in_float32(b, x, |x| b.normalize(x, &to_float32(b, scale)?, &bias, axes, epsilon))
}

/// The mean and the inverse standard deviation over `axes`, in float32.
pub(crate) fn statistics(
    b: &Builder,
    x: &Value,
    axes: &[usize],
    epsilon: f32,
) -> Result<[Value; 2]> {
    let x = to_float32(b, x)?;
    let mean = b.mean(&x, axes)?;
    let centred = b.sub(&x, &mean)?;
    let deviation = b.sqrt(&b.add(b.mean(&b.mul(&centred, &centred)?, axes)?, epsilon)?)?;
    Ok([mean, b.unary(UnaryOperation::Recip, &deviation)?])
}

fn layer_normalization(op: &Op, b: &Builder) -> Result<Vec<Value>> {
    let [x, scale] = op.inputs()?;
    let axes: Vec<usize> = (op.axis_or("axis", -1, x.rank())?..x.rank()).collect();
    let (epsilon, stash) = (op.attribute_or("epsilon", 1e-5)?, stash_type(op, b)?);
    let mut outputs =
        vec![normalize(b, &x, &scale, op.optional_input(2).as_ref(), &axes, epsilon)?];
    if op.wants_output(1) || op.wants_output(2) {
        for statistic in statistics(b, &x, &axes, epsilon)? {
            outputs.push(b.cast(&statistic, stash)?);
        }
    }
    Ok(outputs)
}

pub fn table() -> Vec<Converter> {
    vec![
        row("LayerNormalization", 17.., layer_normalization),
        row("LogSoftmax", 1.., along_rows(log_softmax)),
        row("Softmax", 1.., along_rows(Builder::softmax)),
    ]
}
