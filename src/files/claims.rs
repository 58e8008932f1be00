//! Keeps outputs from replacing inputs, or each other.

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};
use trtforge_graph::SourceFile;

use super::output::Destination;
use crate::{Error, Result};

pub(crate) const IS_READ: &str = "it is one of the files that are being read";

/// What two paths have in common if they name one file.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Identity {
    Inode(u64, u64),
    /// Of a file that does not exist yet.
    Path(PathBuf),
}

impl Identity {
    fn of(path: &Path) -> Self {
        match path.metadata() {
            Ok(file) => Self::Inode(file.dev(), file.ino()),
            Err(_) => Self::Path(without_links(path)),
        }
    }
}

/// The absolute path, with links resolved as far as it exists.
fn without_links(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let resolved =
        |start: &Path| Some(start.canonicalize().ok()?.join(path.strip_prefix(start).ok()?));
    path.ancestors().find_map(resolved).unwrap_or_else(|| path.clone())
}

/// The files that some work reads and writes. Claim them all first, so that a mistake costs no time.
#[derive(Default)]
pub struct FileClaims {
    read: HashSet<Identity>,
    /// Each with its path as it was given, and whether it is appended to and not replaced.
    written: HashMap<Identity, (PathBuf, bool)>,
    future_folders: HashSet<PathBuf>,
    filled_folders: Vec<PathBuf>,
}

impl FileClaims {
    /// With these files as its inputs.
    pub fn reading(sources: &[SourceFile]) -> Self {
        let inodes = sources.iter().filter_map(SourceFile::inode);
        let read = inodes.map(|(device, inode)| Identity::Inode(device, inode)).collect();
        let mut claims = Self { read, ..Self::default() };
        // A newer file may have taken one's place.
        claims.protect(sources.iter().map(SourceFile::absolute));
        claims
    }

    /// Adds inputs, whatever has been claimed for writing so far.
    pub(crate) fn protect(&mut self, paths: impl IntoIterator<Item = impl AsRef<Path>>) {
        let files = paths.into_iter().filter(|path| path.as_ref().is_file());
        self.read.extend(files.map(|path| Identity::of(path.as_ref())));
    }

    /// Fails if an output is one of these files, by any path. All of them are claimed even then.
    pub fn read(&mut self, paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<()> {
        let files = paths.into_iter().filter(|path| path.as_ref().is_file());
        let identities: Vec<_> = files.map(|path| Identity::of(path.as_ref())).collect();
        self.read.extend(identities.iter().cloned());
        match identities.iter().find_map(|identity| self.written.get(identity)) {
            Some((output, _)) => Err(Error::write(output, IS_READ)),
            None => Ok(()),
        }
    }

    /// Whether this path names a file that is read.
    pub fn is_read(&self, path: &Path) -> bool {
        self.read.contains(&Identity::of(path))
    }

    /// Fails if the path cannot be written, or names a file that is read or another output.
    pub fn write(&mut self, path: &Path) -> Result<()> {
        if self.is_read(path) {
            return Err(Error::write(path, IS_READ));
        }
        let folder = without_links(path).with_file_name("");
        if let Some(filled) = self.filled_folders.iter().find(|filled| folder.starts_with(filled)) {
            return Err(Error::write(
                path,
                format!("the folder {} is another output", filled.display()),
            ));
        }
        let (identity, is_appended) = if self.future_folders.contains(&folder) {
            (Identity::of(path), false)
        } else {
            let destination =
                Destination::of(path).and_then(|found| found.check_writable().map(|()| found));
            match destination.map_err(|error| Error::write(path, error))? {
                Destination::File(file) => (Identity::of(&file), false),
                Destination::Stream(_) | Destination::Descriptor(_) => (Identity::of(path), true),
            }
        };
        self.claim(identity, path, is_appended)
    }

    /// Claims a folder that will be created if need be. Files in it can then be claimed.
    pub fn write_into(&mut self, folder: &Path) -> Result<()> {
        let resolved = without_links(folder);
        let missing: Vec<_> = resolved.ancestors().take_while(|start| !start.exists()).collect();
        let existing = resolved.ancestors().nth(missing.len()).expect("the root exists");
        if !existing.is_dir() {
            return Err(Error::write(folder, "this names a file, and a folder is needed"));
        }
        access(existing, AccessFlags::W_OK).map_err(|error| Error::write(folder, error.desc()))?;
        for future in missing {
            if self.future_folders.insert(future.to_owned()) {
                self.claim(Identity::of(future), folder, false)?;
            }
        }
        Ok(())
    }

    /// Claims a folder together with everything in it.
    pub fn fill(&mut self, folder: &Path) -> Result<()> {
        self.filled_folders.push(without_links(folder));
        self.write_into(folder)
    }

    fn claim(&mut self, identity: Identity, path: &Path, is_appended: bool) -> Result<()> {
        match self.written.insert(identity, (path.to_owned(), is_appended)) {
            Some((other, was_appended)) if !(is_appended && was_appended) => Err(Error::write(
                path,
                format!("another output, {}, is the same file", other.display()),
            )),
            _ => Ok(()),
        }
    }
}
