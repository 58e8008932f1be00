//! The files that a model was read from. Weights are memory-mapped, so they change if a file does.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// A file, and its state when it was read.
#[derive(Clone, Debug, PartialEq)]
pub struct SourceFile {
    pub path: PathBuf,
    /// Absolute, since the working directory may change.
    absolute: PathBuf,
    state: Option<FileState>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct FileState {
    inode: (u64, u64),
    size: u64,
    modified: (i64, i64),
    status_changed: (i64, i64),
    /// The link count, mode, owner and group. Changing one updates the status time too, but not the
    /// contents.
    links_and_access: (u64, u32, u32, u32),
}

impl FileState {
    fn of(file: &Metadata) -> Self {
        Self {
            inode: (file.dev(), file.ino()),
            size: file.size(),
            modified: (file.mtime(), file.mtime_nsec()),
            status_changed: (file.ctime(), file.ctime_nsec()),
            links_and_access: (file.nlink(), file.mode(), file.uid(), file.gid()),
        }
    }
}

impl SourceFile {
    /// Records the file's state. Call this before reading the file.
    pub fn at(path: &Path) -> Self {
        let absolute = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let state = absolute.metadata().ok().as_ref().map(FileState::of);
        Self { path: path.to_owned(), absolute, state }
    }

    /// The device and inode numbers.
    pub fn inode(&self) -> Option<(u64, u64)> {
        Some(self.state?.inode)
    }

    /// The path without links, as it was resolved when the file was read.
    pub fn absolute(&self) -> &Path {
        &self.absolute
    }

    /// Whether its path still leads to the file that was read.
    pub fn is_in_place(&self) -> bool {
        self.inode().is_some() && Self::at(&self.absolute).inode() == self.inode()
    }

    /// Whether reading it again gives the same contents.
    pub fn is_unchanged(&self) -> bool {
        self.is_in_place() && !self.was_overwritten()
    }

    /// Whether the file was written in place. A file that was removed, or replaced by renaming,
    /// stays mapped as it was.
    pub fn was_overwritten(&self) -> bool {
        let now = self.absolute.metadata().ok().as_ref().map(FileState::of);
        let Some((then, now)) = self.state.zip(now) else { return false };
        // `cp -p` restores the modification time, but cannot restore the status time.
        let was_touched = now.status_changed != then.status_changed
            && now.links_and_access == then.links_and_access;
        now.inode == then.inode
            && ((now.size, now.modified) != (then.size, then.modified) || was_touched)
    }
}
