//! A benchmark's results, which are also the stored format of a baseline.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use trtforge_profiler::Summary;

use super::{EngineChange, TimingChange};
use crate::reports::units::{self, bytes, seconds};
use crate::reports::{EngineTotals, PartitionReport, PrecisionReport};
use crate::{Error, LayerTimes, Result};

/// Users keep these files. A change that older files do not parse under needs a new number, and a
/// migration in [`BenchResults::read`].
const FORMAT: u64 = 1;

/// Scheduling alone moves a stage on the CPU by this many seconds, however short it is.
const HOST_JITTER: f64 = 0.005;
const LAYERS_SHOWN: usize = 20;

/// A benchmark's results, which serve as a later one's baseline. Times are in seconds.
#[derive(Default, Serialize, Deserialize)]
pub struct BenchResults {
    format: u64,
    /// Versions, hardware and options.
    pub setup: BTreeMap<String, String>,
    /// The size of all the engines.
    pub engine_bytes: u64,
    /// The engines' kernels and memory. Older baselines lack them.
    #[serde(default)]
    pub totals: Option<EngineTotals>,
    /// `convert`, `build`, `latency` and `latency_with_transfers`, as far as they were measured. A text decoder
    /// has `latency_first_token` and `latency_next_token` in place of the last two.
    pub timings: BTreeMap<String, Summary>,
    /// The inverse of the mean `latency` or, for a split model, of that with transfers.
    pub inferences_per_second: Option<f64>,
    /// The mean of one round or inference, by stage and measurement.
    pub costs: BTreeMap<String, BTreeMap<String, f64>>,
    /// Slowest first.
    pub layers: Vec<LayerTiming>,
    /// What ran where, with fallback. It is not stored.
    #[serde(skip)]
    pub partition: Option<PartitionReport>,
    /// What was in 16 bits. It is not stored.
    #[serde(skip)]
    pub precision: PrecisionReport,
}

/// TensorRT's time for one fused layer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LayerTiming {
    /// TensorRT's name for the layer.
    pub name: String,
    /// The model's nodes in it, if the engine keeps their names.
    pub nodes: Vec<String>,
    /// In seconds.
    pub median: f64,
}

impl BenchResults {
    pub(super) fn new(model: &Path) -> Self {
        let processors = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let cpu = processors
            .lines()
            .find_map(|line| line.strip_prefix("model name")?.split_once(": "))
            .map(|(_, name)| name);
        let setup = [
            ("trtforge", env!("CARGO_PKG_VERSION").to_owned()),
            ("model", model.file_name().unwrap_or_default().to_string_lossy().into_owned()),
            ("cpu", cpu.unwrap_or(std::env::consts::ARCH).to_owned()),
            ("threads", std::thread::available_parallelism().map_or(1, usize::from).to_string()),
        ];
        Self {
            format: FORMAT,
            setup: setup.map(|(key, value)| (key.to_owned(), value)).into(),
            ..Self::default()
        }
    }

    /// Reads a baseline: results that an earlier run serialized as JSON.
    pub fn read(path: &Path) -> Result<Self> {
        let parse = || -> std::result::Result<Self, Box<dyn std::error::Error>> {
            let file = trtforge_formats::map_file(path).map_err(|error| error.problem)?;
            let text = std::str::from_utf8(&file)?;
            let stored: serde_json::Value =
                serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
            let format =
                stored["format"].as_u64().ok_or("it does not hold a benchmark's results")?;
            if format != FORMAT {
                Err(format!(
                    "its format is {format}, and this trtforge reads format {FORMAT}; update trtforge"
                ))?;
            }
            let results: Self = serde_json::from_value(stored)?;
            if results.timings.is_empty() { Err("it has no timings".into()) } else { Ok(results) }
        };
        parse().map_err(|problem| {
            Error::Baseline(format!("cannot use the baseline {}: {problem}", path.display()))
        })
    }

