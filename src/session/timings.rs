//! Times a session: whole runs, their steps on the GPU, and the engines' layers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use trtforge_profiler::{Schedule, timed};
use trtforge_tensor::Tensor;

use super::Session;
#[cfg(gpu)]
use super::{Segments, engines::Engines, engines::measured_run};
use crate::Result;
use crate::observer::Unmeasured;

/// How whole runs are timed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct BenchSettings {
    /// By default 200 runs, after a second's warm-up.
    pub schedule: Schedule,
}

impl Default for BenchSettings {
    fn default() -> Self {
        Self { schedule: Schedule { warm_up: Duration::from_secs(1), ..Schedule::times(200) } }
    }
}

/// The time of each run, on the host's clock.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Timings {
    /// From inputs on the host to outputs on the host.
    pub with_transfers: Vec<Duration>,
    /// From the call until the GPU is done, with the inputs already there. Empty unless the model
    /// is one engine on a GPU.
    pub latency: Vec<Duration>,
}

/// How the steps of runs are timed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StepSettings {
    /// By default one run.
    pub schedule: Schedule,
    /// Leaves the inputs and outputs on the GPU, if the model is one engine.
    pub without_transfers: bool,
    /// Sleeps while it waits for the GPU, where CUDA would spin.
    pub sleeps: bool,
}

/// One run. The times on the GPU lie between CUDA events, and are summed over the engines.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Inference {
    /// When it began, after the first run of the warm-up did.
    pub start: Duration,
    /// All of it, on the host's clock.
    pub wall: Duration,
    /// What the host took to queue the engines' work.
    pub enqueue: Duration,
    /// Copying inputs to the GPU.
    pub upload: Duration,
    /// The engines' work.
    pub compute: Duration,
    /// Copying outputs from the GPU.
    pub download: Duration,
}

/// TensorRT's times for one fused layer.
#[derive(Clone, Debug, Serialize)]
pub struct LayerTimes {
    /// TensorRT's name for the layer.
    pub name: String,
    /// The model's nodes in it, if the engine keeps their names.
    pub nodes: Vec<String>,
    /// One for each pass. A layer in a loop is summed within a pass.
    pub times: Vec<Duration>,
}

impl Session {
    /// Whether the whole model is one engine on a GPU.
    pub fn is_one_engine(&self) -> bool {
        !matches!(self.segments, super::Segments::Evaluated(..))
            && self.executor.model().graph.nodes.len() == 1
    }

    /// Times runs on these inputs, which changes any state. The observer's costs cover as many runs as are timed, in a pass
    /// of their own, since measuring costs slows the work down.
    pub fn bench(&mut self, inputs: &[Tensor], settings: &BenchSettings) -> Result<Timings> {
        let timings = self.timing(inputs, |session| {
            #[cfg(gpu)]
            if let Some(engine) = session.only_engine() {
                let runs = engine.with_runner(0, |runner| {
                    settings
                        .schedule
                        .repeat(|| Ok((timed(|| runner.infer())?, timed(|| runner.compute())?)))
                });
                let (with_transfers, latency) = runs?.into_iter().unzip();
                return Ok(Timings { with_transfers, latency });
            }
            let with_transfers =
                settings.schedule.repeat(|| timed(|| session.run_afresh(inputs)))?;
            Ok(Timings { with_transfers, latency: Vec::new() })
        })?;
        self.measure_costs(inputs, timings.with_transfers.len()).map(|()| timings)
    }

    /// Times each step of runs on these inputs, one run at a time. Costs are as for [`Session::bench`].
    pub fn time_steps(
        &mut self,
        inputs: &[Tensor],
        settings: &StepSettings,
    ) -> Result<Vec<Inference>> {
        let runs = self.timing(inputs, |session| {
            let origin = Instant::now();
            settings.schedule.repeat(|| {
                let start = origin.elapsed();
                let steps = session.steps_of_one_run(inputs, settings)?;
                Ok(Inference { start, wall: origin.elapsed() - start, ..steps })
            })
        })?;
        self.measure_costs(inputs, runs.len()).map(|()| runs)
    }

