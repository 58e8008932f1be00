//! The intervals and the statistics of a tensor's elements, channel by channel.

use trtforge_tensor::{Dim, Tensor, vectorized};

use super::cell::Cell;

/// Enough for the channels of any hidden layer.
const MOST_CELLS: usize = 1 << 14;
const LANES: usize = 128;

/// Cells that broadcast to a tensor. Each dimension is the tensor's, or 1 if one cell covers the
/// whole axis.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Envelope {
    pub shape: Vec<usize>,
    pub cells: Vec<Cell>,
}

/// How many leading axes must be collapsed for the others to fit in `MOST_CELLS`.
fn excess_axes(shape: &[usize]) -> usize {
    let fits = |from: &usize| {
        shape[*from..]
            .iter()
            .try_fold(1usize, |count, &length| count.checked_mul(length))
            .is_some_and(|count| count <= MOST_CELLS)
    };
    (0..shape.len()).find(fits).unwrap_or(shape.len())
}

impl Envelope {
    pub fn all(rank: usize, cell: Cell) -> Self {
        Self { shape: vec![1; rank], cells: vec![cell] }
    }

    pub fn along(axis: usize, rank: usize, cells: Vec<Cell>) -> Self {
        let mut shape = vec![1; rank];
        shape[axis] = cells.len();
        Self { shape, cells }
    }

    pub fn of(tensor: &Tensor) -> Self {
        if tensor.is_empty() {
            return Self::all(tensor.rank(), Cell::ZERO);
        }
        let mut shape = tensor.shape().to_vec();
        shape[..excess_axes(tensor.shape())].fill(1);
        // Short rows are taken several at a time, which vectorizes.
        let cells: usize = shape.iter().product();
        let together = (1..=LANES.div_ceil(cells))
            .rev()
            .find(|count| (tensor.len() / cells).is_multiple_of(*count));
        let width = cells * together.unwrap_or(1);
        let (mut lows, mut highs) = (vec![f32::INFINITY; width], vec![f32::NEG_INFINITY; width]);
        let (mut sums, mut squares) = (vec![0f64; width], vec![0f64; width]);
        let values = tensor.to_f32();
        vectorized(
            #[inline(always)]
            || {
                for row in values.chunks(width) {
                    lows.iter_mut().zip(row).for_each(|(low, &x)| *low = low.min(x));
                    highs.iter_mut().zip(row).for_each(|(high, &x)| *high = high.max(x));
                    sums.iter_mut().zip(row).for_each(|(sum, &x)| *sum += f64::from(x));
                    squares.iter_mut().zip(row).for_each(|(sum, &x)| *sum += f64::from(x).powi(2));
                }
            },
        );
        let rows = (tensor.len() / width) as f64;
        let cell = |at: usize| {
            let (mean, [low, high]) = (sums[at] / rows, [lows[at], highs[at]].map(f64::from));
            Cell { low, high, mean, variance: (squares[at] / rows - mean * mean).abs() }
                .or_unbounded()
        };
        let apart =
            Self { shape: vec![width / cells, cells], cells: (0..width).map(cell).collect() };
        Self { shape, ..apart.collapsed(|axis| axis == 0) }
    }

    /// Builds an envelope by calling `cell` with each cell's coordinates.
    fn from_fn(shape: Vec<usize>, cell: impl Fn(&[usize]) -> Cell) -> Self {
        let mut at = vec![0; shape.len()];
        let next = |_| {
            let current = cell(&at);
            for (index, length) in at.iter_mut().zip(&shape).rev() {
                *index = (*index + 1) % length;
                if *index > 0 {
                    break;
                }
            }
            current
        };
        let cells = (0..shape.iter().product()).map(next).collect();
        Self { shape, cells }
    }

    fn at(&self, coordinate: impl Fn(usize) -> usize) -> Cell {
        let lengths = self.shape.iter().enumerate();
        self.cells
            [lengths.fold(0, |offset, (axis, length)| offset * length + coordinate(axis) % length)]
    }

    pub fn map(&self, function: impl Fn(Cell) -> Cell) -> Self {
        Self {
            shape: self.shape.clone(),
            cells: self.cells.iter().copied().map(function).collect(),
        }
    }

    /// Combines the cells along an axis. The third argument of `combine` is how many cells its
    /// first argument already covers.
    pub fn folded(&self, axis: usize, combine: impl Fn(Cell, Cell, usize) -> Cell) -> Self {
        let mut shape = self.shape.clone();
        let length = std::mem::replace(&mut shape[axis], 1);
        Self::from_fn(shape, |at| {
            let cell = |index| self.at(|other| if other == axis { index } else { at[other] });
            (1..length).fold(cell(0), |total, index| combine(total, cell(index), index))
        })
    }

