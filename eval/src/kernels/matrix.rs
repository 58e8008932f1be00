//! The matmul layer, and a tensor's matrices as right operands.

use std::ops::Range;

use trtforge_layers::MatrixOperation;
use trtforge_tensor::{DType, Tensor, vectorized};

use super::packed::Packed;
use super::pieces;
use super::product::{PANEL, PanelRow, Panels, Size, Source, Unaligned, products};
use super::view::View;
use super::walk::{for_each_broadcast, volume};

/// One matrix of a float tensor, as `[depth, columns]`.
#[derive(Clone, Copy)]
pub struct Matrix<'t> {
    tensor: &'t Tensor,
    start: usize,
    pub depth: usize,
    pub columns: usize,
    /// Whether it is stored as `[columns, depth]`.
    is_transposed: bool,
}

impl<'t> Matrix<'t> {
    /// The tensor's matrix of this number.
    pub fn new(tensor: &'t Tensor, number: usize, [depth, columns]: [usize; 2]) -> Self {
        Self { tensor, start: number * depth * columns, depth, columns, is_transposed: false }
    }

    pub fn stored_transposed(self, is_transposed: bool) -> Self {
        Self { is_transposed, ..self }
    }

    /// The first matrix of a matmul's right operand.
    pub fn right(tensor: &'t Tensor, operation: MatrixOperation) -> Self {
        let (_, [columns, depth], is_row_major) = layout(tensor.shape(), operation, false);
        Self::new(tensor, 0, [depth, columns]).stored_transposed(is_row_major)
    }

    /// Writes these rows of as many panels as `block` holds, with zeros past the last column.
    pub fn fill(
        &self,
        depth: Range<usize>,
        first_panel: usize,
        (block, stride): (&mut [PanelRow], usize),
    ) {
        let first = first_panel * PANEL;
        let columns = first..self.columns.min(first + block.len() / stride * PANEL);
        if !columns.len().is_multiple_of(PANEL) {
            block[columns.len() / PANEL * stride..].fill([0.0; PANEL]);
        }
        let block: &mut [[Unaligned; PANEL]] = bytemuck::cast_slice_mut(block);
        let mut scratch = Vec::new();
        if self.is_transposed {
            for (panel, column) in block.chunks_mut(stride).zip(columns.clone().step_by(PANEL)) {
                let (start, lanes) = (
                    self.start + column * self.depth + depth.start,
                    PANEL.min(columns.end - column),
                );
                let (lines, step) =
                    self.lines(start, (lanes, self.depth), depth.len(), &mut scratch);
                for (top, rows) in (0..).step_by(PANEL).zip(panel[..depth.len()].chunks_mut(PANEL))
                {
                    for lane in 0..lanes {
                        rows.iter_mut()
                            .zip(&lines[lane * step + top..])
                            .for_each(|(row, &x)| row[lane] = x);
                    }
                }
            }
            return;
        }
        vectorized(
            #[inline(always)]
            || {
                for (number, row) in depth.enumerate() {
                    let start = self.start + row * self.columns + first;
                    let (line, _) = self.lines(start, (1, 0), columns.len(), &mut scratch);
                    let (whole, rest) = line[..columns.len()].as_chunks();
                    for (panel, run) in whole.iter().enumerate() {
                        block[panel * stride + number] = *run;
                    }
                    if !rest.is_empty() {
                        block[whole.len() * stride + number][..rest.len()].copy_from_slice(rest);
                    }
                }
            },
        )
    }

    /// Runs of `length` stored elements in float32, and the distance between two.
    #[inline(always)]
    fn lines<'a>(
        &'a self,
        start: usize,
        (count, step): (usize, usize),
        length: usize,
        scratch: &'a mut Vec<f32>,
    ) -> (&'a [Unaligned], usize) {
        if self.tensor.dtype() == DType::Float32 {
            return (&unaligned(self.tensor)[start..], step);
        }
        scratch.resize(count * length, 0.0);
        for (number, line) in scratch.chunks_mut(length).enumerate() {
            pieces::read(self.tensor, start + number * step, line);
        }
        (bytemuck::cast_slice(scratch), length)
    }
}

