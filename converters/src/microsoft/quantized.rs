//! ONNX Runtime's operators on quantized tensors.

use trtforge_layers::ElementWiseOperation;

use super::fused::add_optional_input;
use crate::common::quantization::{Quantization, Quantized, centred_matmul, rescale};
use crate::onnx::pooling::average;
use crate::onnx::quantize::{dequantize_linear, quantize_linear, requantize};
use crate::prelude::*;

/// Reinterprets packed bytes as a matrix of `dtype` with `rows` rows, without copying.
pub(super) fn unpacked(packed: &Tensor, dtype: DType, rows: usize) -> Result<Value> {
    let shape =
        vec![rows, (packed.bytes().len() * 8 / dtype.bits()).checked_div(rows).unwrap_or(0)];
    match Tensor::from_bytes(dtype, shape, packed.bytes().clone()) {
        Ok(codes) => Ok(codes.into()),
        Err(error) => invalid!("its packed input does not have {rows} rows: {error}"),
    }
}

/// What the codes of bitsandbytes' FP4 stand for. The fourth bit is the sign.
const FP4: [f32; 8] = [0.0, 1.0 / 192.0, 2.0 / 3.0, 1.0, 1.0 / 3.0, 0.5, 1.0 / 6.0, 0.25];
/// The same for NF4, whose numbers are quantiles of the normal distribution.
const NF4: [f32; 16] = [
    -1.0,
    -0.6961928,
    -0.52507305,
    -0.3949175,
    -0.28444138,
    -0.18477343,
    -0.091050036,
    0.0,
    0.0795803,
    0.1609302,
    0.2461123,
    0.33791524,
    0.44070983,
    0.562617,
    0.72295684,
    1.0,
];

/// TensorRT has no type for these codes, so the engine gets floats.
fn matmul_bnb4(op: &Op, b: &Builder) -> Result<Value> {
    op.ignore(&["training_mode"]);
    let (x, codes, scales) =
        (op.input(0)?, packed_input(op, 1, "B")?, packed_input(op, 2, "absmax")?);
    let shape = [op.attribute::<usize>("N")?, op.attribute("K")?];
    let (block, count) = (op.attribute::<usize>("block_size")?, shape[0].saturating_mul(shape[1]));
    require!(
        block > 0
            && codes.dtype() == DType::UInt8
            && codes.len() == count.div_ceil(2)
            && scales.len() == count.div_ceil(block),
        "its codes and scales do not fit `N`, `K` and `block_size`"
    );
    let table: [f32; 16] = match op.attribute::<i64>("quant_type")? {
        0 => std::array::from_fn(|code| if code < 8 { FP4[code] } else { -FP4[code - 8] }),
        1 => NF4,
        other => invalid!("attribute `quant_type` is {other}, and must be 0 or 1"),
    };
    let (dtype, step) = (x.dtype(), format!("Bnb4 {block} {table:?}"));
    let weights = Tensor::from_step(dtype, &shape, step, vec![codes, scales], move |parts| {
        let (scales, codes) =
            (parts[1].to_f32(), parts[0].bytes().iter().flat_map(|pair| [pair >> 4, pair & 15]));
        let weight = |(at, code): (usize, u8)| table[usize::from(code)] * scales[at / block];
        Tensor::from_f32(dtype, &shape, codes.take(count).enumerate().map(weight).collect())
    });
    match op.attribute_or("transB", true)? {
        true => b.matmul(&x, &b.transpose(&weights.into(), &[1, 0])?),
        false => b.matmul(&x, &weights.into()),
    }
}

fn packed_input(op: &Op, index: usize, name: &str) -> Result<Tensor> {
    op.constant_input(index, name)?.map_or_else(|| invalid!("input `{name}` is missing"), Ok)
}

pub(super) fn unsigned_type(bits: i64) -> Result<DType> {
    match bits {
        2 => Ok(DType::UInt2),
        4 => Ok(DType::UInt4),
        8 => Ok(DType::UInt8),
        _ => decline!("its weights have {bits} bits; quantize to 2, 4 or 8"),
    }
}

/// Sorts the columns of `x` and of the codes by their block, which GPTQ's activation order scatters.
fn sorted_by_block(
    b: &Builder,
    [x, codes]: [&Value; 2],
    blocks: &[i64],
    block_size: usize,
) -> Result<[Value; 2]> {
    let mut order = Vec::from_iter(0..blocks.len());
    order.sort_by_key(|&column| blocks[column]);
    let matrix = codes.constant().expect("they were unpacked");
    let width = matrix.shape()[1];
    if blocks.len() > width
        || order.iter().enumerate().any(|(at, &column)| blocks[column] != (at / block_size) as i64)
    {
        decline!("input `g_idx` does not put {block_size} columns into each block");
    }
    let numbers = matrix.cast(DType::UInt8);
    let columns = || order.iter().copied().chain(order.len()..width);
    let sorted =
        numbers.bytes().chunks(width.max(1)).flat_map(|row| columns().map(|column| row[column]));
    let sorted = Tensor::new(matrix.shape(), sorted.collect()).cast(matrix.dtype());
    let order = Tensor::vector(order.iter().map(|&column| column as i64).collect());
    Ok([b.gather(x, &order.into(), resolve_axis(-1, x.rank())?)?, sorted.into()])
}

