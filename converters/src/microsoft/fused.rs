//! Fused operators, each equivalent to a few standard ONNX operators.

use trtforge_layers::ActivationType::{GeluErf, GeluTanh};
use trtforge_registry::Call;

use crate::common::quantization::Quantization;
use crate::onnx::activation::swish;
use crate::onnx::linear::gemm;
use crate::onnx::normalization::{inverse_root_mean_square, normalize, statistics};
use crate::prelude::*;

/// Adds the node's optional input `index` to `x`, if that input is present.
pub(super) fn add_optional_input(op: &Op, b: &Builder, x: Value, index: usize) -> Result<Value> {
    op.optional_input(index).map_or(Ok(x.clone()), |addend| b.add(&x, addend))
}

fn gelu(function: ActivationType) -> impl Fn(&Op, &Builder) -> Result<Value> {
    move |op, b| b.activation(function, &add_optional_input(op, b, op.input(0)?, 1)?)
}

fn bias_split_gelu(op: &Op, b: &Builder) -> Result<Value> {
    let sum = add_optional_input(op, b, op.input(0)?, 1)?;
    let [value, gate] = b.chunks(&sum, resolve_axis(-1, sum.rank())?)?;
    b.mul(value, b.activation(GeluErf, &gate)?)
}

fn fused_matmul(op: &Op, b: &Builder) -> Result<Value> {
    let operand = |index: usize, name: &str| -> Result<_> {
        let x = op.input(index)?;
        let x = if op.attribute_or(&format!("transBatch{name}"), false)? {
            b.move_axis(&x, 0, x.rank().saturating_sub(2))?
        } else {
            x
        };
        Ok((x, op.attribute_or(&format!("trans{name}"), false)?))
    };
    let ((x, transpose_x), (y, transpose_y)) = (operand(0, "A")?, operand(1, "B")?);
    b.mul(b.matmul_transposed(&x, transpose_x, &y, transpose_y)?, op.attribute_or("alpha", 1f32)?)
}

/// Applies the operator that the attribute `activation` names, with its alpha, beta and gamma.
pub(super) fn activated(
    op: &Op,
    b: &Builder,
    x: &Value,
    parameters: [Option<f32>; 3],
) -> Result<Value> {
    match (op.optional_attribute("activation")?, parameters) {
        (None, _) => Ok(x.clone()),
        (Some("Clip"), [Some(low), Some(high), _]) => b.clamp(x, low, high),
        (Some(name), _) => {
            let given = ["alpha", "beta", "gamma"]
                .into_iter()
                .zip(parameters)
                .filter_map(|(name, value)| Some((name, value?)));
            let call =
                given.fold(Call::new(name, [x]), |call, (name, value)| call.with(name, value));
            let is_unary = trtforge_graph::OpKind::named(name)
                .derives_from(trtforge_graph::OpKind::named("Unary"));
            if !is_unary {
                decline!("attribute `activation` is `{name}`, which is not supported");
            }
            Ok(op.apply(call)?.swap_remove(0))
        }
    }
}

fn with_activation(
    product: fn(&Op, &Builder) -> Result<Value>,
) -> impl Fn(&Op, &Builder) -> Result<Value> {
    move |op, b| {
        let parameter = |name: &str| op.optional_attribute(&format!("activation_{name}"));
        activated(
            op,
            b,
            &product(op, b)?,
            [parameter("alpha")?, parameter("beta")?, parameter("gamma")?],
        )
    }
}

/// The softmax is over all axes from `axis` on.
fn bias_softmax(op: &Op, b: &Builder) -> Result<Value> {
    op.ignore(&["is_inner_broadcast"]);
    let sum = b.add(op.input(0)?, op.input(1)?)?;
    let axis = op.axis_or("axis", 1, sum.rank())?;
    b.reshape(&b.softmax(&b.merge_axes(&sum, axis..sum.rank())?, axis)?, sum.shape())
}

