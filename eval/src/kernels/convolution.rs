//! Layers with a sliding window.

use std::ops::Range;

use rayon::prelude::*;
use trtforge_layers::{Convolution, Pooling, PoolingType};
use trtforge_tensor::{DType, Tensor, vectorized};

use super::elementwise::maximum;
use super::matrix::{Matrix, transposed, unaligned};
use super::packed::Packed;
use super::product::{PANEL, PanelRow, Panels, Size, multiply, products};
use super::view::View;
use super::walk::{for_each_index, volume};
use super::windows::Windows;
use super::{Inputs, pieces};
use crate::buffers::Buffer;

/// With this few results for each group, as in a depthwise convolution, a matmul does not pay.
const MOST_DIRECT_MAPS: usize = 2;

/// A convolution's or deconvolution's operands.
struct Operands<'a> {
    x: &'a Tensor,
    kernel: &'a Tensor,
    bias: Option<Vec<f32>>,
    groups: usize,
    /// Of one group: the planes that it reads, and those that it writes.
    channels: usize,
    maps: usize,
}

impl<'a> Operands<'a> {
    fn new(layer: &'a Convolution, inputs: &'a Inputs, shape: &[usize]) -> Self {
        let (x, groups) = (&inputs[0], layer.groups);
        Self {
            x,
            kernel: layer.kernel.as_ref().unwrap_or_else(|| &inputs[1]),
            bias: layer.bias.as_ref().or(inputs.optional(2)).map(|bias| bias.to_f32().into()),
            groups,
            channels: x.shape()[1] / groups,
            maps: shape[1] / groups,
        }
    }

    /// `plane` counts through the whole batch.
    fn add_bias(&self, plane: usize, values: &mut [f32]) {
        if let Some(&bias) = self.bias.as_ref().map(|bias| &bias[plane % bias.len()]) {
            vectorized(|| values.iter_mut().for_each(|value| *value += bias));
        }
    }
}

/// Spreads as many planes from `first` on as `spread` holds.
fn spread_planes(windows: &Windows, x: &Tensor, first: usize, spread: &mut [f32]) {
    let (pixels, count) = (volume(&x.shape()[2..]), spread.len() / windows.size);
    let planes = View::broadcast(x, x.shape()).floats(first * pixels, count * pixels);
    for (number, spread) in spread.chunks_mut(windows.size).enumerate() {
        windows.spread(&planes[number * pixels..][..pixels], spread);
    }
}

/// A group's windows as the columns of a matrix (im2col).
struct Unrolled<'a> {
    windows: &'a Windows,
    count: usize,
    /// Where each row's first element lies in `spread`.
    offsets: &'a [usize],
    spread: &'a [f32],
}

impl Panels for Unrolled<'_> {
    fn block<'a>(
        &'a self,
        depth: Range<usize>,
        panels: Range<usize>,
        scratch: &'a mut [PanelRow],
    ) -> (&'a [PanelRow], usize) {
        // A spare row after each panel takes the excess of its last part.
        let (flat, stride, mut parts) = (scratch.as_flattened_mut(), depth.len() + 1, Vec::new());
        for (number, panel) in panels.enumerate() {
            let windows = self.windows.parts(panel * PANEL..self.count.min((panel + 1) * PANEL));
            parts.extend(
                windows.map(|(lanes, offset)| (number * stride * PANEL + lanes.start, offset)),
            );
        }
        vectorized(
            #[inline(always)]
            || {
                for (row, &start) in self.offsets[depth].iter().enumerate() {
                    let (from, to) = (&self.spread[start..], &mut flat[row * PANEL..]);
                    // Whole vectors are copied, and the next part or row overwrites the excess.
                    for &(place, offset) in &parts {
                        to[place..place + PANEL].copy_from_slice(&from[offset..offset + PANEL]);
                    }
                }
            },
        );
        (scratch, stride)
    }
}

