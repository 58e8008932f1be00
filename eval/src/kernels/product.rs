//! The one matrix product, under matmuls, convolutions and attention.
//!
//! The right operand comes in panels, which it may make on demand from narrow weights or from an image.
//! The matmul crates read only matrices of one float type. Each sum adds its terms in order, in float32,
//! in runs of [`BLOCK_DEPTH`], however the work is divided.

use std::ops::{Deref, Range};

use rayon::prelude::*;
use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};
use trtforge_tensor::{DType, Tensor};

use crate::buffers::{Buffer, CACHE_LINE};

/// The number of columns in a panel.
pub const PANEL: usize = 16;
pub type PanelRow = [f32; PANEL];
/// A float32 that may lie unaligned in a mapped file.
pub type Unaligned = [u8; 4];

/// Sums for this many rows and two vectors fill AVX2's registers.
const TILE_ROWS: usize = 6;
const BLOCK_DEPTH: usize = 256;
/// The panel rows in one block of the right operand, which stays in the second-level cache.
const BLOCK_ROWS: usize = 8 * BLOCK_DEPTH;
const MOST_PANELS: usize = 32;
/// A core can wait for about this many cache lines at once.
const MOST_FETCHED: usize = 24;
const MOST_TASK_ROWS: usize = 128 * TILE_ROWS;
/// Fewer multiplications than this are not worth another thread.
const THREAD_WORK: usize = 1 << 17;

/// A right operand.
pub trait Panels: Sync {
    /// These rows of these panels, and the distance between two panels. `scratch` has room for them, with
    /// one row more for each. Columns past the last may hold anything.
    fn block<'a>(
        &'a self,
        depth: Range<usize>,
        panels: Range<usize>,
        scratch: &'a mut [PanelRow],
    ) -> (&'a [PanelRow], usize);

    /// The memory that [`Panels::block`] reads, if it is likely to be in no cache. `panels` may pass the last.
    fn source(&self, _depth: Range<usize>, _panels: Range<usize>) -> Source<'_> {
        Source::default()
    }

    /// Whether one panel lies in one piece of memory.
    fn is_packed(&self) -> bool {
        false
    }
}

/// Runs of bytes that are fetched a few cache lines at a time, while the block before is multiplied.
#[derive(Default)]
pub struct Source<'a> {
    bytes: &'a [u8],
    runs: usize,
    length: usize,
    stride: usize,
    fetched: usize,
}

impl<'a> Source<'a> {
    /// All but `runs` count elements of the tensor.
    pub fn new(
        tensor: &'a Tensor,
        start: usize,
        runs: usize,
        length: usize,
        stride: usize,
    ) -> Self {
        let [start, length, stride] =
            [start, length, stride].map(|count| count * tensor.dtype().bits() / 8);
        Self {
            bytes: tensor.bytes().get(start..).unwrap_or_default(),
            runs,
            length,
            stride,
            fetched: 0,
        }
    }

    #[inline(always)]
    fn fetch(&mut self, isa: impl Isa, lines: usize) {
        for _ in 0..lines {
            let Some(byte) = self.bytes.get(self.fetched).filter(|_| self.runs > 0) else { return };
            isa.f32().prefetch(std::ptr::from_ref(byte).cast());
            self.fetched += CACHE_LINE;
            if self.fetched >= self.length {
                self.bytes = self.bytes.get(self.stride..).unwrap_or_default();
                (self.runs, self.fetched) = (self.runs - 1, 0);
            }
        }
    }
}

#[derive(Clone, Copy)]
pub struct Size {
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
}

impl Size {
    fn panels_of_block(self) -> usize {
        (BLOCK_ROWS / self.depth.clamp(1, BLOCK_DEPTH)).min(MOST_PANELS)
    }
}

