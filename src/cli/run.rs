//! `trtforge run`.

use std::path::PathBuf;

use anyhow::Result;
use trtforge_layers::TensorType;
use trtforge_runtime::{read_inputs, write_outputs};

use super::terminal::say;
use super::{Environment, Status, model};
use crate::{Compiled, Tensor, Unbounded};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Device {
    /// Evaluate the network that `build` gives TensorRT; needs no library
    Cpu,
    /// Build the engine, or load a saved one, and run it on the first GPU
    Gpu,
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: model::Args,
    /// Where to run
    #[arg(long, value_enum)]
    device: Device,
    /// A folder with NAME.npy or input_N.pb for each input
    #[arg(long, value_name = "DIR")]
    inputs: PathBuf,
    /// The folder that gets output_N.pb for each output
    #[arg(long, value_name = "DIR")]
    outputs: PathBuf,
    #[cfg(gpu)]
    #[command(flatten)]
    gpu: super::gpu::Args,
}

/// Each output with its name.
type Outputs = Vec<(String, Tensor)>;

pub fn run(args: &Args, environment: &Environment) -> Result<Status> {
    let outputs = match args.device {
        Device::Cpu => on_cpu(args, environment)?,
        Device::Gpu => on_gpu(args, environment)?,
    };
    let paths =
        write_outputs(&args.outputs, outputs.iter().map(|(name, tensor)| (name.as_str(), tensor)))?;
    for (path, (name, tensor)) in paths.iter().zip(&outputs) {
        say(format_args!("{}  {name}: {}", path.display(), TensorType::of(tensor)))?;
    }
    Ok(Status::Done)
}

fn compile_for_inputs(args: &Args, environment: &Environment) -> Result<(Compiled, Vec<Tensor>)> {
    let model = args.model.read(environment)?;
    let names: Vec<&str> = model.graph.inputs.iter().map(|&id| model[id].name.as_str()).collect();
    let inputs = read_inputs(&args.inputs, &names)?;
    Ok((args.model.compile(&model, Unbounded::From(&inputs), environment)?, inputs))
}

fn named(compiled: &Compiled, outputs: Vec<Tensor>) -> Outputs {
    compiled.outputs.iter().map(|output| output.name.clone()).zip(outputs).collect()
}

fn on_cpu(args: &Args, environment: &Environment) -> Result<Outputs> {
    let (compiled, inputs) = compile_for_inputs(args, environment)?;
    Ok(named(&compiled, environment.measure("run", || compiled.run_on_cpu(&inputs))?))
}

#[cfg(gpu)]
fn on_gpu(args: &Args, environment: &Environment) -> Result<Outputs> {
    use super::engine::{Job, Purpose};

    let gpu = super::gpu::open()?;
    environment.protect([args.model.path.clone()]);
    if let Some(plan) = trtforge_formats::read_plan(&args.model.path)? {
        let engine = args.gpu.load(&plan, gpu, environment)?;
        let names: Vec<&str> = engine.inputs().iter().map(|port| port.name.as_str()).collect();
        let outputs =
            args.gpu.run_once(&engine, &read_inputs(&args.inputs, &names)?, environment)?;
        return Ok(engine.outputs().iter().map(|port| port.name.clone()).zip(outputs).collect());
    }
    let (compiled, inputs) = compile_for_inputs(args, environment)?;
    let mut plan = Vec::new();
    let (compiled, _) =
        Job::of(compiled, &args.model, Purpose::Running, environment)?.build(&mut plan)?;
    let outputs = args.gpu.run_once(
        &args.gpu.load(&plan, gpu, environment)?,
        &compiled.engine_inputs(&inputs)?,
        environment,
    )?;
    Ok(named(&compiled, compiled.model_outputs(&outputs)))
}

#[cfg(not(gpu))]
fn on_gpu(_: &Args, _: &Environment) -> Result<Outputs> {
    Err(super::no_gpu())
}