fn matmul_n_bits(op: &Op, b: &Builder) -> Result<Value> {
    let (x, depth, columns, block_size): (_, usize, usize, usize) =
        (op.input(0)?, op.attribute("K")?, op.attribute("N")?, op.attribute("block_size")?);
    let dtype = unsigned_type(op.attribute_or("bits", 4)?)?;
    if op.attribute_or("weight_prepacked", false)? {
        decline!("attribute `weight_prepacked` is set; save the model without prepacking");
    }
    // `accuracy_level` is the lowest accuracy the model accepts. We always compute at full
    // accuracy.
    op.ignore(&["accuracy_level"]);
    require!(block_size > 0, "attribute `block_size` is 0");
    let blocks = [columns, depth.div_ceil(block_size)].map(Dim::from);
    let zero_point = match op.optional_input(3) {
        None => Value::number(dtype, f64::from(1 << (dtype.bits() - 1))),
        Some(floats) if floats.dtype().is_float() => b.reshape(&floats, &blocks)?,
        Some(_) => b.slice(
            &b.cast(
                &unpacked(&packed_input(op, 3, "zero_points")?, dtype, columns)?,
                DType::Float32,
            )?,
            1,
            Span::new(0, &blocks[1]),
        )?,
    };
    let quantization = Quantization {
        scale: b.reshape(&op.input(2)?, &blocks)?,
        zero_point: Some(zero_point),
        axis: 1,
        block_size,
    };
    let codes = unpacked(&packed_input(op, 1, "B")?, dtype, columns)?;
    let [x, codes] = match op.constant_input(4, "g_idx")?.as_ref().map(Tensor::to_i64) {
        Some(blocks) => {
            sorted_by_block(b, [&x, &codes], &blocks[..depth.min(blocks.len())], block_size)?
        }
        None => [x, codes],
    };
    let weights = quantization.dequantize(b, &codes, x.dtype())?;
    add_optional_input(
        op,
        b,
        b.matmul_transposed(&x, false, &b.slice(&weights, 1, Span::new(0, depth))?, true)?,
        5,
    )
}

fn scaled_matmul(b: &Builder, x: Quantized, weights: Quantized) -> Result<Value> {
    rescale(b, &centred_matmul(b, x, weights)?, [(x.1, -2), (weights.1, -1)])
}

fn dynamic_quantize_matmul(op: &Op, b: &Builder) -> Result<Value> {
    let [x, weights] = op.inputs()?;
    let fitted = Quantization::fitted_to(b, &x)?;
    let product = scaled_matmul(
        b,
        (&fitted.quantize(b, &x, DType::UInt8, true)?, &fitted),
        (&weights, &Quantization::at(op, 2, -1)?),
    )?;
    add_optional_input(op, b, product, 4)
}

/// The product of the first two inputs in floats. Their scales and zero points are the inputs at these places.
pub(super) fn integer_matmul(
    op: &Op,
    b: &Builder,
    scales: [usize; 2],
    zero_points: [usize; 2],
) -> Result<Value> {
    let ([x, weights], dtype) = (op.inputs()?, op.input(scales[0])?.dtype());
    let quantization = |at: usize| -> Result<_> {
        Ok(Quantization {
            scale: op.input(scales[at])?,
            ..Quantization::unscaled(op.optional_input(zero_points[at]), at as i64 - 2)
        })
    };
    b.cast(&scaled_matmul(b, (&x, &quantization(0)?), (&weights, &quantization(1)?))?, dtype)
}

fn matmul_integer_to_float(op: &Op, b: &Builder) -> Result<Value> {
    add_optional_input(op, b, integer_matmul(op, b, [2, 3], [4, 5])?, 6)
}

fn gemm(op: &Op, b: &Builder) -> Result<Value> {
    let operand = |index: usize, name: &str| {
        b.transpose(&op.input(index)?, &if op.attribute_or(name, false)? { [1, 0] } else { [0, 1] })
    };
    let (x, rows, columns) =
        (operand(0, "transA")?, Quantization::at(op, 1, -2)?, Quantization::at(op, 4, -1)?);
    let product = add_optional_input(
        op,
        b,
        centred_matmul(b, (&x, &rows), (&operand(3, "transB")?, &columns))?,
        6,
    )?;
    let result = b.mul(
        rescale(b, &product, [(&rows, -2), (&columns, -1)])?,
        op.attribute_or("alpha", 1f32)?,
    )?;
    if op.optional_input(7).is_some() {
        requantize(op, b, &result, 7, x.dtype())
    } else {
        Ok(result)
    }
}

