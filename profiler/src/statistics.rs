use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Makes the median absolute deviation an estimate of a normal distribution's deviation.
const MAD_TO_DEVIATION: f64 = 1.4826;
/// How much more a median varies between runs than a mean does.
const MEDIAN_TO_MEAN_ERROR: f64 = 1.2533;

/// A set of timings, in seconds. Benchmark baselines store it, so its fields stay readable.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub count: usize,
    pub mean: f64,
    pub median: f64,
    pub p90: f64,
    pub p99: f64,
    /// The standard deviation, estimated so that outliers do not count.
    pub deviation: f64,
}

/// Interpolates between the two nearest of the sorted values.
pub fn quantile(sorted: &[f64], share: f64) -> f64 {
    let position = share * (sorted.len() - 1) as f64;
    let (below, above) = (sorted[position.floor() as usize], sorted[position.ceil() as usize]);
    below + (above - below) * position.fract()
}

fn sorted(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values
}

impl Summary {
    /// `None` if there are no samples.
    pub fn of(samples: &[Duration]) -> Option<Self> {
        let seconds = Some(sorted(samples.iter().map(Duration::as_secs_f64)))
            .filter(|seconds| !seconds.is_empty())?;
        let [median, p90, p99] = [0.5, 0.9, 0.99].map(|share| quantile(&seconds, share));
        let deviation = MAD_TO_DEVIATION
            * quantile(&sorted(seconds.iter().map(|value| (value - median).abs())), 0.5);
        Some(Self {
            count: seconds.len(),
            mean: seconds.iter().sum::<f64>() / seconds.len() as f64,
            median,
            p90,
            p99,
            deviation,
        })
    }

    fn standard_error(&self) -> f64 {
        MEDIAN_TO_MEAN_ERROR * self.deviation / (self.count.max(1) as f64).sqrt()
    }

    /// The largest median that is no regression from `baseline`: `threshold` more, as a share,
    /// plus three standard errors of the difference between the two medians.
    pub fn limit_against(&self, baseline: &Summary, threshold: f64) -> f64 {
        baseline.median * (1.0 + threshold)
            + 3.0 * self.standard_error().hypot(baseline.standard_error())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of_seconds(values: impl IntoIterator<Item = u64>) -> Summary {
        Summary::of(&values.into_iter().map(Duration::from_secs).collect::<Vec<_>>()).unwrap()
    }

    #[test]
    fn quantiles_interpolate() {
        let summary = of_seconds((0..=100).rev());
        assert_eq!(
            (summary.median, summary.p90, summary.p99, summary.mean),
            (50.0, 90.0, 99.0, 50.0)
        );
        assert_eq!(of_seconds([1, 2]).median, 1.5);
        assert_eq!(of_seconds([7]).p99, 7.0);
        assert_eq!(Summary::of(&[]), None);
    }

    #[test]
    fn noise_widens_the_limit_and_an_outlier_does_not() {
        let regresses =
            |now: Summary, before: Summary| now.median > now.limit_against(&before, 0.1);
        assert!(!regresses(of_seconds([109; 5]), of_seconds([100; 5])));
        assert!(regresses(of_seconds([120, 120, 120, 120, 900]), of_seconds([100; 5])));
        assert!(!regresses(of_seconds([120; 5]), of_seconds([80, 90, 100, 110, 120])));
    }
}
