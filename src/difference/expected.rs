//! The right outputs of one run, and the error of other outputs beside them. Verification, the check of
//! 16 bits and quantization all measure with this.

use trtforge_layers::{LayerKind, SampleMode, Slice};
use trtforge_tensor::{DType, Tensor};

use super::parts::{Moments, parts};
use super::rows::{ROW_AXES, Ties, match_rows, share_beyond_chance};
use super::{LEAST_SPREAD, Tolerance};

/// Sizes below this count as this, so that the last bit of a number near 1 never fails a result of zeros.
/// By norm, that goes for a part beside larger ones, and an output that is small as a whole is judged as it is.
const SMALLEST_SIZE: f64 = 1e-4;
/// Fewer elements show little of an output's scale.
const FEWEST_FOR_SCALE: usize = 16;
/// Thinning keeps every channel of a shorter axis.
const SHORTEST_THINNED: usize = 256;
/// A gap between two scales may be this many times wider on other inputs than on generated ones.
const GAP_MARGIN: f64 = 3.0;
/// A row this long, as a decoder's logits are, may be a run's whole output.
const SHORTEST_LONE_ROW: usize = 1024;
/// A row's mean may lie this many standard deviations from the usual one.
const FARTHEST_MEAN: f64 = 3.0;

pub(crate) struct Expected {
    pub(super) outputs: Vec<Output>,
    pub(super) tolerance: Tolerance,
}

pub(super) struct Output {
    /// Every so many elements of each axis of the whole output.
    pub tensor: Tensor,
    strides: Vec<i64>,
    pub shape: Vec<usize>,
    /// Of the whole output.
    not_finite: usize,
    /// For each element that is finite, the number of its part. Empty for integers, which must be equal.
    pub parts: Vec<u32>,
    /// What each part's differences are divided by.
    pub scales: Vec<f64>,
    pub ties: Ties,
}

/// For each output of a few elements, the scale of each element over many runs. Otherwise empty.
pub(crate) type UsualScales = Vec<Vec<f64>>;

fn not_finite(tensor: &Tensor) -> usize {
    match tensor.dtype() {
        DType::Float64 => tensor.to_f64().iter().filter(|x| !x.is_finite()).count(),
        dtype if dtype.is_float() => tensor.to_f32().iter().filter(|x| !x.is_finite()).count(),
        _ => 0,
    }
}

/// 0 between equal values, NaNs and infinities included.
pub(super) fn gap(a: f64, b: f64) -> f64 {
    match a == b || (a.is_nan() && b.is_nan()) {
        true => 0.0,
        false => Some((a - b).abs()).filter(|gap| !gap.is_nan()).unwrap_or(f64::INFINITY),
    }
}

/// Strides that leave about `most` elements. Rows that may change places are all kept.
fn strides_for(shape: &[usize], ties: Ties, most: usize) -> Vec<i64> {
    let (mut kept, mut strides) = (shape.to_vec(), vec![1; shape.len()]);
    let first = if ties == Ties::None { 0 } else { ROW_AXES };
    while kept.iter().product::<usize>() > most {
        let longest = (first..shape.len()).max_by_key(|&axis| kept[axis]);
        let Some(axis) = longest.filter(|&axis| kept[axis] >= SHORTEST_THINNED) else { break };
        // An odd stride does not fall in with a power of two.
        strides[axis] = (strides[axis] * 3 / 2 + 1) | 1;
        kept[axis] = shape[axis].div_ceil(strides[axis] as usize);
    }
    strides
}

fn thinned(tensor: &Tensor, strides: &[i64]) -> Tensor {
    if strides.iter().all(|&stride| stride == 1) {
        return tensor.clone();
    }
    let kept = |(&length, &stride): (&usize, &i64)| length.div_ceil(stride as usize) as i64;
    let slice = LayerKind::Slice(Slice {
        start: Some(vec![0; strides.len()]),
        size: Some(tensor.shape().iter().zip(strides).map(kept).collect()),
        stride: Some(strides.into()),
        outside: SampleMode::StrictBounds,
    });
    let wide = if tensor.dtype().is_float() { DType::Float32 } else { DType::Int64 };
    let kept = trtforge_eval::evaluate(&slice, &[Some(&tensor.cast(wide))]);
    kept.expect("the slice lies within the tensor")[0].cast(tensor.dtype())
}

