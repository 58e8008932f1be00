//! `trtforge triton`.

use std::path::PathBuf;

use anyhow::Result;

use crate::cli::options::{DeviceArg, ModelArgs};
use crate::cli::terminal::{note, say};
use crate::cli::{Environment, Status, print};
use crate::triton::model_folder;
use crate::{Device, TritonBackend};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub model: ModelArgs,
    /// The model repository. Its other models, and this one's other versions, stay
    #[arg(short, long, value_name = "REPOSITORY")]
    output: PathBuf,
    /// What clients call the model [default: its file's name]
    #[arg(long)]
    name: Option<String>,
    /// Where the server runs it
    #[arg(long, value_enum, default_value = "gpu")]
    device: DeviceArg,
}

pub fn run(args: &Args, environment: &Environment) -> Result<Status> {
    let stem = args.model.path.file_stem().map_or("model".into(), |stem| stem.to_string_lossy());
    let name = args.name.as_deref().unwrap_or(&stem);
    environment.will_fill(&model_folder(&args.output, name)?, |_| Ok(()))?;
    let compiler = environment.compiler(args.model.settings()?);
    let model = environment.open(&compiler, &args.model.path)?.into_model()?;
    let device = if args.device == DeviceArg::Gpu { Device::Gpu(0) } else { Device::Cpu };
    let report = compiler.triton(&model, &args.output, name, device)?;
    print::note_conversion(&report.precision, report.partition.as_ref());
    if let Some(path) = &report.earlier_config {
        note(format_args!(
            "note: this version needs another config.pbtxt, so the earlier one is now {}",
            path.display()
        ));
    }
    say(format_args!(
        "Wrote version {} of {}, for Triton's {} backend.",
        report.version,
        report.folder.display(),
        report.backend
    ))?;
    say(match &report.not_batched {
        Some(reason) => format!("Requests are not batched, since {reason}."),
        None => format!(
            "The first axis is a batch, so requests are joined, up to {} rows.",
            report.max_batch_size
        ),
    })?;
    if report.backend == TritonBackend::Python {
        say("The server's Python needs the package trtforge.")?;
    }
    Ok(Status::Done)
}
