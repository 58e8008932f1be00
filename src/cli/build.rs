//! `trtforge build`.

use std::path::PathBuf;

use anyhow::Result;

use super::{Environment, Status, model};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: model::Args,
    /// The engine file. An existing one is replaced only by a complete engine
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Write the build's times and sizes as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Reuse no earlier build (none is reused in any case)
    #[arg(long)]
    no_cache: bool,
}

#[cfg(feature = "tensorrt")]
pub fn run(args: &Args, environment: &Environment) -> Result<Status> {
    use super::engine::{Job, Purpose};
    use super::terminal::{note, say};

    let job = Job::start(&args.model, Purpose::Shipping, environment)?;
    let mut engine = environment.create_output(&args.output)?;
    let report = args.report.as_ref().map(|path| environment.create_output(path)).transpose()?;
    for (name, own, widened) in job.compiled.widened_ports() {
        note(format_args!(
            "note: TensorRT has no {own} inputs or outputs, so `{name}` is {widened} in the engine"
        ));
    }

    let (version, layers) = (job.version(), job.compiled.network.layers.len());
    let (_, times) = job.build(&mut engine)?;
    let bytes = engine.commit()?;
    let (convert_s, build_s) = (times.convert.as_secs_f64(), times.build.as_secs_f64());
    if let Some(report) = report {
        let figures = serde_json::json!({
            "convert_s": convert_s, "build_s": build_s, "layers": layers, "engine_bytes": bytes, "tensorrt": version.to_string(),
        });
        report.finish(format!("{figures:#}\n").as_bytes())?;
    }
    say(format_args!(
        "Wrote {} ({}): {layers} layers, converted in {convert_s:.2} s, built by {version} in {build_s:.2} s.",
        args.output.display(),
        super::units::bytes(bytes),
    ))?;
    Ok(Status::Done)
}

#[cfg(not(feature = "tensorrt"))]
pub fn run(_: &Args, _: &Environment) -> Result<Status> {
    Err(super::no_tensorrt())
}