impl Output {
    fn new(whole: &Tensor, ties: Ties, tolerance: Tolerance, most_elements: usize) -> Self {
        let strides = strides_for(whole.shape(), ties, most_elements);
        let (tensor, shape, not_finite) =
            (thinned(whole, &strides), whole.shape().into(), not_finite(whole));
        let mut output = Self {
            tensor,
            strides,
            shape,
            not_finite,
            parts: Vec::new(),
            scales: Vec::new(),
            ties,
        };
        if !tolerance.takes_as_numbers(whole.dtype()) {
            return output;
        }
        let values = output.tensor.to_f64();
        let gap_margin = if tolerance.is_for_generated { GAP_MARGIN } else { 1.0 };
        let has_lone_rows = whole.shape().last().is_some_and(|&row| row >= SHORTEST_LONE_ROW);
        let parts = match whole.dtype().is_float() && whole.dtype().bits() > 8 {
            true => parts(&values, output.tensor.shape(), gap_margin),
            false => vec![(0..values.len()).filter(|&at| values[at].is_finite()).collect()],
        };
        let moments_of = |part: &Vec<usize>| part.iter().map(|&at| values[at]).collect();
        let moments: Vec<Moments> = parts.iter().map(moments_of).collect();
        let largest = moments.iter().map(|part| part.size()).fold(0.0, f64::max);
        let floor = SMALLEST_SIZE * if largest > 0.0 { largest.min(1.0) } else { 1.0 };
        output.parts = vec![0; values.len()];
        for (number, (part, moments)) in (0..).zip(parts.iter().zip(moments)) {
            part.iter().for_each(|&at| output.parts[at] = number);
            output.scales.push(match tolerance {
                Tolerance { is_by_norm: false, .. } => {
                    median(part.iter().map(|&at| values[at].abs()).filter(|&size| size > 0.0))
                }
                Tolerance { is_centred: true, .. } if part.len() >= FEWEST_FOR_SCALE => {
                    moments.spread().max(moments.size() * LEAST_SPREAD).max(floor)
                }
                Tolerance { is_for_generated: true, .. } if has_lone_rows => {
                    let row = output.tensor.shape()[whole.rank() - 1];
                    least_row_size(&values, part, row).max(moments.size() * LEAST_SPREAD).max(floor)
                }
                _ => moments.size().max(floor),
            });
        }
        output
    }

    pub fn scale_at(&self, at: usize) -> f64 {
        self.scales.get(self.parts[at] as usize).copied().unwrap_or(SMALLEST_SIZE)
    }

    /// The error of the worst part. `actual` has the elements that stand for those of `self.tensor`.
    fn error(&self, actual: &Tensor, tolerance: Tolerance) -> f64 {
        if self.parts.is_empty() {
            let (actual, expected) = (actual.to_i64(), self.tensor.to_i64());
            let wrong = actual.iter().zip(&*expected).filter(|(a, b)| a != b).count();
            return match self.ties {
                // The budget of a quantization is for such a share too.
                Ties::None if wrong > 0 && !tolerance.is_centred => f64::INFINITY,
                Ties::None => wrong as f64 / expected.len().max(1) as f64,
                _ => share_beyond_chance(wrong, expected.len()),
            };
        }
        let (mut worst, mut gaps) = (0f64, vec![Moments::default(); self.scales.len()]);
        for (at, (&actual, &expected)) in
            actual.to_f64().iter().zip(&*self.tensor.to_f64()).enumerate()
        {
            match gap(actual, expected) {
                f64::INFINITY => return f64::INFINITY,
                _ if !expected.is_finite() => {}
                gap if tolerance.is_by_norm => {
                    gaps[self.parts[at] as usize].add(gap / self.scale_at(at))
                }
                gap => {
                    worst = worst.max(gap / (expected.abs() + self.scale_at(at)).max(SMALLEST_SIZE))
                }
            }
        }
        // Elements that were given scales of their own are still judged together.
        match self.scales.len() == self.parts.len() && tolerance.is_by_norm {
            true => (gaps.iter().map(|gaps| gaps.size().powi(2)).sum::<f64>() / gaps.len() as f64)
                .sqrt(),
            false => gaps.iter().map(|gaps| gaps.size()).fold(worst, f64::max),
        }
    }
}

/// The size that one row may have alone. Where the rows' means vary, one may be 0, and they hide its error.
fn least_row_size(values: &[f64], part: &[usize], row: usize) -> f64 {
    let (mut means, mut spreads) = (Moments::default(), Moments::default());
    for places in part.chunk_by(|a, b| a / row == b / row) {
        let moments: Moments = places.iter().map(|&at| values[at]).collect();
        for _ in places {
            means.add(moments.mean());
            spreads.add(moments.spread());
        }
    }
    spreads.size().hypot((means.mean().abs() - FARTHEST_MEAN * means.spread()).max(0.0))
}

/// 0 if there are no sizes.
pub(crate) fn median(sizes: impl Iterator<Item = f64>) -> f64 {
    let mut sizes = Vec::from_iter(sizes);
    match sizes.len() {
        0 => 0.0,
        count => *sizes.select_nth_unstable_by(count / 2, f64::total_cmp).1,
    }
}

