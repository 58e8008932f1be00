//! Mapped files, and what happens when another process changes one.

#![expect(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{c_int, c_void};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use bytes::Bytes;
use memmap2::Mmap;
use trtforge_graph::SourceFile;

use crate::{Parsed, ReadError};

/// The file behind a live map.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct MappedFile {
    path: PathBuf,
    inode: (u64, u64),
}

impl MappedFile {
    /// `None` if the file has been removed or replaced.
    pub fn reopen(&self) -> Option<File> {
        let is_same = |now: fs::Metadata| (now.dev(), now.ino()) == self.inode;
        let file =
            self.path.metadata().is_ok_and(is_same).then(|| File::open(&self.path).ok())??;
        file.metadata().is_ok_and(is_same).then_some(file)
    }
}

struct LiveMap {
    file: MappedFile,
    size: usize,
    was_truncated: bool,
}

/// By their first address. No mapped page is touched under this lock, so the handler of a fault on
/// such a page can take it.
fn live_maps() -> MutexGuard<'static, BTreeMap<usize, LiveMap>> {
    static MAPS: Mutex<BTreeMap<usize, LiveMap>> = Mutex::new(BTreeMap::new());
    MAPS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Each file that was ever mapped. Its size and time tell it from a later one with the same inode.
static READ: Mutex<BTreeSet<[u64; 5]>> = Mutex::new(BTreeSet::new());

fn fingerprint(file: &fs::Metadata) -> [u64; 5] {
    [file.dev(), file.ino(), file.size(), file.mtime() as u64, file.mtime_nsec() as u64]
}

/// Whether this process has read the file as a model, an engine, tensors or other data.
pub fn was_read(path: &Path) -> bool {
    let read = READ.lock().unwrap_or_else(PoisonError::into_inner);
    path.metadata().is_ok_and(|file| read.contains(&fingerprint(&file)))
}

struct RegisteredMap(Mmap);

impl AsRef<[u8]> for RegisteredMap {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for RegisteredMap {
    fn drop(&mut self) {
        live_maps().remove(&self.0.as_ptr().addr());
    }
}

/// Maps a file. Slices of the result keep the map alive and copy nothing.
pub(crate) fn map(path: &Path) -> Parsed<Bytes> {
    let describe = |error: io::Error| match error.kind() {
        ErrorKind::NotFound => "the file does not exist".to_owned(),
        _ => error.to_string(),
    };
    // Checked before opening, which would wait for ever on a pipe.
    match fs::metadata(path).map_err(describe)? {
        metadata if metadata.is_dir() => return Err("this is a folder, not a file".into()),
        metadata if !metadata.is_file() => return Err("this is not a regular file".into()),
        _ => {}
    }
    let bytes = map_watched(path).map_err(describe)?;
    if bytes.starts_with(b"version https://git-lfs.") {
        return Err(
            "this is a Git LFS pointer, not the data; run `git lfs pull` to fetch it".into()
        );
    }
    Ok(bytes)
}

fn map_watched(path: &Path) -> io::Result<Bytes> {
    let opened = File::open(path)?;
    let metadata = opened.metadata()?;
    let file =
        MappedFile { path: std::path::absolute(path)?, inode: (metadata.dev(), metadata.ino()) };
    READ.lock().unwrap_or_else(PoisonError::into_inner).insert(fingerprint(&metadata));
    PREVIOUS_HANDLER.get_or_init(install_handler);
    // SAFETY: the map is read-only. If another process changes the file, its bytes change or become
    // zeros, and `check_unchanged` makes the caller discard what was computed from them.
    let map = unsafe { Mmap::map(&opened) }?;
    live_maps()
        .insert(map.as_ptr().addr(), LiveMap { file, size: map.len(), was_truncated: false });
    Ok(Bytes::from_owner(RegisteredMap(map)))
}

/// Maps an open file that no other process writes to.
pub fn map_private_file(file: &File) -> io::Result<Bytes> {
    // SAFETY: the map is read-only, and the caller keeps the file from changing.
    Ok(Bytes::from_owner(unsafe { Mmap::map(file) }?))
}

/// The file that these bytes are mapped from, and their offset in it.
pub fn file_behind(bytes: &[u8]) -> Option<(MappedFile, usize)> {
    let (maps, address) = (live_maps(), bytes.as_ptr().addr());
    let (start, map) = maps.range(..=address).next_back()?;
    (address + bytes.len() <= start + map.size).then(|| (map.file.clone(), address - start))
}

/// Fails if one of the files was overwritten or truncated since it was read. Call it after the last
/// use of its bytes, and before keeping anything that was computed from them.
pub fn check_unchanged(files: &[SourceFile]) -> Result<(), ReadError> {
    let truncated: Vec<_> =
        live_maps().values().filter(|map| map.was_truncated).map(|map| map.file.inode).collect();
    // A file that was truncated and then removed has no state left to compare.
    let is_lost = |file: &SourceFile| {
        file.inode().is_some_and(|inode| truncated.contains(&inode)) && !file.is_in_place()
    };
    match files.iter().find(|file| file.was_overwritten() || is_lost(file)) {
        Some(file) => Err(ReadError {
            path: file.path.clone(),
            problem: "the file changed while it was in use; try again once it is complete".into(),
        }),
        None => Ok(()),
    }
}

static PREVIOUS_HANDLER: OnceLock<libc::sigaction> = OnceLock::new();

fn install_handler() -> libc::sigaction {
    // SAFETY: all zeros are a valid `sigaction`, and the handler has the signature of `SA_SIGINFO`.
    unsafe {
        let (mut action, mut previous): (libc::sigaction, _) = std::mem::zeroed();
        action.sa_sigaction = on_bus_error as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, &mut previous);
        previous
    }
}

