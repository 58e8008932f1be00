//! Layers that rearrange or generate elements.

use bytemuck::Zeroable;
use trtforge_layers::{SampleMode, Shuffle, Slice};
use trtforge_tensor::{DType, Tensor};

use super::view::View;
use super::walk::{around, by_width, for_each_index, strides, volume};
use super::{Inputs, pieces};

/// `offsets` has, for each axis of the result, what each of its indices adds to the source position,
/// or `None` where the fill value goes.
fn remap(
    x: &Tensor,
    offsets: &[Vec<Option<usize>>],
    fill: Option<&Tensor>,
    shape: &[usize],
) -> Tensor {
    let (row, outer) = offsets.split_last().expect("a scalar has nothing outside");
    let runs: Vec<_> = row.chunk_by(|a, b| a.map(|a| a + 1) == *b).collect();
    by_width!(x, E => {
        let (source, fill) = (x.storage::<E>(), fill.map_or(E::zeroed(), |fill| fill.storage::<E>()[0]));
        pieces::bytes(x.dtype(), shape, row.len(), |first, bytes| {
            let rows = bytemuck::cast_slice_mut::<u8, E>(bytes).chunks_mut(row.len());
            for (mut number, mut to) in (first / row.len()..).zip(rows) {
                let start = outer.iter().rev().try_fold(0, |start, axis| {
                    let offset = axis[number % axis.len()];
                    number /= axis.len();
                    Some(start + offset?)
                });
                for run in &runs {
                    let to = to.split_off_mut(..run.len()).expect("the runs fill a row");
                    match start.zip(run[0]) {
                        Some((start, at)) => to.copy_from_slice(&source[start + at..][..run.len()]),
                        None => to.fill(fill),
                    }
                }
            }
        })
    })
}

fn transpose(x: &Tensor, order: Option<&Vec<usize>>) -> Tensor {
    let Some(order) = order else { return x.clone() };
    let shape: Vec<_> = order.iter().map(|&axis| x.shape()[axis]).collect();
    View::transposed(x, x.shape(), order.iter().copied()).to_tensor(&shape)
}

pub fn shuffle(layer: &Shuffle, x: &Tensor, shape: &[usize]) -> Tensor {
    let mut reshaped = shape.to_vec();
    layer.second.iter().flatten().zip(shape).for_each(|(&axis, &length)| reshaped[axis] = length);
    transpose(&transpose(x, layer.first.as_ref()).reshaped(&reshaped), layer.second.as_ref())
}

/// Maps an `index` that may be out of bounds into the axis, as `mode` says. `None` means the fill
/// value.
pub fn extended(index: i64, length: usize, mode: SampleMode) -> Option<usize> {
    let last = length as i64 - 1;
    let inside = match mode {
        _ if length == 0 => return None,
        SampleMode::StrictBounds | SampleMode::Fill => {
            (0..=last).contains(&index).then_some(index)?
        }
        SampleMode::Wrap => index.rem_euclid(last + 1),
        SampleMode::Clamp => index.clamp(0, last),
        SampleMode::Reflect => last - (index.rem_euclid((2 * last).max(1)) - last).abs(),
    };
    Some(inside as usize)
}

pub fn slice(layer: &Slice, inputs: &Inputs, shape: &[usize]) -> Tensor {
    let x = &inputs[0];
    if volume(shape) == 0 {
        return Tensor::from_storage::<u8>(x.dtype(), shape, Vec::new());
    }
    let vector = |parameter: &Option<Vec<i64>>, index: usize| {
        parameter.clone().unwrap_or_else(|| inputs[index].to_i64().into())
    };
    let (start, step, strides) =
        (vector(&layer.start, 1), vector(&layer.stride, 3), strides(x.shape()));
    let index =
        |axis: usize, at: usize| start[axis].saturating_add(step[axis].saturating_mul(at as i64));
    let is_inside = |axis: usize| {
        [0, shape[axis] - 1]
            .iter()
            .all(|&at| (0..x.shape()[axis] as i64).contains(&index(axis, at)))
    };
    let axes = 0..shape.len();
    if axes.clone().all(is_inside) {
        let first = axes.clone().map(|axis| start[axis] as usize * strides[axis]).sum();
        let steps = axes
            .map(|axis| (shape[axis], (step[axis] as isize).wrapping_mul(strides[axis] as isize)));
        return View::new(x, first, steps).to_tensor(shape);
    }
    let offset =
        |axis, at| Some(extended(index(axis, at), x.shape()[axis], layer.outside)? * strides[axis]);
    let offsets = axes.map(|axis| (0..shape[axis]).map(|at| offset(axis, at)).collect());
    remap(x, &offsets.collect::<Vec<_>>(), inputs.optional(4), shape)
}