impl Expected {
    /// Of an output of more than `most_elements`, only some are kept and compared. `ties` has an entry for
    /// each output, or none.
    pub fn new(
        outputs: &[Tensor],
        ties: &[Ties],
        tolerance: Tolerance,
        most_elements: usize,
    ) -> Self {
        let output = |(at, tensor)| {
            let ties = ties.get(at).copied().filter(|_| tolerance.is_by_norm).unwrap_or_default();
            Output::new(tensor, ties, tolerance, most_elements)
        };
        Self { outputs: outputs.iter().enumerate().map(output).collect(), tolerance }
    }

    /// Whether some output has an element that is finite.
    pub fn shows_anything(&self) -> bool {
        self.outputs.iter().any(|output| output.shape.iter().product::<usize>() > output.not_finite)
    }

    /// One number may be near 0 by chance, so a small output's scale is that of all runs together.
    pub fn usual_scales(runs: &[Self]) -> UsualScales {
        let of_output = |(at, first): (usize, &Output)| {
            let (count, each) = (first.parts.len(), runs.iter().map(|run| &run.outputs[at]));
            if !(1..FEWEST_FOR_SCALE).contains(&count)
                || runs.len() < 2
                || each.clone().any(|output| output.shape != first.shape)
            {
                return Vec::new();
            }
            let values = each.flat_map(|output| output.tensor.to_f64().into_owned()).collect();
            let all = Output::new(
                &Tensor::new(&[runs.len(), count], values),
                Ties::None,
                runs[0].tolerance,
                usize::MAX,
            );
            let scales = |place: usize| {
                (0..runs.len())
                    .map(|run| all.scale_at(run * count + place))
                    .fold(f64::INFINITY, f64::min)
            };
            (0..count).map(scales).collect()
        };
        runs.first()
            .map_or(Vec::new(), |run| run.outputs.iter().enumerate().map(of_output).collect())
    }

    pub fn use_scales(&mut self, usual: &UsualScales) {
        for (output, scales) in self.outputs.iter_mut().zip(usual) {
            if !scales.is_empty() && scales.len() == output.parts.len() && self.tolerance.is_by_norm
            {
                (output.parts, output.scales) =
                    ((0..scales.len() as u32).collect(), scales.clone());
            }
        }
    }

    /// The error of each output, with its elements where they are. An output of another shape is wholly wrong.
    pub(super) fn errors_in_place(&self, actual: &[Tensor]) -> Vec<f64> {
        let error = |(output, actual): (&Output, &Tensor)| match () {
            _ if not_finite(actual) > output.not_finite => f64::INFINITY,
            _ if actual.shape() != output.shape => 1.0,
            _ => output.error(&thinned(actual, &output.strides), self.tolerance),
        };
        self.outputs.iter().zip(actual).map(error).collect()
    }

    /// The error of each output, once rows that changed places are matched.
    pub fn errors(&self, actual: &[Tensor]) -> Vec<f64> {
        let in_place = self.errors_in_place(actual);
        let has_ties = |at: &usize| {
            let output = &self.outputs[*at];
            output.ties != Ties::None
                && in_place[*at].is_finite()
                && actual[*at].rank() == output.shape.len()
        };
        let tied: Vec<_> = (0..actual.len()).filter(has_ties).collect();
        let worst = |errors: &Vec<f64>| tied.iter().map(|&at| errors[at]).fold(0.0, f64::max);
        // Whether the first axis is a batch or the rows is not known, so both are tried.
        let matched = (1..=ROW_AXES).filter(|_| worst(&in_place) > 0.0).map(|axes| {
            let (mut errors, mut rest) = (in_place.clone(), tied.clone());
            rest.retain(|&at| actual[at].rank() >= axes);
            while let Some(&first) = rest.first() {
                let rows =
                    |at: usize| [&self.outputs[at].shape[..axes], &actual[at].shape()[..axes]];
                let group;
                (group, rest) =
                    rest.iter().partition::<Vec<usize>, _>(|&&at| rows(at) == rows(first));
                let pair = |&at: &usize| {
                    (&self.outputs[at], thinned(&actual[at], &self.outputs[at].strides))
                };
                let pairs: Vec<_> = group.iter().map(pair).collect();
                let Some((tensors, unmatched)) = match_rows(&pairs, axes, self.tolerance.limit)
                else {
                    continue;
                };
                for (at, tensor) in group.into_iter().zip(tensors) {
                    errors[at] = self.outputs[at].error(&tensor, self.tolerance).max(unmatched);
                }
            }
            errors
        });
        matched.fold(
            in_place.clone(),
            |best, next| if worst(&next) < worst(&best) { next } else { best },
        )
    }
}
