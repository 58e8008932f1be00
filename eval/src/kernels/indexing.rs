//! Layers with indices as an input or output.

use bytemuck::Zeroable;
use trtforge_layers::{GatherMode, ScatterMode, TopKOperation};
use trtforge_tensor::{DType, Tensor};

use super::walk::{around, by_width, for_each_index, line_starts, strides, volume};
use super::{Inputs, movement};
use crate::{EvalError, Result};

/// A negative index counts from the end.
fn position(index: i64, length: usize) -> Option<usize> {
    let index = if index < 0 { index + length as i64 } else { index };
    usize::try_from(index).ok().filter(|&index| index < length)
}

/// For each index, the flat position in a tensor of shape `data` that it points to.
fn element_positions(data: &[usize], indices: &Tensor, axis: usize) -> Vec<Option<usize>> {
    let (values, strides) = (indices.to_i64(), strides(data));
    let mut positions = Vec::with_capacity(values.len());
    let (&length, rows) = indices.shape().split_last().expect("the rules refuse a scalar");
    let step = usize::from(axis != rows.len());
    for_each_index(rows, |index| {
        let others = (0..index.len()).filter(|&other| other != axis);
        let start: usize = others.map(|other| index[other] * strides[other]).sum();
        let target = |(column, &index): (usize, _)| {
            Some(start + column * step + position(index, data[axis])? * strides[axis])
        };
        positions.extend(values[positions.len()..][..length].iter().enumerate().map(target));
    });
    positions
}

/// Reshapes `data` to a matrix, and finds the row that each index tuple points to.
fn tuple_rows(data: &Tensor, indices: &Tensor, batch_dims: usize) -> (Tensor, Vec<Option<usize>>) {
    let (&width, tuples) = indices.shape().split_last().expect("the rules refuse a scalar");
    let (indexed, row) = data.shape().split_at(batch_dims + width);
    let (values, per_batch) = (indices.to_i64(), volume(&tuples[batch_dims..]));
    let rows = (0..volume(tuples)).map(|tuple| {
        let mut coordinates = values[tuple * width..][..width].iter().zip(&indexed[batch_dims..]);
        coordinates.try_fold(tuple / per_batch, |row, (&index, &length)| {
            Some(row * length + position(index, length)?)
        })
    });
    (data.reshaped(&[volume(indexed), volume(row)]), rows.collect())
}

fn pick(data: &Tensor, positions: &[Option<usize>], shape: &[usize]) -> Tensor {
    by_width!(data, E => {
        let source = data.storage::<E>();
        let picked = positions.iter().map(|at| at.map_or(E::zeroed(), |at| source[at]));
        Tensor::from_storage(data.dtype(), shape, picked.collect())
    })
}

pub fn gather(
    data: &Tensor,
    indices: &Tensor,
    mode: GatherMode,
    axis: usize,
    batch_dims: usize,
    shape: &[usize],
) -> Tensor {
    match mode {
        GatherMode::Default => {
            let positions: Vec<_> =
                indices.to_i64().iter().map(|&index| position(index, data.shape()[axis])).collect();
            movement::take(data, axis, &positions, shape)
        }
        GatherMode::Element => pick(data, &element_positions(data.shape(), indices, axis), shape),
        GatherMode::Nd => {
            let (matrix, rows) = tuple_rows(data, indices, batch_dims);
            movement::take(&matrix, 0, &rows, shape)
        }
    }
}

/// Reshapes `data` to a matrix, and finds the row that each update goes to.
pub fn scatter_targets(
    data: &Tensor,
    indices: &Tensor,
    mode: ScatterMode,
    axis: usize,
) -> (Tensor, Vec<Option<usize>>) {
    match mode {
        ScatterMode::Element => {
            (data.reshaped(&[data.len(), 1]), element_positions(data.shape(), indices, axis))
        }
        ScatterMode::Nd => tuple_rows(data, indices, 0),
    }
}

pub fn scatter(inputs: &Inputs, mode: ScatterMode, axis: usize) -> Result<Tensor> {
    let (data, updates) = (&inputs[0], &inputs[2]);
    let (matrix, rows) = scatter_targets(data, &inputs[1], mode, axis);
    let size = matrix.shape()[1] * data.dtype().bits() / 8;
    let mut result = data.bytes().to_vec();
    for (update, row) in rows.into_iter().enumerate() {
        let row = row
            .ok_or_else(|| EvalError::Undefined("an index to scatter to is out of range".into()))?;
        result[row * size..][..size].copy_from_slice(&updates.bytes()[update * size..][..size]);
    }
    Ok(Tensor::from_storage(data.dtype(), data.shape(), result))
}

/// Equal values keep their order, and NaN is the largest.
pub fn top_k(
    x: &Tensor,
    operation: TopKOperation,
    axis: usize,
    index_type: DType,
    shape: &[usize],
) -> Vec<Tensor> {
    let ordered = |&x: &f32| {
        let magnitude = i64::from(x.abs().to_bits());
        if x.is_nan() {
            i64::MAX
        } else if x < 0.0 {
            -magnitude
        } else {
            magnitude
        }
    };
    let keys = match x.dtype().is_float() {
        true => x.to_f32().iter().map(ordered).collect(),
        false => x.to_i64(),
    };
    let flip = -i64::from(operation == TopKOperation::Max);
    let (_, length, inner) = around(x.shape(), axis);
    let (mut positions, mut indices) = (vec![None; volume(shape)], vec![0; volume(shape)]);
    let mut order = Vec::new();
    for (from, to) in line_starts(x.shape(), axis).zip(line_starts(shape, axis)) {
        order.clear();
        order.extend((0..length).map(|at| (keys[from + at * inner] ^ flip, at)));
        order.select_nth_unstable(shape[axis] - 1);
        order[..shape[axis]].sort_unstable();
        for (rank, &(_, index)) in order[..shape[axis]].iter().enumerate() {
            positions[to + rank * inner] = Some(from + index * inner);
            indices[to + rank * inner] = index as i64;
        }
    }
    vec![pick(x, &positions, shape), Tensor::from_i64(index_type, shape, indices)]
}

pub fn one_hot(indices: &Tensor, values: &Tensor, axis: usize, shape: &[usize]) -> Tensor {
    let ((_, depth, inner), hot) = (around(shape, axis), indices.to_i64());
    let is_on = |at: usize| {
        position(hot[at / (depth * inner) * inner + at % inner], depth) == Some(at / inner % depth)
    };
    pick(values, &(0..volume(shape)).map(|at| Some(is_on(at).into())).collect::<Vec<_>>(), shape)
}

pub fn reverse_sequence(
    x: &Tensor,
    lengths: &Tensor,
    batch_axis: usize,
    sequence_axis: usize,
) -> Tensor {
    let (lengths, (_, steps, stride), mut positions) =
        (lengths.to_i64(), around(x.shape(), sequence_axis), Vec::new());
    for_each_index(x.shape(), |index| {
        let (step, length) =
            (index[sequence_axis], lengths[index[batch_axis]].clamp(0, steps as i64) as usize);
        let source = if step < length { length - 1 - step } else { step };
        positions.push(Some(positions.len() - step * stride + source * stride));
    });
    pick(x, &positions, x.shape())
}
