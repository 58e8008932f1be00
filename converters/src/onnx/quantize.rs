//! Quantization, and the operators on quantized tensors.

use super::convolution::convolve;
use crate::common::quantization::{
    Quantization, Quantized, centred_matmul, centred_product, rescale,
};
use crate::prelude::*;

pub(crate) fn parameters(op: &Op) -> Result<Quantization> {
    Ok(Quantization {
        block_size: op.attribute_or("block_size", 0)?,
        ..Quantization::at(op, 1, op.attribute_or("axis", 1)?)?
    })
}

pub(crate) fn quantize_linear(op: &Op, b: &Builder) -> Result<Value> {
    let (mut x, mut quantization) = (op.input(0)?, parameters(op)?);
    if let Some(precision) = dtype_attribute(op, "precision")? {
        (x, quantization.scale) = (b.cast(&x, precision)?, b.cast(&quantization.scale, precision)?);
    }
    let to = quantization.dtype_or(dtype_attribute(op, "output_dtype")?.unwrap_or(DType::UInt8));
    quantization.quantize(b, &x, to, op.attribute_or("saturate", true)?)
}

pub(crate) fn dequantize_linear(op: &Op, b: &Builder) -> Result<Value> {
    let quantization = parameters(op)?;
    quantization.dequantize(
        b,
        &op.input(0)?,
        dtype_attribute(op, "output_dtype")?.unwrap_or(quantization.scale.dtype()),
    )
}

fn dynamic_quantize_linear(op: &Op, b: &Builder) -> Result<[Option<Value>; 3]> {
    let x = op.input(0)?;
    let fitted = Quantization::fitted_to(b, &x)?;
    Ok([Some(fitted.quantize(b, &x, DType::UInt8, true)?), Some(fitted.scale), fitted.zero_point])
}

/// Quantizes a float32 result with the scale at input `index` and the zero point at the next input.
pub(crate) fn requantize(
    op: &Op,
    b: &Builder,
    result: &Value,
    index: usize,
    default: DType,
) -> Result<Value> {
    let output = Quantization::at(op, index, 1)?;
    let scale = to_float32(b, &output.scale)?;
    Quantization { scale, ..output.clone() }.quantize(b, result, output.dtype_or(default), true)
}

fn matmul_integer(op: &Op, b: &Builder) -> Result<Value> {
    let [x, weights] = op.inputs()?;
    centred_matmul(
        b,
        (&x, &Quantization::unscaled(op.optional_input(2), -2)),
        (&weights, &Quantization::unscaled(op.optional_input(3), -1)),
    )
}

fn qlinear_matmul(op: &Op, b: &Builder) -> Result<Value> {
    let (x, rows, columns) =
        (op.input(0)?, Quantization::at(op, 1, -2)?, Quantization::at(op, 4, -1)?);
    let product = centred_matmul(b, (&x, &rows), (&op.input(3)?, &columns))?;
    requantize(op, b, &rescale(b, &product, [(&rows, -2), (&columns, -1)])?, 6, x.dtype())
}

fn centred_convolution(op: &Op, b: &Builder, x: Quantized, kernel: Quantized) -> Result<Value> {
    let terms = kernel.0.shape().iter().skip(1).product();
    centred_product(b, x, kernel, &terms, |x, kernel| convolve(op, b, x, kernel, None))
}

fn conv_integer(op: &Op, b: &Builder) -> Result<Value> {
    let [x, kernel] = op.inputs()?;
    centred_convolution(
        op,
        b,
        (&x, &Quantization::unscaled(op.optional_input(2), 1)),
        (&kernel, &Quantization::unscaled(op.optional_input(3), 0)),
    )
}

pub(crate) fn quantized_convolution(op: &Op, b: &Builder, x: &Value) -> Result<Value> {
    let (input, filters) = (Quantization::at(op, 1, 1)?, Quantization::at(op, 4, 0)?);
    let mut product = centred_convolution(op, b, (x, &input), (&op.input(3)?, &filters))?;
    if let Some(bias) = op.optional_input(8) {
        product = b.add(&product, b.along(&bias, 1, product.rank())?)?;
    }
    requantize(op, b, &rescale(b, &product, [(&input, 1), (&filters, 1)])?, 6, x.dtype())
}

pub fn table() -> Vec<Converter> {
    vec![
        row("DequantizeLinear", 10.., dequantize_linear),
        row("DynamicQuantizeLinear", 11.., dynamic_quantize_linear),
        row("QLinearConv", 10.., |op, b| quantized_convolution(op, b, &op.input(0)?)),
        row("QLinearMatMul", 10.., qlinear_matmul),
        row("QuantizeLinear", 10.., quantize_linear),
    ]
}

/// Operators with quantized inputs and an exact int32 output, which involves no rounding.
pub fn integer_products() -> Vec<Converter> {
    vec![row("ConvInteger", 10.., conv_integer), row("MatMulInteger", 10.., matmul_integer)]
}
