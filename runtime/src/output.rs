//! Files that appear whole or not at all.

use std::fmt::Display;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;

use crate::{Error, Result};

/// A file that has no name until [`OutputFile::commit`], so that an error or a kill leaves
/// nothing behind, and leaves an earlier file as it was.
pub struct OutputFile {
    path: PathBuf,
    file: AtomicWriteFile,
}

pub(crate) fn write_error(path: &Path, problem: impl Display) -> Error {
    Error::Write { path: path.to_owned(), problem: problem.to_string() }
}

impl OutputFile {
    /// Fails if `path` is one of the `sources`, by any name.
    pub fn create(path: &Path, sources: &[PathBuf]) -> Result<Self> {
        if let Ok(existing) = path.metadata() {
            // Renaming over a device such as /dev/null would replace the device.
            if !existing.is_file() {
                return Err(write_error(path, "it is not a regular file"));
            }
            let is_same = |source: &PathBuf| {
                source
                    .metadata()
                    .is_ok_and(|own| (own.dev(), own.ino()) == (existing.dev(), existing.ino()))
            };
            if sources.iter().any(is_same) {
                return Err(write_error(path, "it is one of the files that are being read"));
            }
        }
        // A link keeps pointing at the new file.
        let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        Ok(Self {
            file: AtomicWriteFile::open(target).map_err(|error| write_error(path, error))?,
            path: path.to_owned(),
        })
    }

    /// Puts the file in its place, and gives its size.
    pub fn commit(self) -> Result<u64> {
        let size = self.file.metadata().map(|metadata| metadata.len());
        size.and_then(|size| self.file.commit().map(|()| size))
            .map_err(|error| write_error(&self.path, error))
    }

    /// Writes the whole contents, and commits.
    pub fn finish(mut self, contents: &[u8]) -> Result<()> {
        self.write_all(contents).map_err(|error| write_error(&self.path, error))?;
        self.commit().map(drop)
    }
}

impl Write for OutputFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_old_file_stays_until_the_commit() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("engine");
        fs::write(&path, "old").unwrap();
        OutputFile::create(&path, &[]).unwrap().write_all(b"abandoned").unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
        OutputFile::create(&path, &[]).unwrap().finish(b"new").unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"new");
    }

    #[test]
    fn a_source_is_not_replaced_under_any_name() {
        let folder = tempfile::tempdir().unwrap();
        let (model, link) = (folder.path().join("model"), folder.path().join("link"));
        fs::write(&model, "weights").unwrap();
        std::os::unix::fs::symlink(&model, &link).unwrap();
        for path in [&model, &link, folder.path()] {
            assert!(OutputFile::create(path, std::slice::from_ref(&model)).is_err(), "{path:?}");
        }
    }
}
