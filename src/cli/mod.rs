//! The `trtforge` command line.

mod build;
mod check;
mod doctor;
#[cfg(feature = "tensorrt")]
mod engine;
mod logging;
mod model;
mod ops;
#[cfg(feature = "tensorrt")]
mod progress;
mod run;
mod terminal;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

/// Compiles ONNX models into NVIDIA TensorRT engines
#[derive(Parser)]
#[command(name = "trtforge", version)]
#[command(
    after_help = "Exit status: 0 done, 1 error, 2 usage, 3 some nodes do not convert, 130 interrupted."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    logging: logging::Args,
}

#[derive(Subcommand)]
enum Command {
    /// Convert a model without building it, and list every node that does not convert
    Check(check::Args),
    /// Build a TensorRT engine
    Build(build::Args),
    /// Run a model on tensors from files
    Run(run::Args),
    /// List the operators that have a converter
    Ops(ops::Args),
    /// Show which libraries and GPUs were found, and how to get the missing ones
    Doctor,
}

#[derive(Clone, Copy)]
enum Status {
    Done = 0,
    Failed = 1,
    Refused = 3,
    /// As a shell reports a death by SIGINT.
    #[cfg(feature = "tensorrt")]
    Interrupted = 130,
}

/// Runs the command line of the current process, with every registered converter and logger.
pub fn main() -> ExitCode {
    let status = dispatch(Cli::parse()).unwrap_or_else(|error| {
        terminal::note(format_args!("error: {error:#}"));
        status_of(&error)
    });
    ExitCode::from(status as u8)
}

fn dispatch(cli: Cli) -> Result<Status> {
    let logger = cli.logging.start()?;
    match cli.command {
        Command::Check(args) => check::run(&args),
        Command::Build(args) => build::run(&args, logger),
        Command::Run(args) => run::run(&args),
        Command::Ops(args) => ops::run(&args),
        Command::Doctor => doctor::run(logger),
    }
}

fn status_of(error: &anyhow::Error) -> Status {
    #[cfg(feature = "tensorrt")]
    if let Some(trtforge_tensorrt::Error::Cancelled) = error.downcast_ref() {
        return Status::Interrupted;
    }
    match error.downcast_ref() {
        Some(crate::Error::Refused(_)) => Status::Refused,
        _ => Status::Failed,
    }
}
