//! The files beside a model that hold its weights.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use bytes::Bytes;

use crate::{Parsed, mapped};

/// Maps each data file once, and keeps a model from naming files outside its folder: their
/// contents would end up in the engine.
pub(crate) struct FilesBeside {
    folder: PathBuf,
    /// Set if the model is a link into a Hugging Face cache, where its data files are links too.
    blobs: Option<PathBuf>,
    files: BTreeMap<PathBuf, Bytes>,
}

impl FilesBeside {
    pub fn of(model: &Path) -> Parsed<Self> {
        let locate = || -> std::io::Result<Self> {
            let folder = std::path::absolute(model)?.with_file_name("").canonicalize()?;
            let target = model.canonicalize()?;
            let blobs = target.parent().filter(|blobs| {
                blobs.ends_with("blobs") && folder.starts_with(blobs.with_file_name("snapshots"))
            });
            Ok(Self { blobs: blobs.map(Path::to_owned), folder, files: BTreeMap::new() })
        };
        locate().map_err(|error| error.to_string())
    }

    pub fn into_paths(self) -> impl Iterator<Item = PathBuf> {
        self.files.into_keys()
    }

    pub fn file(&mut self, location: &Path) -> Parsed<&Bytes> {
        let path = self.folder.join(location);
        if !self.files.contains_key(&path) {
            let descends = location
                .components()
                .all(|c| matches!(c, Component::Normal(_) | Component::CurDir));
            let is_inside = |target: &Path| {
                target.starts_with(&self.folder) || target.parent() == self.blobs.as_deref()
            };
            let target = path.canonicalize().unwrap_or_else(|_| path.clone());
            if !descends || !is_inside(&target) {
                return Err(
                    "it lies outside the model's folder; put the file itself beside the model"
                        .into(),
                );
            }
            self.files.insert(path.clone(), mapped::map(&target)?);
        }
        Ok(&self.files[&path])
    }
}