pub fn table() -> Vec<Converter> {
    vec![
        row("com.microsoft::BiasAdd", 1.., |op, b| {
            b.add(b.add(op.input(0)?, op.input(1)?)?, op.input(2)?)
        }),
        row("com.microsoft::BiasSoftmax", 1.., bias_softmax),
        row("com.microsoft::FusedGemm", 1.., with_activation(gemm)),
        row("com.microsoft::FusedMatMulActivation", 1.., with_activation(fused_matmul)),
        row("com.microsoft::GemmFastGelu", 1.., |op, b| {
            b.activation(
                GeluTanh,
                &add_optional_input(op, b, b.matmul(&op.input(0)?, &op.input(1)?)?, 2)?,
            )
        }),
        row("com.microsoft::BiasGelu com.microsoft::Gelu", 1.., gelu(GeluErf)),
        row("com.microsoft::BiasSplitGelu", 1.., bias_split_gelu),
        row("com.microsoft::FastGelu", 1.., gelu(GeluTanh)),
        row("com.microsoft::FusedMatMul com.microsoft::TransposeMatMul", 1.., fused_matmul),
        row("com.microsoft::QuickGelu", 1.., |op, b| {
            swish(b, &op.input(0)?, op.attribute_or("alpha", 1.702)?)
        }),
    ]
}

const DEFAULT_EPSILON: f32 = 1e-12;

/// The outputs are the normalized tensor, the mean, the inverse standard deviation, and the sum
/// before normalization.
fn skip_layer_normalization(op: &Op, b: &Builder) -> Result<[Value; 4]> {
    let (sum, epsilon) = (
        add_optional_input(op, b, b.add(op.input(0)?, op.input(1)?)?, 4)?,
        op.attribute_or("epsilon", DEFAULT_EPSILON)?,
    );
    let axes = [resolve_axis(-1, sum.rank())?];
    let [mean, inverse] = statistics(b, &sum, &axes, epsilon)?;
    Ok([
        normalize(b, &sum, &op.input(2)?, op.optional_input(3).as_ref(), &axes, epsilon)?,
        mean,
        inverse,
        sum,
    ])
}

fn skip_simplified_layer_normalization(op: &Op, b: &Builder) -> Result<[Option<Value>; 4]> {
    let sum = add_optional_input(op, b, b.add(op.input(0)?, op.input(1)?)?, 3)?;
    let inverse = inverse_root_mean_square(
        b,
        &sum,
        &[resolve_axis(-1, sum.rank())?],
        op.attribute_or("epsilon", DEFAULT_EPSILON)?,
    )?;
    Ok([
        Some(b.mul(in_float32(b, &sum, |sum| b.mul(sum, &inverse))?, op.input(2)?)?),
        None,
        Some(inverse),
        Some(sum),
    ])
}

/// If it `is_quantized`, the scale and the zero point of an input come 6 and 11 places after it.
fn embed_layer_normalization(op: &Op, b: &Builder, is_quantized: bool) -> Result<[Value; 3]> {
    let ids = op.input(0)?;
    let [batch, tokens] = ids.dims()?;
    let weights = |index: usize| match is_quantized {
        true => {
            let quantization = Quantization {
                scale: op.input(index + 6)?,
                ..Quantization::unscaled(op.optional_input(index + 11), 0)
            };
            quantization.dequantize(b, &op.input(index)?, DType::Float32)
        }
        false => op.input(index),
    };
    let positions = op
        .optional_input(8)
        .filter(|_| !is_quantized)
        .map_or_else(|| b.iota(tokens, DType::Int32), Ok)?;
    let mut sum =
        b.add(b.gather(&weights(2)?, &ids, 0)?, b.gather(&weights(3)?, &positions, 0)?)?;
    if let (Some(segments), Some(_)) = (op.optional_input(1), op.optional_input(4)) {
        sum = b.add(sum, b.gather(&weights(4)?, &segments, 0)?)?;
    }
    // `mask_index_type` only tells shape inference whether there is a second output.
    op.ignore(&["mask_index_type"]);
    let lengths = match op.optional_input(7) {
        Some(mask) => {
            b.reduce(ReduceOperation::Sum, &b.cast(&b.equal(mask, 1)?, DType::Int32)?, &[1], false)?
        }
        None => b.full(&[batch], DType::Int32, 0)?,
    };
    Ok([
        normalize(
            b,
            &sum,
            &weights(5)?,
            Some(&weights(6)?),
            &[2],
            op.attribute_or("epsilon", DEFAULT_EPSILON)?,
        )?,
        lengths,
        sum,
    ])
}

pub fn normalizations() -> Vec<Converter> {
    vec![
        row("com.microsoft::EmbedLayerNormalization", 1.., |op, b| {
            embed_layer_normalization(op, b, false)
        }),
        row("com.microsoft::QEmbedLayerNormalization", 1.., |op, b| {
            embed_layer_normalization(op, b, true)
        }),
        row("com.microsoft::SkipLayerNormalization", 1.., skip_layer_normalization),
        row(
            "com.microsoft::SkipSimplifiedLayerNormalization",
            1..,
            skip_simplified_layer_normalization,
        ),
    ]
}
