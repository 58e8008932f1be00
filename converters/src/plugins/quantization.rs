//! The quantization nodes that NVIDIA's ModelOpt writes, and that NVIDIA's parser builds itself.

use trtforge_layers::NVFP4_BLOCK;

use super::plugin;
use crate::common::quantization::Quantization;
use crate::common::standard::Standard;
use crate::onnx::cast::to_power_of_two;
use crate::onnx::quantize::{dequantize_linear, parameters, quantize_linear};
use crate::prelude::*;

/// The largest float4 number.
const LARGEST_FLOAT4: f64 = 6.0;
const LARGEST_FLOAT8: f64 = 448.0;
/// The elements that share one scale in MXFP8.
const MX_BLOCK: usize = 32;
/// ONNX's number for float8 E4M3.
const FLOAT8_CODE: i64 = 17;

fn quantize(to: DType) -> impl Fn(&Op, &Standard) -> Result<Value> + Send + Sync {
    move |op, standard| parameters(op)?.quantize(standard.b, &op.input(0)?, to, true)
}

/// Gives float4 numbers and a float8 scale for each block, which is in units of the second input.
fn dynamic_float4(op: &Op, standard: &Standard) -> Result<[Option<Value>; 2]> {
    let (b, [x, unit]) = (standard.b, op.inputs()?);
    let (axis, size) =
        (op.axis_or("axis", -1, x.rank())?, op.attribute_or("block_size", NVFP4_BLOCK)?);
    let blocks = x.shape()[axis].floor_div(size.max(1));
    if op.attribute_or("scale_type", FLOAT8_CODE)? != FLOAT8_CODE {
        decline!("only float8 E4M3 scales are supported");
    }
    require!(
        unit.volume() == 1 && &blocks * size == x.shape()[axis],
        "it needs one scale, and whole blocks of {size} along axis {axis} of {x}"
    );
    if size == NVFP4_BLOCK
        && let Some(native) = b.quantize_dynamically(&x, &unit, axis)?
    {
        return Ok(native.map(Some));
    }
    let split = b.reshape_axes(&to_float32(b, &x)?, axis..axis + 1, &[blocks, size.into()])?;
    let (unit, largest) = (
        b.reshape(&to_float32(b, &unit)?, &[])?,
        b.reduce(ReduceOperation::Max, &b.abs(&split)?, &[axis + 1], true)?,
    );
    let scales = b.cast(&b.div(b.div(largest, LARGEST_FLOAT4)?, &unit)?, DType::Float8E4M3Fn)?;
    let step = b.mul(b.cast(&scales, DType::Float32)?, unit)?;
    let ratios = b.select(&b.equal(&step, 0)?, 0, b.div(split, &step)?)?;
    Ok([
        b.cast(&b.reshape(&ratios, x.shape())?, DType::Float4E2M1)?,
        b.squeeze(&scales, &[axis + 1])?,
    ]
    .map(Some))
}

/// MXFP8's blocks, whose scales are powers of two. ModelOpt stores those of weights as their biased exponents.
fn power_of_two_blocks(op: &Op, b: &Builder, scales: &Value) -> Result<Quantization> {
    let scale = match scales.dtype() {
        DType::UInt8 => {
            let powers =
                Tensor::vector((-127..=128).map(|exponent| 2f64.powi(exponent) as f32).collect());
            b.gather(&powers.into(), &b.cast(scales, DType::Int32)?, 0)?
        }
        _ => b.cast(scales, DType::Float32)?,
    };
    let (axis, block_size) =
        (op.attribute_or("axis", -1)?, op.attribute_or("block_size", MX_BLOCK)?);
    Ok(Quantization { scale, zero_point: None, axis, block_size })
}

fn to_float8(op: &Op, b: &Builder, x: &Value, scales: &Value) -> Result<Value> {
    if op.attribute_or("output_dtype", FLOAT8_CODE)? != FLOAT8_CODE {
        decline!("only float8 E4M3 results are supported");
    }
    let scales = power_of_two_blocks(op, b, scales)?;
    let ratios = b.div(to_float32(b, x)?, scales.broadcast_parameter(b, &scales.scale, x)?)?;
    scales.round(b, &ratios, DType::Float8E4M3Fn, true)
}

/// Each block's scale is the least power of two with which its numbers fit.
fn dynamic_float8(op: &Op, standard: &Standard) -> Result<[Value; 2]> {
    let (b, x) = (standard.b, op.input(0)?);
    let (axis, size) =
        (op.axis_or("axis", -1, x.rank())?, op.attribute_or("block_size", MX_BLOCK)?);
    let blocks = x.shape()[axis].floor_div(size.max(1));
    require!(
        &blocks * size == x.shape()[axis],
        "it needs whole blocks of {size} along axis {axis} of {x}"
    );
    let split = b.reshape_axes(&to_float32(b, &x)?, axis..axis + 1, &[blocks, size.into()])?;
    let largest = b.reduce(ReduceOperation::Max, &b.abs(&split)?, &[axis + 1], false)?;
    // A GPU may take a smaller scale for 0.
    let least = b.max(b.div(largest, LARGEST_FLOAT8)?, f32::MIN_POSITIVE)?;
    let scales = to_power_of_two(b, &least, 1.0 + f64::from(f32::EPSILON), true)?;
    Ok([to_float8(op, b, &x, &scales)?, scales])
}

fn from_float8(op: &Op, standard: &Standard) -> Result<Value> {
    let (b, [x, scales]) = (standard.b, op.inputs()?);
    let scales = power_of_two_blocks(op, b, &scales)?;
    let floats = b.mul(scales.centre(b, &x)?, scales.broadcast_parameter(b, &scales.scale, &x)?)?;
    b.cast(&floats, dtype_attribute(op, "output_dtype")?.unwrap_or(DType::Float32))
}

pub(super) fn table() -> Vec<Converter> {
    let dequantize = |op: &Op, standard: &Standard| dequantize_linear(op, standard.b);
    vec![
        plugin(&["trt::"], "DequantizeLinear", dequantize),
        plugin(&["trt::"], "QuantizeLinear", |op, standard| quantize_linear(op, standard.b)),
        plugin(&["trt::"], "TRT_INT4DequantizeLinear", dequantize),
        plugin(&["trt::"], "TRT_INT4QuantizeLinear", quantize(DType::Int4)),
        plugin(&["trt::"], "TRT_MXFP8DequantizeLinear", from_float8),
        plugin(&["trt::"], "TRT_MXFP8DynamicQuantize", dynamic_float8),
        plugin(&["trt::"], "TRT_MXFP8QuantizeLinear", |op, standard| {
            to_float8(op, standard.b, &op.input(0)?, &op.input(1)?)
        }),
        plugin(&["trt::"], "TRT_FP4DynamicQuantize", dynamic_float4),
        plugin(&["trt::"], "TRT_FP8DequantizeLinear", dequantize),
        plugin(&["trt::"], "TRT_FP8QuantizeLinear", quantize(DType::Float8E4M3Fn)),
    ]
}
