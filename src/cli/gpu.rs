//! What the commands that use a GPU share.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use trtforge_cuda::{CudaContext, Driver};
use trtforge_profiler::cost;
use trtforge_runtime::sample_tensor;
use trtforge_tensorrt::{ContextOptions, Engine, EnginePort, Runner};

use super::Environment;
use super::terminal::note;
use crate::Tensor;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Keep the kernels that TensorRT-RTX compiles on the GPU in this file, for the next run
    #[arg(long, value_name = "FILE")]
    runtime_cache: Option<PathBuf>,
}

/// The first GPU that `CUDA_VISIBLE_DEVICES` allows.
pub fn open() -> trtforge_cuda::Result<Arc<CudaContext>> {
    Driver::load()?.open(0)
}

/// An input for timing. `chosen` is its shape or, if it decides shapes, its values. By default they
/// are the first profile's OPT.
pub fn sample_input(port: &EnginePort, seed: u64, chosen: Option<&[i64]>) -> Result<Tensor> {
    let (range, misfit) =
        (&port.ranges[0], || format!("{chosen:?} does not fit input `{}`", port.name));
    if let Some([_, usual, _]) = &range.values {
        let values = Some(chosen.unwrap_or(usual))
            .filter(|own| own.len() == usual.len())
            .with_context(misfit)?;
        return Ok(Tensor::from_i64(port.dtype, &range.opt, values.into()));
    }
    let shape = chosen
        .map_or(Ok(range.opt.clone()), |own| own.iter().map(|&length| length.try_into()).collect())
        .with_context(misfit)?;
    ensure!(
        port.ranges.iter().any(|range| range.contains(&shape, &[])),
        "{}, which takes {range}",
        misfit()
    );
    Ok(sample_tensor(port.dtype, &shape, seed))
}

/// Adds work on a runner's stream to the costs of the stage `run`.
pub fn measured<T>(
    environment: &Environment,
    runner: &mut Runner,
    work: impl FnOnce(&mut Runner) -> T,
) -> T {
    let context = cost::Context { stream: Some(runner.context().stream().clone()) };
    environment.measure_in("run", &context, || work(runner))
}

impl Args {
    pub fn load(
        &self,
        plan: &[u8],
        gpu: Arc<CudaContext>,
        environment: &Environment,
    ) -> Result<Engine> {
        let mut engine = Engine::load(plan, gpu, environment.logger.clone())?;
        let Some(path) = &self.runtime_cache else { return Ok(engine) };
        match std::fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            cache => {
                if !engine.load_runtime_cache(
                    &cache.with_context(|| format!("cannot read {}", path.display()))?,
                ) {
                    note(format_args!(
                        "note: {} is no runtime cache for this GPU, driver and TensorRT",
                        path.display()
                    ));
                }
            }
        }
        Ok(engine)
    }

    pub fn save_cache(&self, engine: &Engine, environment: &Environment) -> Result<()> {
        if let Some((path, cache)) =
            self.runtime_cache.as_ref().and_then(|path| Some((path, engine.runtime_cache()?)))
        {
            environment.create_output(path)?.finish(&cache)?;
        }
        Ok(())
    }

    pub fn run_once(
        &self,
        engine: &Engine,
        inputs: &[Tensor],
        environment: &Environment,
    ) -> Result<Vec<Tensor>> {
        let mut runner = Runner::new(engine.context(&ContextOptions {
            time_layers: environment.is_tracing(),
            ..ContextOptions::default()
        })?);
        let outputs = measured(environment, &mut runner, |runner| runner.run(inputs))?;
        self.save_cache(engine, environment).map(|()| outputs)
    }
}