    /// One cell for all the elements along each of the axes that `is_collapsed` picks.
    pub fn collapsed(&self, is_collapsed: impl Fn(usize) -> bool) -> Self {
        let axes = (0..self.shape.len()).filter(|&axis| self.shape[axis] > 1 && is_collapsed(axis));
        axes.fold(self.clone(), |envelope, axis| {
            envelope.folded(axis, |total, next, count| total.mixed(next, 1.0 / (count + 1) as f64))
        })
    }

    pub fn whole(&self) -> Cell {
        self.collapsed(|_| true).cells[0]
    }

    /// One cell for each of the `length` indices of `axis`.
    pub fn channels(&self, axis: usize, length: usize) -> Vec<Cell> {
        self.collapsed(|other| other != axis).cells.into_iter().cycle().take(length).collect()
    }

    pub fn zip(&self, other: &Self, combine: impl Fn(Cell, Cell) -> Cell) -> Self {
        let pairs = || self.shape.iter().zip(&other.shape);
        let excess = excess_axes(&pairs().map(|(a, b)| *a.max(b)).collect::<Vec<_>>());
        // The branches of a conditional can have different dimensions.
        let is_collapsed = |axis: usize| {
            let (a, b) = (self.shape[axis], other.shape[axis]);
            axis < excess || (a != b && a.min(b) > 1)
        };
        let [a, b] = [self, other].map(|envelope| envelope.collapsed(is_collapsed));
        let shape = a.shape.iter().zip(&b.shape).map(|(a, b)| *a.max(b)).collect();
        Self::from_fn(shape, |at| combine(a.at(|axis| at[axis]), b.at(|axis| at[axis])))
    }

    pub fn transposed(&self, order: &[usize]) -> Self {
        let mut places = vec![0; order.len()];
        order.iter().enumerate().for_each(|(place, &axis)| places[axis] = place);
        let shape = order.iter().map(|&axis| self.shape[axis]).collect();
        Self::from_fn(shape, |at| self.at(|axis| at[places[axis]]))
    }

    /// The envelope after a reshape. Keeps the cells of each run of fixed dimensions that becomes
    /// another such run, and collapses the other axes.
    pub fn reshaped(&self, from: &[Dim], to: &[Dim]) -> Self {
        let (mut kept, mut shape) = (vec![1; from.len()], vec![1; to.len()]);
        for (old, new) in matching_runs(from, to) {
            let lengths = Dim::all_fixed(&from[old.clone()]).zip(Dim::all_fixed(&to[new.clone()]));
            let varies = self.shape[old.clone()].iter().any(|&length| length > 1);
            if let Some((before, after)) = lengths.filter(|_| varies)
                && before.iter().chain(&after).all(|&length| length > 0)
                && before.iter().product::<i64>() * kept.iter().product::<usize>() as i64
                    <= MOST_CELLS as i64
            {
                old.zip(before).for_each(|(axis, length)| kept[axis] = length as usize);
                new.zip(after).for_each(|(axis, length)| shape[axis] = length as usize);
            }
        }
        let source = self.collapsed(|axis| kept[axis] == 1);
        Self { shape, ..Self::from_fn(kept, |at| source.at(|axis| at[axis])) }
    }

    /// The cells at `index(0)`, `index(1)` and so on of one axis.
    pub fn picked(&self, axis: usize, length: usize, index: impl Fn(usize) -> usize) -> Self {
        let mut shape = self.shape.clone();
        shape[axis] = length;
        Self::from_fn(shape, |at| {
            self.at(|other| if other == axis { index(at[other]) } else { at[other] })
        })
    }

    /// Concatenates envelopes, each with its dimension on `axis`. `None` if that needs too many
    /// cells.
    pub fn concatenated(parts: &[(&Self, usize)], axis: usize) -> Option<Self> {
        let total: usize = parts.iter().map(|(_, length)| length).sum();
        let cells = || parts.iter().flat_map(|(part, length)| part.channels(axis, *length));
        let rank = parts[0].0.shape.len();
        (1..=MOST_CELLS).contains(&total).then(|| Self::along(axis, rank, cells().collect()))
    }
}

type Run = std::ops::Range<usize>;

/// Pairs of runs of axes that hold the same elements before and after a reshape.
pub(crate) fn matching_runs(from: &[Dim], to: &[Dim]) -> Vec<(Run, Run)> {
    let (mut runs, mut start) = (Vec::new(), (0, 0));
    while start != (from.len(), to.len()) {
        let ends = (start.0..=from.len()).flat_map(|a| (start.1..=to.len()).map(move |b| (a, b)));
        let volume = |dims: &[Dim]| dims.iter().product::<Dim>();
        let end = ends
            .filter(|&end| end != start)
            .find(|end| volume(&from[start.0..end.0]) == volume(&to[start.1..end.1]))
            .unwrap_or((from.len(), to.len()));
        runs.push((start.0..end.0, start.1..end.1));
        start = end;
    }
    runs
}
