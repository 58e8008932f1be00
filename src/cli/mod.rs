//! The `trtforge` command line.

mod checkpoints;
mod commands;
mod console;
mod environment;
mod hints;
mod interrupt;
mod kernel_table;
mod logging;
mod options;
mod print;
mod terminal;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use crate::Error;
pub use checkpoints::{Checkpoint, Checkpoints, Program};
use commands::{
    bench, build, check, doctor, exec, export, generate, inspect, ops, refit, run, triton, verify,
};
use environment::Environment;
use hints::Dialect;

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
    /// Give a refittable engine other weights, or a LoRA
    Refit(refit::Args),
    /// Write the converted model as ONNX, for any TensorRT's own parser to build
    Export(export::Args),
    /// Show an engine's inputs, outputs, memory and kernels, and what costs speed
    Inspect(inspect::Args),
    /// Run a model or an engine on tensors from files
    Run(run::Args),
    /// Generate text with a language model
    Generate(generate::Args),
    /// Compare a converted model's results with ONNX Runtime's, or with those that TensorFlow gave
    Verify(verify::Args),
    /// Time the conversion and the build and, with a GPU, the engine
    Bench(bench::Args),
    /// Build and time an engine, with the options of trtexec
    Exec(Box<exec::Args>),
    /// Add a model to a repository for Triton Inference Server
    Triton(triton::Args),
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
    WrongUsage = 2,
    Refused = 3,
    Differs = 4,
    /// As a shell reports a death by SIGINT.
    Interrupted = 130,
}

/// Runs the command line of the current process, with every registered converter and logger.
pub fn main() -> ExitCode {
    run(std::env::args_os().collect()).into()
}

/// [`main`] for a host such as Python. The first word is the program's name. Returns the exit status.
/// It takes over Ctrl-C, and ends the process itself after `--help` or a wrong option.
pub fn run(words: Vec<OsString>) -> u8 {
    run_with_checkpoints(words, None)
}

/// [`run`] for a host that can export checkpoints.
pub fn run_with_checkpoints(words: Vec<OsString>, host: Option<&dyn Checkpoints>) -> u8 {
    // Each output tries again, and reports a failure.
    _ = crate::files::occupy_standard_descriptors();
    let Some(words) = exec::screen(words, &Cli::command()) else {
        return Status::WrongUsage as u8;
    };
    let cli = Cli::parse_from(words);
    let dialect =
        if matches!(cli.command, Command::Exec(_)) { Dialect::Trtexec } else { Dialect::Trtforge };
    dispatch(cli, host).unwrap_or_else(|error| report(&error, dialect)) as u8
}

/// Prints an error, with the options that answer it.
fn report(error: &anyhow::Error, dialect: Dialect) -> Status {
    let of_library: Option<&Error> =
        error.chain().next().and_then(|outermost| outermost.downcast_ref());
    let mut lines = of_library
        .map_or_else(|| vec![format!("{error:#}")], |error| hints::explained(error, dialect));
    lines[0].insert_str(0, "error: ");
    lines.iter().for_each(terminal::note);
    match of_library {
        Some(Error::Refused(_) | Error::Stranded(_) | Error::NoEngine(_)) => Status::Refused,
        Some(Error::Cancelled) => Status::Interrupted,
        _ => Status::Failed,
    }
}

fn completions(shell: clap_complete::Shell) -> Result<Status> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "trtforge", &mut script);
    terminal::say_lines(String::from_utf8(script)?).map(|()| Status::Done)
}

fn dispatch(mut cli: Cli, host: Option<&dyn Checkpoints>) -> Result<Status> {
    // This comes first, since Python does not see the Ctrl-C that the environment takes.
    let exported =
        host.map(|host| checkpoints::export(&mut cli.command, host)).transpose()?.flatten();
    match &cli.command {
        Command::Bench(_) if cli.options.costs.is_empty() => {
            cli.options.costs = vec!["cpu".into(), "wall".into()]
        }
        Command::Exec(args) if args.verbose => {
            cli.options.logging.log_level = trtforge_logger::Severity::Verbose
        }
        _ => {}
    }
    let environment = Environment::start(cli.options)?;
    environment.will_read(exported.iter().flat_map(|exported| &exported.files))?;
    if matches!(cli.command, Command::Ops(_) | Command::Doctor | Command::Completions { .. }) {
        environment.check_trace()?;
    }
    let status = match &cli.command {
        Command::Check(args) => check::run(args, &environment),
        Command::Build(args) => build::run(args, &environment),
        Command::Refit(args) => refit::run(args, &environment),
        Command::Export(args) => export::run(args, &environment),
        Command::Inspect(args) => inspect::run(args, &environment),
        Command::Run(args) => run::run(args, &environment),
        Command::Generate(args) => generate::run(args, &environment),
        Command::Verify(args) => verify::run(args, &environment),
        Command::Bench(args) => bench::run(args, &environment),
        Command::Exec(args) => exec::run(args, &environment),
        Command::Triton(args) => triton::run(args, &environment),
        Command::Completions { shell } => completions(*shell),
        Command::Ops(args) => ops::run(args),
        Command::Doctor => doctor::run(&environment),
    };
    // The trace of a failure is worth having too, but the failure is what to report.
    let finished = environment.finish();
    status.and_then(|status| finished.map(|()| status))
}
