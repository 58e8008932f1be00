//! Checkpoints and `.pt2` programs, which a host with PyTorch exports to ONNX.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use super::options::ModelArgs;
use super::{Command, commands::*};
use crate::cache::{Cache, CacheKey};
use crate::{Error, Result, ScratchFolder, ShapeOptions};

/// What decides a checkpoint's export.
pub struct Checkpoint {
    /// Its files on this machine.
    pub files: Vec<PathBuf>,
    /// The versions of the packages that export it.
    pub exporter: String,
}

/// The export of a `.pt2` file.
#[derive(serde::Deserialize)]
pub struct Program {
    /// The ONNX file.
    pub model: PathBuf,
    /// Its ranges.
    pub shapes: Vec<ShapeOptions>,
    /// By the name of an output, the input that gets it in the next run.
    pub state: BTreeMap<String, String>,
    /// A folder with the program's example inputs, if they are within the ranges.
    pub inputs: Option<PathBuf>,
}

/// Lets the commands that take a model take a checkpoint's name or folder too, and a `.pt2` file.
pub trait Checkpoints {
    /// `None` if `place` is no checkpoint.
    fn find(&self, place: &Path) -> Result<Option<Checkpoint>>;

    /// Writes the ONNX model and the tokenizer's files into an empty folder.
    fn export(&self, place: &Path, folder: &Path) -> Result<()>;

    /// Exports a `.pt2` file into an empty folder. The program's own ranges hold where `shapes` has none.
    fn export_program(
        &self,
        file: &Path,
        shapes: &[ShapeOptions],
        folder: &Path,
    ) -> Result<Program>;
}

pub(super) struct Exported {
    /// What it was made from.
    pub files: Vec<PathBuf>,
    /// The export goes with it.
    _folder: ScratchFolder,
}

/// Puts an export in the place of the command's model, if that needs one.
pub(super) fn export(
    command: &mut Command,
    host: &dyn Checkpoints,
) -> anyhow::Result<Option<Exported>> {
    let (model, inputs, takes_checkpoints) = match command {
        Command::Bench(bench::Args { model, inputs, .. })
        | Command::Verify(verify::Args { model, inputs, .. }) => (model, Some(inputs), true),
        Command::Build(build::Args { model, .. })
        | Command::Generate(generate::Args { model, .. })
        | Command::Inspect(inspect::Args { model, .. }) => (model, None, true),
        Command::Check(check::Args { model, .. })
        | Command::Export(export::Args { model, .. })
        | Command::Run(run::Args { model, .. })
        | Command::Triton(triton::Args { model, .. }) => (model, None, false),
        _ => return Ok(None),
    };
    if model.path.extension().is_none_or(|end| !end.eq_ignore_ascii_case("pt2")) {
        return if takes_checkpoints { export_checkpoint(model, host) } else { Ok(None) };
    }
    let scratch = ScratchFolder::new(&std::env::temp_dir())?;
    let program = host.export_program(&model.path, &model.settings()?.shapes, &scratch.path())?;
    let file = std::mem::replace(&mut model.path, program.model);
    model.exported_shapes = Some(program.shapes);
    model.state.extend(program.state);
    if let Some(inputs @ None) = inputs {
        *inputs = program.inputs;
    }
    Ok(Some(Exported { files: vec![file], _folder: scratch }))
}

/// An export takes minutes, so the cache keeps it.
fn export_checkpoint(
    model: &mut ModelArgs,
    host: &dyn Checkpoints,
) -> anyhow::Result<Option<Exported>> {
    let settings = model.settings()?;
    let Some(checkpoint) = host.find(&model.path)? else { return Ok(None) };
    let scratch = ScratchFolder::new(&std::env::temp_dir())?;
    let states = checkpoint.files.iter().map(|file| {
        let state = fs::metadata(file).and_then(|state| Ok((state.len(), state.modified()?)));
        (fs::canonicalize(file).ok(), state.ok())
    });
    let key = CacheKey::of([], &("export", &checkpoint.exporter, Vec::from_iter(states)));
    let (cache, folder) = (Cache::of(&settings.cache), scratch.path());
    let restored = cache.map(|cache| cache.get_files(key, &folder)).transpose();
    if restored.map_err(|error| Error::write(&folder, error))? != Some(true) {
        host.export(&model.path, &folder)?;
        // Without a cache, the next command only takes longer.
        _ = cache.map(|cache| cache.put_files(key, &folder));
    }
    model.path = folder;
    Ok(Some(Exported { files: checkpoint.files, _folder: scratch }))
}
