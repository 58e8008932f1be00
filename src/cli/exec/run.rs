//! Turns trtexec's options into ours, and builds.

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use trtforge_graph::{DeclaredDim, DeclaredType, ValueInfo};
use trtforge_runtime::{Named, Range, Shape};

use super::{Args, ShapeList};
use crate::cli::engine::{Job, Purpose};
use crate::cli::precision::Precision;
use crate::cli::terminal::{note, say};
use crate::cli::{Environment, Status, model, units};
use crate::{Model, Profile, ShapeOptions, Unbounded};

/// With trtexec's prefix, since scripts count fields.
pub(super) fn inform(line: impl std::fmt::Display) -> Result<()> {
    say(format_args!("[{}] [I] {line}", jiff::Zoned::now().strftime("%m/%d/%Y-%H:%M:%S")))
}

pub fn run(args: &Args, environment: &Environment) -> Result<Status> {
    const NO_GPU: &str =
        "it cannot run an engine here; to build one only, give --onnx and --skipInference";
    // Loading an engine needs a GPU even if it is not run.
    let needs_gpu = !args.skip_inference || args.load_engine.is_some();
    let loaded = args.load_engine.as_ref().map(|path| {
        environment.protect([path.clone()]);
        trtforge_formats::read_plan(path)?
            .with_context(|| format!("{} is not a TensorRT engine", path.display()))
    });
    let loaded = loaded.transpose()?;
    #[cfg(gpu)]
    let gpu = needs_gpu.then(crate::cli::gpu::open).transpose().context(NO_GPU)?;
    #[cfg(not(gpu))]
    ensure!(!needs_gpu, crate::cli::no_gpu().context(NO_GPU));
    #[cfg_attr(not(gpu), expect(unused_variables))]
    let plan = loaded.map_or_else(|| build(args, environment), Ok)?;
    #[cfg(gpu)]
    if let Some(gpu) = gpu {
        super::inference::time(
            args,
            &trtforge_tensorrt::Engine::load(&plan, gpu, environment.logger.clone())?,
        )?;
    }
    say("&&&& PASSED trtforge exec").map(|()| Status::Done)
}

fn build(args: &Args, environment: &Environment) -> Result<Bytes> {
    let mut own = model::Args::of(args.onnx.clone().expect("it is required without an engine"));
    own.precision.level = match (args.fp16, args.bf16) {
        (true, _) => Precision::Fp16,
        (_, true) => Precision::Bf16,
        _ => Precision::Fp32,
    };
    own.precision.adds_tf32 = !args.no_tf32;
    own.builder.workspace_bytes = args.mem_pool_size.or(args.workspace);
    own.builder.optimization_level = args.builder_optimization_level;
    let model = own.read(environment)?;
    let profile =
        Profile::resolve_several(&model, &shape_options(args, &model)?, Unbounded::Refuse)?;
    let compiled = own.compile(&model, profile, environment)?;
    let output =
        args.save_engine.as_ref().map(|path| environment.create_output(path)).transpose()?;
    let (purpose, mut plan) =
        (if args.skip_inference { Purpose::Shipping } else { Purpose::Running }, Vec::new());
    let (_, times) = Job::of(compiled, &own, purpose, environment)?.build(&mut plan)?;
    output.map(|output| output.finish(&plan)).transpose()?;
    inform(format_args!("Engine built in {:.3} sec.", times.build.as_secs_f64()))?;
    inform(format_args!("Created engine with size: {}", units::bytes(plan.len() as u64)))?;
    Ok(plan.into())
}

/// One for each optimization profile.
fn shape_options(args: &Args, model: &Model) -> Result<Vec<ShapeOptions>> {
    let count = args.profile.len().max(1);
    let lists = [&args.min_shapes, &args.opt_shapes, &args.max_shapes];
    ensure!(
        args.profile.iter().copied().eq(0..args.profile.len()),
        "number the profiles from 0, in order"
    );
    ensure!(
        lists.iter().all(|given| given.is_empty() || given.len() == count),
        "give each of --minShapes, --optShapes and --maxShapes once for each --profile"
    );
    let names = model.names(&model.graph.inputs);
    lists
        .into_iter()
        .flatten()
        .chain(&args.shapes)
        .try_for_each(|list| list.check_names(&names))?;
    let of_profile = |number: usize| {
        let mut options = ShapeOptions::default();
        for input in model.graph.inputs.iter().map(|&id| &model[id]) {
            let get = |list: Option<&ShapeList>| list?.get(&input.name).cloned();
            let range = match lists.map(|given| get(given.get(number))) {
                [Some(min), Some(opt), Some(max)] => Some(Range { min, opt, max }),
                [None, opt, None] => opt
                    .or_else(|| get(args.shapes.as_ref()))
                    .or_else(|| ones(input))
                    .map(Range::exactly),
                _ => bail!(
                    "input `{}` needs --optShapes alone, or with both --minShapes and --maxShapes",
                    input.name
                ),
            };
            range.map(|range| add(&mut options, input, range)).transpose()?;
        }
        Ok(options)
    };
    (0..count).map(of_profile).collect()
}

/// What trtexec makes of a dynamic input that is given no shape.
fn ones(input: &ValueInfo) -> Option<Shape<i64>> {
    let dims = input.declared.as_ref()?.shape.as_ref().filter(|dims| fixed(dims).is_none())?;
    let shape = Shape(dims.iter().map(|dim| dim.fixed().unwrap_or(1) as i64).collect());
    note(format_args!(
        "warning: input `{}` is dynamic and is given no shape, so it is fixed at {shape}",
        input.name
    ));
    Some(shape)
}

fn fixed(dims: &[DeclaredDim]) -> Option<Vec<i64>> {
    dims.iter().map(|dim| Some(dim.fixed()? as i64)).collect()
}

/// Numbers for a vector or scalar of integers are its values, unless they repeat its fixed shape.
fn add(options: &mut ShapeOptions, input: &ValueInfo, value: Range<Shape<i64>>) -> Result<()> {
    let name = input.name.clone();
    if let Some(DeclaredType { dtype, shape: Some(dims) }) = &input.declared
        && dtype.is_integer()
        && dims.len() <= 1
        && fixed(dims).is_some_and(|shape| value != Range::exactly(Shape(shape)))
    {
        options.values.push(Named { name, value });
        return Ok(());
    }
    let value = value
        .to_string()
        .parse()
        .map_err(|problem| anyhow::anyhow!("input `{name}`: {problem}"))?;
    options.shapes.push(Named { name, value });
    Ok(())
}
