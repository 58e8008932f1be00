//! What samples show of the activations that a group reads. Its size does not grow with their number.

use ndarray::{Array2, ArrayView2, s};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use trtforge_layers::{LayerKind, MatrixOperation, Shuffle, TensorId};
use trtforge_tensor::{DType, Tensor, vectorized, with_threads};

use super::Site;

/// A histogram's bins are the top bits of a float32: four for each power of two from 2⁻³² to 2³².
const BINS: usize = 256;
const BIN_SHIFT: u32 = 21;
const FIRST_BIN: u32 = (127 - 32) * 4;

/// A Hessian is symmetric, so it is computed in bands of this many columns that end at the diagonal.
const HESSIAN_BAND: usize = 192;

fn computed(kind: LayerKind, inputs: &[&Tensor]) -> Tensor {
    let inputs: Vec<_> = inputs.iter().copied().map(Some).collect();
    trtforge_eval::evaluate(&kind, &inputs).expect("the shapes match").remove(0)
}

/// One input channel.
#[derive(Clone, Default)]
pub(super) struct Channel {
    pub largest: f32,
    sum: f64,
    squares: f64,
}

impl Channel {
    /// Returns the largest of these.
    fn add(&mut self, values: &[f32]) -> f32 {
        let start = Self { largest: 0.0, ..*self };
        let added = values.iter().fold(start, |Self { largest, sum, squares }, &x| Self {
            largest: if x.abs() > largest { x.abs() } else { largest },
            sum: sum + f64::from(x),
            squares: squares + f64::from(x).powi(2),
        });
        *self = Self { largest: self.largest.max(added.largest), ..added };
        added.largest
    }
}

pub struct Statistics {
    /// How many numbers each channel has had.
    count: usize,
    pub(super) channels: Vec<Channel>,
    /// For each tensor that was added, with the number of its network, the largest value of each channel.
    pub(super) peaks: FxHashMap<(usize, TensorId), Vec<f32>>,
    /// Of each channel's magnitudes, if activations become integers.
    histograms: Vec<[u64; BINS]>,
    /// The upper triangle of the sum of `xᵀx`, which is the Hessian of a matmul's squared error in its weights.
    pub(super) hessian: Option<Array2<f32>>,
}

impl Statistics {
    pub(super) fn new(channels: usize, has_histograms: bool, has_hessian: bool) -> Self {
        Self {
            count: 0,
            channels: vec![Channel::default(); channels],
            peaks: FxHashMap::default(),
            histograms: vec![[0; BINS]; if has_histograms { channels } else { 0 }],
            hessian: has_hessian.then(|| Array2::zeros((channels, channels))),
        }
    }

    /// Adds a value of the site's input. Elements that are not finite count as 0.
    pub fn add(&mut self, (number, site): &(usize, Site), input: &Tensor) {
        if input.is_empty() {
            return;
        }
        let (channels, plane) =
            (self.channels.len(), input.shape()[site.channel_axis() + 1..].iter().product());
        let count = input.len() / channels;
        let by_channel = Shuffle { first: Some(vec![1, 0, 2]), ..Shuffle::default() };
        let input = input.reshaped(&[count / plane, channels, plane]).cast(DType::Float32);
        let mut rows =
            computed(LayerKind::Shuffle(by_channel), &[&input]).reshaped(&[channels, count]);
        let values = rows.to_f32();
        if !vectorized(|| values.iter().fold(true, |all, x| all & x.is_finite())) {
            let finite = values.iter().map(|&x| if x.is_finite() { x } else { 0.0 });
            rows = Tensor::new(rows.shape(), finite.collect());
        }
        let values = rows.to_f32();
        let peaks = self.peaks.entry((*number, site.input)).or_insert_with(|| vec![0.0; channels]);
        with_threads(|| {
            let each = values.par_chunks(count).zip(&mut self.channels).zip(peaks);
            each.for_each(|((run, channel), peak)| *peak = peak.max(channel.add(run)));
            values.par_chunks(count).zip(&mut self.histograms).for_each(|(run, histogram)| {
                let bin = |x: &f32| (x.abs().to_bits() >> BIN_SHIFT).saturating_sub(FIRST_BIN);
                run.iter().for_each(|x| histogram[(bin(x) as usize).min(BINS - 1)] += 1);
            });
        });
        self.count += count;
        let Some(hessian) = &mut self.hessian else { return };
        for start in (0..channels).step_by(HESSIAN_BAND) {
            let end = channels.min(start + HESSIAN_BAND);
            let kind = LayerKind::MatrixMultiply(MatrixOperation::None, MatrixOperation::Transpose);
            let band = computed(kind, &[&rows.rows(0..end), &rows.rows(start..end)]);
            let terms = band.to_f32();
            let terms =
                ArrayView2::from_shape((end, end - start), &terms).expect("it has that size");
            hessian.slice_mut(s![..end, start..end]).zip_mut_with(&terms, |sum, term| *sum += term);
        }
    }

    pub(super) fn count(&self) -> usize {
        self.count
    }

    pub(super) fn largest(&self) -> f32 {
        self.channels.iter().map(|channel| channel.largest).fold(0.0, f32::max)
    }

    pub(super) fn mean(&self, channel: usize) -> f32 {
        (self.channels[channel].sum / self.count as f64) as f32
    }

    pub(super) fn mean_square(&self, channel: usize) -> f32 {
        (self.channels[channel].squares / self.count as f64) as f32
    }

    /// A channel's magnitudes, each with its share of the numbers. The largest is exact.
    pub(super) fn magnitudes(&self, channel: usize) -> Vec<(f32, f32)> {
        let middle =
            |bin: usize| f32::from_bits((2 * (bin as u32 + FIRST_BIN) + 1) << (BIN_SHIFT - 1));
        let filled = self.histograms[channel].iter().enumerate().filter(|(_, count)| **count > 0);
        let mut magnitudes: Vec<_> =
            filled.map(|(bin, &count)| (middle(bin), count as f32 / self.count as f32)).collect();
        if let Some((magnitude, _)) = magnitudes.last_mut() {
            *magnitude = self.channels[channel].largest;
        }
        magnitudes
    }
}
