//! Files that appear whole or not at all.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use atomic_write_file::unix::OpenOptionsExt as _;
use atomic_write_file::{AtomicWriteFile, OpenOptions};
use bytes::Bytes;
use nix::unistd::{AccessFlags, access};

use super::occupy_standard_descriptors;
use crate::reports::SavedFile;
use crate::{Error, Result};

/// As many as Linux follows.
const MOST_LINKS: usize = 40;
/// Few enough bytes to stay in the processor's cache.
const COMPARED_AT_ONCE: usize = 1 << 18;

/// What a path to write leads to.
pub(super) enum Destination {
    /// A regular file, or none yet. The path has no links in it.
    File(PathBuf),
    /// A device or a named pipe.
    Stream(PathBuf),
    /// One of this process's descriptors, as `/dev/stdout` is. Opening it anew would lose its position.
    Descriptor(RawFd),
}

impl Destination {
    /// Follows links, even one whose target does not exist yet.
    pub fn of(path: &Path) -> io::Result<Self> {
        let (mut path, descriptors) =
            (path.to_owned(), Path::new("/proc/self/fd").canonicalize().ok());
        for _ in 0..MOST_LINKS {
            let text = path.as_os_str().as_encoded_bytes();
            let is_folder = text.ends_with(b"/") || text.ends_with(b"/.") || path.is_dir();
            let Some(name) = path.file_name().filter(|_| !is_folder) else {
                return Err(io::Error::other("this names a folder, and a file is needed"));
            };
            let folder = std::path::absolute(&path)?.with_file_name("").canonicalize()?;
            let resolved = folder.join(name);
            if Some(&folder) == descriptors.as_ref() && resolved.exists() {
                return name
                    .to_string_lossy()
                    .parse()
                    .map(Self::Descriptor)
                    .map_err(io::Error::other);
            }
            match resolved.read_link() {
                Ok(target) => path = folder.join(target),
                Err(_) if resolved.exists() && !resolved.is_file() => {
                    return Ok(Self::Stream(resolved));
                }
                Err(_) => return Ok(Self::File(resolved)),
            }
        }
        Err(nix::Error::ELOOP.into())
    }

    /// Changes nothing, and does not wake the reader of a pipe.
    pub fn check_writable(&self) -> io::Result<()> {
        match self {
            Self::File(path) => {
                // A name that is too long fails only here.
                path.try_exists()?;
                AtomicWriteFile::open(path).map(drop)
            }
            Self::Stream(path) => Ok(access(path, AccessFlags::W_OK)?),
            Self::Descriptor(number) => duplicate(*number)?.write(&[]).map(drop),
        }
    }
}

#[expect(unsafe_code)]
fn duplicate(descriptor: RawFd) -> io::Result<File> {
    // SAFETY: the descriptor was just seen to be open, and is only duplicated.
    Ok(unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned()?.into())
}

/// A file that has no name until [`OutputFile::commit`], so that an error or a kill leaves nothing
/// behind, and leaves an earlier file as it was. A device or a pipe is written to directly.
pub struct OutputFile {
    path: PathBuf,
    sink: Sink,
}

enum Sink {
    /// With the path that it will have, without links.
    Atomic(AtomicWriteFile, PathBuf),
    Direct(File),
}

impl OutputFile {
    /// A link keeps pointing at the new file.
    pub fn create(path: &Path) -> Result<Self> {
        Self::create_with(path, &mut AtomicWriteFile::options())
    }

    /// A file that only its owner can read, whatever the umask and its folder allow.
    pub(crate) fn create_private(path: &Path) -> Result<Self> {
        Self::create_with(path, AtomicWriteFile::options().preserve_mode(false).mode(0o600))
    }

    fn create_with(path: &Path, options: &mut OpenOptions) -> Result<Self> {
        let mut open =
            || match occupy_standard_descriptors().and_then(|()| Destination::of(path))? {
                Destination::File(file) => Ok(Sink::Atomic(options.read(true).open(&file)?, file)),
                Destination::Stream(stream) => {
                    File::options().write(true).open(stream).map(Sink::Direct)
                }
                Destination::Descriptor(number) => duplicate(number).map(Sink::Direct),
            };
        Ok(Self { sink: open().map_err(|error| Error::write(path, error))?, path: path.to_owned() })
    }

    /// The file that will get the name, unless this is a device or a pipe.
    pub(crate) fn unnamed_file(&self) -> Option<&File> {
        if let Sink::Atomic(file, _) = &self.sink { Some(file.as_file()) } else { None }
    }

    /// Writes the next part of the contents.
    pub fn append(&mut self, part: &[u8]) -> Result<()> {
        let written = match &mut self.sink {
            Sink::Atomic(file, _) => file.write_all(part),
            Sink::Direct(file) => file.write_all(part),
        };
        written.map_err(|error| Error::write(&self.path, error))
    }

    /// Writes the files that this one needs beside it, each from its name and its parts. If the path is
    /// a link into another folder, they go there, and each gets a link too.
    pub(crate) fn write_beside(
        &self,
        files: impl IntoIterator<Item = (String, Vec<Bytes>)>,
    ) -> Result<Vec<SavedFile>> {
        let write = |(name, parts): (String, Vec<Bytes>)| {
            let Sink::Atomic(_, target) = &self.sink else {
                return Err(Error::write(
                    &self.path,
                    "the model needs files beside it, and this is no regular file",
                ));
            };
            let (path, beside_target) =
                (self.path.with_file_name(&name), target.with_file_name(name));
            Self::write(&beside_target, &parts)?;
            // The name follows from the contents, so a file that has it will do.
            if !path.exists() {
                symlink(&beside_target, &path).map_err(|error| Error::write(&path, error))?;
            }
            Ok(SavedFile { path, bytes: parts.iter().map(|part| part.len() as u64).sum() })
        };
        files.into_iter().map(write).collect()
    }

    /// Whether the path leads to a regular file with just these contents.
    pub(crate) fn already_holds(&self, contents: &[u8]) -> bool {
        let _span = tracing::debug_span!("compare output").entered();
        let compare = || -> io::Result<bool> {
            let (mut file, mut buffer) = (File::open(&self.path)?, vec![0; COMPARED_AT_ONCE]);
            let has_size = file.metadata()?.len() == contents.len() as u64;
            Ok(has_size
                && contents.chunks(buffer.len()).all(|part| {
                    file.read_exact(&mut buffer[..part.len()]).is_ok()
                        && buffer[..part.len()] == *part
                }))
        };
        self.unnamed_file().is_some() && compare().unwrap_or(false)
    }

    /// Puts the file in its place.
    pub fn commit(self) -> Result<()> {
        let Sink::Atomic(file, _) = self.sink else { return Ok(()) };
        file.commit().map_err(|error| Error::write(&self.path, error))
    }

    /// Writes a whole file.
    pub fn write(path: &Path, parts: &[impl AsRef<[u8]>]) -> Result<()> {
        Self::create(path)?.commit_with(parts)
    }

    pub(crate) fn commit_with(mut self, parts: &[impl AsRef<[u8]>]) -> Result<()> {
        parts.iter().try_for_each(|part| self.append(part.as_ref()))?;
        self.commit()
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
        OutputFile::create(&path).unwrap().append(b"abandoned").unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
        OutputFile::write(&path, &["n", "ew"]).unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"new");
    }
}
