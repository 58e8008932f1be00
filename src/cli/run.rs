//! `trtforge run`.

use std::path::PathBuf;

use anyhow::Result;
use trtforge_layers::TensorType;
use trtforge_runtime::{TensorFormat, read_inputs, write_tensors};

use super::program::{self, Device, Program};
use super::terminal::say;
use super::{Environment, Status, model};
use crate::{Tensor, Unbounded};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: model::Args,
    /// Where to run
    #[arg(long, value_enum)]
    device: Device,
    /// A .npz file, or a folder with NAME.npy or input_N.pb for each input
    #[arg(long, value_name = "DIR|FILE.npz")]
    inputs: PathBuf,
    /// A .npz file, or the folder that gets output_N.pb for each output
    #[arg(long, value_name = "DIR|FILE.npz")]
    outputs: PathBuf,
    /// Write NAME.npy into that folder instead
    #[arg(long)]
    npy: bool,
    #[command(flatten)]
    runtime: program::Args,
}

/// Each output with its name.
type Outputs = Vec<(String, Tensor)>;

pub fn run(args: &Args, environment: &Environment) -> Result<Status> {
    environment.protect([args.model.path.clone(), args.inputs.clone()]);
    let outputs = match trtforge_formats::read_plan(&args.model.path)? {
        #[cfg(gpu)]
        Some(plan) if args.device == Device::Gpu => run_engine(&plan, args, environment)?,
        _ => run_model(args, environment)?,
    };
    let named: Vec<_> = outputs.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
    let format = if args.npy { TensorFormat::Npy } else { TensorFormat::Onnx };
    let paths = write_tensors(&args.outputs, "output", &named, format, &environment.sources())?;
    for (path, (name, tensor)) in paths.iter().zip(&outputs) {
        say(format_args!("{}  {name}: {}", path.display(), TensorType::of(tensor)))?;
    }
    Ok(Status::Done)
}

fn inputs(args: &Args, names: &[&str], environment: &Environment) -> Result<Vec<Tensor>> {
    // An output may have an input's name.
    environment.protect(names.iter().map(|name| args.inputs.join(format!("{name}.npy"))));
    environment.protect([args.inputs.join("inputs.npz")]);
    Ok(read_inputs(&args.inputs, names)?)
}

fn run_model(args: &Args, environment: &Environment) -> Result<Outputs> {
    let setup = args.runtime.setup(&args.model, args.device, environment)?;
    let model = args.model.read_for(Some(&args.inputs), environment)?;
    let inputs = inputs(args, &model.names(&model.graph.inputs), environment)?;
    let program =
        Program::new(&model, args.model.profile(&model, Unbounded::From(&inputs))?, &setup)?;
    program.explain();
    let names = model.names(&model.graph.outputs).into_iter().map(String::from);
    Ok(names.zip(program.run(&inputs, &setup)?).collect())
}

#[cfg(gpu)]
fn run_engine(plan: &[u8], args: &Args, environment: &Environment) -> Result<Outputs> {
    let engine = args.runtime.gpu.load(plan, super::gpu::open()?, environment)?;
    let names: Vec<&str> = engine.inputs().iter().map(|port| port.name.as_str()).collect();
    let outputs =
        args.runtime.gpu.run_once(&engine, &inputs(args, &names, environment)?, environment)?;
    Ok(engine.outputs().iter().map(|port| port.name.clone()).zip(outputs).collect())
}
