//! Mixtures of experts. All experts run, in two matmuls: shapes stay fixed, and int4 weights stay in int4.

use trtforge_layers::{ActivationType, TopKOperation};

use super::quantized::{unpacked, unsigned_type};
use crate::common::quantization::Quantization;
use crate::onnx::activation::swish;
use crate::prelude::*;

/// One linear layer of all experts.
struct Linear {
    /// For the second layer `[outputs, experts · inputs]`, and otherwise `[experts · outputs, inputs]`.
    weights: Value,
    /// `[experts, outputs]`.
    bias: Option<Value>,
}

/// Reads the layer with this number, from 0.
type ReadLinear = fn(&Op, &Builder, usize) -> Result<Option<Linear>>;

/// From `[experts, outputs, inputs]`.
fn as_matrix(b: &Builder, x: &Value, layer: usize) -> Result<Value> {
    x.dims::<3>()?;
    if layer == 1 { b.merge_axes(&b.move_axis(x, 0, 1)?, 1..3) } else { b.merge_axes(x, 0..2) }
}

fn float_linear(op: &Op, b: &Builder, layer: usize) -> Result<Option<Linear>> {
    let Some(weights) = op.optional_input(2 + 2 * layer) else { return Ok(None) };
    Ok(Some(Linear {
        weights: as_matrix(b, &weights, layer)?,
        bias: op.optional_input(3 + 2 * layer),
    }))
}

fn quantized_linear(op: &Op, b: &Builder, layer: usize) -> Result<Option<Linear>> {
    let bits = op.attribute_or(
        &format!("fc{}_expert_weight_bits", layer + 1),
        op.attribute_or("expert_weight_bits", 4)?,
    )?;
    let Some(packed) = op.constant_input(2 + 3 * layer, "weights")? else { return Ok(None) };
    let (dtype, &[experts @ (1..), outputs @ (1..), bytes @ (1..)]) =
        (unsigned_type(bits)?, packed.shape())
    else {
        invalid!("the weights of layer {} must have three axes that are not empty", layer + 1)
    };
    let (scales, inputs) = (op.input(3 + 3 * layer)?, bytes * 8 / dtype.bits());
    let blocks = scales
        .shape()
        .get(2)
        .map_or(Some(1), Dim::fixed)
        .filter(|&count| count > 0 && inputs % count as usize == 0);
    let Some(blocks) = blocks else {
        invalid!("the scales {scales} do not divide {inputs} inputs into equal blocks")
    };
    let each_block = |x: &Value| {
        as_matrix(b, &b.reshape(x, &[experts.into(), outputs.into(), blocks.into()])?, layer)
    };
    let zero_point = match op.constant_input(11 + layer, "zero points")? {
        None => Value::number(dtype, f64::from(1 << (dtype.bits() - 1))),
        Some(points) => {
            let (rows, columns) = if points.rank() == 3 {
                (experts * outputs, blocks as usize)
            } else {
                (experts, outputs)
            };
            each_block(&b.slice(
                &b.cast(&unpacked(&points, dtype, rows)?, DType::Float32)?,
                1,
                Span::new(0, columns),
            )?)?
        }
    };
    let codes = match layer {
        1 => {
            let rows = (0..outputs)
                .flat_map(|output| (0..experts).map(move |expert| expert * outputs + output));
            let moved =
                Vec::from_iter(rows.map(|row| &packed.bytes()[row * bytes..][..bytes])).concat();
            unpacked(&Tensor::vector(moved), dtype, outputs)?
        }
        _ => unpacked(&packed, dtype, experts * outputs)?,
    };
    let quantization = Quantization {
        scale: each_block(&scales)?,
        zero_point: Some(zero_point),
        axis: 1,
        block_size: inputs / blocks as usize,
    };
    let weights = quantization.dequantize(b, &codes, op.input(0)?.dtype())?;
    Ok(Some(Linear { weights, bias: op.optional_input(4 + 3 * layer) }))
}

/// For each token and expert, whether the expert is chosen, and its share of the result.
fn routing(op: &Op, b: &Builder) -> Result<[Value; 2]> {
    if op.attribute_or("use_sparse_mixer", false)? {
        decline!("attribute `use_sparse_mixer` is set; only top-k routing is supported");
    }
    let logits = to_float32(b, &op.input(1)?)?;
    let [_, experts] = logits.dims()?;
    let [_, best] =
        b.top_k(TopKOperation::Max, &logits, &op.attribute_or("k", 1usize)?.into(), 1)?;
    let matches = b.equal(b.unsqueeze(&best, &[2])?, b.iota(experts, best.dtype())?)?;
    let is_chosen = b.reduce(ReduceOperation::Max, &matches, &[1], false)?;
    let odds = op
        .optional_input(14)
        .map_or_else(|| b.softmax(&logits, 1), |given| to_float32(b, &given))?;
    let mut shares = b.select(&is_chosen, odds, 0)?;
    if op.attribute_or("normalize_routing_weights", false)? {
        shares = b.div(&shares, b.sum(&shares, &[1])?)?;
    }
    Ok([is_chosen, b.cast(&shares, op.input(0)?.dtype())?])
}