/// Products of one size, one after another in a tensor of this shape. `operands` gets a product's number,
/// and gives the left rows and the right panels. `finish` gets a row's number in the tensor, and some sums.
pub fn products<'a, P: Deref<Target: Panels + Sized>>(
    (dtype, shape): (DType, &[usize]),
    size: Size,
    operands: impl Fn(usize) -> (&'a [Unaligned], P) + Sync,
    finish: impl Fn(usize, &mut [f32]) + Sync,
) -> Tensor {
    let (count, width) = (shape.iter().product::<usize>(), dtype.bits() / 8);
    let mut result = Buffer::of::<u8>(count * width);
    if count == 0 {
        return result.into_tensor(dtype, shape);
    }
    let [rows, columns] = parts(size, count / size.rows / size.columns);
    let mut tasks = Vec::new();
    for (product, mut bytes) in
        result.elements().chunks_mut(size.rows * size.columns * width).enumerate()
    {
        for rows in &rows {
            let first = tasks.len();
            let task = |columns| (product, rows.start, columns, Vec::with_capacity(rows.len()));
            tasks.extend(columns.iter().map(task));
            for _ in rows.clone() {
                for (_, _, columns, runs) in &mut tasks[first..] {
                    runs.push(bytes.split_off_mut(..columns.len() * width).expect("the parts fit"));
                }
            }
        }
    }
    let for_thread = (THREAD_WORK * tasks.len()).div_ceil(count * size.depth.max(1));
    tasks.into_par_iter().with_min_len(for_thread).for_each(|(product, top, columns, mut runs)| {
        let (left, right) = operands(product);
        let part = Size { rows: runs.len(), columns: columns.len(), ..size };
        multiply(
            part,
            &left[top * size.depth..],
            (&*right, columns.start),
            &mut |row, column, sums| {
                finish(product * size.rows + top + row, sums);
                dtype.narrow(sums, &mut runs[row][column * width..][..sums.len() * width]);
            },
        );
    });
    result.into_tensor(dtype, shape)
}

/// The ranges of rows and of columns that divide `count` products evenly among the threads.
fn parts(size: Size, count: usize) -> [Vec<Range<usize>>; 2] {
    let (tiles, panels) = (size.rows.div_ceil(TILE_ROWS), size.columns.div_ceil(PANEL));
    let mut down = size.rows.div_ceil(MOST_TASK_ROWS);
    let mut across = panels.div_ceil(size.panels_of_block());
    let threads = rayon::current_num_threads();
    let is_even = |tasks: usize| tasks.is_multiple_of(threads) || tasks >= 8 * threads;
    while !is_even(count * down * across) && (down < tiles || across < panels) {
        // Each task reads its share of both operands, so the longer side is cut.
        let is_tall = size.rows / down > size.columns / across;
        if down < tiles && (is_tall || across == panels) { down += 1 } else { across += 1 }
    }
    let cut = |length: usize, unit: usize, parts: usize| {
        let edge = |part: usize| (length.div_ceil(unit) * part / parts * unit).min(length);
        (0..parts).map(|part| edge(part)..edge(part + 1)).collect()
    };
    [cut(size.rows, TILE_ROWS, down), cut(size.columns, PANEL, across)]
}

/// One product on this thread, with the right operand's columns from `offset` on, where a panel starts.
/// `write` gets each run of sums with its row and its first column.
pub fn multiply(
    size: Size,
    left: &[Unaligned],
    (right, offset): (&dyn Panels, usize),
    write: &mut dyn FnMut(usize, usize, &mut [f32]),
) {
    // With one tile of rows nothing is read twice, so weights are read in the order in which they lie.
    let is_stream = size.rows <= TILE_ROWS && right.is_packed();
    let most_panels = if is_stream { 1 } else { size.panels_of_block() };
    let most_panels = most_panels.min(size.columns.div_ceil(PANEL)).max(1);
    let (block_depth, stride) =
        (size.depth.min(BLOCK_DEPTH), most_panels.next_multiple_of(2) * PANEL);
    let held_rows = if size.depth > BLOCK_DEPTH { size.rows } else { TILE_ROWS };
    let mut scratch =
        Buffer::of::<f32>(most_panels * (block_depth + 1) * PANEL + held_rows * stride);
    let (sums, scratch) = scratch.elements::<f32>().split_at_mut(held_rows * stride);
    for column in (0..size.columns).step_by(most_panels * PANEL) {
        let columns = (size.columns - column).min(most_panels * PANEL);
        let panels = (offset + column) / PANEL..(offset + column + columns).div_ceil(PANEL);
        for start in (0..size.depth.max(1)).step_by(BLOCK_DEPTH) {
            let depth = start..size.depth.min(start + BLOCK_DEPTH);
            let block = match depth.is_empty() {
                true => (&[][..], 0),
                false => right.block(depth.clone(), panels.clone(), scratch.as_chunks_mut().0),
            };
            // The next columns are most likely this thread's next task.
            let mut next = match depth.end < size.depth {
                _ if is_stream => Source::default(),
                true => {
                    right.source(depth.end..size.depth.min(depth.end + BLOCK_DEPTH), panels.clone())
                }
                false => right.source(0..block_depth, panels.end..panels.end + panels.len()),
            };
            let tiles = size.rows.div_ceil(TILE_ROWS) * panels.len();
            let lines =
                (next.runs * next.length.div_ceil(CACHE_LINE)).div_ceil(tiles).min(MOST_FETCHED);
            for top in (0..size.rows).step_by(TILE_ROWS) {
                let rows = TILE_ROWS.min(size.rows - top);
                let sums = &mut sums[top % held_rows * stride..][..rows * stride];
                let left = (&left[top * size.depth + start..], size.depth);
                let (depth, adds) = (depth.len(), start > 0);
                Strip {
                    left,
                    block,
                    depth,
                    columns,
                    adds,
                    sums: (sums, stride),
                    next: (&mut next, lines),
                }
                .dispatch();
                if start + depth == size.depth {
                    for (row, sums) in (top..).zip(sums.chunks_mut(stride)) {
                        write(row, column, &mut sums[..columns]);
                    }
                }
            }
        }
    }
}

