//! Layers that combine the elements along axes.

use rten_simd::SimdUnaryOp;
use trtforge_layers::ReduceOperation;
use trtforge_tensor::{Tensor, vectorized};

use super::elementwise::{maximum, minimum, scale_and_shift};
use super::view::View;
use super::walk::{around, line_starts, volume};
use super::{Inputs, pieces};

/// A sum keeps this many partial sums, whatever the width of the CPU's vectors.
const LANES: usize = 16;

/// A shape with some of its axes moved to the end, where they make one line.
struct Lines<'s> {
    shape: &'s [usize],
    order: Vec<usize>,
    length: usize,
}

impl<'s> Lines<'s> {
    fn new(shape: &'s [usize], axes: &[usize]) -> Self {
        let mut order: Vec<_> = (0..shape.len()).collect();
        order.sort_by_key(|axis| axes.contains(axis));
        Self { shape, order, length: axes.iter().map(|&axis| shape[axis]).product() }
    }

    fn view<'t>(&self, x: &'t Tensor) -> View<'t> {
        View::transposed(x, self.shape, self.order.iter().copied())
    }

    fn moved_shape(&self) -> Vec<usize> {
        self.order.iter().map(|&axis| self.shape[axis]).collect()
    }

    fn moved(&self, x: &Tensor) -> Tensor {
        self.view(x).to_tensor(&self.moved_shape())
    }

    /// `change` gets whole lines, and the index of their first element.
    fn map(&self, x: &Tensor, change: impl Fn(usize, &mut [f32]) + Sync) -> Tensor {
        let (x, mut back) = (self.moved(x), self.order.clone());
        let result = pieces::floats(x.dtype(), x.shape(), self.length, |first, values| {
            pieces::read(&x, first, values);
            change(first, values);
        });
        self.order.iter().enumerate().for_each(|(place, &axis)| back[axis] = place);
        View::transposed(&result, x.shape(), back).to_tensor(self.shape)
    }
}

#[inline(always)]
fn fold<A: Copy>(values: &[f32], start: A, term: impl Fn(f32) -> A, join: impl Fn(A, A) -> A) -> A {
    let ((runs, rest), mut lanes) = (values.as_chunks::<LANES>(), [start; LANES]);
    for run in runs {
        for at in 0..LANES {
            lanes[at] = join(lanes[at], term(run[at]));
        }
    }
    let lanes = lanes.into_iter().take(runs.len() * LANES);
    lanes.chain(rest.iter().map(|&x| term(x))).fold(start, join)
}

#[inline(always)]
fn sum(values: &[f32]) -> f64 {
    fold(values, 0.0, f64::from, |a, b| a + b)
}

pub fn reduce(x: &Tensor, operation: ReduceOperation, axes: &[usize], shape: &[usize]) -> Tensor {
    use ReduceOperation::*;
    let lines = Lines::new(x.shape(), axes);
    let (x, length) = (lines.moved(x), lines.length);
    let Some((lowest, highest)) = x.dtype().integer_range() else {
        let all = View::broadcast(&x, x.shape());
        return pieces::reduced(x.dtype(), shape, length, |first, totals| {
            let values = all.floats(first * length, totals.len() * length);
            vectorized(
                #[inline(always)]
                || {
                    for (number, total) in totals.iter_mut().enumerate() {
                        let line = &values[number * length..][..length];
                        *total = match operation {
                            Sum => sum(line) as f32,
                            Avg => (sum(line) / length as f64) as f32,
                            Prod => line.iter().product(),
                            Max => fold(line, f32::NEG_INFINITY, |x| x, maximum),
                            Min => fold(line, f32::INFINITY, |x| x, minimum),
                        };
                    }
                },
            )
        });
    };
    let values = x.to_i64();
    let total = |number: usize| {
        let line = values[number * length..][..length].iter().copied();
        match operation {
            Sum => line.fold(0, i64::wrapping_add),
            Avg => line.fold(0, i64::wrapping_add) / length.max(1) as i64,
            Prod => line.fold(1, i64::wrapping_mul),
            Max => line.fold(lowest, i64::max),
            Min => line.fold(highest, i64::min),
        }
    };
    Tensor::from_i64(x.dtype(), shape, (0..volume(shape)).map(total).collect())
}

