//! A benchmark's figures beside its baseline's.

use std::fmt;

use serde::Serialize;

use crate::reports::units::seconds;

/// One median beside the baseline's, in seconds.
#[derive(Clone, Debug, Serialize)]
pub struct TimingChange {
    /// Its name among [`BenchResults::timings`](super::BenchResults::timings).
    pub name: String,
    /// In the baseline.
    pub before: f64,
    /// In this run.
    pub now: f64,
    /// The most that is no regression.
    pub limit: f64,
}

impl TimingChange {
    /// Whether it is slower by more than the threshold and the noise.
    pub fn is_regression(&self) -> bool {
        self.now > self.limit
    }
}

impl fmt::Display for TimingChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_change(
            f,
            &self.name,
            self.is_regression(),
            [self.before, self.now, self.limit].map(seconds),
        )
    }
}

/// One of the engines' totals beside the baseline's.
#[derive(Clone, Debug, Serialize)]
pub struct EngineChange {
    /// Its name in [`EngineTotals`](crate::reports::EngineTotals).
    pub name: &'static str,
    /// In the baseline.
    pub before: u64,
    /// In this run.
    pub now: u64,
    /// The most that is no regression.
    pub limit: u64,
}

impl EngineChange {
    /// Whether it has grown by more than the threshold.
    pub fn is_regression(&self) -> bool {
        self.now > self.limit
    }
}

impl fmt::Display for EngineChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_change(f, self.name, self.is_regression(), [self.before, self.now, self.limit])
    }
}

fn write_change(
    f: &mut fmt::Formatter<'_>,
    name: &str,
    is_regression: bool,
    [before, now, limit]: [impl fmt::Display; 3],
) -> fmt::Result {
    let verdict = if is_regression { "REGRESSION" } else { "ok" };
    write!(f, "{verdict:10}  {name}: {now}, from {before} in the baseline; the limit is {limit}")
}
