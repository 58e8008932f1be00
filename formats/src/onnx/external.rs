//! Weights in files beside the model.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use bytes::Bytes;

use super::proto::Entry;
use crate::{Parsed, mapped};

/// Maps each data file once, and keeps a model from naming files outside its folder: their
/// contents would end up in the engine.
pub(super) struct ExternalData {
    folder: PathBuf,
    /// Set if the model is a link into a Hugging Face cache, where its data files are links too.
    blobs: Option<PathBuf>,
    files: BTreeMap<PathBuf, Bytes>,
}

impl ExternalData {
    pub fn beside(model: &Path) -> Parsed<Self> {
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

    /// `size` is the length to take if the entries give none.
    pub fn slice(&mut self, entries: &[Entry], size: usize) -> Parsed<Bytes> {
        let entry =
            |key: &str| entries.iter().find(|entry| entry.key == key).map(|entry| &entry.value);
        let number = |key: &str, default: usize| match entry(key) {
            Some(text) => {
                text.parse().map_err(|_| format!("the external data's {key} is `{text}`"))
            }
            None => Ok(default),
        };
        let location = entry("location").ok_or("its external data has no location")?;
        let (offset, length) = (number("offset", 0)?, number("length", size)?);
        let problem = |problem: String| format!("external data file `{location}`: {problem}");
        let file = self.file(Path::new(location)).map_err(problem)?;
        match offset.checked_add(length).filter(|&end| end <= file.len()) {
            Some(end) => Ok(file.slice(offset..end)),
            None => Err(problem(format!(
                "it is truncated: it has {} bytes, and the tensor is {length} bytes from offset {offset}",
                file.len()
            ))),
        }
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