pub fn normalize(inputs: &Inputs, axes: &[usize], epsilon: f32, groups: usize) -> Tensor {
    let lines = match inputs[0].shape() {
        shape @ [_, channels, rest @ ..] if groups > 1 => {
            Lines { length: channels / groups * volume(rest), ..Lines::new(shape, &[]) }
        }
        shape => Lines::new(shape, axes),
    };
    let (scales, biases, count) =
        (lines.view(&inputs[1]), lines.view(&inputs[2]), lines.length as f64);
    lines.map(&inputs[0], |first, values| {
        vectorized(
            #[inline(always)]
            || {
                for line in values.chunks_mut(lines.length) {
                    let mean = (sum(line) / count) as f32;
                    let squares = fold(
                        line,
                        0.0,
                        |x| f64::from(x - mean) * f64::from(x - mean),
                        |a, b| a + b,
                    );
                    let inverse = (squares / count + f64::from(epsilon)).sqrt().recip() as f32;
                    line.iter_mut().for_each(|x| *x = (*x - mean) * inverse);
                }
            },
        );
        scale_and_shift(values, first, &scales, &biases);
    })
}

pub fn softmax(x: &Tensor, axis: usize) -> Tensor {
    let lines = Lines::new(x.shape(), &[axis]);
    lines.map(x, |_, values| softmax_lines(values, lines.length))
}

pub fn softmax_lines(values: &mut [f32], length: usize) {
    vectorized(
        #[inline(always)]
        || {
            for line in values.chunks_mut(length) {
                // A NaN that this skips still spoils the sum.
                let largest =
                    fold(line, f32::NEG_INFINITY, |x| x, |a, b| if b > a { b } else { a });
                line.iter_mut().for_each(|x| *x -= largest);
            }
            rten_vecmath::Exp {}.map_mut(values);
            for line in values.chunks_mut(length) {
                let total = sum(line) as f32;
                line.iter_mut().for_each(|x| *x /= total);
            }
        },
    )
}

pub fn cumulative_sum(x: &Tensor, axis: i64, exclusive: bool, reverse: bool) -> Tensor {
    fn scan<T: Copy + Default>(
        values: &mut [T],
        line: impl Iterator<Item = usize>,
        exclusive: bool,
        add: fn(T, T) -> T,
    ) {
        let mut before = T::default();
        for at in line {
            let after = add(before, values[at]);
            values[at] = if exclusive { before } else { after };
            before = after;
        }
    }
    let axis = axis.rem_euclid(x.rank() as i64) as usize;
    let (_, length, inner) = around(x.shape(), axis);
    let lines = line_starts(x.shape(), axis).map(|start| {
        (0..length).map(move |at| start + inner * if reverse { length - 1 - at } else { at })
    });
    if x.dtype().is_float() {
        let mut values = x.to_f64().into_owned();
        lines.for_each(|line| scan(&mut values, line, exclusive, |a, b| a + b));
        return Tensor::new(x.shape(), values).cast(x.dtype());
    }
    let mut values = x.to_i64().into_owned();
    lines.for_each(|line| scan(&mut values, line, exclusive, i64::wrapping_add));
    Tensor::from_i64(x.dtype(), x.shape(), values)
}

pub fn local_response(x: &Tensor, window: usize, [alpha, beta, k]: [f32; 3]) -> Tensor {
    let ((_, channels, inner), values) = (around(x.shape(), 1), x.to_f32());
    let normalized = |at: usize| {
        let centre = at / inner % channels;
        let neighbours = centre.saturating_sub(window / 2)..channels.min(centre + window / 2 + 1);
        let squares: f32 =
            neighbours.map(|channel| values[at - centre * inner + channel * inner].powi(2)).sum();
        values[at] / (k + alpha * squares / window as f32).powf(beta)
    };
    Tensor::from_f32(x.dtype(), x.shape(), (0..values.len()).map(normalized).collect())
}
