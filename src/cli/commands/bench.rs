//! `trtforge bench`.

use std::num::NonZero;
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Result;
use trtforge_profiler::Schedule;

use crate::cli::options::{DeviceArg, ModelArgs, SessionArgs};
use crate::cli::terminal::{note, say, say_lines};
use crate::cli::{Environment, Status, print};
use crate::{
    BenchResults, BenchSettings, Benchmark, Compiler, EngineChange, OutputFile, SessionSettings,
    TimingChange,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub model: ModelArgs,
    /// Write the results, with versions and hardware, as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Compare with an earlier --json file, and exit with 4 if anything is slower or the engine is worse
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// How much slower a median may be, beyond the measured noise
    #[arg(long, value_name = "PERCENT", default_value_t = 10)]
    threshold: u32,
    /// How much the engine's launches, traffic and memory may each grow
    #[arg(long, value_name = "PERCENT", default_value_t = 1)]
    engine_threshold: u32,
    /// How often to convert and build
    #[arg(long, value_name = "N", default_value = "3")]
    rounds: NonZero<usize>,
    /// How many inferences to time
    #[arg(long, value_name = "N", default_value = "200", help_heading = "On a GPU")]
    iterations: NonZero<usize>,
    /// How long to run first, while the GPU's clocks rise
    #[arg(long, value_name = "MILLISECONDS", default_value_t = 1000, help_heading = "On a GPU")]
    warm_up: u64,
    /// Launch each inference as one CUDA graph
    #[arg(long, help_heading = "On a GPU")]
    cuda_graph: bool,
    /// The inputs as for `run` [default: generated at the OPT shapes]
    #[arg(long, value_name = "DIR|FILE", help_heading = "On a GPU")]
    pub inputs: Option<PathBuf>,
    #[command(flatten, next_help_heading = "On a GPU")]
    session: SessionArgs,
}

pub fn run(args: &Args, environment: &Environment) -> Result<Status> {
    environment.will_read(args.baseline.iter().chain(&args.inputs))?;
    environment.will_write(&args.json)?;
    let session = args.session.settings(DeviceArg::Gpu, environment)?;
    let baseline = args.baseline.as_deref().map(BenchResults::read).transpose()?;
    // Only to learn the model's files, so its cost is not measured.
    environment.open(&Compiler::new(args.model.settings()?), &args.model.path)?;
    let schedule = Schedule {
        warm_up: Duration::from_millis(args.warm_up),
        ..Schedule::times(args.iterations.get())
    };
    let benchmark = Benchmark {
        rounds: args.rounds.get(),
        inputs: args.inputs.clone(),
        session: SessionSettings { cuda_graph: args.cuda_graph, time_layers: false, ..session },
        timing: BenchSettings { schedule },
        layers: true,
    };
    let results = environment
        .compiler_for_engines(args.model.settings()?)
        .bench(&args.model.path, &benchmark)?;
    print::note_conversion(&results.precision, results.partition.as_ref());
    say_lines(&results)?;
    environment.console.has_printed_costs.store(true, Ordering::Relaxed);
    if let Some(path) = &args.json {
        OutputFile::write(path, &[serde_json::to_string_pretty(&results)? + "\n"])?;
    }
    let Some(baseline) = baseline else { return Ok(Status::Done) };
    results
        .differences_from(&baseline)
        .iter()
        .for_each(|difference| note(format_args!("note: {difference}")));
    let changes = results.compare(&baseline, f64::from(args.threshold) / 100.0)?;
    changes.iter().try_for_each(say)?;
    let engines = results.compare_engines(&baseline, f64::from(args.engine_threshold) / 100.0);
    engines.iter().try_for_each(say)?;
    let is_worse = changes.iter().any(TimingChange::is_regression)
        || engines.iter().any(EngineChange::is_regression);
    Ok(if is_worse { Status::Differs } else { Status::Done })
}