/// Reading past the end of a truncated file raises SIGBUS. The rest of its map becomes zeros instead.
extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `info`. The pages that are replaced lie within a live map of ours.
    unsafe {
        let address = (*info).si_addr().addr();
        if let Some((start, map)) = live_maps().range_mut(..=address).next_back()
            && address < start + map.size
        {
            let page = address & !(libc::sysconf(libc::_SC_PAGESIZE) as usize - 1);
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
            let rest = start + map.size - page;
            map.was_truncated = true;
            if libc::mmap(page as _, rest, libc::PROT_READ, flags, -1, 0) != libc::MAP_FAILED {
                return;
            }
        }
        libc::sigaction(signal, PREVIOUS_HANDLER.wait(), std::ptr::null_mut());
        libc::raise(signal);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_truncated_file_reads_as_zeros_and_is_reported_even_once_removed() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("weights");
        fs::write(&path, [7; 100_000]).unwrap();
        let (files, bytes) = ([SourceFile::at(&path)], map(&path).unwrap());
        assert_eq!(file_behind(&bytes[500..600]).unwrap().1, 500);
        assert!(check_unchanged(&files).is_ok() && file_behind(&[7; 4]).is_none());
        File::create(&path).unwrap();
        assert_eq!(std::hint::black_box(&bytes)[50_000], 0);
        assert!(check_unchanged(&files).is_err());
        fs::remove_file(&path).unwrap();
        assert!(check_unchanged(&files).is_err());
    }

    #[test]
    fn a_file_that_is_replaced_by_renaming_stays_as_it_was() {
        let folder = tempfile::tempdir().unwrap();
        let [path, newer] = ["weights", "newer"].map(|name| folder.path().join(name));
        fs::write(&path, "old").unwrap();
        let (files, bytes) = ([SourceFile::at(&path)], map(&path).unwrap());
        fs::write(&newer, "new").unwrap();
        fs::rename(newer, &path).unwrap();
        assert!(check_unchanged(&files).is_ok() && bytes == "old");
        assert!(file_behind(&bytes).unwrap().0.reopen().is_none());
    }
}
