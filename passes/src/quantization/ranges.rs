//! Chooses how an activation is scaled into a format.

use ndarray::Array2;

use super::plan::Activations;
use super::rounding::storable;
use super::sites::Role;
use super::{Form, Format, Site, Statistics};

/// How much of the channels' differences in range moves into the weights, as in SmoothQuant (Xiao
/// et al., 2023). All of them would leave no channel room for inputs unlike the samples.
const STRENGTHS: [f32; 6] = [0.0, 0.2, 0.35, 0.5, 0.65, 0.8];
/// Which channels are loud changes with the inputs, except for outliers. So each channel counts as
/// having at least this many times the median range, and this share of the largest.
const OUTLIER: f32 = 4.0;
const LEAST_RANGE: f32 = 1.0 / 64.0;
/// The shares of the largest value at which to try clipping.
const CLIPS: [f32; 8] = [1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3];
/// Floats lose no digits to a wider range, so they get room for inputs beyond the samples.
const FLOAT_HEADROOM: f32 = 2.0;
/// A mean with less of its channel's power may come from a few large values, and is no offset.
const STEADY_SHARE: f32 = 0.2;

/// `weights` has each distinct matrix that reads the activation.
pub(super) fn choose(
    format: Format,
    statistics: &Statistics,
    weights: &[(&Site, Array2<f32>)],
    form: Option<Form>,
) -> Activations {
    let top = match format {
        Format::Int8 | Format::Int4 => {
            return for_integers(statistics, weights, form.map(|form| form.has_factors));
        }
        Format::Fp8 => format.largest(),
        Format::Nvfp4 => format.largest() * Format::Fp8.largest(),
    };
    // A float's rounding error grows with its size, so a channel that keeps away from 0 is moved there.
    // A convolution's padding would have to move too.
    let offset = |channel: usize| {
        let mean = statistics.mean(channel);
        let is_steady = mean * mean > STEADY_SHARE * statistics.mean_square(channel);
        if is_steady { storable(mean.abs()).copysign(mean) } else { 0.0 }
    };
    let offsets: Vec<_> = (0..statistics.channels.len()).map(offset).collect();
    let is_centred = weights[0].0.role == Role::Matmul
        && statistics.peaks.len() == 1
        && offsets.iter().any(|&offset| offset != 0.0);
    Activations {
        offsets: form.map_or(is_centred, |form| form.has_offsets).then_some(offsets),
        factors: None,
        scale: storable(statistics.largest() * FLOAT_HEADROOM / top),
    }
}

/// Finds the smoothing and the clipping with the least expected squared error in the results.
fn for_integers(
    statistics: &Statistics,
    weights: &[(&Site, Array2<f32>)],
    has_factors: Option<bool>,
) -> Activations {
    let (channels, largest) = (&statistics.channels, statistics.largest());
    let mut importance = vec![0f32; channels.len()];
    for (site, matrix) in weights {
        site.for_each_run(matrix, |channel, _, run| {
            importance[channel] += run.iter().map(|weight| weight * weight).sum::<f32>()
        });
    }
    let magnitudes: Vec<_> = (0..channels.len()).map(|at| statistics.magnitudes(at)).collect();
    let mut best = (f64::INFINITY, Activations { offsets: None, factors: None, scale: 1.0 });
    let mut ranges: Vec<_> =
        channels.iter().map(|channel| channel.largest).filter(|&range| range > 0.0).collect();
    ranges.sort_by(f32::total_cmp);
    let least = (OUTLIER * ranges[ranges.len() / 2] / largest).max(LEAST_RANGE);
    let may_smooth = least < 1.0 && has_factors != Some(false);
    for strength in STRENGTHS.into_iter().take(if may_smooth { STRENGTHS.len() } else { 1 }) {
        let factor = |range: f32| storable((range / largest).max(least).powf(-strength));
        let factors: Vec<_> = channels.iter().map(|channel| factor(channel.largest)).collect();
        let of_weights: f64 = weights
            .iter()
            .map(|(site, matrix)| rounding_noise(site, matrix, &factors, statistics))
            .sum();
        for clip in CLIPS {
            let scale = storable(largest * clip / Format::Int8.largest());
            let of_channel = |at: usize| {
                f64::from(importance[at]) * channel_noise(&magnitudes[at], scale / factors[at])
            };
            let error = of_weights + (0..channels.len()).map(of_channel).sum::<f64>();
            if error < best.0 {
                let factors = has_factors.unwrap_or(strength > 0.0).then(|| factors.clone());
                best = (error, Activations { offsets: None, factors, scale });
            }
        }
    }
    best.1
}

/// The mean squared error of a channel in int8 steps of this size.
fn channel_noise(magnitudes: &[(f32, f32)], step: f32) -> f64 {
    let (step, limit) = (f64::from(step), f64::from(step * Format::Int8.largest()));
    let error = |size: f64| (size * size).min(step * step / 12.0) + (size - limit).max(0.0).powi(2);
    magnitudes.iter().map(|&(size, share)| f64::from(share) * error(size.into())).sum()
}

/// The squared error in the results from rounding weights that are divided by these factors.
fn rounding_noise(site: &Site, matrix: &Array2<f32>, factors: &[f32], inputs: &Statistics) -> f64 {
    let (mut peaks, mut powers) = (vec![0f32; site.width], vec![0f32; site.width]);
    site.for_each_run(matrix, |channel, [_, first], run| {
        let (inverse, power) =
            (factors[channel].recip(), inputs.mean_square(channel) * factors[channel].powi(2));
        for ((peak, sum), weight) in peaks[first..].iter_mut().zip(&mut powers[first..]).zip(run) {
            (*peak, *sum) = (peak.max(weight.abs() * inverse), *sum + power);
        }
    });
    let noise = |(peak, power): (f32, f32)| {
        f64::from(peak / Format::Int8.largest()).powi(2) / 12.0 * f64::from(power)
    };
    peaks.into_iter().zip(powers).map(noise).sum()
}