/// Gathers whole slices along an axis. An index of `None` reads zeros.
pub fn take(x: &Tensor, axis: usize, indices: &[Option<usize>], shape: &[usize]) -> Tensor {
    let (_, length, inner) = around(x.shape(), axis);
    by_width!(x, E => {
        let source: &[E] = bytemuck::cast_slice(x.bytes());
        pieces::bytes(x.dtype(), shape, inner, |first, bytes| {
            let (mut block, mut at) = (first / inner / indices.len(), first / inner % indices.len());
            for to in bytemuck::cast_slice_mut::<u8, E>(bytes).chunks_mut(inner) {
                match (indices[at].map(|index| (block * length + index) * inner), to) {
                    (Some(start), [to]) => *to = source[start],
                    (Some(start), to) => to.copy_from_slice(&source[start..][..inner]),
                    (None, to) => to.fill(E::zeroed()),
                }
                (block, at) = if at + 1 < indices.len() { (block, at + 1) } else { (block + 1, 0) };
            }
        })
    })
}

/// Interleaves the blocks of `parts`, and pads each block of the result with zeros.
fn interleave(dtype: DType, parts: &[&Tensor], axis: usize, shape: &[usize]) -> Tensor {
    let (blocks, length, inner) = around(shape, axis);
    let (width, mut sources, mut end) = (dtype.bits() / 8, Vec::new(), 0);
    for part in parts.iter().filter(|part| !part.is_empty()) {
        sources.push((end..end + part.size() / blocks, Some(part.bytes())));
        end += part.size() / blocks;
    }
    let block_size = length * inner * width;
    sources.extend((end < block_size).then_some((end..block_size, None)));
    pieces::bytes(dtype, shape, 1, |first, mut bytes| {
        let (mut block, mut within) = (first * width / block_size, first * width % block_size);
        let mut at = sources.partition_point(|(place, _)| place.end <= within);
        while !bytes.is_empty() {
            let (place, source) = &sources[at];
            let to = bytes
                .split_off_mut(..bytes.len().min(place.end - within))
                .expect("it is no longer");
            match source {
                Some(source) => to.copy_from_slice(
                    &source[block * place.len() + within - place.start..][..to.len()],
                ),
                None => to.fill(0),
            }
            (block, at, within) =
                if at + 1 < sources.len() { (block, at + 1, place.end) } else { (block + 1, 0, 0) };
        }
    })
}

pub fn concatenate<'a>(
    parts: impl Iterator<Item = &'a Tensor>,
    axis: usize,
    shape: &[usize],
) -> Tensor {
    let parts: Vec<_> = parts.collect();
    interleave(parts[0].dtype(), &parts, axis, shape)
}

/// Stacks `parts` along a new axis, padded with zeros if its dimension exceeds their count.
pub fn stack(dtype: DType, parts: &[Tensor], axis: usize, shape: &[usize]) -> Tensor {
    interleave(dtype, &parts.iter().collect::<Vec<_>>(), axis, shape)
}

pub fn select(condition: &Tensor, then: &Tensor, otherwise: &Tensor, shape: &[usize]) -> Tensor {
    let [holds, yes, no] = [condition, then, otherwise].map(|x| View::broadcast(x, shape));
    pieces::bytes(then.dtype(), shape, 1, |first, bytes| {
        by_width!(then, E => {
            let result: &mut [E] = bytemuck::cast_slice_mut(bytes);
            no.read(first, result);
            let (holds, yes) = (holds.elements::<u8>(first, result.len()), yes.elements::<E>(first, result.len()));
            for ((to, &holds), &yes) in result.iter_mut().zip(&*holds).zip(&*yes) {
                *to = if holds != 0 { yes } else { *to };
            }
        })
    })
}

pub fn linspace(start: &Tensor, deltas: &Tensor, shape: &[usize]) -> Tensor {
    fn fill<T: Copy>(
        start: T,
        deltas: &[T],
        shape: &[usize],
        step: impl Fn(T, T, usize) -> T,
    ) -> Vec<T> {
        let mut values = Vec::with_capacity(volume(shape));
        for_each_index(shape, |index| {
            values.push(
                index.iter().zip(deltas).fold(start, |sum, (&at, &delta)| step(sum, delta, at)),
            );
        });
        values
    }
    if start.dtype().is_float() {
        let values = fill(start.to_f32()[0], &deltas.to_f32(), shape, |sum, delta, at| {
            sum + delta * at as f32
        });
        return Tensor::from_f32(start.dtype(), shape, values);
    }
    let step = |sum: i64, delta: i64, at: usize| sum.wrapping_add(delta.wrapping_mul(at as i64));
    Tensor::from_i64(start.dtype(), shape, fill(start.to_i64()[0], &deltas.to_i64(), shape, step))
}
