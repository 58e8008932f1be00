//! `trtforge run`.

use std::path::PathBuf;

use anyhow::Result;
use trtforge_layers::TensorType;

use crate::cli::options::{DeviceArg, ModelArgs, SessionArgs};
use crate::cli::terminal::say;
use crate::cli::{Environment, Status, print};
use crate::{Direction, Opened, TensorFiles, TensorFormat};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub model: ModelArgs,
    /// Where to run
    #[arg(long, value_enum)]
    device: DeviceArg,
    /// A .npz or .npy file, or a folder with NAME.npy or input_N.pb for each input
    #[arg(long, value_name = "DIR|FILE")]
    inputs: PathBuf,
    /// A .npz file, or the folder that gets output_N.pb for each output
    #[arg(long, value_name = "DIR|FILE.npz")]
    outputs: PathBuf,
    /// Write NAME.npy into that folder instead
    #[arg(long)]
    npy: bool,
    #[command(flatten)]
    session: SessionArgs,
}

impl Args {
    /// A device or a pipe gets an archive, as it can take only one file.
    fn format(&self) -> TensorFormat {
        let (place, text) = (&self.outputs, self.outputs.to_string_lossy().to_lowercase());
        let is_stream = text.starts_with("/dev/std") || (place.exists() && !place.is_file());
        match !place.is_dir() && (text.ends_with(".npz") || is_stream) {
            true => TensorFormat::Npz,
            false if self.npy => TensorFormat::Npy,
            false => TensorFormat::Onnx,
        }
    }
}

pub fn run(args: &Args, environment: &Environment) -> Result<Status> {
    let format = args.format();
    environment.will_read([&args.inputs])?;
    match format {
        TensorFormat::Npz => environment.will_write([&args.outputs])?,
        _ => environment.will_write_into(&args.outputs)?,
    }
    let settings = args.session.settings(args.device, environment)?;
    settings.device.check()?;
    let files_for = |names: &[&str]| {
        let files = TensorFiles::new(&args.outputs, format, Direction::Output, names)?;
        environment
            .will_write(files.paths().iter().filter(|_| format != TensorFormat::Npz))
            .map(|()| files)
    };
    let compiler = environment.compiler_for(settings.device, args.model.settings()?);
    let (files, inputs, mut session) = match environment.open(&compiler, &args.model.path)? {
        Opened::Model(mut model) => {
            let files = files_for(&model.names(&model.graph.outputs))?;
            let inputs = compiler.read_inputs(&mut model, &args.inputs)?;
            let compiled = compiler.compile_for(&model, &inputs)?;
            print::note_conversion(compiled.precision(), compiled.partition().as_ref());
            (files, inputs, compiled.session(settings)?)
        }
        Opened::Artifact(artifact) => {
            let session = artifact.session(settings)?;
            (files_for(&session.output_names())?, session.read_inputs(&args.inputs)?, session)
        }
    };
    let outputs = session.run(&inputs)?;
    files.write(&outputs, &*environment.console)?;
    session.save_runtime_cache()?;
    for ((path, name), tensor) in files.paths().iter().zip(session.output_names()).zip(&outputs) {
        say(format_args!("{}  {name}: {}", path.display(), TensorType::of(tensor)))?;
    }
    Ok(Status::Done)
}
