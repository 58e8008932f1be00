//! Builds, and writes an engine or a model with engines.

use std::io::Write;
use std::time::Instant;

use anyhow::{Context, Result};
use trtforge_fallback::Provider;
use trtforge_formats::onnx::LARGEST_FILE;
use trtforge_runtime::OutputFile;
use trtforge_tensorrt::{Library, Product};

use super::Args;
use crate::Unbounded;
use crate::cli::engine::{Built, Job, Purpose, Times};
use crate::cli::terminal::{note, say};
use crate::cli::{Environment, Status, split, units};

struct Written {
    output: OutputFile,
    report: Option<OutputFile>,
    layers: usize,
    times: Times,
}

pub fn run(args: &Args, environment: &Environment) -> Result<Status> {
    let write = if args.model.fallback { write_split_model } else { write_engine };
    let Written { output, report, layers, times } = write(args, environment)?;
    let (bytes, version) = (output.commit()?, Library::load()?.version);
    let (convert_s, build_s) = (times.convert.as_secs_f64(), times.build.as_secs_f64());
    let origin =
        if times.is_cached { "taken from the cache".into() } else { format!("built by {version}") };
    if let Some(report) = report {
        let figures = serde_json::json!({
            "convert_s": convert_s,
            "build_s": build_s,
            "layers": layers,
            "cached": times.is_cached,
            "engine_bytes": bytes,
            "tensorrt": version.to_string(),
        });
        report.finish(format!("{figures:#}\n").as_bytes())?;
    }
    say(format_args!(
        "Wrote {} ({}): {layers} layers, converted in {convert_s:.2} s, {origin} in {build_s:.2} s.",
        args.output.display(),
        units::bytes(bytes),
    ))?;
    Ok(Status::Done)
}

/// Before the build, so that a path that cannot be written costs no time.
fn create_files(
    args: &Args,
    environment: &Environment,
) -> Result<(OutputFile, Option<OutputFile>)> {
    let output = environment.create_output(&args.output)?;
    Ok((output, args.report.as_ref().map(|path| environment.create_output(path)).transpose()?))
}

fn write_engine(args: &Args, environment: &Environment) -> Result<Written> {
    let job = Job::start(&args.model, Purpose::Shipping, environment)?;
    let (mut output, report) = create_files(args, environment)?;
    for (name, own, widened) in
        job.compiled.widened_ports().into_iter().filter(|port| port.1 != crate::DType::Float32)
    {
        note(format_args!(
            "note: TensorRT has no {own} inputs or outputs, so `{name}` is {widened} in the engine"
        ));
    }
    let (compiled, times) = job.build(&mut output)?;
    Ok(Written { output, report, layers: compiled.network.layers.len(), times })
}

fn write_split_model(args: &Args, environment: &Environment) -> Result<Written> {
    let start = Instant::now();
    let model = args.model.read(environment)?;
    let (profile, reading) = (args.model.profile(&model, Unbounded::Refuse)?, start.elapsed());
    let (mut output, report) = create_files(args, environment)?;
    let Built { plan, engines, mut times } = Built::new(
        &model,
        &profile,
        args.model.request(&model)?,
        &args.model,
        Purpose::Shipping,
        environment,
    )?;
    times.convert += reading;
    say(split::summary(&plan))?;
    split::explanation(&plan).iter().try_for_each(say)?;
    // The user's runtime may have operators that this one lacks.
    if let Err(error) = plan.check_rest() {
        note(format_args!(
            "warning: the model will not load without custom operators or another runtime. {error}"
        ));
    }

    let version = Library::load()?.version;
    let provider =
        if version.product == Product::Rtx { Provider::Rtx } else { Provider::Enterprise };
    let name = args.output.file_name().unwrap_or_default().to_string_lossy();
    let files = plan.save(&engines, provider, &version.to_string(), &name, LARGEST_FILE)?;
    let cannot_write = |path: &std::path::Path| format!("cannot write {}", path.display());
    for (name, parts) in files.beside {
        let path = args.output.with_file_name(name);
        let mut file = environment.create_output(&path)?;
        parts
            .iter()
            .try_for_each(|part| file.write_all(part))
            .with_context(|| cannot_write(&path))?;
        say(format_args!(
            "Wrote {} ({}), which the model needs.",
            path.display(),
            units::bytes(file.commit()?)
        ))?;
    }
    output.write_all(&files.model).with_context(|| cannot_write(&args.output))?;
    let layers = plan.segments.iter().map(|segment| segment.compiled.network.layers.len()).sum();
    Ok(Written { output, report, layers, times })
}