    /// Times each layer in some passes, and returns the layers in the order in which they run.
    #[cfg_attr(not(gpu), expect(unused_variables))]
    pub fn time_layers(&mut self, inputs: &[Tensor], passes: usize) -> Result<Vec<LayerTimes>> {
        #[cfg(gpu)]
        if let Some(engines) = self.engines() {
            let did_before = engines.times_layers();
            engines.prepare_for_timing(true);
            let layers = self.timing(inputs, |session| session.layer_passes(inputs, passes));
            self.engines().into_iter().for_each(|engines| engines.prepare_for_timing(did_before));
            return layers;
        }
        Ok(Vec::new())
    }

    /// From now on, a run waits until the kernels for its shapes are compiled.
    pub(crate) fn prepare_for_timing(&mut self) {
        #[cfg(gpu)]
        if let Some(engines) = self.engines() {
            engines.prepare_for_timing(engines.times_layers());
        }
    }

    /// Repeated runs would fill a decoder's context.
    fn run_afresh(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        if self.context().is_some() {
            self.reset()?;
        }
        self.run(inputs)
    }

    /// Does `work` with no costs measured, after a first run. That run loads and compiles kernels,
    /// so it is no part of any warm-up.
    fn timing<T>(
        &mut self,
        inputs: &[Tensor],
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.prepare_for_timing();
        let observer = self.observer.clone();
        self.observer = Arc::new(Unmeasured(observer.clone()));
        let result = self.reset().and_then(|()| self.run(inputs)).and_then(|_| work(self));
        self.observer = observer;
        result
    }

    fn measure_costs(&mut self, inputs: &[Tensor], runs: usize) -> Result<()> {
        let runs = if self.observer.costs().is_some() { runs } else { 0 };
        #[cfg(gpu)]
        if let (observer, Some(engine)) = (self.observer.clone(), self.only_engine()) {
            return engine.with_runner(0, |runner| {
                (0..runs).try_for_each(|_| measured_run(runner, false, &*observer))
            });
        }
        (0..runs).try_for_each(|_| self.run_afresh(inputs).map(drop))
    }

    #[cfg(not(gpu))]
    fn steps_of_one_run(&mut self, inputs: &[Tensor], _: &StepSettings) -> Result<Inference> {
        self.run_afresh(inputs).map(|_| Inference::default())
    }
}

#[cfg(gpu)]
impl Session {
    fn engines(&mut self) -> Option<&mut Engines> {
        if let Segments::Loaded(engines) = &mut self.segments { Some(engines) } else { None }
    }

    fn only_engine(&mut self) -> Option<&mut Engines> {
        if self.is_one_engine() { self.engines() } else { None }
    }

    fn steps_of_one_run(
        &mut self,
        inputs: &[Tensor],
        settings: &StepSettings,
    ) -> Result<Inference> {
        let each = if let Some(engine) = self.only_engine() {
            vec![engine.with_runner(0, |runner| {
                Ok(runner.time_steps(!settings.without_transfers, settings.sleeps)?)
            })?]
        } else {
            self.engines()
                .into_iter()
                .for_each(|engines| engines.step_times = Some((*settings, Vec::new())));
            let outputs = self.run_afresh(inputs);
            let recorded = self.engines().and_then(|engines| engines.step_times.take());
            outputs.map(|_| recorded.unwrap_or_default().1)?
        };
        Ok(Inference {
            enqueue: each.iter().map(|times| times.enqueue).sum(),
            upload: each.iter().map(|times| times.upload).sum(),
            compute: each.iter().map(|times| times.compute).sum(),
            download: each.iter().map(|times| times.download).sum(),
            ..Inference::default()
        })
    }

    fn layer_passes(&mut self, inputs: &[Tensor], passes: usize) -> Result<Vec<LayerTimes>> {
        // Two engines can have layers of one name.
        let (mut layers, mut positions) = (Vec::new(), std::collections::HashMap::new());
        for pass in 0..passes {
            self.run_afresh(inputs)?;
            let Some(engines) = self.engines() else { break };
            for number in 0..engines.len() {
                for layer in engines
                    .with_runner(number, |runner| Ok(runner.context().layer_times().to_vec()))?
                {
                    let position =
                        *positions.entry((number, layer.layer.clone())).or_insert(layers.len());
                    if position == layers.len() {
                        let times = vec![Duration::ZERO; passes];
                        layers.push(LayerTimes { name: layer.layer, nodes: layer.nodes, times });
                    }
                    layers[position].times[pass] += layer.time;
                }
            }
        }
        Ok(layers)
    }
}
