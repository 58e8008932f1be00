//! The `trtforge` command line.

mod bench;
mod build;
#[cfg(feature = "tensorrt")]
mod builder;
mod cache;
mod check;
mod doctor;
#[cfg(feature = "tensorrt")]
mod engine;
mod environment;
mod exec;
#[cfg(gpu)]
mod gpu;
mod logging;
mod model;
mod ops;
mod precision;
mod program;
#[cfg(feature = "tensorrt")]
mod progress;
mod run;
mod shapes;
mod split;
mod terminal;
mod units;
mod verify;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use environment::Environment;

/// Compiles ONNX and TensorFlow models into NVIDIA TensorRT engines
#[derive(Parser)]
#[command(name = "trtforge", version)]
#[command(
    after_help = "Exit status: 0 done, 1 error, 2 usage, 3 some nodes do not convert, 4 a comparison failed, 130 interrupted."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    options: environment::Args,
}

#[derive(Subcommand)]
enum Command {
    /// Convert a model without building it, and show what would run where, and why
    Check(check::Args),
    /// Build a TensorRT engine
    Build(build::Args),
    /// Run a model or an engine on tensors from files
    Run(run::Args),
    /// Compare a converted model's results with ONNX Runtime's, or with those that TensorFlow gave
    Verify(verify::Args),
    /// Time the conversion and the build and, with a GPU, the engine
    Bench(bench::Args),
    /// Build and time an engine, with the options of trtexec
    Exec(exec::Args),
    /// List the operators that have a converter
    Ops(ops::Args),
    /// Show which libraries and GPUs were found, and how to get the missing ones
    Doctor,
    /// Print a script that completes this command in a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Clone, Copy)]
enum Status {
    Done = 0,
    Failed = 1,
    Refused = 3,
    Differs = 4,
    /// As a shell reports a death by SIGINT.
    #[cfg(feature = "tensorrt")]
    Interrupted = 130,
}

/// Runs the command line of the current process, with every registered converter and logger.
pub fn main() -> ExitCode {
    #[cfg(target_env = "gnu")]
    return_large_blocks_at_once();
    let status = dispatch(Cli::parse()).unwrap_or_else(|error| {
        let (status, text) = (status_of(&error), format!("error: {error:#}"));
        match status {
            Status::Refused => text.lines().for_each(terminal::note),
            _ => terminal::note(text),
        }
        if let Some(crate::Error::Refused(_)) = error.downcast_ref() {
            terminal::note("With --fallback, what does not convert runs on ONNX Runtime.");
        }
        status
    });
    ExitCode::from(status as u8)
}

/// By default, glibc comes to keep blocks of up to 32 MB, and the builder frees many of those.
#[cfg(target_env = "gnu")]
#[expect(unsafe_code)]
fn return_large_blocks_at_once() {
    // SAFETY: it only sets a parameter of the allocator.
    unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20) };
}

fn completions(shell: clap_complete::Shell) -> Result<Status> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "trtforge", &mut script);
    terminal::say_lines(String::from_utf8(script)?).map(|()| Status::Done)
}

fn dispatch(mut cli: Cli) -> Result<Status> {
    match &mut cli.command {
        // Builds are what it measures.
        Command::Bench(args) => args.model.cache.no_cache = true,
        Command::Exec(args) if args.verbose => {
            cli.options.logging.log_level = trtforge_logger::Severity::Verbose
        }
        _ => {}
    }
    let environment = Environment::start(cli.options)?;
    let status = match &cli.command {
        Command::Check(args) => check::run(args, &environment),
        Command::Build(args) => build::run(args, &environment),
        Command::Run(args) => run::run(args, &environment),
        Command::Verify(args) => verify::run(args, &environment),
        Command::Bench(args) => bench::run(args, &environment),
        Command::Exec(args) => exec::run(args, &environment),
        Command::Completions { shell } => completions(*shell),
        Command::Ops(args) => ops::run(args),
        Command::Doctor => doctor::run(&environment),
    };
    // The trace of a failure is worth having too, but the failure is what to report.
    let finished = environment.finish();
    status.and_then(|status| finished.map(|()| status))
}

#[cfg(not(feature = "tensorrt"))]
fn no_tensorrt() -> anyhow::Error {
    anyhow::anyhow!("this trtforge has no TensorRT; compile it with `--features tensorrt`")
}

#[cfg(not(gpu))]
fn no_gpu() -> anyhow::Error {
    anyhow::anyhow!("this trtforge cannot use a GPU; compile it with `--features cuda,tensorrt`")
}

fn status_of(error: &anyhow::Error) -> Status {
    #[cfg(feature = "tensorrt")]
    if let Some(trtforge_tensorrt::Error::Cancelled) = error.downcast_ref() {
        return Status::Interrupted;
    }
    match (error.downcast_ref(), error.downcast_ref()) {
        (Some(crate::Error::Refused(_)), _) | (_, Some(trtforge_fallback::Error::Stranded(_))) => {
            Status::Refused
        }
        _ => Status::Failed,
    }
}
