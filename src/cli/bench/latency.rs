//! Times an engine on the GPU.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use trtforge_cuda::{CudaContext, Driver};
use trtforge_fallback::Executor;
use trtforge_profiler::Summary;
use trtforge_runtime::{Shape, read_inputs};
use trtforge_tensorrt::{ContextOptions, Engine, EnginePort, LayerTime, Runner};

use super::results::{LayerRow, Results};
use crate::cli::program::Program;
use crate::cli::{Environment, gpu, model};
use crate::{ShapeOptions, Tensor};

/// Timing layers makes each call slow, and a trace large.
const LAYER_ITERATIONS: usize = 10;

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "On a GPU")]
pub struct Args {
    /// How many inferences to time
    #[arg(long, value_name = "N", default_value = "200")]
    iterations: NonZero<usize>,
    /// How long to run first, while clocks rise and TensorRT-RTX specialises its kernels
    #[arg(long, value_name = "MILLISECONDS", default_value_t = 1000)]
    warm_up: u64,
    /// Launch each inference as one CUDA graph
    #[arg(long)]
    cuda_graph: bool,
    /// A folder with NAME.npy or input_N.pb for each input [default: generated at the OPT shapes]
    #[arg(long, value_name = "DIR")]
    inputs: Option<PathBuf>,
    #[command(flatten)]
    gpu: gpu::Args,
}

pub struct Gpu<'a> {
    args: &'a Args,
    context: Arc<CudaContext>,
}

impl<'a> Gpu<'a> {
    pub fn open(args: &'a Args) -> Result<Self> {
        Ok(Self { args, context: gpu::open()? })
    }

    fn inputs(&self, engine: &Engine, model: &model::Args) -> Result<Vec<Tensor>> {
        let names: Vec<&str> = engine.inputs().iter().map(|port| port.name.as_str()).collect();
        if let Some(folder) = &self.args.inputs {
            return Ok(read_inputs(folder, &names)?);
        }
        let ShapeOptions { shapes, values, .. } = model.shapes.options()?.swap_remove(0);
        let lengths = |shape: Shape| shape.0.into_iter().map(|length| length as i64).collect();
        let chosen: BTreeMap<String, Vec<i64>> =
            (shapes.into_iter().map(|own| (own.name, lengths(own.value.opt))))
                .chain(values.into_iter().map(|own| (own.name, own.value.opt.0)))
                .collect();
        if let Some(unknown) = chosen.keys().find(|name| !names.contains(&name.as_str())) {
            bail!("an option names `{unknown}`, and the engine's inputs are {}", names.join(", "));
        }
        let generate = |(port, seed): (&EnginePort, u64)| {
            gpu::sample_input(port, seed, chosen.get(&port.name).map(Vec::as_slice))
        };
        engine.inputs().iter().zip(0..).map(generate).collect()
    }

    /// Segments exchange their tensors through the host, so there is one time, with transfers.
    pub fn time_split(
        &self,
        program: &Program,
        environment: &Environment,
        results: &mut Results,
    ) -> Result<()> {
        let load = |plan: &bytes::Bytes| {
            Engine::load(plan, self.context.clone(), environment.logger.clone())
        };
        let engines = program.engines.iter().map(load).collect::<Result<Vec<_>, _>>()?;
        let options =
            ContextOptions { cuda_graph: self.args.cuda_graph, ..ContextOptions::default() };
        let mut runners = engines
            .iter()
            .map(|engine| engine.context(&options).map(Runner::new))
            .collect::<Result<Vec<_>, _>>()?;
        let inputs = match &self.args.inputs {
            Some(folder) => read_inputs(folder, &program.outer.names(&program.outer.graph.inputs))?,
            None => program
                .profile
                .inputs
                .iter()
                .zip(0..)
                .map(|(input, seed)| input.sample(seed))
                .collect(),
        };
        let mut executor = Executor::new(&program.outer);
        let mut time_one = || -> Result<Duration> {
            let start = Instant::now();
            executor.run(&inputs, |number, inputs| {
                program.through_engine(number, &engines[number], inputs, |inputs| {
                    Ok(runners[number].run(inputs)?)
                })
            })?;
            Ok(start.elapsed())
        };
        time_one()?;
        let start = Instant::now();
        while start.elapsed() < Duration::from_millis(self.args.warm_up) {
            time_one()?;
        }
        let times =
            (0..self.args.iterations.get()).map(|_| time_one()).collect::<Result<Vec<_>>>()?;
        results.add_timing("latency_with_transfers", &times);
        self.describe(&inputs, results)
    }

