//! From trtexec's options for building to an engine.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use trtforge_graph::ValueId;

use super::summary::inform;
use super::{Args, IoFormats, Verbosity, precision, shapes};
use crate::cli::terminal::note;
use crate::cli::{Environment, print};
use crate::reports::{PrecisionReport, units};
use crate::{Artifact, BuilderSettings, DType, Model, Settings, Target};

pub fn build(
    args: &Args,
    model: &Model,
    environment: &Environment,
    lists_kernels: bool,
) -> Result<Artifact> {
    let mut settings = settings(args, model)?;
    settings.builder.list_kernels = lists_kernels;
    let compiled = environment.compiler_for_engines(settings).compile(model)?;
    // The hint would name an option of `build`.
    let precision =
        PrecisionReport { may_gain_from_calibration: false, ..compiled.precision().clone() };
    print::note_conversion(&precision, None);
    let artifact =
        if args.skip_inference { compiled.build() } else { compiled.for_gpu(args.device).build() }?;
    args.save_engine.as_ref().map(|path| artifact.save(path)).transpose()?;
    inform(format_args!("Engine built in {:.3} sec.", artifact.report().build_s))?;
    inform(format_args!(
        "Created engine with size: {}",
        units::bytes(artifact.report().engine_bytes)
    ))?;
    Ok(artifact)
}

fn settings(args: &Args, model: &Model) -> Result<Settings> {
    let (options, tactics) =
        (&args.building, args.building.tactic_sources.clone().unwrap_or_default());
    if !tactics.retired.is_empty() {
        let names = tactics.retired.join(" or ");
        note(format_args!(
            "note: this TensorRT takes no kernels from {names}, so that part of --tacticSources has no effect"
        ));
    }
    let mut port_types = types("input", &options.input_formats, model, &model.graph.inputs)?;
    port_types.extend(types("output", &options.output_formats, model, &model.graph.outputs)?);
    Ok(Settings {
        shapes: shapes::to_build(args, model)?,
        port_types,
        weights: crate::WeightStorage::of(options.strip_weights, options.refit),
        target: Target { current_gpu: args.device, ..Target::default() },
        builder: BuilderSettings {
            list_kernels: false,
            tf32: !options.no_tf32,
            workspace_bytes: options.mem_pool_size.or(options.workspace),
            optimization_level: options.builder_optimization_level,
            keep_node_names: options.profiling_verbosity == Some(Verbosity::Detailed),
            hide_layer_names: options.profiling_verbosity == Some(Verbosity::None),
            excluded_tactics: tactics.excluded,
            timing_cache: options.timing_cache_file.clone(),
        },
        ..precision::settings(options, model)?
    })
}

/// One type for several tensors holds for those of its kind, so `fp16:chw` leaves token ids alone.
fn types(
    noun: &str,
    formats: &Option<IoFormats>,
    model: &Model,
    ids: &[ValueId],
) -> Result<BTreeMap<String, DType>> {
    let formats = formats.as_ref().map_or(&[None][..], |formats| &formats.0);
    let (given, needed) = (formats.len(), ids.len());
    ensure!(
        given == 1 || given == needed,
        "--{noun}IOFormats has {given} formats, and the model has {needed} {noun}s"
    );
    let is_of_kind = |id: ValueId, dtype: DType| {
        let declared = model[id].declared.as_ref().map_or(DType::Float32, |ty| ty.dtype);
        match dtype {
            DType::Int32 | DType::Int64 => matches!(declared, DType::Int32 | DType::Int64),
            DType::Bool => declared == dtype,
            _ => declared.is_float(),
        }
    };
    let pairs =
        ids.iter().zip(formats.iter().cycle()).filter_map(|(&id, &dtype)| Some((id, dtype?)));
    let (fitting, others): (Vec<_>, Vec<_>) =
        pairs.partition(|&(id, dtype)| given == needed || is_of_kind(id, dtype));
    // A type that suits no tensor is left for the compiler to refuse.
    let chosen = if fitting.is_empty() { others } else { fitting };
    Ok(chosen.into_iter().map(|(id, dtype)| (model[id].name.clone(), dtype)).collect())
}
