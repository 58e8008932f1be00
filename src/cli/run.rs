//! `trtforge run`.

use std::path::PathBuf;

use anyhow::Result;
use trtforge_layers::TensorType;
use trtforge_runtime::{read_inputs, write_tensors};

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
    /// A folder with NAME.npy or input_N.pb for each input
    #[arg(long, value_name = "DIR")]
    inputs: PathBuf,
    /// The folder that gets output_N.pb for each output
    #[arg(long, value_name = "DIR")]
    outputs: PathBuf,
    #[command(flatten)]
    runtime: program::Args,
}

/// Each output with its name.
type Outputs = Vec<(String, Tensor)>;

pub fn run(args: &Args, environment: &Environment) -> Result<Status> {
    environment.protect([args.model.path.clone()]);
    let outputs = match trtforge_formats::read_plan(&args.model.path)? {
        #[cfg(gpu)]
        Some(plan) if args.device == Device::Gpu => run_engine(&plan, args, environment)?,
        _ => run_model(args, environment)?,
    };
    let paths = write_tensors(
        &args.outputs,
        "output",
        outputs.iter().map(|(name, tensor)| (name.as_str(), tensor)),
    )?;
    for (path, (name, tensor)) in paths.iter().zip(&outputs) {
        say(format_args!("{}  {name}: {}", path.display(), TensorType::of(tensor)))?;
    }
    Ok(Status::Done)
}

fn run_model(args: &Args, environment: &Environment) -> Result<Outputs> {
    let setup = args.runtime.setup(&args.model, args.device, environment)?;
    let model = args.model.read(environment)?;
    let inputs = read_inputs(&args.inputs, &model.names(&model.graph.inputs))?;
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
        args.runtime.gpu.run_once(&engine, &read_inputs(&args.inputs, &names)?, environment)?;
    Ok(engine.outputs().iter().map(|port| port.name.clone()).zip(outputs).collect())
}
