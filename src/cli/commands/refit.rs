//! `trtforge refit`.

use std::path::PathBuf;

use anyhow::Result;

use crate::cli::terminal::say;
use crate::cli::{Environment, Status, print};
use crate::{Artifact, Lora, Refit, Weights};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("change").args(["weights", "lora"]).required(true).multiple(true))]
pub struct Args {
    /// What `build --refittable` wrote
    #[arg(value_name = "ENGINE")]
    engine: PathBuf,
    /// A .safetensors file with some or all of the model's weights, or another model of the same graph
    #[arg(long, value_name = "FILE")]
    weights: Option<PathBuf>,
    /// A LoRA in PEFT's or diffusers' format, to merge into the weights; repeat for each
    #[arg(long, value_name = "DIR|FILE")]
    lora: Vec<PathBuf>,
    /// The factor of each LoRA's change, in their order [default: 1]
    #[arg(long, value_name = "X", allow_negative_numbers = true, requires = "lora")]
    lora_scale: Vec<f32>,
    /// The engine with the new weights. Unless a model file holds just those, they are written beside it
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

pub fn run(args: &Args, environment: &Environment) -> Result<Status> {
    anyhow::ensure!(
        args.lora_scale.is_empty() || args.lora_scale.len() == args.lora.len(),
        "give --lora-scale once for each --lora"
    );
    environment.will_read([&args.engine].into_iter().chain(&args.weights).chain(&args.lora))?;
    environment.will_write([&args.output])?;
    environment.check_trace()?;
    let scales = args.lora_scale.iter().copied().chain(std::iter::repeat(1.0));
    let refit = Refit {
        weights: args.weights.as_ref().map(Weights::read).transpose()?,
        loras: args
            .lora
            .iter()
            .zip(scales)
            .map(|(path, scale)| Lora::read(path, scale))
            .collect::<crate::Result<_>>()?,
    };
    let artifact =
        Artifact::load(&args.engine)?.observer(environment.console.clone()).refit(&refit)?;
    artifact.compiled()?.inspect(|compiled| print::note_conversion(compiled.precision(), None));
    let report = artifact.save(&args.output)?;
    print::what_was_saved(&[], None, &report.files_beside)?;
    say(format_args!("Wrote {}.", args.output.display())).map(|()| Status::Done)
}
