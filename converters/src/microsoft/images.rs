//! Convolutions, poolings and normalizations of images, with activations or with the channels last.

use trtforge_registry::Call;

use super::fused::{activated, add_optional_input};
use crate::common::standard::Standard;
use crate::onnx::activation::swish;
use crate::onnx::convolution::convolve;
use crate::onnx::quantize::quantized_convolution;
use crate::prelude::*;

fn fused_conv(op: &Op, b: &Builder) -> Result<Value> {
    let sum = convolve(op, b, &op.input(0)?, &op.input(1)?, op.optional_input(2).as_ref())?;
    let (sum, parameters) = (
        add_optional_input(op, b, sum, 3)?,
        op.attribute_or("activation_params", Vec::<f32>::new())?,
    );
    activated(op, b, &sum, [0, 1, 2].map(|at| parameters.get(at).copied()))
}

fn nhwc_conv(op: &Op, b: &Builder) -> Result<Value> {
    let kernel = op.input(1)?;
    let kernel = b.move_axis(&kernel, resolve_axis(-1, kernel.rank())?, 1)?;
    Standard { op, b }.with_channels_first(&op.input(0)?, true, |x| {
        convolve(op, b, x, &kernel, op.optional_input(2).as_ref())
    })
}

fn nhwc_max_pool(op: &Op, b: &Builder) -> Result<Value> {
    let s = Standard { op, b };
    s.with_channels_first(&op.input(0)?, true, |x| {
        let mut call = Call::new("MaxPool", [x])
            .with("auto_pad", op.attribute_or("auto_pad", "NOTSET")?)
            .with("ceil_mode", op.attribute_or("ceil_mode", false)?);
        for name in ["kernel_shape", "strides", "pads", "dilations"] {
            if let Some(sizes) = op.optional_attribute::<Vec<usize>>(name)? {
                call = call.with(name, &sizes[..]);
            }
        }
        s.one(call)
    })
}

fn qlinear_conv(op: &Op, b: &Builder) -> Result<Value> {
    let is_last = op.attribute_or("channels_last", false)?;
    Standard { op, b }
        .with_channels_first(&op.input(0)?, is_last, |x| quantized_convolution(op, b, x))
}

fn group_norm(op: &Op, b: &Builder, x: &Value) -> Result<Value> {
    let (s, [_, scale, bias]) = (Standard { op, b }, op.inputs()?);
    s.with_channels_first(x, op.attribute_or("channels_last", true)?, |x| {
        let call = Call::new(
            "GroupNormalization",
            [x, &b.cast(&scale, x.dtype())?, &b.cast(&bias, x.dtype())?],
        )
        .with("num_groups", op.attribute::<usize>("groups")?)
        .with("epsilon", op.attribute_or("epsilon", 1e-5f32)?);
        let normalized = s.one(call)?;
        if op.attribute("activation")? { swish(b, &normalized, 1.0) } else { Ok(normalized) }
    })
}

fn skip_group_norm(op: &Op, b: &Builder) -> Result<[Value; 2]> {
    let (x, skip) = (op.input(0)?, op.input(3)?);
    require!(x.rank() == 4, "{x} must have four axes");
    let (channels, places) =
        if op.attribute_or("channels_last", true)? { (3, [1, 2]) } else { (1, [2, 3]) };
    let mut sum = b.add(x, if skip.rank() == 2 { b.unsqueeze(&skip, &places)? } else { skip })?;
    if let Some(bias) = op.optional_input(4) {
        sum = b.add(sum, b.along(&bias, channels, 4)?)?;
    }
    Ok([group_norm(op, b, &sum)?, sum])
}

pub fn table() -> Vec<Converter> {
    vec![
        row("com.microsoft::FusedConv", 1.., fused_conv),
        row("com.microsoft::NhwcConv", 1.., nhwc_conv),
        row("com.microsoft::NhwcMaxPool", 1.., nhwc_max_pool),
    ]
}

pub fn normalizations() -> Vec<Converter> {
    vec![
        row("com.microsoft::GroupNorm", 1.., |op, b| group_norm(op, b, &op.input(0)?)),
        row("com.microsoft::SkipGroupNorm", 1.., skip_group_norm),
    ]
}

pub fn quantized() -> Vec<Converter> {
    vec![row("com.microsoft::QLinearConv", 1.., qlinear_conv)]
}
