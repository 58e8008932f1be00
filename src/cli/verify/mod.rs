//! `trtforge verify`.

mod explain;

use std::path::PathBuf;

use anyhow::{Context, Error, Result, bail, ensure};
use trtforge_fallback::onnx_runtime::{Session, Use};
use trtforge_graph::Format;
use trtforge_runtime::{read_inputs, read_tensors};
use trtforge_tensor::ShapeText;
use trtforge_verify::{Blank, Case, Difference, Generated, Generator, Judge};

use super::precision::Precision;
use super::program::{self, Device, Program, Setup};
use super::terminal::{note, say};
use super::{Environment, Status, model, split};
use crate::{DType, Model, Profile, Tensor, Unbounded};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: model::Args,
    /// Where the converted model runs
    #[arg(long, value_enum, default_value = "cpu")]
    device: Device,
    /// A folder with NAME.npy or input_N.pb for each input and, for a TensorFlow model,
    /// output_N.pb for each output [default: generated at the ends of the shapes' ranges]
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
            // The file itself, so that a fault of our reader's shows too, unless it has other inputs.
            let file = Session::open(&args.model.path, Use::Reference)?;
            let has_defaults_overridden = file.input_count() != model.graph.inputs.len();
            return Ok(Self::Runtime(if has_defaults_overridden {
                Session::of(model, Use::Reference)?
            } else {
                file
            }));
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
    let model = args.model.read_for(args.inputs.as_deref(), environment)?;
    ensure!(
        !trtforge_fallback::is_saved(&model),
        "{} holds engines; verify the model that it was built from",
        args.model.path.display()
    );
    let mut reference = Reference::of(&model, args)?;
    let given = args
        .inputs
        .as_ref()
        .map(|place| read_inputs(place, &model.names(&model.graph.inputs)))
        .transpose()?;
    let profile =
        args.model.profile(&model, given.as_deref().map_or(Unbounded::Refuse, Unbounded::From))?;
    let program = Program::new(&model, profile.clone(), &setup)?;
    program.explain();
    let rounds_products =
        args.model.precision.level == Precision::Tf32 && args.device == Device::Gpu;
    let engine_type = args.model.precision.half_type().unwrap_or(if rounds_products {
        DType::Float16
    } else {
        DType::Float32
    });
    let run = &mut |part: &Model, profile: Profile, inputs: &[Tensor]| {
        Program::of_part(part, profile, &setup)?.run(inputs, &setup)
    };
    let mut comparer = Comparer {
        blanks: vec![Some(Blank::Empty); model.graph.outputs.len()],
        case: Case {
            model: model.clone(),
            profile: profile.clone(),
            inputs: Vec::new(),
            expected: Vec::new(),
        },
        judge: Judge { engine_type, limit: args.tolerance, run },
        program: &program,
        setup: &setup,
    };
    let agrees = match (given, &mut reference) {
        (None, Reference::Runtime(session)) => {
            comparer.on_generated_inputs(&model, &profile, session, args.seed)?
        }
        (inputs, reference) => {
            let inputs = inputs.expect("stored outputs come with inputs");
            let outputs = reference.outputs(&inputs)?;
            comparer.compare(inputs, outputs)?
        }
    };
    if !agrees {
        // The mismatch is the result, even if its cause cannot be found.
        if let Err(error) = explain::explain(&comparer.case, &mut comparer.judge, args) {
            note(format_args!("error: {error:#}"));
        }
        return Ok(Status::Differs);
    }
    comparer.require_evidence(args.inputs.is_some())?;
    say(match reference {
        Reference::Runtime(_) => "Every output agrees with ONNX Runtime's.",
        Reference::Stored(_) => "Every output agrees with the stored one.",
    })?;
    Ok(Status::Done)
}

struct Comparer<'c> {
    program: &'c Program,
    setup: &'c Setup<'c>,
    judge: Judge<'c, Error>,
    /// With the last inputs.
    case: Case,
    /// For each output, why no comparison has shown anything of it yet.
    blanks: Vec<Option<Blank>>,
}

impl Comparer<'_> {
    fn with_names<'s>(&self, shapes: impl Iterator<Item = &'s [usize]>) -> String {
        let named = self.case.profile.inputs.iter().zip(shapes);
        named.map(|(input, shape)| format!(" {}{}", input.name, ShapeText(shape))).collect()
    }

    /// Prints each output's difference. Returns true if all agree.
    fn compare(&mut self, inputs: Vec<Tensor>, outputs: Vec<Option<Tensor>>) -> Result<bool> {
        say(format_args!("Inputs:{}", self.with_names(inputs.iter().map(Tensor::shape))))?;
        let names = self.case.model.names(&self.case.model.graph.outputs);
        let expected = names.iter().zip(outputs).map(|(name, output)| {
            output.with_context(|| format!("output `{name}` is not a tensor of numbers"))
        });
        (self.case.inputs, self.case.expected) = (inputs, expected.collect::<Result<_>>()?);
        let actual = self.program.run(&self.case.inputs, self.setup)?;
        let differences = self.judge.compare(&self.case, &actual)?;
        for ((name, difference), blank) in names.iter().zip(&differences).zip(&mut self.blanks) {
            let (verdict, still_blank) = match difference {
                Difference::Nothing(Blank::Empty) => ("unproven", *blank),
                Difference::Nothing(why) => ("unproven", blank.and(Some(*why))),
                _ => (if difference.is_tolerated() { "ok" } else { "MISMATCH" }, None),
            };
            *blank = still_blank;
            say(format_args!("  {verdict:8}  {name}: {difference}"))?;
        }
        Ok(differences.iter().all(Difference::is_tolerated))
    }

    fn on_generated_inputs(
        &mut self,
        model: &Model,
        profile: &Profile,
        reference: &mut Session,
        seed: u64,
    ) -> Result<bool> {
        for part in profile.each() {
            let mut has_run = false;
            for generated in Generator::new(model, part, reference, seed) {
                match generated {
                    Generated::Accepted { inputs, outputs } => {
                        has_run = true;
                        if !self.compare(inputs, outputs)? {
                            return Ok(false);
                        }
                    }
                    Generated::Rejected { shapes, error } => {
                        let shapes = self.with_names(shapes.iter().map(Vec::as_slice));
                        say(format_args!("Skipped:{shapes}, since {error}"))?;
                    }
                }
            }
            ensure!(
                has_run,
                "nothing is verified, since ONNX Runtime rejects all generated inputs; give real ones with --inputs"
            );
        }
        Ok(true)
    }

    /// The user's own inputs may rightly leave some outputs empty, as a decoder's cache does.
    fn require_evidence(&self, are_inputs_given: bool) -> Result<()> {
        let allows_empty = are_inputs_given && self.blanks.contains(&None);
        let outputs =
            self.case.model.names(&self.case.model.graph.outputs).into_iter().zip(&self.blanks);
        let lacking = outputs
            .filter(|(_, blank)| blank.is_some_and(|own| own != Blank::Empty || !allows_empty));
        let names: Vec<_> = lacking.map(|(name, _)| name).collect();
        if !names.is_empty() {
            bail!(
                "the comparison proved nothing of {}, which had no finite value on either side; give --inputs that produce some",
                split::some_of(&names)
            );
        }
        Ok(())
    }
}
