//! `trtforge run`.

use std::path::PathBuf;

use anyhow::Result;
use trtforge_layers::TensorType;
use trtforge_runtime::{read_inputs, write_outputs};

use super::terminal::say;
use super::{Status, model};
use crate::Unbounded;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Device {
    /// Evaluate the network that `build` gives TensorRT; needs no library
    Cpu,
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
}

pub fn run(args: &Args) -> Result<Status> {
    let model = args.model.read()?;
    let names: Vec<&str> = model.graph.inputs.iter().map(|&id| model[id].name.as_str()).collect();
    let inputs = read_inputs(&args.inputs, &names)?;
    let compiled = args.model.compile(&model, Unbounded::From(&inputs))?;
    let outputs = match args.device {
        Device::Cpu => compiled.run_on_cpu(&inputs)?,
    };
    let named = || compiled.outputs.iter().map(|output| output.name.as_str()).zip(&outputs);
    for (path, (name, tensor)) in write_outputs(&args.outputs, named())?.iter().zip(named()) {
        say(format_args!("{}  {name}: {}", path.display(), TensorType::of(tensor)))?;
    }
    Ok(Status::Done)
}
