//! A tensor's elements in another layout: broadcast, transposed or sliced. Nothing is copied until a
//! piece of them is read.

use std::borrow::Cow;

use bytemuck::Pod;
use trtforge_tensor::{DType, Tensor};

use super::pieces;
use super::walk::{by_width, strides, volume};

/// A transpose reads this many rows at once, so that it uses more of each cache line.
const TRANSPOSED_ROWS: usize = 8;
/// A slice shares the bytes of a tensor that is at most this many times as large, and keeps them alive.
const MOST_SHARED: usize = 4;

pub struct View<'t> {
    tensor: &'t Tensor,
    start: usize,
    /// The length and the step of each axis, after merging those that continue one another.
    outer: Vec<(usize, isize)>,
    row: (usize, isize),
}

impl<'t> View<'t> {
    pub fn new(
        tensor: &'t Tensor,
        start: usize,
        axes: impl Iterator<Item = (usize, isize)>,
    ) -> Self {
        let (mut outer, mut row) = (Vec::new(), (1, 1));
        for (length, step) in axes.filter(|axis| axis.0 != 1) {
            row = match row {
                (1, _) => (length, step),
                (before, stride) if stride == step * length as isize => (before * length, step),
                _ => {
                    outer.push(row);
                    (length, step)
                }
            };
        }
        Self { tensor, start, outer, row }
    }

    /// `tensor` has the rank of `shape`.
    pub fn broadcast(tensor: &'t Tensor, shape: &[usize]) -> Self {
        Self::transposed(tensor, shape, 0..shape.len())
    }

    /// Broadcast to `shape`, and then with its axes in this order.
    pub fn transposed(
        tensor: &'t Tensor,
        shape: &[usize],
        order: impl IntoIterator<Item = usize>,
    ) -> Self {
        let strides = strides(tensor.shape());
        let step = |axis: usize| if tensor.shape()[axis] == 1 { 0 } else { strides[axis] as isize };
        Self::new(tensor, 0, order.into_iter().map(|axis| (shape[axis], step(axis))))
    }

    fn is_contiguous(&self) -> bool {
        self.outer.is_empty() && self.row.1 == 1
    }

    pub fn to_tensor(&self, shape: &[usize]) -> Tensor {
        let (dtype, count) = (self.tensor.dtype(), volume(shape));
        if self.is_contiguous() && count == self.tensor.len() {
            return self.tensor.reshaped(shape);
        }
        if self.is_contiguous() && count * MOST_SHARED >= self.tensor.len() {
            let all = self.tensor.reshaped(&[self.tensor.len()]);
            return all.rows(self.start..self.start + count).reshaped(shape);
        }
        let unit = if self.is_transpose() { self.row.0 * TRANSPOSED_ROWS } else { 1 };
        pieces::bytes(
            dtype,
            shape,
            unit,
            |first, bytes| by_width!(self.tensor, E => self.read::<E>(first, bytemuck::cast_slice_mut(bytes))),
        )
    }

    fn is_transpose(&self) -> bool {
        self.outer.last().is_some_and(|axis| axis.1 == 1) && self.row.1 > 1
    }

    /// Copies elements from `first` on. `E` has their size.
    pub fn read<E: Pod>(&self, first: usize, mut to: &mut [E]) {
        if to.is_empty() {
            return;
        }
        let source: &[E] = bytemuck::cast_slice(self.tensor.bytes());
        let ((length, step), mut index) = (self.row, vec![0; self.outer.len()]);
        let (mut rows, mut column, mut start) =
            (first / length, first % length, self.start as isize);
        for (index, &(count, stride)) in index.iter_mut().zip(&self.outer).rev() {
            (*index, rows) = (rows % count, rows / count);
            start += *index as isize * stride;
        }
        let is_transpose = self.is_transpose();
        while !to.is_empty() {
            let has_rows = is_transpose
                && column == 0
                && to.len() >= TRANSPOSED_ROWS * length
                && index[index.len() - 1] + TRANSPOSED_ROWS <= self.outer[index.len() - 1].0;
            let rows = if has_rows { TRANSPOSED_ROWS } else { 1 };
            let (run, rest) = to.split_at_mut((rows * length - column).min(to.len()));
            let at = (start + column as isize * step) as usize;
            match step {
                1 => run.copy_from_slice(&source[at..][..run.len()]),
                0 => run.fill(source[at]),
                _ if has_rows => transpose(&source[at..], step as usize, run),
                _ => (0..)
                    .zip(run)
                    .for_each(|(n, to)| *to = source[at.wrapping_add_signed(n * step)]),
            }
            (to, column) = (rest, 0);
            let mut carry = rows;
            for (index, &(count, stride)) in index.iter_mut().zip(&self.outer).rev() {
                (*index, start) = (*index + carry, start + carry as isize * stride);
                if *index < count {
                    break;
                }
                (*index, start, carry) = (0, start - count as isize * stride, 1);
            }
        }
    }

    /// `E` has the size of the elements.
    pub fn elements<E: Pod>(&self, first: usize, count: usize) -> Cow<'t, [E]> {
        if self.is_contiguous() {
            let bytes = &self.tensor.bytes()[(self.start + first) * size_of::<E>()..];
            if let Ok(elements) = bytemuck::try_cast_slice(&bytes[..count * size_of::<E>()]) {
                return elements.into();
            }
        }
        let mut elements = vec![E::zeroed(); count];
        let bytes = bytemuck::cast_slice_mut::<E, u8>(&mut elements);
        by_width!(self.tensor, B => self.read::<B>(first, bytemuck::cast_slice_mut(bytes)));
        elements.into()
    }

    /// Elements of fewer than 8 bits must be contiguous.
    pub fn read_floats(&self, first: usize, values: &mut [f32]) {
        match self.tensor.dtype() {
            _ if self.is_contiguous() => pieces::read(self.tensor, self.start + first, values),
            DType::Float32 => self.read::<[u8; 4]>(first, bytemuck::cast_slice_mut(values)),
            dtype => by_width!(self.tensor, E => {
                dtype.widen(self.elements::<E>(first, values.len()).as_flattened(), values)
            }),
        }
    }

    pub fn integers(&self, first: usize, count: usize) -> Cow<'t, [i64]> {
        match self.tensor.dtype() {
            DType::Int64 => self.elements(first, count),
            dtype => by_width!(self.tensor, E => {
                let piece = Tensor::from_storage(dtype, &[count], self.elements::<E>(first, count).into());
                piece.to_i64().into_owned().into()
            }),
        }
    }

    pub fn floats(&self, first: usize, count: usize) -> Cow<'t, [f32]> {
        if self.tensor.dtype() == DType::Float32 {
            return self.elements(first, count);
        }
        let mut values = vec![0.0; count];
        self.read_floats(first, &mut values);
        values.into()
    }
}

fn transpose<E: Copy>(source: &[E], step: usize, to: &mut [E]) {
    let length = to.len() / TRANSPOSED_ROWS;
    let mut rows = to.chunks_exact_mut(length);
    let mut rows: [_; TRANSPOSED_ROWS] =
        std::array::from_fn(|_| &mut rows.next().expect("it has that many")[..length]);
    for column in 0..length {
        let elements = &source[column * step..][..TRANSPOSED_ROWS];
        rows.iter_mut().zip(elements).for_each(|(row, &element)| row[column] = element);
    }
}
