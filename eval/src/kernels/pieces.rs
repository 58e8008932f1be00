//! Makes a tensor in pieces that fit the nearest cache, on all threads. The shape alone decides the
//! pieces, so a result does not depend on the number of threads.

use rayon::prelude::*;
use trtforge_tensor::{DType, Tensor};

use super::walk::volume;
use crate::buffers::Buffer;

const PIECE_ELEMENTS: usize = 4096;
/// Fewer elements than this are not worth another thread.
const THREAD_ELEMENTS: usize = 8192;

/// `fill` gets the index of a piece's first element, and its bytes. A piece has whole `unit`s.
pub fn bytes(
    dtype: DType,
    shape: &[usize],
    unit: usize,
    fill: impl Fn(usize, &mut [u8]) + Sync,
) -> Tensor {
    in_pieces(dtype, shape, (unit, 1), &|first, _, bytes| fill(first, bytes))
}

/// Like [`bytes`], and rounds what `fill` computes to the type.
pub fn floats(
    dtype: DType,
    shape: &[usize],
    unit: usize,
    fill: impl Fn(usize, &mut [f32]) + Sync,
) -> Tensor {
    rounded(dtype, shape, (unit, 1), &fill)
}

/// Like [`floats`], where each element is computed from `length` others.
pub fn reduced(
    dtype: DType,
    shape: &[usize],
    length: usize,
    fill: impl Fn(usize, &mut [f32]) + Sync,
) -> Tensor {
    rounded(dtype, shape, (1, length), &fill)
}

fn rounded(
    dtype: DType,
    shape: &[usize],
    grain: (usize, usize),
    fill: &(dyn Fn(usize, &mut [f32]) + Sync),
) -> Tensor {
    in_pieces(dtype, shape, grain, &|first, count, bytes| match dtype {
        DType::Float32 => fill(first, bytemuck::cast_slice_mut(bytes)),
        _ => {
            let mut values = Buffer::of::<f32>(count);
            fill(first, values.elements());
            dtype.narrow(values.elements(), bytes);
        }
    })
}

/// `fill` gets the index of the first element, their count and their bytes. Each costs `work`.
fn in_pieces(
    dtype: DType,
    shape: &[usize],
    (unit, work): (usize, usize),
    fill: &(dyn Fn(usize, usize, &mut [u8]) + Sync),
) -> Tensor {
    let (count, bits, unit, work) = (volume(shape), dtype.bits(), unit.max(1), work.max(1));
    let piece = (PIECE_ELEMENTS / unit / work).max(1) * unit;
    let mut result = Buffer::of::<u8>((count * bits).div_ceil(8));
    let fill = |(number, bytes)| fill(number * piece, piece.min(count - number * piece), bytes);
    if count * work < 2 * THREAD_ELEMENTS {
        result.elements().chunks_mut(piece * bits / 8).enumerate().for_each(fill);
    } else {
        let pieces = result.elements().par_chunks_mut(piece * bits / 8).enumerate();
        pieces.with_min_len(THREAD_ELEMENTS.div_ceil(piece * work)).for_each(fill);
    }
    result.into_tensor(dtype, shape)
}

/// Reads elements from `first` on, which must start at a whole byte.
pub fn read(x: &Tensor, first: usize, values: &mut [f32]) {
    x.dtype().widen(&x.bytes()[first * x.dtype().bits() / 8..], values);
}

/// [`Tensor::cast`] on all threads, where it may go through float32.
pub fn cast(x: &Tensor, to: DType) -> Tensor {
    let from = x.dtype();
    let is_exact =
        from == DType::Float32 || (from.bits() <= 16 && (from.is_float() || to.is_float()));
    if to == from || !(is_exact || to == DType::Float32) {
        return x.cast(to);
    }
    floats(to, x.shape(), 1, |first, values| read(x, first, values))
}
