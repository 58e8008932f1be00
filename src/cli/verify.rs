//! `trtforge verify`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use trtforge_fallback::onnx_runtime::{Session, Use};
use trtforge_formats::onnx::export;
use trtforge_runtime::{Range, Shape, read_inputs, write_tensors};
use trtforge_tensor::ShapeText;
use trtforge_verify::{Repro, Tolerance, generate_inputs, locate};

use super::precision::Precision;
use super::program::{self, Device, Program, Setup};
use super::terminal::say;
use super::{Environment, Status, model};
use crate::{DType, Model, Profile, Tensor, Unbounded};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: model::Args,
    /// Where the converted model runs
    #[arg(long, value_enum, default_value = "cpu")]
    device: Device,
    /// A folder with NAME.npy or input_N.pb for each input [default: generated at the MIN and MAX shapes]
    #[arg(long, value_name = "DIR")]
    inputs: Option<PathBuf>,
    /// For the generated inputs
    #[arg(long, value_name = "N", default_value_t = 0, conflicts_with = "inputs")]
    seed: u64,
    /// The largest relative error [default: by the precision]
    #[arg(long, value_name = "ERROR")]
    tolerance: Option<f64>,
    /// On a mismatch, write the smallest model and inputs that show it into this new folder
    #[arg(long, value_name = "DIR")]
    repro: Option<PathBuf>,
    #[command(flatten)]
    runtime: program::Args,
}

pub fn run(args: &Args, environment: &Environment) -> Result<Status> {
    if let Some(folder) = &args.repro {
        let is_free =
            !folder.exists() || folder.read_dir().is_ok_and(|mut entries| entries.next().is_none());
        ensure!(is_free, "{} is in use; give --repro a new or empty folder", folder.display());
    }
    let setup = args.runtime.setup(&args.model, args.device, environment)?;
    let model = args.model.read(environment)?;
    ensure!(
        !trtforge_fallback::is_saved(&model),
        "{} holds engines; verify the model that it was built from",
        args.model.path.display()
    );
    let (profile, input_sets) = input_sets(args, &model)?;
    let program = Program::new(&model, profile.clone(), &setup)?;
    program.explain();
    // The file itself, so that a fault of our reader's shows too.
    let mut reference = Session::open(&args.model.path, Use::Reference)?;
    let rounds_products =
        args.model.precision.level == Precision::Tf32 && args.device == Device::Gpu;
    let mut tolerance = Tolerance::of(
        &model,
        args.model.precision.half_type().unwrap_or(if rounds_products {
            DType::Float16
        } else {
            DType::Float32
        }),
    );
    tolerance.limit = args.tolerance.unwrap_or(tolerance.limit);

    for inputs in input_sets {
        let shapes = profile
            .inputs
            .iter()
            .zip(&inputs)
            .map(|(input, tensor)| format!(" {}{}", input.name, ShapeText(tensor.shape())));
        say(format_args!("Inputs:{}", shapes.collect::<String>()))?;
        let (expected, mut agrees) = (reference.run(&inputs)?, true);
        let names = model.names(&model.graph.outputs);
        for ((name, actual), expected) in
            names.iter().zip(program.run(&inputs, &setup)?).zip(expected)
        {
            let difference = tolerance.compare(
                &actual,
                &expected.with_context(|| format!("output `{name}` is not a tensor of numbers"))?,
            );
            agrees &= difference.is_tolerated();
            say(format_args!(
                "  {:8}  {name}: {difference}",
                if difference.is_tolerated() { "ok" } else { "MISMATCH" }
            ))?;
        }
        if !agrees {
            // The mismatch is the result, even if its cause cannot be found.
            if let Err(error) = explain(&model, &profile, &inputs, tolerance, args, &setup) {
                super::terminal::note(format_args!("error: {error:#}"));
            }
            return Ok(Status::Differs);
        }
    }
    say("Every output agrees with ONNX Runtime's.").map(|()| Status::Done)
}

fn input_sets(args: &Args, model: &Model) -> Result<(Profile, Vec<Vec<Tensor>>)> {
    if let Some(folder) = &args.inputs {
        let inputs = read_inputs(folder, &model.names(&model.graph.inputs))?;
        return Ok((args.model.profile(model, Unbounded::From(&inputs))?, vec![inputs]));
    }
    let profile = args.model.profile(model, Unbounded::Refuse)?;
    let ends: [fn(Range<Shape>) -> Shape; 2] = [|range| range.min, |range| range.max];
    let count = 1 + usize::from(profile.inputs.iter().any(|input| input.is_dynamic()));
    let sets =
        ends[..count].iter().map(|&end| generate_inputs(model, &profile, end, args.seed)).collect();
    Ok((profile, sets))
}

fn explain(
    model: &Model,
    profile: &Profile,
    inputs: &[Tensor],
    tolerance: Tolerance,
    args: &Args,
    setup: &Setup,
) -> Result<()> {
    let mut run = |part: &Model, profile, inputs: &[Tensor]| {
        Program::of_part(part, profile, setup)?.run(inputs, setup)
    };
    let Some(found) = locate(model, profile, inputs, tolerance, &mut run)? else {
        return say(
            "Every node agrees once its result is an output, so the cause is how nodes are fused or read.",
        );
    };
    say(format_args!(
        "The first node that diverges is `{}` ({}), at `{}`: {}",
        found.node, found.kind, found.output, found.difference
    ))?;
    let nodes = found.repro.model.graph.nodes.len();
    match &args.repro {
        Some(folder) => {
            write_repro(folder, &found.repro)
                .with_context(|| format!("cannot write into {}", folder.display()))?;
            say(format_args!(
                "Wrote {}: a model of {nodes} of the nodes, its inputs, and the expected output.",
                folder.display()
            ))
        }
        None => {
            say(format_args!("A model of {nodes} of the nodes shows it; --repro DIR writes that."))
        }
    }
}

/// In the layout of ONNX's tests.
fn write_repro(folder: &Path, repro: &Repro) -> Result<()> {
    let (model, data) = (&repro.model, folder.join("test_data_set_0"));
    write_tensors(&data, "input", model.names(&model.graph.inputs).into_iter().zip(&repro.inputs))?;
    write_tensors(
        &data,
        "output",
        model.names(&model.graph.outputs).into_iter().zip([&repro.expected]),
    )?;
    export(model).map_err(anyhow::Error::msg)?.write_into(folder)?;
    Ok(())
}
