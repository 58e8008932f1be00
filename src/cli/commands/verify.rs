//! `trtforge verify`.

use std::path::PathBuf;

use anyhow::Result;

use crate::cli::hints::shell_word;
use crate::cli::options::{DeviceArg, ModelArgs, SessionArgs};
use crate::cli::terminal::{note, say};
use crate::cli::{Environment, Status, print};
use crate::verify::{Finding, Mismatch, Repro, stored_outputs};
use crate::{Compiled, Opened, OutputFile, TestData, VerifySettings};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub model: ModelArgs,
    /// Where the converted model runs
    #[arg(long, value_enum, default_value = "cpu")]
    device: DeviceArg,
    /// The inputs as for `run`. For a TensorFlow model or one with plugin nodes, a folder that also has output_N.pb or NAME.npy
    /// for each output [default: generated at the ends of the shapes' ranges]
    #[arg(long, value_name = "DIR|FILE")]
    pub inputs: Option<PathBuf>,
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
    session: SessionArgs,
}

pub fn run(args: &Args, environment: &Environment) -> Result<Status> {
    environment.will_read(&args.inputs)?;
    if let Some(folder) = &args.repro {
        environment.will_fill(folder, Repro::check_folder)?;
    }
    let session = args.session.settings(args.device, environment)?;
    session.device.check()?;
    let compiler = environment.compiler_for(session.device, args.model.settings()?);
    let opened = environment.open(&compiler, &args.model.path)?;
    let stripped = match &opened {
        Opened::Artifact(artifact) => artifact.compiled()?.cloned(),
        _ => None,
    };
    let mut model = stripped
        .as_ref()
        .map_or_else(|| opened.into_model(), |origin| Ok(origin.model().clone()))?;
    let reader = stripped.as_ref().map_or(&compiler, Compiled::compiler);
    let inputs =
        args.inputs.as_ref().map(|place| reader.read_inputs(&mut model, place)).transpose()?;
    let outputs = stored_outputs(&model, args.inputs.as_deref())?;
    let compiled = match (stripped, &inputs) {
        (Some(origin), _) => origin,
        (None, Some(inputs)) => compiler.compile_for(&model, inputs)?,
        (None, None) => compiler.compile(&model)?,
    };
    let data = match (&inputs, &outputs) {
        (None, _) => TestData::Generated { seed: args.seed },
        (Some(inputs), None) => TestData::Inputs(inputs),
        (Some(inputs), Some(outputs)) => TestData::Stored(inputs, outputs),
    };
    print::note_conversion(compiled.precision(), compiled.partition().as_ref());
    let verdict = compiled.verify(data, VerifySettings { session, tolerance: args.tolerance })?;
    say(&verdict)?;
    let Some(mismatch) = &verdict.mismatch else { return Ok(Status::Done) };
    // The mismatch is the result, even if its repro cannot be written.
    offer_repro(mismatch, args).unwrap_or_else(|error| note(format_args!("error: {error:#}")));
    Ok(Status::Differs)
}

fn offer_repro(mismatch: &Mismatch, args: &Args) -> Result<()> {
    let Some(repro) = &mismatch.repro else {
        let was_sought = matches!(mismatch.finding, Finding::Diverges(_) | Finding::AgreesUnfused);
        return if was_sought {
            say("No model that trtforge can write shows it, so there is no repro.")
        } else {
            Ok(())
        };
    };
    let nodes = repro.node_count();
    let Some(folder) = &args.repro else {
        return say(format_args!(
            "A model of {nodes} of the nodes shows it; --repro DIR writes that."
        ));
    };
    let mut words = ModelArgs::words_for(repro.settings());
    words.extend(args.tolerance.iter().flat_map(|limit| ["--tolerance".into(), limit.to_string()]));
    words.extend(
        ["--device", "gpu"].map(String::from).into_iter().filter(|_| args.device == DeviceArg::Gpu),
    );
    let options = words.iter().map(|word| shell_word(word)).collect::<Vec<_>>().join(" ");
    repro.save(folder)?;
    if !options.is_empty() {
        OutputFile::write(&folder.join("options.txt"), &[&options, "\n"])?;
    }
    say(format_args!(
        "Wrote {}: a model of {nodes} of the nodes, its inputs, and the expected output. To see it again:",
        folder.display()
    ))?;
    let [model, inputs] = Repro::paths(folder).map(|path| shell_word(&path.to_string_lossy()));
    say(format!("  trtforge verify {model} --inputs {inputs} {options}").trim_end())
}
