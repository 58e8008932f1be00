//! The bounds of matmuls and convolutions.

use trtforge_layers::{Convolution, MatrixOperation};
use trtforge_tensor::{Dim, Tensor, vectorized};

use super::cell::Cell;
use super::envelope::Envelope;
use super::{Constraint, Known, counts};

/// The middles, radii, means and variances of the cells that a row of weights multiplies.
struct Terms([Vec<f64>; 4]);

impl Terms {
    /// Each cell meets this many weights in a row.
    fn new(cells: &[Cell], repeats: usize) -> Self {
        let each = |of: fn(&Cell) -> f64| {
            cells.iter().flat_map(|cell| std::iter::repeat_n(of(cell), repeats)).collect()
        };
        Self([
            each(|x| x.low.midpoint(x.high)),
            each(|x| (x.high - x.low) / 2.0),
            each(|x| x.mean),
            each(|x| x.variance),
        ])
    }
}

/// Sums in several lanes, which vectorizes.
fn dot(xs: &[f64], weights: &[f32], term: impl Fn(f64, f64) -> f64) -> f64 {
    const LANES: usize = 16;
    let ((xs, last_xs), (weights, last_weights)) =
        (xs.as_chunks::<LANES>(), weights.as_chunks::<LANES>());
    let lanes = vectorized(
        #[inline(always)]
        || {
            let mut lanes = [0.0; LANES];
            for (xs, weights) in xs.iter().zip(weights) {
                (0..LANES).for_each(|lane| lanes[lane] += term(xs[lane], weights[lane].into()));
            }
            lanes
        },
    );
    let last = last_xs.iter().zip(last_weights).map(|(&x, &weight)| term(x, weight.into()));
    lanes.into_iter().chain(last).sum()
}

/// The running totals of weighted sums.
struct Sums {
    middles: Vec<f64>,
    radii: Vec<f64>,
    means: Vec<f64>,
    variances: Vec<f64>,
    /// Whether the terms lie in an ellipsoid. `radii` then sums squares, by the Cauchy-Schwarz
    /// inequality.
    is_ellipsoid: bool,
}

impl Sums {
    fn new(count: usize, is_ellipsoid: bool) -> Self {
        let [middles, radii, means, variances] = [(); 4].map(|()| vec![0.0; count]);
        Self { middles, radii, means, variances, is_ellipsoid }
    }

    /// Adds `x` times each weight to a sum of its own.
    fn add_row(&mut self, x: Cell, weights: &[f32]) {
        let (middle, radius) = (x.low.midpoint(x.high), (x.high - x.low) / 2.0);
        fn add(totals: &mut [f64], weights: &[f32], term: impl Fn(f64) -> f64) {
            vectorized(
                #[inline(always)]
                || {
                    totals
                        .iter_mut()
                        .zip(weights)
                        .for_each(|(total, &weight)| *total += term(weight.into()))
                },
            );
        }
        add(&mut self.middles, weights, |weight| middle * weight);
        add(&mut self.means, weights, |weight| x.mean * weight);
        add(&mut self.variances, weights, |weight| x.variance * weight * weight);
        match self.is_ellipsoid {
            true => add(&mut self.radii, weights, |weight| (radius * weight).powi(2)),
            false => add(&mut self.radii, weights, |weight| radius * weight.abs()),
        }
    }

    /// Adds the products of `xs` and `weights` to one sum.
    fn add_column(&mut self, xs: &Terms, first: usize, weights: &[f32], at: usize) {
        let [middles, radii, means, variances] =
            xs.0.each_ref().map(|all| &all[first..first + weights.len()]);
        self.middles[at] += dot(middles, weights, |x, weight| x * weight);
        self.means[at] += dot(means, weights, |x, weight| x * weight);
        self.variances[at] += dot(variances, weights, |x, weight| x * weight * weight);
        self.radii[at] += match self.is_ellipsoid {
            true => dot(radii, weights, |x, weight| (x * weight).powi(2)),
            false => dot(radii, weights, |x, weight| x * weight.abs()),
        };
    }

    fn cells(&self) -> Vec<Cell> {
        let cell = |at: usize| {
            let radius = if self.is_ellipsoid { self.radii[at].sqrt() } else { self.radii[at] };
            let (low, high) = (self.middles[at] - radius, self.middles[at] + radius);
            Cell { low, high, mean: self.means[at], variance: self.variances[at] }.or_unbounded()
        };
        (0..self.middles.len()).map(cell).collect()
    }
}

/// An operand of a matmul.
pub(super) struct Factor<'f> {
    pub known: &'f Known,
    pub shape: &'f [Dim],
    pub operation: MatrixOperation,
    pub is_left: bool,
}

