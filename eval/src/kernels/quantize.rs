//! Symmetric quantization, by tensor, by channel or by block.

use trtforge_layers::NVFP4_BLOCK;
use trtforge_tensor::{DType, Tensor, WHOLE_NUMBERS};

use super::elementwise::{Pair, maximum, minimum};
use super::walk::{around, volume};

const LARGEST_FLOAT4: f32 = 6.0;

/// Combines each element with its scale.
fn with_scales(
    (x, scale): (&Tensor, &Tensor),
    axis: Option<usize>,
    to: DType,
    combine: impl Fn(f32, f32) -> f32 + Sync,
) -> Tensor {
    let blocks = |data_axis: usize| match axis {
        _ if scale.rank() == x.rank() => scale.shape()[data_axis],
        Some(axis) if axis == data_axis => scale.len(),
        _ => 1,
    };
    // With each axis split into blocks and their elements, the scales simply broadcast.
    let split: Vec<usize> = (0..x.rank())
        .flat_map(|data_axis| [blocks(data_axis), x.shape()[data_axis] / blocks(data_axis).max(1)])
        .collect();
    let scale_shape: Vec<usize> =
        (0..x.rank()).flat_map(|data_axis| [blocks(data_axis), 1]).collect();
    let operands = [&x.reshaped(&split), &scale.reshaped(&scale_shape)];
    Pair(operands, &split).floats(to, combine).reshaped(x.shape())
}

pub fn quantize(x: &Tensor, scale: &Tensor, axis: Option<usize>, to: DType) -> Tensor {
    match to.integer_range().map(|(low, high)| (low as f32, high as f32)) {
        Some((low, high)) => with_scales((x, scale), axis, to, move |value, scale| {
            (maximum(minimum(value / scale, high), low) + WHOLE_NUMBERS) - WHOLE_NUMBERS
        }),
        None => with_scales((x, scale), axis, to, |value, scale| value / scale),
    }
}

pub fn dequantize(x: &Tensor, scale: &Tensor, axis: Option<usize>, to: DType) -> Tensor {
    with_scales((x, scale), axis, to, |value, scale| value * scale)
}

/// The scale of each element of `x`, in float32.
pub fn scales_of(x: &Tensor, scale: &Tensor, axis: Option<usize>) -> Tensor {
    with_scales((x, scale), axis, DType::Float32, |_, scale| scale)
}

/// The float4 numbers, and each block's float8 scale in units of `unit`. `blocks` is the scales' shape.
pub fn dynamically(x: &Tensor, unit: f32, axis: usize, blocks: &[usize]) -> Vec<Tensor> {
    let ((_, _, inner), values) = (around(x.shape(), axis), x.to_f32());
    let block_of = |at: usize| at / inner / NVFP4_BLOCK * inner + at % inner;
    let mut largest = vec![0f32; volume(blocks)];
    for (at, value) in values.iter().enumerate() {
        largest[block_of(at)] = largest[block_of(at)].max(value.abs());
    }
    let scales = largest.into_iter().map(|largest| largest / LARGEST_FLOAT4 / unit).collect();
    let scales = Tensor::from_f32(DType::Float8E4M3Fn, blocks, scales);
    let steps = scales.to_f32().into_owned();
    let ratio = |(at, value): (usize, &f32)| match steps[block_of(at)] * unit {
        0.0 => 0.0,
        step => value / step,
    };
    vec![
        Tensor::from_f32(
            DType::Float4E2M1,
            x.shape(),
            values.iter().enumerate().map(ratio).collect(),
        ),
        scales,
    ]
}