/// `first` and `third` are those layers' results, as `[tokens, experts, width]`.
fn activate(op: &Op, b: &Builder, first: Value, third: Option<Value>) -> Result<Value> {
    let (name, fusion) =
        (op.attribute_or("activation_type", "relu")?, op.attribute_or("swiglu_fusion", 0usize)?);
    let (alpha, beta) =
        (op.attribute_or("activation_alpha", 1f32)?, op.attribute_or("activation_beta", 0f32)?);
    let limit = op.attribute_or("swiglu_limit", f32::INFINITY)?;
    let limits_after = op.attribute_or("swiglu_limit_after_activation", false)?;
    let (gate, linear) = match (name, fusion) {
        ("swiglu" | "geglu", 2) => {
            b.chunks(&first, 2).map(|[gate, linear]| (gate, Some(linear)))?
        }
        ("swiglu" | "geglu", _) if third.is_none() => {
            let every_other = |start: usize| {
                b.slice(&first, 2, Span::new(start, first.shape()[2].floor_div(2)).by(2))
            };
            (every_other(0)?, Some(every_other(1)?))
        }
        _ => (first, third),
    };
    let activated = match (name, &linear) {
        ("swiglu", Some(linear)) => {
            let capped = |x: Value, applies: bool| {
                if applies && limit.is_finite() { b.min(x, limit) } else { Ok(x) }
            };
            let gate = capped(swish(b, &capped(gate, !limits_after)?, alpha)?, limits_after)?;
            let linear =
                if limit.is_finite() { b.clamp(linear, -limit, limit)? } else { linear.clone() };
            return b.mul(gate, b.add(linear, beta)?);
        }
        ("relu", _) => b.activation(ActivationType::Relu, &gate)?,
        ("relu2", _) => b.mul(b.activation(ActivationType::Relu, &gate)?, &gate)?,
        ("gelu" | "geglu", _) => b.activation(ActivationType::GeluTanh, &gate)?,
        ("silu", _) => swish(b, &gate, 1.0)?,
        ("identity", _) => gate,
        _ => decline!("attribute `activation_type` is `{name}`, which is not supported"),
    };
    linear.map_or(Ok(activated.clone()), |linear| b.mul(&activated, linear))
}

fn mixture(op: &Op, b: &Builder, read: ReadLinear) -> Result<Value> {
    let (x, [is_chosen, shares]) = (op.input(0)?, routing(op, b)?);
    let ([tokens, experts], hidden) =
        (shares.dims()?, x.shape()[resolve_axis(-1, x.rank())?].clone());
    let rows = b.reshape(&x, &[tokens, hidden])?;
    let widen = |Linear { weights, bias }| {
        let product = b.matmul_transposed(&rows, false, &weights, true)?;
        let each = b.reshape_axes(
            &product,
            1..2,
            &[experts.clone(), product.shape()[1].floor_div(&experts)],
        )?;
        bias.map_or(Ok(each.clone()), |bias| b.add(&each, bias))
    };
    let (Some(first), Some(second)) = (read(op, b, 0)?, read(op, b, 1)?) else {
        invalid!("the experts need two layers")
    };
    let activated = activate(op, b, widen(first)?, read(op, b, 2)?.map(widen).transpose()?)?;
    // An expert that is not chosen may overflow, and 0 times that is NaN.
    let weighted = b.select(
        &b.unsqueeze(&is_chosen, &[2])?,
        b.mul(activated, b.unsqueeze(&shares, &[2])?)?,
        0,
    )?;
    let sum = b.matmul_transposed(&b.merge_axes(&weighted, 1..3)?, false, &second.weights, true)?;
    let biased =
        second.bias.map_or(Ok(sum.clone()), |bias| b.add(&sum, b.matmul(&shares, &bias)?))?;
    b.reshape(&biased, x.shape())
}

fn quantized_mixture(op: &Op, b: &Builder) -> Result<Value> {
    op.choice("quant_type", &[("int", ())])?;
    // Only files for the CUDA provider have this attribute.
    if op.attribute_or("weights_prepacked", 0i64)? != 0 {
        decline!("attribute `weights_prepacked` is set; save the model without prepacking");
    }
    // The scales' shape gives the blocks, and the arithmetic has full accuracy.
    op.ignore(&["block_size", "accuracy_level"]);
    mixture(op, b, quantized_linear)
}

pub fn table() -> Vec<Converter> {
    vec![
        row("com.microsoft::MoE", 1.., |op, b| mixture(op, b, float_linear)),
        row("com.microsoft::QMoE", 1.., quantized_mixture),
    ]
}
