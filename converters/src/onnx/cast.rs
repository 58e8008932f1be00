//! Changes of element type.

use crate::prelude::*;

/// The rounding modes of a cast to the exponent-only type float8e8m0. Each rounds up when the
/// mantissa is at least the listed threshold.
const ROUNDINGS: [(&str, f64); 3] =
    [("up", 1.0 + f32::EPSILON as f64), ("nearest", 1.5), ("down", 2.0)];

pub(crate) fn to_power_of_two(
    b: &Builder,
    x: &Value,
    rounds_up_from: f64,
    saturate: bool,
) -> Result<Value> {
    let (x, [least, greatest]) =
        (b.abs(&b.cast(x, DType::Float32)?)?, [-127, 127].map(|exponent| 2f64.powi(exponent)));
    let [below, _] = b.power_below(&x, -127..=127)?;
    let rounded =
        b.select(&b.less(b.div(&x, &below)?, rounds_up_from)?, &below, b.mul(&below, 2)?)?;
    let limited = match saturate {
        true => b.select(&b.is_nan(&x)?, &x, b.min(rounded, greatest)?)?,
        false => b.select(
            &b.and(b.at_most(least, &x)?, b.at_most(&rounded, greatest)?)?,
            rounded,
            f64::NAN,
        )?,
    };
    b.reinterpret(&limited, DType::Float8E8M0)
}

fn convert(op: &Op, b: &Builder, to: DType) -> Result<Value> {
    let (x, saturate, rounding) =
        (op.input(0)?, op.attribute_or("saturate", true)?, op.choice("round_mode", &ROUNDINGS)?);
    match to {
        _ if to == x.dtype() => Ok(x),
        DType::Float32 if x.dtype() == DType::Float64 && !b.is_sketch() => b.round_to_float32(&x),
        DType::Float8E8M0 => to_power_of_two(b, &x, rounding, saturate),
        _ if to.is_float() && to.bits() <= 8 => b.round_to_minifloat(&x, to, saturate),
        _ => b.cast(&x, to),
    }
}

fn target(op: &Op) -> Result<DType> {
    dtype_attribute(op, "to")?.map_or_else(|| invalid!("attribute `to` is missing"), Ok)
}

fn bit_cast(op: &Op, b: &Builder) -> Result<Value> {
    let (x, to) = (op.input(0)?, target(op)?);
    require!(x.dtype().bits() == to.bits(), "{} and {to} differ in bit width", x.dtype());
    match x.constant() {
        Some(tensor) => Tensor::from_bytes(to, tensor.shape().to_vec(), tensor.bytes().clone())
            .map_or_else(|error| invalid!("{error}"), |bits| Ok(bits.into())),
        None if x.dtype() == to || (!x.dtype().is_float() && !to.is_float()) => b.cast(&x, to),
        None => decline!(
            "no TensorRT layer reads or writes the bits of a float, so {} cannot become {to}",
            x.dtype()
        ),
    }
}

pub fn table() -> Vec<Converter> {
    vec![
        row("BitCast", 26.., bit_cast),
        row("Cast", 6.., |op, b| convert(op, b, target(op)?)),
        row("CastLike", 15.., |op, b| convert(op, b, op.input(1)?.dtype())),
    ]
}