pub fn convolve(layer: &Convolution, inputs: &Inputs, shape: &[usize]) -> Tensor {
    let operands = Operands::new(layer, inputs, shape);
    let Operands { x, groups, channels, maps, .. } = operands;
    let (kernel, result) = (pieces::cast(operands.kernel, DType::Float32), (x.dtype(), shape));
    let size = Size {
        rows: maps,
        depth: channels * volume(&layer.window.size),
        columns: volume(&shape[2..]),
    };
    let filters = |plane: usize| &unaligned(&kernel)[plane % (groups * maps) * size.depth..];
    let finish = |plane: usize, sums: &mut [f32]| operands.add_bias(plane, sums);
    let is_pointwise = layer.window.size.iter().chain(&layer.window.stride).all(|&step| step == 1);
    if is_pointwise && x.shape()[2..] == shape[2..] {
        let planes = |group| Box::new(Matrix::new(x, group, [channels, size.columns]));
        return products(result, size, |group| (filters(group * maps), planes(group)), finish);
    }

    let windows = &Windows::over_input(&layer.window, &x.shape()[2..], &shape[2..]);
    let of_channel = |channel| windows.taps.iter().map(move |tap| channel * windows.size + tap);
    let offsets: &[_] = &(0..channels).flat_map(of_channel).collect::<Vec<_>>();
    if maps <= MOST_DIRECT_MAPS {
        // Several planes share the work of zeroing the padding.
        let unit = size.columns * (shape[0] * shape[1] / 16).clamp(1, 4);
        return pieces::floats(x.dtype(), shape, unit, |first, planes| {
            let mut scratch = Buffer::of::<f32>((channels + 1) * windows.size);
            let (spread, totals) = scratch.elements().split_at_mut(channels * windows.size);
            spread.fill(0.0);
            for (plane, sums) in (first / size.columns..).zip(planes.chunks_mut(size.columns)) {
                spread_planes(windows, x, plane / maps * channels, spread);
                let weights = filters(plane).iter().map(|&weight| f32::from_le_bytes(weight));
                let (taps, add) = (offsets.iter().copied().zip(weights), |sum, x, w| sum + x * w);
                windows.fold((spread, totals), taps, (0.0, add), sums);
                finish(plane, sums);
            }
        });
    }
    let spread_shape = [shape[0] * groups * channels, windows.size];
    let spread = pieces::floats(DType::Float32, &spread_shape, windows.size, |first, spread| {
        spread.fill(0.0);
        spread_planes(windows, x, first / windows.size, spread);
    });
    let spread: &[f32] = bytemuck::cast_slice(spread.bytes());
    let unrolled = |group: usize| {
        let spread = &spread[group * channels * windows.size..];
        Box::new(Unrolled { windows, count: size.columns, offsets, spread })
    };
    products(result, size, |group| (filters(group * maps), unrolled(group)), finish)
}

/// Each input pixel adds the kernel, weighted by the pixel's value, to one window of the output.
pub fn deconvolve(layer: &Convolution, inputs: &Inputs, shape: &[usize]) -> Tensor {
    let operands = Operands::new(layer, inputs, shape);
    let Operands { x, groups, channels, maps, .. } = operands;
    let trimming = |axis| layer.window.trimming_of(axis);
    let windows = Windows::new(&layer.window, &shape[2..], &x.shape()[2..], trimming);
    let size = Size { rows: windows.taps.len(), depth: channels, columns: volume(&x.shape()[2..]) };
    let kernel = transposed(operands.kernel, [groups, channels, maps * size.rows]);
    let pack = |group| {
        Packed::new(Matrix::new(x, group, [channels, size.columns]), DType::Float32, Vec::new())
    };
    let images: Vec<_> = (0..shape[0] * groups).into_par_iter().map(pack).collect();
    let pixels = volume(&shape[2..]);
    pieces::floats(x.dtype(), shape, pixels, |first, planes| {
        let mut spread = Buffer::of::<f32>(windows.size);
        let spread = spread.elements::<f32>();
        for (plane, values) in (first / pixels..).zip(planes.chunks_mut(pixels)) {
            spread.fill(0.0);
            let filter = &unaligned(&kernel)[plane % (groups * maps) * size.rows * channels..];
            multiply(size, filter, (&images[plane / maps], 0), &mut |tap, column, terms| {
                for (part, offset) in windows.parts(column..column + terms.len()) {
                    let sums = &mut spread[windows.taps[tap] + offset..];
                    sums.iter_mut().zip(&terms[part]).for_each(|(sum, term)| *sum += term);
                }
            });
            values.fill(0.0);
            windows.add_back(spread, values);
            operands.add_bias(plane, values);
        }
    })
}

pub fn pool(layer: &Pooling, x: &Tensor, shape: &[usize]) -> Tensor {
    let (window, image, count) = (&layer.window, &x.shape()[2..], volume(&shape[2..]));
    let (windows, is_max) =
        (Windows::over_input(window, image, &shape[2..]), layer.function == PoolingType::Max);
    // The divisor of an average: the window's overlap with the image, padded or not.
    let overlap = |(axis, &at): (usize, &usize)| {
        let (before, after) =
            if layer.average_excludes_padding { (0, 0) } else { windows.padding[axis] };
        let start = (at * window.stride[axis]) as i64 - windows.padding[axis].0;
        (start + window.size[axis] as i64).min(image[axis] as i64 + after) - start.max(-before)
    };
    let mut divisors = Vec::new();
    if !is_max {
        for_each_index(&shape[2..], |at| {
            divisors.push(at.iter().enumerate().map(overlap).product::<i64>() as f32)
        });
    }
    let start = if is_max { f32::NEG_INFINITY } else { 0.0 };
    pieces::floats(x.dtype(), shape, count, |first, planes| {
        let mut scratch = Buffer::of::<f32>(2 * windows.size);
        let (spread, totals) = scratch.elements().split_at_mut(windows.size);
        spread.fill(start);
        for (plane, values) in (first / count..).zip(planes.chunks_mut(count)) {
            spread_planes(&windows, x, plane, spread);
            let taps = windows.taps.iter().map(|&offset| (offset, ()));
            match is_max {
                true => {
                    windows.fold((spread, totals), taps, (start, |a, b, ()| maximum(a, b)), values)
                }
                false => windows.fold((spread, totals), taps, (start, |a, b, ()| a + b), values),
            }
            values.iter_mut().zip(&divisors).for_each(|(total, divisor)| *total /= divisor);
        }
    })
}