/// Dequantizes input `index` to float32. The next two inputs are its scale and zero point.
fn dequantized_input(op: &Op, b: &Builder, index: usize) -> Result<Value> {
    Quantization::at(op, index + 1, 1)?.dequantize(b, &op.input(index)?, DType::Float32)
}

/// A converter that dequantizes its one input, applies `compute`, and quantizes the result.
fn unary(
    compute: fn(&Op, &Builder, &Value) -> Result<Value>,
) -> impl Fn(&Op, &Builder) -> Result<Value> {
    move |op, b| {
        requantize(op, b, &compute(op, b, &dequantized_input(op, b, 0)?)?, 3, op.input(0)?.dtype())
    }
}

fn binary(operation: ElementWiseOperation) -> impl Fn(&Op, &Builder) -> Result<Value> {
    move |op, b| {
        requantize(
            op,
            b,
            &b.binary(
                operation,
                dequantized_input(op, b, 0)?.into(),
                dequantized_input(op, b, 3)?.into(),
            )?,
            6,
            op.input(0)?.dtype(),
        )
    }
}

fn with_channels_first(
    op: &Op,
    b: &Builder,
    x: &Value,
    pool: impl Fn(&Value) -> Result<Value>,
) -> Result<Value> {
    let channels =
        if op.attribute_or("channels_last", false)? { resolve_axis(-1, x.rank())? } else { 1 };
    b.move_axis(&pool(&b.move_axis(x, channels, 1)?)?, 1, channels)
}

fn softmax(op: &Op, b: &Builder, x: &Value) -> Result<Value> {
    let axis = op.axis_or("axis", -1, x.rank())?;
    let end = if op.attribute::<i64>("opset")? < 13 { x.rank() } else { axis + 1 };
    b.reshape(&b.softmax(&b.merge_axes(x, axis..end)?, axis)?, x.shape())
}

fn concat(op: &Op, b: &Builder) -> Result<Value> {
    let parts = (2..2 + op.inputs_from(2)?.len())
        .step_by(3)
        .map(|index| dequantized_input(op, b, index))
        .collect::<Result<Vec<_>>>()?;
    let first = op.input(2)?;
    requantize(
        op,
        b,
        &b.concat(&parts, resolve_axis(op.attribute("axis")?, first.rank())?)?,
        0,
        first.dtype(),
    )
}

fn select(op: &Op, b: &Builder) -> Result<Value> {
    requantize(
        op,
        b,
        &b.select(&op.input(0)?, dequantized_input(op, b, 1)?, dequantized_input(op, b, 4)?)?,
        7,
        op.input(1)?.dtype(),
    )
}

pub fn table() -> Vec<Converter> {
    let leaky_relu = |op: &Op, b: &Builder, x: &Value| {
        b.activation_with(ActivationType::LeakyRelu, x, op.attribute_or("alpha", 0.01)?, 0.0)
    };
    let global_average = |op: &Op, b: &Builder, x: &Value| {
        with_channels_first(op, b, x, |x| b.mean(x, &(2..x.rank()).collect::<Vec<_>>()))
    };
    vec![
        row("com.microsoft::DequantizeLinear", 1.., dequantize_linear),
        row("com.microsoft::DynamicQuantizeMatMul", 1.., dynamic_quantize_matmul),
        row("com.microsoft::MatMulBnb4", 1.., matmul_bnb4),
        row("com.microsoft::MatMulNBits", 1.., matmul_n_bits),
        row("com.microsoft::QGemm", 1.., gemm),
        row("com.microsoft::QLinearAdd", 1.., binary(ElementWiseOperation::Sum)),
        row(
            "com.microsoft::QLinearAveragePool",
            1..,
            unary(|op, b, x| with_channels_first(op, b, x, |x| average(op, b, x))),
        ),
        row("com.microsoft::QLinearConcat", 1.., concat),
        row("com.microsoft::QLinearGlobalAveragePool", 1.., unary(global_average)),
        row("com.microsoft::QLinearLeakyRelu", 1.., unary(leaky_relu)),
        row("com.microsoft::QLinearMul", 1.., binary(ElementWiseOperation::Prod)),
        row(
            "com.microsoft::QLinearSigmoid",
            1..,
            unary(|_, b, x| b.activation(ActivationType::Sigmoid, x)),
        ),
        row("com.microsoft::QLinearSoftmax", 1.., unary(softmax)),
        row("com.microsoft::QLinearWhere", 1.., select),
        row("com.microsoft::QuantizeLinear", 1.., quantize_linear),
    ]
}

pub fn integer_products() -> Vec<Converter> {
    vec![row("com.microsoft::MatMulIntegerToFloat", 1.., matmul_integer_to_float)]
}
