//! The recurrent layers of language models, and the gates around them.

use trtforge_layers::ActivationType::Sigmoid;

use crate::common::standard::Standard;
use crate::onnx::activation::swish;
use crate::onnx::attention::{causal_conv_with_state, linear_attention};
use crate::onnx::normalization::inverse_root_mean_square;
use crate::prelude::*;

/// These attributes choose layouts that ONNX's operator of the same name does not have.
fn require_defaults(op: &Op, defaults: &[(&str, i64)]) -> Result<()> {
    for &(name, default) in defaults {
        if op.attribute_or(name, default)? != default {
            decline!("attribute `{name}` must be {default}");
        }
    }
    Ok(())
}

fn gated_rms_norm(op: &Op, b: &Builder) -> Result<Value> {
    let [x, scale, gate] = op.inputs()?;
    let (last, [width]) = (resolve_axis(-1, x.rank())?, scale.dims()?);
    let (gate, is_swish) = (
        to_float32(b, &gate)?,
        op.choice("activation", &[("silu", true), ("swish", true), ("sigmoid", false)])?,
    );
    in_float32(b, &x, |x| {
        let heads =
            b.reshape_axes(x, last..last + 1, &[x.shape()[last].floor_div(&width), width.clone()])?;
        let inverse =
            inverse_root_mean_square(b, &heads, &[last + 1], op.attribute_or("epsilon", 1e-5)?)?;
        let normalized =
            b.reshape(&b.mul(b.mul(heads, inverse)?, to_float32(b, &scale)?)?, x.shape())?;
        b.mul(
            normalized,
            if is_swish { swish(b, &gate, 1.0)? } else { b.activation(Sigmoid, &gate)? },
        )
    })
}

fn linear_attention_gate(op: &Op, b: &Builder) -> Result<[Option<Value>; 2]> {
    let [x, bias, scale] = op.inputs()?;
    let decay = in_float32(b, &x, |x| {
        b.mul(Standard { op, b }.call("Softplus", [&b.add(x, bias)?])?, scale)
    })?;
    Ok([Some(decay), op.optional_input(3).map(|rate| b.activation(Sigmoid, &rate)).transpose()?])
}

pub fn table() -> Vec<Converter> {
    vec![
        row("com.microsoft::CausalConvWithState", 1.., |op, b| {
            require_defaults(op, &[("ndim", 1), ("channels_last", 0), ("state_window", 0)])?;
            causal_conv_with_state(op, b)
        }),
        row("com.microsoft::GatedAdd", 1.., |op, b| {
            b.add(op.input(0)?, b.mul(op.input(1)?, op.input(2)?)?)
        }),
        row("com.microsoft::GatedRMSNorm", 1.., gated_rms_norm),
        row("com.microsoft::LinearAttention", 1.., |op, b| {
            require_defaults(op, &[("state_window", 0)])?;
            linear_attention(op, b)
        }),
        row("com.microsoft::LinearAttentionGate", 1.., linear_attention_gate),
    ]
}