    pub fn time(
        &self,
        plan: &[u8],
        model: &model::Args,
        environment: &Environment,
        results: &mut Results,
    ) -> Result<()> {
        let engine = self.args.gpu.load(plan, self.context.clone(), environment)?;
        let (inputs, iterations) = (self.inputs(&engine, model)?, self.args.iterations.get());
        let ready = |options: ContextOptions| -> Result<Runner> {
            let (mut runner, start) = (Runner::new(engine.context(&options)?), Instant::now());
            runner.run(&inputs)?;
            while !options.time_layers && start.elapsed() < Duration::from_millis(self.args.warm_up)
            {
                runner.compute()?;
            }
            Ok(runner)
        };
        let mut runner = ready(ContextOptions {
            cuda_graph: self.args.cuda_graph,
            ..ContextOptions::default()
        })?;
        for (name, step) in [
            ("latency", Runner::compute as fn(&mut _) -> _),
            ("latency_with_transfers", Runner::infer),
        ] {
            let mut time_one = || {
                let start = Instant::now();
                step(&mut runner).map(|()| start.elapsed())
            };
            results.add_timing(
                name,
                &(0..iterations).map(|_| time_one()).collect::<Result<Vec<_>, _>>()?,
            );
        }
        results.inferences_per_second =
            results.timings.get("latency").map(|latency| latency.mean.recip());
        // A pass of its own, since measuring costs slows the work down.
        gpu::measured(environment, &mut runner, |runner| {
            (0..iterations).try_for_each(|_| runner.compute())
        })?;
        drop(runner);

        let mut runner = ready(ContextOptions { time_layers: true, ..ContextOptions::default() })?;
        let passes = (0..LAYER_ITERATIONS)
            .map(|_| runner.compute().map(|()| runner.context().layer_times().to_vec()));
        results.layers = layer_rows(&passes.collect::<Result<Vec<_>, _>>()?);

        self.describe(&inputs, results)?;
        self.args.gpu.save_cache(&engine, environment)
    }

    fn describe(&self, inputs: &[Tensor], results: &mut Results) -> Result<()> {
        let driver = Driver::load()?;
        results.setup.extend(driver.gpus()?.first().map(|gpu| ("gpu".into(), gpu.to_string())));
        results.setup.insert("cuda".into(), driver.cuda_version());
        results.setup.insert("cuda_graph".into(), self.args.cuda_graph.to_string());
        results.setup.insert(
            "inputs".into(),
            format!("{:?}", inputs.iter().map(Tensor::shape).collect::<Vec<_>>()),
        );
        Ok(())
    }
}

/// Each layer's median over the passes, slowest first. A layer in a loop is summed within a pass.
fn layer_rows(passes: &[Vec<LayerTime>]) -> Vec<LayerRow> {
    let mut layers = BTreeMap::new();
    for (number, pass) in passes.iter().enumerate() {
        for LayerTime { layer, nodes, time } in pass {
            layers.entry(layer).or_insert_with(|| (nodes, vec![Duration::ZERO; passes.len()])).1
                [number] += *time;
        }
    }
    let row = |(name, (nodes, times)): (&String, (&Vec<String>, Vec<Duration>))| {
        Some(LayerRow {
            name: name.clone(),
            nodes: nodes.clone(),
            median: Summary::of(&times)?.median,
        })
    };
    let mut rows: Vec<LayerRow> = layers.into_iter().filter_map(row).collect();
    rows.sort_by(|a, b| b.median.total_cmp(&a.median));
    rows
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_has_medians_of_sums_slowest_first() {
        let time = |layer: &str, seconds| LayerTime {
            layer: layer.into(),
            nodes: Vec::new(),
            time: Duration::from_secs(seconds),
        };
        let passes = [1, 50, 3]
            .map(|seconds| vec![time("once", seconds), time("twice", 2), time("twice", 2)]);
        let rows: Vec<_> =
            layer_rows(&passes).into_iter().map(|row| (row.name, row.median)).collect();
        assert_eq!(rows, [("twice".into(), 4.0), ("once".into(), 3.0)]);
    }
}
