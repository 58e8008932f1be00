//! Symmetric quantization, by tensor, by channel or by block.

use trtforge_layers::NVFP4_BLOCK;
use trtforge_tensor::{DType, Tensor};

use super::walk::{around, volume, zip_broadcast};

const LARGEST_FLOAT4: f32 = 6.0;
/// Float32 has no fractions near this number, so adding it rounds to even, with no library call.
const WHOLE_NUMBERS: f32 = 12_582_912.0;

/// Combines each element with its scale.
fn with_scales(
    x: &Tensor,
    scale: &Tensor,
    axis: Option<usize>,
    combine: impl Fn(f32, f32) -> f32,
) -> Vec<f32> {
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
    zip_broadcast(&split, [&split, &scale_shape], [&x.to_f32(), &scale.to_f32()], combine)
}

pub fn quantize(x: &Tensor, scale: &Tensor, axis: Option<usize>, to: DType) -> Tensor {
    let values = match to.integer_range() {
        Some((low, high)) => with_scales(x, scale, axis, |value, scale| {
            ((value / scale).clamp(low as f32, high as f32) + WHOLE_NUMBERS) - WHOLE_NUMBERS
        }),
        None => with_scales(x, scale, axis, |value, scale| value / scale),
    };
    Tensor::from_f32(to, x.shape(), values)
}

pub fn dequantize(x: &Tensor, scale: &Tensor, axis: Option<usize>, to: DType) -> Tensor {
    Tensor::from_f32(to, x.shape(), with_scales(x, scale, axis, |value, scale| value * scale))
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