/// Up to [`TILE_ROWS`] rows times one block. Each slice comes with its stride.
struct Strip<'a, 's> {
    left: (&'a [Unaligned], usize),
    block: (&'a [PanelRow], usize),
    depth: usize,
    columns: usize,
    /// Whether `sums` holds the sums of earlier blocks.
    adds: bool,
    sums: (&'a mut [f32], usize),
    /// With the cache lines to fetch for each tile.
    next: (&'a mut Source<'s>, usize),
}

impl SimdOp for Strip<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        match self.sums.0.len() / self.sums.1 {
            1 => self.tiles::<I, 1>(isa),
            2 => self.tiles::<I, 2>(isa),
            3 => self.tiles::<I, 3>(isa),
            4 => self.tiles::<I, 4>(isa),
            5 => self.tiles::<I, 5>(isa),
            _ => self.tiles::<I, TILE_ROWS>(isa),
        }
    }
}

impl Strip<'_, '_> {
    #[inline(always)]
    fn tiles<I: Isa, const ROWS: usize>(self, isa: I) {
        let (ops, lanes, depth) = (isa.f32(), isa.f32().len(), self.depth);
        let mut rows = [&self.left.0[..depth]; ROWS];
        for (at, row) in rows.iter_mut().enumerate() {
            *row = &self.left.0[at * self.left.1..][..depth];
        }
        let last = self.columns.div_ceil(PANEL) - 1;
        for column in (0..self.columns).step_by(2 * lanes) {
            // A tile is a part of a panel, or with AVX-512 two panels.
            let panel = |at: usize| &self.block.0[at.min(last) * self.block.1..][..depth];
            let (first, second) = (panel(column / PANEL), panel(column / PANEL + lanes / PANEL));
            let lane = if 2 * lanes < PANEL { column % PANEL } else { 0 };
            self.next.0.fetch(isa, self.next.1);
            let mut totals = [[ops.zero(); 2]; ROWS];
            for k in 0..depth {
                let right =
                    [ops.load(&first[k][lane..]), ops.load(&second[k][(lane + lanes) % PANEL..])];
                for (totals, row) in totals.iter_mut().zip(&rows) {
                    let left = ops.splat(f32::from_le_bytes(row[k]));
                    totals[0] = ops.mul_add(left, right[0], totals[0]);
                    totals[1] = ops.mul_add(left, right[1], totals[1]);
                }
            }
            for (row, totals) in totals.into_iter().enumerate() {
                let sums = &mut self.sums.0[row * self.sums.1 + column..][..2 * lanes];
                for (half, total) in totals.into_iter().enumerate() {
                    let sums = &mut sums[half * lanes..];
                    ops.store(if self.adds { ops.add(ops.load(sums), total) } else { total }, sums);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use rten_simd::isa::GenericIsa;

    use super::*;

    /// The other tests run only on the widest vectors of their CPU.
    #[test]
    fn a_tile_may_be_a_part_of_a_panel() {
        let (left, mut sums) = ([1f32, 2.0, 3.0, 4.0].map(f32::to_le_bytes), [0.0; 64]);
        let block: Vec<PanelRow> =
            (0..4).map(|row| std::array::from_fn(|lane| (row * PANEL + lane) as f32)).collect();
        let (left, block, next) = ((&left[..], 2), (&block[..], 2), (&mut Source::default(), 0));
        Strip { left, block, depth: 2, columns: 29, adds: false, sums: (&mut sums, 32), next }
            .eval(GenericIsa::new());
        for column in 0..29 {
            let top = (column / PANEL * 2 * PANEL + column % PANEL) as f32;
            assert_eq!([sums[column], sums[32 + column]], [3.0 * top + 32.0, 7.0 * top + 64.0]);
        }
    }
}
