//! The course of a benchmark.

use anyhow::{Context, Result};
use bytes::Bytes;
use clap::ValueEnum;
use trtforge_tensorrt::Library;

use super::Args;
use super::results::Results;
use crate::cli::engine::{Built, Job, Purpose, Times};
use crate::cli::program::Program;
use crate::cli::terminal::{note, say, say_lines};
use crate::cli::{Environment, Status};
use crate::{Profile, Unbounded};

pub fn run(args: &Args, environment: &Environment) -> Result<Status> {
    environment.protect(args.baseline.iter().chain([&args.model.path]).cloned());
    let baseline = args.baseline.as_deref().map(Results::read).transpose()?;
    environment.default_costs(&["cpu", "wall"]);
    let mut results = Results::new(&args.model.path);

    #[cfg(gpu)]
    let gpu = super::latency::Gpu::open(&args.latency);
    #[cfg(not(gpu))]
    let gpu: Result<std::convert::Infallible> = Err(crate::cli::no_gpu());
    let purpose = match gpu {
        #[cfg(gpu)]
        Ok(_) => Purpose::Running,
        Err(_) => Purpose::Shipping,
    };
    let (subject, is_saved) = match saved(args)? {
        Some(subject) => (subject, true),
        None => (time_builds(args, purpose, environment, &mut results)?, false),
    };
    let gpu =
        if is_saved { Ok(gpu.context("a saved engine can only be timed on a GPU")?) } else { gpu };
    results.engine_bytes = match &subject {
        Subject::Engine(plan) => plan.len() as u64,
        Subject::Split(program) => program.engines.iter().map(|engine| engine.len() as u64).sum(),
    };
    results.setup.insert("tensorrt".into(), Library::load()?.version.to_string());
    match gpu {
        #[cfg(gpu)]
        Ok(gpu) => match &subject {
            Subject::Engine(plan) => gpu.time(plan, &args.model, environment, &mut results)?,
            Subject::Split(program) => gpu.time_split(program, environment, &mut results)?,
        },
        Err(reason) => note(format_args!("note: latency is not measured: {reason}")),
    }
    for (stage, mut costs) in environment.take_costs() {
        let repeats = results
            .timings
            .get(if stage == "run" { "latency" } else { stage })
            .map_or(1, |summary| summary.count);
        costs.values_mut().for_each(|cost| *cost /= repeats as f64);
        results.costs.insert(stage.into(), costs);
    }

    say_lines(&results)?;
    if let Some(path) = &args.json {
        environment
            .create_output(path)?
            .finish((serde_json::to_string_pretty(&results)? + "\n").as_bytes())?;
    }
    let Some(baseline) = baseline else { return Ok(Status::Done) };
    results
        .differences_from(&baseline)
        .iter()
        .for_each(|difference| note(format_args!("note: {difference}")));
    let comparisons = results.compare(&baseline, f64::from(args.threshold) / 100.0)?;
    comparisons.iter().try_for_each(say)?;
    Ok(if comparisons.iter().any(|comparison| comparison.is_regression()) {
        Status::Differs
    } else {
        Status::Done
    })
}

enum Subject {
    Engine(Bytes),
    Split(Box<Program>),
}

fn saved(args: &Args) -> Result<Option<Subject>> {
    if let Some(plan) = trtforge_formats::read_plan(&args.model.path)? {
        return Ok(Some(Subject::Engine(plan)));
    }
    // A model that cannot be read is reported when it is built.
    let Some(model) = crate::read_model(&args.model.path).ok().filter(trtforge_fallback::is_saved)
    else {
        return Ok(None);
    };
    let profile = args.model.profile(&model, Unbounded::Refuse)?;
    Ok(Some(Subject::Split(Program::saved(model, profile, &args.model.path)?.into())))
}

fn build_once(
    args: &Args,
    purpose: Purpose,
    environment: &Environment,
) -> Result<(Subject, Profile, Times)> {
    if !args.model.fallback {
        let mut plan = Vec::new();
        let (compiled, times) = Job::start(&args.model, purpose, environment)?.build(&mut plan)?;
        return Ok((Subject::Engine(plan.into()), compiled.profile, times));
    }
    let model = args.model.read(environment)?;
    let profile = args.model.profile(&model, Unbounded::Refuse)?;
    let Built { plan, engines, times } = Built::new(
        &model,
        &profile,
        args.model.request(&model)?,
        &args.model,
        purpose,
        environment,
    )?;
    Ok((Subject::Split(Program::split(plan, engines).into()), profile, times))
}

/// Gives what was built last.
fn time_builds(
    args: &Args,
    purpose: Purpose,
    environment: &Environment,
    results: &mut Results,
) -> Result<Subject> {
    let (mut last, mut converts, mut builds) = (None, Vec::new(), Vec::new());
    for _ in 0..args.rounds.get() {
        drop(last.take());
        let (subject, profile, times) = build_once(args, purpose, environment)?;
        last = Some(subject);
        converts.push(times.convert);
        builds.push(times.build);
        let shapes: Vec<String> = profile
            .inputs
            .iter()
            .map(|input| format!("{}={}", input.name, input.range()))
            .collect();
        results.setup.insert("shapes".into(), shapes.join(" "));
    }
    results.setup.extend(
        args.model
            .precision
            .level
            .to_possible_value()
            .map(|value| ("precision".into(), value.get_name().into())),
    );
    results.add_timing("convert", &converts);
    results.add_timing("build", &builds);
    if let Some(Subject::Split(program)) = &last {
        program.explain();
    }
    Ok(last.expect("there is at least one round"))
}
