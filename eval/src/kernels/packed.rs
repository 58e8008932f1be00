//! A right operand that is laid out in panels once, in its own narrow type.

use std::ops::Range;

use trtforge_tensor::{DType, Tensor, vectorized};

use super::matrix::Matrix;
use super::pieces;
use super::product::{PANEL, PanelRow, Panels, Source};
use crate::buffers::Buffer;

/// What is done to stored numbers on their way to a matmul, as a layer would do it.
pub enum Step<T> {
    Add(T),
    Multiply(T),
    Round(DType),
}

impl<T> Step<T> {
    pub fn try_map<U, E>(self, change: impl FnOnce(T) -> Result<U, E>) -> Result<Step<U>, E> {
        Ok(match self {
            Self::Add(operand) => Step::Add(change(operand)?),
            Self::Multiply(operand) => Step::Multiply(change(operand)?),
            Self::Round(dtype) => Step::Round(dtype),
        })
    }
}

pub struct Packed {
    /// As `[panels, depth, PANEL]`.
    panels: Tensor,
    depth: usize,
    pub columns: usize,
    steps: Vec<Step<Blocks>>,
}

impl Packed {
    /// `dtype` must hold the matrix's numbers.
    pub fn new(matrix: Matrix, dtype: DType, steps: Vec<Step<Blocks>>) -> Self {
        let (depth, columns) = (matrix.depth, matrix.columns);
        let shape = [columns.div_ceil(PANEL), depth, PANEL];
        // Several panels at once read longer runs of each row.
        let panels = pieces::floats(dtype, &shape, 4 * depth * PANEL, |first, values| {
            matrix.fill(0..depth, first / depth / PANEL, (values.as_chunks_mut().0, depth))
        });
        Self { panels, depth, columns, steps }
    }

    /// The same in memory of exactly its size.
    pub fn tightened(self) -> Self {
        Self { panels: Buffer::tight_copy(&self.panels), ..self }
    }

    /// In bytes.
    pub fn size(&self) -> usize {
        let size = |step: &Step<Blocks>| match step {
            Step::Add(blocks) | Step::Multiply(blocks) => blocks.rows.size(),
            Step::Round(_) => 0,
        };
        self.panels.size() + self.steps.iter().map(size).sum::<usize>()
    }
}

impl Panels for Packed {
    fn block<'a>(
        &'a self,
        depth: Range<usize>,
        panels: Range<usize>,
        scratch: &'a mut [PanelRow],
    ) -> (&'a [PanelRow], usize) {
        let start = |panel: usize| panel * self.depth + depth.start;
        if self.panels.dtype() == DType::Float32 && self.steps.is_empty() {
            return (&bytemuck::cast_slice(self.panels.bytes())[start(panels.start)..], self.depth);
        }
        for (panel, rows) in panels.clone().zip(scratch.chunks_mut(depth.len())) {
            pieces::read(&self.panels, start(panel) * PANEL, rows.as_flattened_mut());
            for step in &self.steps {
                match step {
                    Step::Add(blocks) => blocks.apply(panel, depth.start, rows, |a, b| a + b),
                    Step::Multiply(blocks) => blocks.apply(panel, depth.start, rows, |a, b| a * b),
                    Step::Round(dtype) => round(*dtype, rows.as_flattened_mut()),
                }
            }
        }
        (scratch, depth.len())
    }

    fn source(&self, depth: Range<usize>, panels: Range<usize>) -> Source<'_> {
        let start = (panels.start * self.depth + depth.start) * PANEL;
        Source::new(&self.panels, start, panels.len(), depth.len() * PANEL, self.depth * PANEL)
    }

    fn is_packed(&self) -> bool {
        true
    }
}

fn round(dtype: DType, values: &mut [f32]) {
    let mut bytes = [0; 2048];
    for values in values.chunks_mut(bytes.len() * 8 / dtype.bits()) {
        let bytes = &mut bytes[..values.len() * dtype.bits() / 8];
        dtype.narrow(values, bytes);
        dtype.widen(bytes, values);
    }
}

/// Scales or zero points: a matrix whose rows are equal in blocks, with one row of each block.
pub struct Blocks {
    /// As `[panels, blocks, PANEL]`, in the narrowest type that holds them. One panel stands for all.
    rows: Tensor,
    height: usize,
}

impl Blocks {
    pub fn uniform(value: f32) -> Self {
        Self { rows: Tensor::new(&[1, 1, PANEL], vec![value; PANEL]), height: usize::MAX }
    }

    pub fn new(matrix: Matrix) -> Self {
        let all = Packed::new(matrix, DType::Float32, Vec::new()).panels;
        let rows: &[[u32; PANEL]] = bytemuck::cast_slice(all.bytes());
        let is_height = |&height: &usize| {
            matrix.depth.is_multiple_of(height)
                && rows.chunks(height).all(|block| block.iter().all(|row| *row == block[0]))
        };
        let height = (1..=matrix.depth).rfind(is_height).unwrap_or(1);
        let shape = [all.shape()[0], matrix.depth / height, PANEL];
        let rows: Vec<_> = rows.iter().step_by(height).copied().collect();
        let rows = Tensor::from_storage(DType::Float32, &shape, rows);
        let mut narrow = [DType::Int4, DType::Int8, DType::Float16, DType::BFloat16].into_iter();
        let exact = |dtype| Some(rows.cast(dtype)).filter(|cast| cast.cast(DType::Float32) == rows);
        Self { rows: narrow.find_map(exact).unwrap_or(rows), height }
    }

    /// `rows` start at this depth of a panel.
    fn apply(
        &self,
        panel: usize,
        depth: usize,
        mut rows: &mut [PanelRow],
        combine: impl Fn(f32, f32) -> f32,
    ) {
        let (panels, blocks) = (self.rows.shape()[0], self.rows.shape()[1]);
        let (mut block, mut height) = (depth / self.height, self.height - depth % self.height);
        let mut operands = [[0.0; PANEL]; 8];
        while !rows.is_empty() {
            let operands = &mut operands[..(blocks - block).min(8)];
            pieces::read(
                &self.rows,
                (panel % panels * blocks + block) * PANEL,
                operands.as_flattened_mut(),
            );
            block += operands.len();
            for &operand in &*operands {
                let run = rows.split_off_mut(..height.min(rows.len())).expect("it is no longer");
                vectorized(
                    #[inline(always)]
                    || {
                        run.iter_mut().for_each(|row| {
                            *row = std::array::from_fn(|at| combine(row[at], operand[at]))
                        })
                    },
                );
                height = self.height;
            }
        }
    }
}
