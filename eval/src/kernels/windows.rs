//! Sliding windows in any number of dimensions.
//!
//! A plane of the image is first spread out: padded, and split into the phases of its stride. A tap
//! (one position of the kernel) of all windows is then one run of elements, at an offset.

use std::ops::Range;

use trtforge_layers::Window;
use trtforge_tensor::{Dim, vectorized};

use super::walk::{for_each_index, strides, volume};

/// This many windows are combined at once, so a spread plane has as many spare elements.
const RUN: usize = 32;

/// One axis of a spread plane.
struct Axis {
    /// The image coordinate at which each phase starts.
    phases: Vec<i64>,
    length: usize,
    /// For each tap, its phase and its offset in it.
    taps: Vec<(usize, usize)>,
}

impl Axis {
    fn new(window: &Window, axis: usize, count: usize, before: i64) -> Self {
        let (stride, dilation) = (window.stride[axis], window.dilation[axis]);
        // Taps that are further apart than all windows share nothing, so each gets a phase of its own.
        let period = if dilation / stride > count { usize::MAX } else { stride };
        let mut phases = Vec::new();
        let taps = (0..window.size[axis]).map(|tap| {
            let phase = (tap * dilation % period) as i64 - before;
            if phases.len() == tap && phases.first() != Some(&phase) {
                phases.push(phase);
            }
            (tap % phases.len(), tap * dilation / period)
        });
        let taps: Vec<_> = taps.collect();
        Self { length: count + taps.last().map_or(0, |tap| tap.1), phases, taps }
    }
}

/// Elements of one row of the image, a stride apart, that lie side by side in the spread plane.
struct Run {
    image: usize,
    spread: Range<usize>,
}

pub struct Windows {
    /// The elements of a spread plane.
    pub size: usize,
    /// Where each tap of the first window lies in it.
    pub taps: Vec<usize>,
    /// The offset of each row of windows from the first.
    rows: Vec<usize>,
    row_length: usize,
    runs: Vec<Run>,
    stride: usize,
    /// Before and after each axis.
    pub padding: Vec<(i64, i64)>,
}

impl Windows {
    /// `counts` has the number of windows along each axis.
    pub fn new(
        window: &Window,
        image: &[usize],
        counts: &[usize],
        padding: impl Fn(usize) -> (Dim, Dim),
    ) -> Self {
        let least = |(before, after): (Dim, Dim)| (before.bounds().min, after.bounds().min);
        let padding: Vec<_> = (0..image.len()).map(padding).map(least).collect();
        // TensorRT has no windows in one dimension, so those end in an axis of 1, whose rows are short.
        let is_needed =
            |&at: &usize| [image[at], counts[at], window.size[at]] != [1; 3] || padding[at].0 != 0;
        let last = (0..image.len()).rfind(is_needed).unwrap_or(0);
        let rank = last + 1;
        let axes: Vec<_> =
            (0..rank).map(|at| Axis::new(window, at, counts[at], padding[at].0)).collect();
        let lengths = axes.iter().map(|axis| axis.length);
        let shape: Vec<_> = axes.iter().map(|axis| axis.phases.len()).chain(lengths).collect();
        let (steps, image_steps) = (strides(&shape), strides(image));
        let offset = |index: &[usize], steps: &[usize]| {
            index.iter().zip(steps).map(|(at, step)| at * step).sum()
        };

        let (mut taps, mut rows, mut runs) = (Vec::new(), Vec::new(), Vec::new());
        for_each_index(&window.size[..rank], |tap| {
            let along = |at: usize| {
                let (phase, shift) = axes[at].taps[tap[at]];
                phase * steps[at] + shift * steps[rank + at]
            };
            taps.push((0..rank).map(along).sum());
        });
        for_each_index(&counts[..last], |row| rows.push(offset(row, &steps[rank..])));
        let stride = window.stride[last];
        for_each_index(&shape[..rank + last], |index| {
            let along = |at: usize| {
                let coordinate =
                    axes[at].phases[index[at]] + (index[rank + at] * window.stride[at]) as i64;
                (0..image[at] as i64)
                    .contains(&coordinate)
                    .then(|| coordinate as usize * image_steps[at])
            };
            let (start, phase): (usize, _) =
                (offset(index, &steps), axes[last].phases[index[last]]);
            let below = |edge: i64| {
                ((edge - phase).max(0) as usize).div_ceil(stride).min(axes[last].length)
            };
            let (first, end) = (below(0), below(image[last] as i64));
            if let Some(row) = (0..last).map(along).sum::<Option<usize>>().filter(|_| first < end) {
                let image = row + (phase + (first * stride) as i64) as usize;
                runs.push(Run { image, spread: start + first..start + end });
            }
        });
        Self {
            size: volume(&shape) + RUN,
            taps,
            rows,
            row_length: counts[last],
            runs,
            stride,
            padding,
        }
    }

