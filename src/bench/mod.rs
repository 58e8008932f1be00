//! Times the conversion and the build of a model and, with a GPU, its engines.

mod changes;
mod results;
mod tokens;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use trtforge_profiler::Schedule;
use trtforge_tensor::Tensor;

pub use changes::{EngineChange, TimingChange};
pub use results::{BenchResults, LayerTiming};
use tokens::time_tokens;

use crate::observer::Unmeasured;
use crate::{
    Artifact, BenchSettings, CacheSettings, Compiled, Compiler, Device, Notice, Opened, Result,
    SessionSettings, ShapeOptions, Stage, StageCosts,
};

/// Timing layers makes each call slow, and a trace large.
const LAYER_PASSES: usize = 10;

/// What [`Compiler::bench`] does.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Benchmark {
    /// How often the model is converted and built. By default 3.
    pub rounds: usize,
    /// As [`read_inputs`](crate::read_inputs) takes them. By default they are made up, at the OPT shapes.
    pub inputs: Option<PathBuf>,
    /// By default on the first GPU. If the machine lacks the device, only the builds are timed.
    pub session: SessionSettings,
    /// How the runs are timed.
    pub timing: BenchSettings,
    /// Times each layer too, in a pass of its own. On by default.
    pub layers: bool,
}

impl Default for Benchmark {
    fn default() -> Self {
        Self {
            rounds: 3,
            inputs: None,
            session: Device::Gpu(0).into(),
            timing: BenchSettings::default(),
            layers: true,
        }
    }
}

impl Compiler {
    /// Times the model at this path, with the cache off. Of a saved artifact, only the runs are timed.
    pub fn bench(&self, path: &Path, benchmark: &Benchmark) -> Result<BenchResults> {
        let (mut results, device) = (BenchResults::new(path), benchmark.session.device.check());
        let compiler = self.with_settings(|settings| settings.cache = CacheSettings::off());
        let gpu = match (benchmark.session.device, &device) {
            (Device::Gpu(number), Ok(())) => Some(number),
            _ => None,
        };
        let (artifact, compiled) =
            match Artifact::or_model(path, &self.settings.selection, self.observer.clone())? {
                Opened::Artifact(artifact) => (artifact, None),
                Opened::Model(_) => {
                    let (artifact, compiled) =
                        compiler.time_builds(path, benchmark.rounds, gpu, &mut results)?;
                    (artifact, Some(compiled))
                }
            };
        if let Some(mut unmeasured) = compiled.clone() {
            unmeasured.compiler =
                unmeasured.compiler.observer(Arc::new(Unmeasured(self.observer.clone())));
            results.totals = unmeasured.inspect()?.totals;
        }
        match device {
            Err(error) if results.timings.is_empty() => return Err(error),
            Err(error) => self.observer.notice(&Notice::NoLatency(error.to_string())),
            Ok(()) => self.time_runs(&artifact, compiled.as_ref(), benchmark, &mut results)?,
        }
        #[cfg(feature = "tensorrt")]
        results
            .setup
            .insert("tensorrt".into(), trtforge_tensorrt::Library::load()?.version.to_string());
        (results.engine_bytes, results.partition) =
            (artifact.report.engine_bytes, artifact.report.partition);
        results.costs = self.observer.costs().map(StageCosts::totals).unwrap_or_default();
        for (stage, costs) in &mut results.costs {
            let timing =
                if *stage == Stage::Run.to_string() { "latency_with_transfers" } else { stage };
            let count = results.timings.get(timing).map_or(1, |summary| summary.count);
            costs.values_mut().for_each(|cost| *cost /= count as f64);
        }
        Ok(results)
    }