    pub(super) fn add_timing(&mut self, name: &str, samples: &[Duration]) {
        self.timings.extend(Summary::of(samples).map(|summary| (name.to_owned(), summary)));
    }

    pub(super) fn set_layers(&mut self, layers: Vec<LayerTimes>) {
        let timing = |LayerTimes { name, nodes, times }| {
            Some(LayerTiming { name, nodes, median: Summary::of(&times)?.median })
        };
        self.layers = layers.into_iter().filter_map(timing).collect();
        self.layers.sort_by(|a, b| b.median.total_cmp(&a.median));
    }

    /// What could explain a change, other than the code under test.
    pub fn differences_from(&self, baseline: &Self) -> Vec<String> {
        let differing = baseline.setup.iter().filter_map(|(key, before)| {
            Some((key, before, self.setup.get(key).filter(|now| *now != before)?))
        });
        differing
            .map(|(key, before, now)| {
                format!("the baseline's {key} is `{before}`, and this run's is `{now}`")
            })
            .collect()
    }

    /// `threshold` is the share by which a median may grow, beyond the noise.
    ///
    /// A timing that is missing is an error, so that a runner which lost its GPU does not pass.
    pub fn compare(&self, baseline: &Self, threshold: f64) -> Result<Vec<TimingChange>> {
        let compare = |(name, before): (&String, &Summary)| {
            let now = self.timings.get(name).ok_or_else(|| {
                Error::Baseline(format!(
                    "the baseline has `{name}`, which this run could not measure"
                ))
            })?;
            let jitter = if name.starts_with("latency") { 0.0 } else { HOST_JITTER };
            Ok(TimingChange {
                name: name.clone(),
                before: before.median,
                now: now.median,
                limit: now.limit_against(before, threshold) + jitter,
            })
        };
        baseline.timings.iter().map(compare).collect()
    }

    /// Compares the totals that both have. `threshold` is the share by which each may grow.
    pub fn compare_engines(&self, baseline: &Self, threshold: f64) -> Vec<EngineChange> {
        let Some((now, before)) = self.totals.zip(baseline.totals) else { return Vec::new() };
        let figures = [
            ("launches", Some(now.launches).zip(Some(before.launches))),
            ("traffic_bytes", now.traffic_bytes.zip(before.traffic_bytes)),
            ("activation_bytes", now.activation_bytes.zip(before.activation_bytes)),
            ("weight_bytes", now.weight_bytes.zip(before.weight_bytes)),
        ];
        let change = |(name, pair): (_, Option<(u64, u64)>)| {
            pair.map(|(now, before)| EngineChange {
                name,
                before,
                now,
                limit: before.saturating_add((before as f64 * threshold) as u64),
            })
        };
        figures.into_iter().filter_map(change).collect()
    }
}

impl fmt::Display for BenchResults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:24}{:>11}{:>11}{:>11}{:>7}", "", "median", "p90", "p99", "count")?;
        for (name, summary) in &self.timings {
            let [median, p90, p99] = [summary.median, summary.p90, summary.p99].map(seconds);
            write!(f, "\n{name:24}{median:>11}{p90:>11}{p99:>11}{:>7}", summary.count)?;
        }
        write!(f, "\nengine: {}", bytes(self.engine_bytes))?;
        self.totals.iter().try_for_each(|totals| write!(f, "; {totals}"))?;
        self.inferences_per_second
            .iter()
            .try_for_each(|rate| write!(f, "\nthroughput: {rate:.1} inferences a second"))?;
        self.costs.iter().try_for_each(|(stage, costs)| {
            write!(f, "\ncost of {stage}: {}", units::costs(costs))
        })?;
        let total: f64 = self.layers.iter().map(|layer| layer.median).sum();
        for LayerTiming { name, nodes, median } in self.layers.iter().take(LAYERS_SHOWN) {
            write!(
                f,
                "\n{:>11}{:>6.1}%  {name}  {}",
                seconds(*median),
                100.0 * median / total,
                nodes.join(", ")
            )?;
        }
        Ok(())
    }
}
