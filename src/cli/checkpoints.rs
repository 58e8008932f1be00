//! Checkpoints, which a host with PyTorch exports to a decoder's folder.

use std::fs;
use std::path::{Path, PathBuf};

use super::options::ModelArgs;
use crate::cache::{Cache, CacheKey};
use crate::{Error, Result, ScratchFolder};

/// What decides a checkpoint's export.
pub struct Checkpoint {
    /// Its files on this machine.
    pub files: Vec<PathBuf>,
    /// The versions of the packages that export it.
    pub exporter: String,
}

/// Lets the commands that take a model take a checkpoint's name or folder too.
pub trait Checkpoints {
    /// `None` if `place` is no checkpoint.
    fn find(&self, place: &Path) -> Result<Option<Checkpoint>>;

    /// Writes the ONNX model and the tokenizer's files into an empty folder.
    fn export(&self, place: &Path, folder: &Path) -> Result<()>;
}

pub struct Exported {
    pub checkpoint: Checkpoint,
    /// The export goes with it.
    _folder: ScratchFolder,
}

/// Puts the export of a checkpoint in its place. An export takes minutes, so the cache keeps it.
pub fn export(model: &mut ModelArgs, host: &dyn Checkpoints) -> anyhow::Result<Option<Exported>> {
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
    Ok(Some(Exported { checkpoint, _folder: scratch }))
}