impl Factor<'_> {
    fn summed_axis(&self) -> usize {
        let is_last = self.operation == MatrixOperation::Vector
            || (self.operation == MatrixOperation::None) == self.is_left;
        self.shape.len() - if is_last { 1 } else { 2 }
    }

    /// The operand's weights, if it is a single constant matrix.
    fn matrix(&self) -> Option<&Tensor> {
        let is_matrix = |tensor: &&Tensor| {
            self.operation != MatrixOperation::Vector
                && tensor.shape().iter().rev().skip(2).all(|&length| length == 1)
                && !tensor.is_empty()
        };
        self.known.constant.as_ref().filter(is_matrix)
    }

    /// The operand's envelope as `[batch.., kept, summed]`. For a vector, the kept dimension is 1.
    fn rows(&self) -> Envelope {
        let mut envelope = self.known.envelope().clone();
        let last = self.shape.len() - 1;
        if self.operation == MatrixOperation::Vector {
            envelope.shape.insert(last, 1);
        } else if self.summed_axis() != last {
            envelope =
                envelope.transposed(&(0..last - 1).chain([last, last - 1]).collect::<Vec<_>>());
        }
        envelope
    }

    /// Multiplies by `matrix`, the weights of `other`. Returns a cell for each row or column of
    /// `matrix` that the matmul keeps.
    fn weighted_by(&self, other: &Factor, matrix: &Tensor) -> Vec<Cell> {
        let axis = self.summed_axis();
        if let Some(terms) = self.known.terms.as_ref().filter(|_| axis + 1 == self.shape.len()) {
            let [a, b] =
                terms.each_ref().map(|known| Factor { known, ..*self }.of_channels(other, matrix));
            return a.into_iter().zip(b).map(|(a, b)| a.plus(b)).collect();
        }
        self.of_channels(other, matrix)
    }

    fn of_channels(&self, other: &Factor, matrix: &Tensor) -> Vec<Cell> {
        let (axis, weights) = (self.summed_axis(), matrix.to_f32());
        let (width, depth) =
            (matrix.shape()[matrix.rank() - 1], matrix.shape()[other.summed_axis()]);
        let xs = self.known.envelope().channels(axis, depth);
        let mut sums = Sums::new(weights.len() / depth, self.known.is_ellipsoid_along(axis));
        let terms = Terms::new(&xs, 1);
        for (index, row) in weights.chunks(width).enumerate() {
            match other.summed_axis() + 1 == matrix.rank() {
                true => sums.add_column(&terms, 0, row, index),
                false => sums.add_row(xs[index], row),
            }
        }
        sums.cells()
    }
}

/// Bounds a matmul. The result is `[batch.., rows, columns]`, with dimension 1 for a vector
/// operand.
pub(super) fn matmul(a: &Factor, b: &Factor) -> Envelope {
    let rank = a.shape.len() + usize::from(a.operation == MatrixOperation::Vector);
    let (kept, summed) = (rank - 2, rank - 1);
    if let Some(matrix) = b.matrix() {
        return Envelope::along(rank - 1, rank, a.weighted_by(b, matrix));
    }
    if let Some(matrix) = a.matrix() {
        return Envelope::along(rank - 2, rank, b.weighted_by(a, matrix));
    }
    if a.known.constraint == Some(Constraint::Simplex(a.summed_axis())) {
        let mut averages = b.rows().collapsed(|axis| axis == summed).map(Cell::or_zero);
        averages.shape.swap(kept, summed);
        return averages;
    }
    let [left, right] = [a, b].map(|factor| factor.rows().collapsed(|axis| axis == kept));
    sum(&left.zip(&right, Cell::times), summed, &a.shape[a.summed_axis()])
}

/// Bounds the sum along `axis`, whose dimension is `length`.
pub(super) fn sum(x: &Envelope, axis: usize, length: &Dim) -> Envelope {
    match x.shape[axis] {
        1 => x.map(|cell| cell.summed(counts(length))),
        _ => x.folded(axis, |total, next, _| total.plus(next)),
    }
}

/// Bounds a convolution or deconvolution without its bias. `kernel` is flat.
pub(super) fn convolution(
    x: &Envelope,
    layer: &Convolution,
    kernel: &Tensor,
    is_transposed: bool,
) -> Envelope {
    let taps: usize = layer.window.size.iter().product();
    let (outputs, weights) = (layer.output_channels / layer.groups, kernel.to_f32());
    let inputs = weights.len() / (layer.output_channels * taps);
    let xs: Vec<_> = x.channels(1, inputs * layer.groups).into_iter().map(Cell::or_zero).collect();
    let (mut sums, terms) = (Sums::new(layer.output_channels, false), Terms::new(&xs, taps));
    if is_transposed {
        for (index, window) in weights.chunks(taps).enumerate() {
            let input = index / outputs;
            sums.add_column(
                &terms,
                input * taps,
                window,
                input / inputs * outputs + index % outputs,
            );
        }
    } else {
        for (output, filter) in weights.chunks(inputs * taps).enumerate() {
            sums.add_column(&terms, output / outputs * inputs * taps, filter, output);
        }
    }
    // Each element of a strided deconvolution's output uses only some of the kernel's taps.
    let share =
        if is_transposed { layer.window.stride.iter().product::<usize>() as f64 } else { 1.0 };
    Envelope::along(1, x.shape.len(), sums.cells()).map(|cell| Cell {
        mean: cell.mean / share,
        variance: cell.variance / share,
        ..cell
    })
}