    /// Returns what was built last.
    fn time_builds(
        &self,
        path: &Path,
        rounds: usize,
        gpu: Option<usize>,
        results: &mut BenchResults,
    ) -> Result<(Artifact, Compiled)> {
        // A calibration is no part of the time to convert, so all rounds share one.
        let calibrated = match self.settings.scheme() {
            Some(_) => {
                self.clone()
                    .observer(Arc::new(Unmeasured(self.observer.clone())))
                    .compile(&self.open(path)?.into_model()?)?
                    .compiler
                    .measurement
            }
            None => None,
        };
        let mut compiler = self.clone();
        compiler.measurement = calibrated;
        let mut last = None;
        let round = || -> Result<_> {
            drop(last.take());
            let start = Instant::now();
            let model = self.open(path)?.into_model()?;
            let (reading, compiled) = (start.elapsed(), compiler.compile(&model)?);
            let inputs = compiled
                .profiles()
                .span
                .inputs
                .iter()
                .map(|input| format!("{}={}", input.name, input.range()));
            results.setup.insert("shapes".into(), inputs.collect::<Vec<_>>().join(" "));
            results.setup.extend(
                self.settings.context.map(|context| ("context".into(), context.to_string())),
            );
            results.precision = compiled.precision().clone();
            let compiled = gpu.map_or_else(|| compiled.clone(), |number| compiled.for_gpu(number));
            let report = &last.insert((compiled.build()?, compiled)).0.report;
            Ok((
                reading + Duration::from_secs_f64(report.convert_s),
                Duration::from_secs_f64(report.build_s),
            ))
        };
        let (converts, builds): (Vec<_>, Vec<_>) =
            Schedule::times(rounds).repeat(round)?.into_iter().unzip();
        results.setup.insert("precision".into(), self.settings.precision.to_string());
        results.add_timing("convert", &converts);
        results.add_timing("build", &builds);
        Ok(last.expect("there is at least one round"))
    }

    fn time_runs(
        &self,
        artifact: &Artifact,
        compiled: Option<&Compiled>,
        benchmark: &Benchmark,
        results: &mut BenchResults,
    ) -> Result<()> {
        let no_options = ShapeOptions::default();
        let (mut session, chosen) = match compiled {
            Some(compiled) => (compiled.session_of(artifact, benchmark.session.clone())?, None),
            None => (artifact.session(benchmark.session.clone())?, self.settings.shapes.first()),
        };
        if session.generates_text() && benchmark.inputs.is_none() {
            time_tokens(&mut session, &benchmark.timing.schedule, results)?;
            session.save_runtime_cache()?;
            return record_gpu(benchmark, results);
        }
        let inputs = match &benchmark.inputs {
            Some(place) => session.read_inputs(place)?,
            None => session.sample_inputs(chosen.unwrap_or(&no_options))?,
        };
        let timings = session.bench(&inputs, &benchmark.timing)?;
        session.save_runtime_cache()?;
        results.add_timing("latency", &timings.latency);
        results.add_timing("latency_with_transfers", &timings.with_transfers);
        let latency =
            results.timings.get("latency").or(results.timings.get("latency_with_transfers"));
        results.inferences_per_second = latency.map(|latency| latency.mean.recip());
        if benchmark.layers {
            // Keeping the nodes' names slows an engine down, so the one that was timed has none.
            if let Some(compiled) = compiled.filter(|_| !self.settings.builder.keep_node_names) {
                drop(session);
                let mut named = compiled.clone();
                named.compiler = (compiled.compiler)
                    .with_settings(|settings| settings.builder.keep_node_names = true)
                    .observer(Arc::new(Unmeasured(self.observer.clone())));
                session = named.session(benchmark.session.device)?;
            }
            results.set_layers(session.time_layers(&inputs, LAYER_PASSES)?);
        }
        results.setup.insert(
            "inputs".into(),
            format!("{:?}", inputs.iter().map(Tensor::shape).collect::<Vec<_>>()),
        );
        record_gpu(benchmark, results)
    }
}

fn record_gpu(benchmark: &Benchmark, results: &mut BenchResults) -> Result<()> {
    results.setup.insert("cuda_graph".into(), benchmark.session.cuda_graph.to_string());
    #[cfg(gpu)]
    if let Device::Gpu(number) = benchmark.session.device {
        let driver = trtforge_cuda::Driver::load()?;
        results.setup.extend(driver.gpus()?.get(number).map(|gpu| ("gpu".into(), gpu.to_string())));
        results.setup.insert("cuda".into(), driver.cuda_version());
    }
    Ok(())
}
