//! `trtforge build`.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;

use crate::OutputFile;
use crate::cli::options::ModelArgs;
use crate::cli::terminal::say;
use crate::cli::{Environment, Status, print};
use crate::reports::BuildReport;
use crate::reports::units::bytes;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub model: ModelArgs,
    /// The engine or, with --fallback or a tokenizer, the ONNX model that holds it. An existing file is replaced only by a complete one
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Write the build's times, sizes and kernel totals as JSON. The engine is then as with --detailed
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Keep each kernel's nodes and types in the engine, for `inspect` and profilers. Other runtimes launch it more slowly
    #[arg(long, help_heading = "Builder")]
    detailed: bool,
}

pub fn run(args: &Args, environment: &Environment) -> Result<Status> {
    environment.will_write([&args.output].into_iter().chain(&args.report))?;
    let mut settings = args.model.settings()?;
    (settings.builder.list_kernels, settings.builder.keep_node_names) =
        (args.report.is_some(), args.detailed);
    let (compiler, start) = (environment.compiler_for_engines(settings), Instant::now());
    let model = environment.open(&compiler, &args.model.path)?.into_model()?;
    let (reading, compiled) = (start.elapsed(), compiler.compile(&model)?);
    drop(model);
    print::note_conversion(compiled.precision(), None);
    let mut report = compiled.build_to(&args.output)?;
    report.convert_s += reading.as_secs_f64();
    if let Some(path) = &args.report {
        OutputFile::write(path, &[serde_json::to_string_pretty(&report)? + "\n"])?;
    }

    print::what_was_saved(&report.retyped, report.partition.as_ref(), &report.files_beside)?;
    let BuildReport { layers, convert_s, build_s, .. } = report;
    let origin = if report.cached {
        "taken from the cache".into()
    } else {
        format!("built by {}", report.tensorrt)
    };
    say(format_args!(
        "Wrote {} ({}): {layers} layers, converted in {convert_s:.2} s, {origin} in {build_s:.2} s.",
        args.output.display(),
        bytes(report.engine_bytes),
    ))?;
    Ok(Status::Done)
}
