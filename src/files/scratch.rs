//! Folders for unfinished work, which may hold gigabytes of weights or samples.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::occupy_standard_descriptors;
use crate::{Error, Result};

const PREFIX: &str = ".trtforge-scratch-";
/// A file that the owner keeps locked. Some file systems cannot lock the folder itself.
const LOCK: &str = "lock";
const CONTENTS: &str = "contents";

/// A private folder that goes when this is dropped. If its process is killed, the next one that is
/// made in the same place removes it.
pub struct ScratchFolder {
    root: PathBuf,
    lock: Option<File>,
    /// A forked child must not take the folder from its parent.
    process: u32,
}

fn live_roots() -> MutexGuard<'static, Vec<PathBuf>> {
    static ROOTS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
    ROOTS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn open_lock(path: &Path) -> io::Result<File> {
    occupy_standard_descriptors()?;
    File::options().create(true).append(true).open(path)
}

fn remove_abandoned(parent: &Path) -> io::Result<()> {
    for entry in parent.read_dir()?.flatten() {
        let is_ours = entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes())
            && entry
                .metadata()
                .is_ok_and(|it| it.is_dir() && it.uid() == nix::unistd::geteuid().as_raw());
        let lock = is_ours.then(|| open_lock(&entry.path().join(LOCK)).ok()).flatten();
        if lock.as_ref().is_some_and(|lock| lock.try_lock().is_ok()) {
            // Another process may be removing it too.
            _ = fs::remove_dir_all(entry.path());
        }
    }
    Ok(())
}

impl ScratchFolder {
    /// Creates `parent` too, if need be.
    pub fn new(parent: &Path) -> Result<Self> {
        let create = || {
            fs::create_dir_all(parent)?;
            // A folder may be writable and not readable.
            _ = remove_abandoned(parent);
            loop {
                if let Some(folder) = Self::try_new(parent)? {
                    return io::Result::Ok(folder);
                }
            }
        };
        create().map_err(|error| Error::write(parent, error))
    }

    /// `None` if another process took the new folder for abandoned, before it was locked.
    fn try_new(parent: &Path) -> io::Result<Option<Self>> {
        let (mut roots, private) = (live_roots(), PermissionsExt::from_mode(0o700));
        let root =
            tempfile::Builder::new().prefix(PREFIX).permissions(private).tempdir_in(parent)?;
        let lock = match open_lock(&root.path().join(LOCK)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        // Where there are no locks, no folder counts as abandoned.
        if matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) || lock.metadata()?.nlink() == 0
        {
            return Ok(None);
        }
        fs::create_dir(root.path().join(CONTENTS))?;
        let root = roots.push_mut(root.keep()).clone();
        Ok(Some(Self { root, lock: Some(lock), process: std::process::id() }))
    }

    /// Whether a path lies in such a folder, and so will not last.
    pub(crate) fn holds(path: &Path) -> bool {
        path.iter().any(|name| name.as_encoded_bytes().starts_with(PREFIX.as_bytes()))
    }

    /// Where to put files.
    pub fn path(&self) -> PathBuf {
        self.root.join(CONTENTS)
    }

    /// Runs work that moves the contents to their place, which a signal must not stop half way.
    pub(crate) fn finish<T>(&self, work: impl FnOnce() -> T) -> T {
        let _roots = live_roots();
        work()
    }

    /// For a process that is about to die. No thread finishes or makes a folder after this.
    pub(crate) fn remove_all() {
        let roots = live_roots();
        roots.iter().for_each(|root| _ = fs::remove_dir_all(root));
        std::mem::forget(roots);
    }
}

impl Drop for ScratchFolder {
    fn drop(&mut self) {
        if self.process == std::process::id() {
            // A network file system keeps a file that is open, and with it the folder.
            self.lock = None;
            _ = fs::remove_dir_all(&self.root);
            live_roots().retain(|root| *root != self.root);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_folders_that_nobody_holds_are_removed() {
        let parent = tempfile::tempdir().unwrap();
        let [abandoned, other] =
            [&format!("{PREFIX}killed"), "other"].map(|name| parent.path().join(name));
        [&abandoned, &other]
            .iter()
            .for_each(|root| fs::create_dir_all(root.join(CONTENTS)).unwrap());
        let [first, second] = [(); 2].map(|()| ScratchFolder::new(parent.path()).unwrap());
        assert!(
            first.path().is_dir()
                && second.path().is_dir()
                && other.is_dir()
                && !abandoned.exists()
        );
        drop((first, second));
        assert_eq!(parent.path().read_dir().unwrap().count(), 1);
    }
}
