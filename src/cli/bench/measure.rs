//! The course of a benchmark.

use anyhow::{Context, Result};
use clap::ValueEnum;
use trtforge_tensorrt::Library;

use super::Args;
use super::results::Results;
use crate::cli::engine::{Job, Purpose};
use crate::cli::terminal::{note, say};
use crate::cli::{Environment, Status};

pub fn run(args: &Args, environment: &Environment) -> Result<Status> {
    environment.protect(args.baseline.iter().chain([&args.model.path]).cloned());
    let baseline = args.baseline.as_deref().map(Results::read).transpose()?;
    environment.default_costs(&["cpu", "wall"]);
    let mut results = Results::new(&args.model.path);

    #[cfg(gpu)]
    let gpu = super::latency::Gpu::open(&args.latency);
    #[cfg(not(gpu))]
    let gpu: Result<std::convert::Infallible> = Err(crate::cli::no_gpu());
    let (plan, gpu) = match trtforge_formats::read_plan(&args.model.path)? {
        Some(saved) => {
            (Vec::from(saved), Ok(gpu.context("a saved engine can only be timed on a GPU")?))
        }
        #[cfg(gpu)]
        None if gpu.is_ok() => {
            (time_builds(args, Purpose::Running, environment, &mut results)?, gpu)
        }
        None => (time_builds(args, Purpose::Shipping, environment, &mut results)?, gpu),
    };
    results.engine_bytes = plan.len() as u64;
    results.setup.insert("tensorrt".into(), Library::load()?.version.to_string());
    match gpu {
        #[cfg(gpu)]
        Ok(gpu) => gpu.time(&plan, &args.model, environment, &mut results)?,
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

    say(&results)?;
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

/// Gives the last plan.
fn time_builds(
    args: &Args,
    purpose: Purpose,
    environment: &Environment,
    results: &mut Results,
) -> Result<Vec<u8>> {
    let (mut plan, mut converts, mut builds) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..args.rounds.get() {
        plan.clear();
        let (compiled, times) = Job::start(&args.model, purpose, environment)?.build(&mut plan)?;
        converts.push(times.convert);
        builds.push(times.build);
        let shapes: Vec<String> = compiled
            .profile
            .inputs
            .iter()
            .map(|input| format!("{}={}", input.name, input.range()))
            .collect();
        results.setup.insert("shapes".into(), shapes.join(" "));
    }
    results.setup.extend(
        args.model
            .precision
            .to_possible_value()
            .map(|value| ("precision".into(), value.get_name().into())),
    );
    results.add_timing("convert", &converts);
    results.add_timing("build", &builds);
    Ok(plan)
}