    pub fn over_input(window: &Window, image: &[usize], counts: &[usize]) -> Self {
        Self::new(window, image, counts, |axis| window.padding_of(axis, &image[axis].into()))
    }

    /// Leaves the padding in `spread` as it is.
    pub fn spread(&self, plane: &[f32], spread: &mut [f32]) {
        vectorized(
            #[inline(always)]
            || {
                for run in &self.runs {
                    let (from, to) = (&plane[run.image..], &mut spread[run.spread.clone()]);
                    let last = to.len() - 1;
                    match self.stride {
                        1 => to.copy_from_slice(&from[..=last]),
                        2 => {
                            to.iter_mut().zip(from.as_chunks().0).for_each(|(to, &[x, _])| *to = x)
                        }
                        step => to.iter_mut().zip(from.chunks(step)).for_each(|(to, x)| *to = x[0]),
                    }
                    to[last] = from[last * self.stride];
                }
            },
        )
    }

    /// The reverse of [`Windows::spread`], as a sum.
    pub fn add_back(&self, spread: &[f32], plane: &mut [f32]) {
        for run in &self.runs {
            let targets = plane[run.image..].chunks_mut(self.stride);
            targets.zip(&spread[run.spread.clone()]).for_each(|(to, x)| to[0] += x);
        }
    }

    /// Splits a range of windows where rows end. A part comes with its offset from the first window.
    pub fn parts(&self, windows: Range<usize>) -> impl Iterator<Item = (Range<usize>, usize)> {
        let length = self.row_length;
        (windows.start / length..windows.end.div_ceil(length)).map(move |row| {
            let part = windows.start.max(row * length)..windows.end.min((row + 1) * length);
            (
                part.start - windows.start..part.end - windows.start,
                self.rows[row] + part.start - row * length,
            )
        })
    }

    /// For each window, combines `start` with the element at each offset, and what comes with that.
    /// `scratch` has the size of a spread plane.
    pub fn fold<T: Copy>(
        &self,
        (spread, scratch): (&[f32], &mut [f32]),
        taps: impl Iterator<Item = (usize, T)> + Clone,
        (start, combine): (f32, impl Fn(f32, f32, T) -> f32),
        result: &mut [f32],
    ) {
        vectorized(
            #[inline(always)]
            || {
                // Going on through the padding between rows is faster than stopping at each.
                let mut done = 0;
                for (&row, result) in self.rows.iter().zip(result.chunks_mut(self.row_length)) {
                    done = done.max(row);
                    while done < row + self.row_length {
                        let mut totals = [start; RUN];
                        for (offset, with) in taps.clone() {
                            let run = &spread[offset + done..][..RUN];
                            for at in 0..RUN {
                                totals[at] = combine(totals[at], run[at], with);
                            }
                        }
                        scratch[done..][..RUN].copy_from_slice(&totals);
                        done += RUN;
                    }
                    result.copy_from_slice(&scratch[row..][..self.row_length]);
                }
            },
        )
    }
}
