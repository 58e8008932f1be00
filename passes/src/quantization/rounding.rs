//! Rounds one matrix of weights to a format.

use ndarray::{Array2, ArrayView2, Axis};
use trtforge_tensor::{DType, Tensor, vectorized};

use super::feedback::Feedback;
use super::{Format, Scheme};

/// The shares of a block's largest weight that are tried as the top of a 4-bit range.
const CLIPS: [f32; 16] =
    [1.16, 1.12, 1.08, 1.05, 1.02, 1.0, 0.98, 0.96, 0.93, 0.9, 0.87, 0.84, 0.8, 0.75, 0.68, 0.58];

/// The nearest positive scale that has no more digits than float16 keeps.
pub(super) fn storable(scale: f32) -> f32 {
    let bits = scale.clamp(1e-30, 1e30).to_bits();
    f32::from_bits((bits + (1 << 12)) & !((1 << 13) - 1))
}

pub(super) struct Rounded {
    /// Numbers of the format, as `[depth, width]`.
    pub codes: Array2<f32>,
    /// As `[blocks, width]`.
    pub scales: Array2<f32>,
    /// What NVFP4's scales are float8 multiples of.
    pub unit: Option<f32>,
}

impl Rounded {
    /// `powers` has the mean square of each row's input, or ones.
    pub fn new(
        scheme: Scheme,
        weights: &Array2<f32>,
        powers: &[f32],
        feedback: Option<&Feedback>,
    ) -> Self {
        let (format, block) = (scheme.format, scheme.block().unwrap_or(weights.nrows()));
        let unit = (format == Format::Nvfp4).then(|| {
            let largest = weights.fold(0f32, |largest, weight| largest.max(weight.abs()));
            storable(largest * CLIPS[0] / format.largest() / Format::Fp8.largest())
        });
        let powers = feedback.map_or(powers, |feedback| &feedback.costs);
        let blocks = weights.axis_chunks_iter(Axis(0), block).zip(powers.chunks(block));
        let scales = blocks.flat_map(|(block, powers)| scales_for(scheme, block, powers, unit));
        let shape = (weights.nrows() / block, weights.ncols());
        let scales = Array2::from_shape_vec(shape, scales.collect()).expect("blocks are whole");

        let (mut codes, nearest) = (Array2::zeros(weights.dim()), format.rounder());
        let mut round = |row: usize, targets: &mut [f32]| {
            let (codes, scales) = (codes.row_mut(row), scales.row(row / block));
            ndarray::Zip::from(codes).and(scales).and(targets).for_each(|code, scale, target| {
                *code = nearest(*target / scale);
                *target = *code * scale;
            });
        };
        match feedback {
            Some(feedback) => feedback.round(weights, round),
            None => {
                weights.outer_iter().enumerate().for_each(|(at, row)| round(at, &mut row.to_vec()))
            }
        }
        Self { codes, scales, unit }
    }

    /// What the codes stand for.
    pub fn into_weights(mut self) -> Array2<f32> {
        let block = self.codes.nrows() / self.scales.nrows();
        for (mut codes, scales) in
            self.codes.axis_chunks_iter_mut(Axis(0), block).zip(self.scales.outer_iter())
        {
            codes *= &scales;
        }
        self.codes
    }
}

/// A scale for each column of a block. In 4 bits, clipping the largest weights can pay.
fn scales_for(
    scheme: Scheme,
    block: ArrayView2<f32>,
    powers: &[f32],
    unit: Option<f32>,
) -> Vec<f32> {
    let rows = || block.outer_iter().map(|row| row.to_slice().expect("it is row-major"));
    let (format, mut peaks) = (scheme.format, vec![0f32; block.ncols()]);
    let of_negative =
        if scheme.block().is_some() { format.largest() / format.lowest() } else { -1.0 };
    for row in rows() {
        peaks
            .iter_mut()
            .zip(row)
            .for_each(|(peak, weight)| *peak = peak.max(weight.max(weight * of_negative)));
    }
    let scales_at = |clip: f32| -> Vec<f32> {
        let exact = peaks.iter().map(|peak| peak * clip / format.largest());
        match unit {
            Some(unit) => exact
                .map(|scale| Format::Fp8.rounder()(scale / unit).max(1.0 / 512.0) * unit)
                .collect(),
            None => exact.map(storable).collect(),
        }
    };
    if scheme.block().is_none() {
        return scales_at(1.0);
    }
    let mut best: Vec<_> = scales_at(1.0).into_iter().map(|scale| (f32::INFINITY, scale)).collect();
    let nearest = format.rounder();
    for clip in CLIPS {
        let (scales, mut errors) = (scales_at(clip), vec![0f32; peaks.len()]);
        for (row, power) in rows().zip(powers) {
            vectorized(
                #[inline(always)]
                || {
                    // Copies stay in registers, where nothing that the loop writes can change them.
                    let (power, nearest) = (*power, nearest);
                    for ((error, weight), scale) in errors.iter_mut().zip(row).zip(&scales) {
                        *error += power * (weight - nearest(weight / scale) * scale).powi(2);
                    }
                },
            );
        }
        for (best, tried) in best.iter_mut().zip(errors.into_iter().zip(scales)) {
            *best = if tried.0 < best.0 { tried } else { *best };
        }
    }
    best.into_iter().map(|(_, scale)| scale).collect()
}

/// A matrix as a tensor, which may be its transpose.
pub(super) fn tensor_of(matrix: &Array2<f32>, dtype: DType, is_transposed: bool) -> Tensor {
    let view = if is_transposed { matrix.t() } else { matrix.view() };
    let elements = view.as_standard_layout().into_owned().into_raw_vec_and_offset().0;
    Tensor::from_f32(dtype, view.shape(), elements)
}
