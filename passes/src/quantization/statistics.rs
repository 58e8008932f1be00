//! What samples show of the activations that a group reads. Its size does not grow with their number.

use ndarray::Array2;
use trtforge_layers::{LayerKind, MatrixOperation};
use trtforge_tensor::{DType, Tensor};

use super::Site;

/// A histogram's bins are the top bits of a float32: four for each power of two from 2⁻³² to 2³².
const BINS: usize = 256;
const BIN_SHIFT: u32 = 21;
const FIRST_BIN: u32 = (127 - 32) * 4;

/// One input channel.
#[derive(Clone, Default)]
pub(super) struct Channel {
    pub largest: f32,
    sum: f64,
    squares: f64,
}

pub struct Statistics {
    /// How many numbers each channel has had.
    count: usize,
    pub(super) channels: Vec<Channel>,
    /// Of each channel's magnitudes, if activations become integers.
    histograms: Vec<[u64; BINS]>,
    /// The sum of `xᵀx`, which is the Hessian of a matmul's squared error in its weights.
    pub(super) hessian: Option<Array2<f32>>,
}

impl Statistics {
    pub(super) fn new(channels: usize, has_histograms: bool, has_hessian: bool) -> Self {
        Self {
            count: 0,
            channels: vec![Channel::default(); channels],
            histograms: vec![[0; BINS]; if has_histograms { channels } else { 0 }],
            hessian: has_hessian.then(|| Array2::zeros((channels, channels))),
        }
    }

    /// Adds a value of the site's input. Elements that are not finite count as 0.
    pub fn add(&mut self, site: &Site, input: &Tensor) {
        if input.is_empty() {
            return;
        }
        let (channels, finite) =
            (self.channels.len(), |&x: &f32| if x.is_finite() { x } else { 0.0 });
        let values: Vec<f32> = input.to_f32().iter().map(finite).collect();
        let plane = input.shape()[site.channel_axis() + 1..].iter().product();
        for (run, at) in values.chunks(plane).zip((0..channels).cycle()) {
            let channel = &mut self.channels[at];
            for &x in run {
                channel.largest = channel.largest.max(x.abs());
                channel.sum += f64::from(x);
                channel.squares += f64::from(x).powi(2);
            }
            if let Some(histogram) = self.histograms.get_mut(at) {
                let bin = |x: &f32| (x.abs().to_bits() >> BIN_SHIFT).saturating_sub(FIRST_BIN);
                run.iter().for_each(|x| histogram[(bin(x) as usize).min(BINS - 1)] += 1);
            }
        }
        self.count += values.len() / channels;
        if let Some(hessian) = &mut self.hessian {
            let rows =
                Tensor::from_f32(DType::Float32, &[values.len() / channels, channels], values);
            let kind = LayerKind::MatrixMultiply(MatrixOperation::Transpose, MatrixOperation::None);
            let product = trtforge_eval::evaluate(&kind, &[Some(&rows), Some(&rows)]);
            let product = product.expect("the shapes match").remove(0);
            hessian.iter_mut().zip(&*product.to_f32()).for_each(|(sum, term)| *sum += term);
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
