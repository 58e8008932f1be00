//! `trtforge verify`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use trtforge_fallback::in_onnx_operators;
use trtforge_fallback::onnx_runtime::{Session, Use};
use trtforge_formats::onnx::export;
use trtforge_graph::Format;
use trtforge_runtime::{TensorFormat, read_inputs, read_tensors, write_tensors};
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
    /// A folder with NAME.npy or input_N.pb for each input and, for a TensorFlow model,
    /// output_N.pb for each output [default: generated at the MIN and MAX shapes]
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

/// Where the right outputs come from.
enum Reference {
    Runtime(Session),
    Stored(Vec<Tensor>),
}

impl Reference {
    fn of(model: &Model, args: &Args) -> Result<Self> {
        if model.header.format == Format::Onnx {
            // The file itself, so that a fault of our reader's shows too.
            return Ok(Self::Runtime(Session::open(&args.model.path, Use::Reference)?));
        }
        const LACKING: &str = "there is no independent reference, so nothing is verified: ONNX Runtime does not read \
            TensorFlow models. Run the model in TensorFlow, and give --inputs a folder with its inputs and outputs";
        // Outputs cannot come from an archive of inputs.
        let outputs = read_tensors(
            args.inputs.as_ref().filter(|path| path.is_dir()).context(LACKING)?,
            "output",
            &model.names(&model.graph.outputs),
        );
        Ok(Self::Stored(outputs.context(LACKING)?))
    }

    fn outputs(&mut self, inputs: &[Tensor]) -> Result<Vec<Option<Tensor>>> {
        Ok(match self {
            Self::Runtime(session) => session.run(inputs)?,
            Self::Stored(outputs) => outputs.iter().cloned().map(Some).collect(),
        })
    }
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
    let mut reference = Reference::of(&model, args)?;
    let (profile, input_sets) = input_sets(args, &model)?;
    let program = Program::new(&model, profile.clone(), &setup)?;
    program.explain();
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
        let (expected, mut agrees) = (reference.outputs(&inputs)?, true);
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
    say(match reference {
        Reference::Runtime(_) => "Every output agrees with ONNX Runtime's.",
        Reference::Stored(_) => "Every output agrees with the stored one.",
    })?;
    Ok(Status::Done)
}

fn input_sets(args: &Args, model: &Model) -> Result<(Profile, Vec<Vec<Tensor>>)> {
    if let Some(folder) = &args.inputs {
        let inputs = read_inputs(folder, &model.names(&model.graph.inputs))?;
        return Ok((args.model.profile(model, Unbounded::From(&inputs))?, vec![inputs]));
    }
    let profile = args.model.profile(model, Unbounded::Refuse)?;
    let varies = profile.inputs.iter().any(|input| input.is_dynamic() || !input.values.is_empty());
    let ends = |part| {
        [false, true]
            .into_iter()
            .take(1 + usize::from(varies))
            .map(move |at_max| generate_inputs(model, part, at_max, args.seed))
    };
    let sets = profile.each().iter().flat_map(ends).collect();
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
    let (standard, all_agree) = match model.header.format {
        Format::Onnx => (
            model.clone(),
            "Every node agrees once its result is an output, so the cause is how nodes are fused or read.",
        ),
        Format::TensorFlow => (
            in_onnx_operators(model, profile, crate::converters()?)?,
            "Written in ONNX's operators, every node agrees with ONNX Runtime. So the stored outputs are not \
             of these inputs, or trtforge misreads a TensorFlow operator.",
        ),
    };
    let Some(found) = locate(&standard, profile, inputs, tolerance, &mut run)? else {
        return say(all_agree);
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
    for (prefix, ids, tensors) in [
        ("input", &model.graph.inputs, &repro.inputs[..]),
        ("output", &model.graph.outputs, std::slice::from_ref(&repro.expected)),
    ] {
        let named: Vec<_> = model.names(ids).into_iter().zip(tensors).collect();
        write_tensors(&data, prefix, &named, TensorFormat::Onnx, &[])?;
    }
    export(model).map_err(anyhow::Error::msg)?.write_into(folder)?;
    Ok(())
}
