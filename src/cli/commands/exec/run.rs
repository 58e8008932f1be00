//! Builds or loads an engine, times it, and reports, in trtexec's order.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use trtforge_profiler::Schedule;

use super::summary::{averages, inform, summary};
use super::{Args, Building, Reporting, Verbosity, build, inputs, results};
use crate::cli::terminal::{note, say};
use crate::cli::{Environment, Status};
use crate::{
    Artifact, Device, Opened, Refit, Session, SessionSettings, Settings, StepSettings, Tensor,
    Weights,
};

pub fn run(args: &Args, environment: &Environment) -> Result<Status> {
    let (Args { building, timing, reporting, .. }, is_loaded) = (args, args.load_engine.is_some());
    claim_files(args, environment)?;
    let path = args.load_engine.as_ref().or(args.onnx.as_ref()).expect("one of them is required");
    let opened = environment.open(&environment.compiler(Settings::default()), path)?;
    ensure!(
        matches!(opened, Opened::Artifact(_)) || !is_loaded,
        "{} is not a TensorRT engine",
        path.display()
    );
    // Loading an engine needs a GPU even if it is not run.
    let gpu = Device::Gpu(args.device);
    let is_needed = !args.skip_inference || is_loaded;
    if is_needed {
        gpu.check().context(
            "it cannot run an engine here; to build one only, give --onnx and --skipInference",
        )?;
    }
    let device = (is_needed || (reporting.needs_layers() && gpu.check().is_ok())).then_some(gpu);
    if is_loaded && *building != Building::default() {
        note("note: the options for building have no effect with --loadEngine");
    }
    if args.skip_inference && reporting.needs_inference() {
        note("note: with --skipInference, there are no times, profile or outputs to report");
    }
    let artifact = match opened {
        Opened::Artifact(artifact) if is_loaded => match &args.refit_from_onnx {
            Some(model) => with_weights_of(artifact, model)?,
            None => artifact,
        },
        other => build::build(
            args,
            &other.into_model()?,
            environment,
            device.is_none() && reporting.needs_layers(),
        )?,
    };
    if let Some(device) = device {
        let mut session = artifact.session(SessionSettings {
            device,
            cuda_graph: timing.use_cuda_graph,
            runtime_cache: timing.runtime_cache_file.clone(),
            time_layers: false,
            detailed_markers: building.profiling_verbosity == Some(Verbosity::Detailed),
        })?;
        results::layer_information(reporting, |as_json| Ok(session.describe_engines(as_json)?))?;
        let inputs = inputs::for_session(args, &session)?;
        if !args.skip_inference {
            time(args, &mut session, &inputs)?;
        }
    } else {
        let describe = |as_json| {
            artifact
                .report()
                .engines
                .iter()
                .map(|engine| results::listed_layers(engine, as_json))
                .collect()
        };
        results::layer_information(reporting, describe)?;
    }
    say("&&&& PASSED trtforge exec").map(|()| Status::Done)
}

/// A stripped engine takes its own model's weights anyway, and need not be refittable for that.
fn with_weights_of(artifact: Artifact, model: &Path) -> Result<Artifact> {
    let own = artifact.compiled()?.and_then(|compiled| compiled.model().files.first());
    if own.is_some_and(|own| model.canonicalize().is_ok_and(|given| given == own.absolute())) {
        return Ok(artifact);
    }
    Ok(artifact.refit(&Refit { weights: Some(Weights::read(model)?), loras: Vec::new() })?)
}

impl Reporting {
    fn needs_layers(&self) -> bool {
        self.dump_layer_info || self.export_layer_info.is_some()
    }

    fn needs_inference(&self) -> bool {
        let files = [&self.export_times, &self.export_profile, &self.export_output];
        self.dump_profile || self.dump_output || files.iter().any(|file| file.is_some())
    }
}

fn claim_files(
    Args { save_engine, refit_from_onnx, building, timing, reporting, .. }: &Args,
    environment: &Environment,
) -> Result<()> {
    environment
        .will_read(building.calib.iter().flat_map(|place| trtforge_formats::sample_files(place)))?;
    environment
        .will_read(timing.load_inputs.iter().flat_map(|list| &list.0).map(|(_, file)| file))?;
    environment.will_read(refit_from_onnx)?;
    let outputs = [
        save_engine,
        &building.timing_cache_file,
        &timing.runtime_cache_file,
        &reporting.export_times,
        &reporting.export_profile,
        &reporting.export_layer_info,
        &reporting.export_output,
    ];
    Ok(environment.will_write(outputs.into_iter().flatten())?)
}

fn time(
    Args { timing, reporting, .. }: &Args,
    session: &mut Session,
    inputs: &[Tensor],
) -> Result<()> {
    let is_endless = timing.duration.is_infinite();
    let [warm_up, duration] =
        [timing.warm_up / 1e3, if is_endless { 1.0 } else { timing.duration }]
            .map(Duration::from_secs_f64);
    let settings = StepSettings {
        schedule: Schedule { warm_up, iterations: timing.iterations, duration },
        without_transfers: timing.no_data_transfers,
        sleeps: timing.no_spin_wait,
    };
    let is_one_engine = session.is_one_engine();
    if timing.no_data_transfers && !is_one_engine {
        note("note: --noDataTransfers has no effect, since a part of this model runs on the host");
    }
    if is_endless {
        note("note: with --duration=-1, inferences run until Ctrl-C, and nothing is reported");
        loop {
            session.time_steps(inputs, &settings)?;
        }
    }
    let runs = session.time_steps(inputs, &settings)?;
    session.save_runtime_cache()?;
    let details = reporting.avg_runs.map(|count| averages(&runs, count.get(), is_one_engine));
    details
        .into_iter()
        .flatten()
        .chain(summary(&runs, &reporting.percentile, is_one_engine))
        .try_for_each(inform)?;
    results::times(reporting, &runs, is_one_engine)?;
    if reporting.dump_output || reporting.export_output.is_some() {
        let outputs = session.run(inputs)?;
        results::outputs(reporting, &session.output_names(), &outputs)?;
    }
    if reporting.dump_profile || reporting.export_profile.is_some() {
        let passes = timing.iterations.max(1);
        results::profile(reporting, &session.time_layers(inputs, passes)?, passes)?;
    }
    Ok(())
}