impl Panels for Matrix<'_> {
    fn block<'a>(
        &'a self,
        depth: Range<usize>,
        panels: Range<usize>,
        scratch: &'a mut [PanelRow],
    ) -> (&'a [PanelRow], usize) {
        // Panels that lie a power of two apart would compete for the same cache sets.
        let stride = depth.len() + 1;
        self.fill(depth, panels.start, (&mut scratch[..stride * panels.len()], stride));
        (scratch, stride)
    }

    fn source(&self, depth: Range<usize>, panels: Range<usize>) -> Source<'_> {
        let columns = panels.start * PANEL..self.columns.min(panels.end * PANEL);
        let (lines, along, stride) = match self.is_transposed {
            true => (columns, depth, self.depth),
            false => (depth, columns, self.columns),
        };
        Source::new(
            self.tensor,
            self.start + lines.start * stride + along.start,
            lines.len(),
            along.len(),
            stride,
        )
    }
}

/// An operand's batch, its own length and its depth, and whether the depth is the inner axis.
pub fn layout(
    shape: &[usize],
    operation: MatrixOperation,
    is_left: bool,
) -> (&[usize], [usize; 2], bool) {
    match (operation, shape) {
        (MatrixOperation::Vector, [batch @ .., depth]) => (batch, [1, *depth], true),
        (_, &[ref batch @ .., outer, inner]) if is_left == (operation == MatrixOperation::None) => {
            (batch, [outer, inner], true)
        }
        (_, &[ref batch @ .., outer, inner]) => (batch, [inner, outer], false),
        _ => unreachable!("the rules check the rank"),
    }
}

/// Float32 elements as left operands.
pub fn unaligned(x: &Tensor) -> &[Unaligned] {
    x.bytes().as_chunks().0
}

/// A tensor of matrices in float32, each of which is transposed.
pub fn transposed(x: &Tensor, shape: [usize; 3]) -> Tensor {
    let x = pieces::cast(x, DType::Float32).reshaped(&shape);
    View::transposed(&x, &shape, [0, 2, 1]).to_tensor(&[shape[0], shape[2], shape[1]])
}

/// The left operand's batch, the size of each product, and its rows in float32.
fn left_rows(
    (x, operation): (&Tensor, MatrixOperation),
    columns: usize,
) -> (&[usize], Size, Tensor) {
    let (batch, [rows, depth], is_row_major) = layout(x.shape(), operation, true);
    let values = match is_row_major {
        true => pieces::cast(x, DType::Float32),
        false => transposed(x, [volume(batch), depth, rows]),
    };
    (batch, Size { rows, depth, columns }, values)
}

/// With one right matrix, the whole batch is one tall product.
fn by_one(
    left: (&Tensor, MatrixOperation),
    right: &impl Panels,
    columns: usize,
    shape: &[usize],
) -> Tensor {
    let (batch, size, values) = left_rows(left, columns);
    let tall = Size { rows: size.rows * volume(batch), ..size };
    products((left.0.dtype(), shape), tall, |_| (unaligned(&values), right), |_, _| {})
}

pub fn multiply_packed(
    left: (&Tensor, MatrixOperation),
    right: &Packed,
    shape: &[usize],
) -> Tensor {
    by_one(left, right, right.columns, shape)
}

pub fn multiply(
    left: (&Tensor, MatrixOperation),
    (right, operation): (&Tensor, MatrixOperation),
    shape: &[usize],
) -> Tensor {
    let (first, right_batch) =
        (Matrix::right(right, operation), layout(right.shape(), operation, false).0);
    if volume(right_batch) == 1 {
        return by_one(left, &first, first.columns, shape);
    }
    let ((batch, size, values), mut pairs) = (left_rows(left, first.columns), Vec::new());
    for_each_broadcast(&shape[..batch.len()], [batch, right_batch], |pair| pairs.push(pair));
    let operands = |number: usize| {
        let [left, right] = pairs[number];
        let start = right * size.depth * size.columns;
        (&unaligned(&values)[left * size.rows * size.depth..], Box::new(Matrix { start, ..first }))
    };
    products((left.0.dtype(), shape), size, operands, |_, _| {})
}
