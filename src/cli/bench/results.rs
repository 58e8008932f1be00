//! A benchmark's results, which are also the stored format of a baseline.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use trtforge_profiler::Summary;

use crate::cli::environment::costs_text;
use crate::cli::units::{bytes, seconds};

/// Users keep these files. A change that older files do not parse under needs a new number, and a
/// migration in [`Results::read`].
const FORMAT: u64 = 1;

/// Scheduling alone moves a stage on the CPU by this many seconds, however short it is.
const HOST_JITTER: f64 = 0.005;
const LAYERS_SHOWN: usize = 20;

#[derive(Serialize, Deserialize)]
pub struct LayerRow {
    pub name: String,
    pub nodes: Vec<String>,
    pub median: f64,
}

/// Times are in seconds.
#[derive(Default, Serialize, Deserialize)]
pub struct Results {
    format: u64,
    /// Versions, hardware and options.
    pub setup: BTreeMap<String, String>,
    pub engine_bytes: u64,
    pub timings: BTreeMap<String, Summary>,
    pub inferences_per_second: Option<f64>,
    /// The mean of one round or inference, by stage and measurement.
    pub costs: BTreeMap<String, BTreeMap<String, f64>>,
    pub layers: Vec<LayerRow>,
}

pub struct Comparison {
    name: String,
    before: f64,
    now: f64,
    limit: f64,
}

impl Comparison {
    pub fn is_regression(&self) -> bool {
        self.now > self.limit
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = if self.is_regression() { "REGRESSION" } else { "ok" };
        let [before, now, limit] = [self.before, self.now, self.limit].map(seconds);
        write!(
            f,
            "{verdict:10}  {}: {now}, from {before} in the baseline; the limit is {limit}",
            self.name
        )
    }
}

impl Results {
    pub fn new(model: &Path) -> Self {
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

    pub fn read(path: &Path) -> Result<Self> {
        let parse = || -> Result<Self> {
            let stored: serde_json::Value = serde_json::from_str(
                std::fs::read_to_string(path)?.trim_start_matches('\u{feff}'),
            )?;
            let format =
                stored["format"].as_u64().context("it is not a file from `bench --json`")?;
            ensure!(
                format == FORMAT,
                "its format is {format}, and this trtforge reads format {FORMAT}; update trtforge"
            );
            let results: Self = serde_json::from_value(stored)?;
            ensure!(!results.timings.is_empty(), "it has no timings");
            Ok(results)
        };
        parse().with_context(|| format!("cannot use the baseline {}", path.display()))
    }

    pub fn add_timing(&mut self, name: &str, samples: &[Duration]) {
        self.timings.extend(Summary::of(samples).map(|summary| (name.to_owned(), summary)));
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

    /// A timing that is missing is an error, so that a runner which lost its GPU does not pass.
    pub fn compare(&self, baseline: &Self, threshold: f64) -> Result<Vec<Comparison>> {
        let compare = |(name, before): (&String, &Summary)| {
            let now = self.timings.get(name).with_context(|| {
                format!("the baseline has `{name}`, which this run could not measure")
            })?;
            let jitter = if name.starts_with("latency") { 0.0 } else { HOST_JITTER };
            Ok(Comparison {
                name: name.clone(),
                before: before.median,
                now: now.median,
                limit: now.limit_against(before, threshold) + jitter,
            })
        };
        baseline.timings.iter().map(compare).collect()
    }
}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:24}{:>11}{:>11}{:>11}{:>7}", "", "median", "p90", "p99", "count")?;
        for (name, summary) in &self.timings {
            let [median, p90, p99] = [summary.median, summary.p90, summary.p99].map(seconds);
            write!(f, "\n{name:24}{median:>11}{p90:>11}{p99:>11}{:>7}", summary.count)?;
        }
        write!(f, "\nengine: {}", bytes(self.engine_bytes))?;
        self.inferences_per_second
            .iter()
            .try_for_each(|rate| write!(f, "\nthroughput: {rate:.1} inferences a second"))?;
        self.costs
            .iter()
            .try_for_each(|(stage, costs)| write!(f, "\ncost of {stage}: {}", costs_text(costs)))?;
        let total: f64 = self.layers.iter().map(|layer| layer.median).sum();
        for LayerRow { name, nodes, median } in self.layers.iter().take(LAYERS_SHOWN) {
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
