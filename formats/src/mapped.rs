use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;

use bytes::Bytes;

use crate::Parsed;

/// Maps a file. Slices of the result keep the map alive and copy nothing.
#[expect(unsafe_code)]
pub fn map(path: &Path) -> Parsed<Bytes> {
    let describe = |error: std::io::Error| match error.kind() {
        ErrorKind::NotFound => "the file does not exist".to_owned(),
        _ => error.to_string(),
    };
    // Checked before opening, which would wait for ever on a pipe.
    match fs::metadata(path).map_err(describe)? {
        metadata if metadata.is_dir() => return Err("this is a folder, not a file".into()),
        metadata if !metadata.is_file() => return Err("this is not a regular file".into()),
        _ => {}
    }
    let file = File::open(path).map_err(describe)?;
    // SAFETY: the map is read-only. As with every mapped file, another process must not change
    // the file while it is in use; trtforge itself replaces files by renaming.
    let bytes = Bytes::from_owner(unsafe { memmap2::Mmap::map(&file) }.map_err(describe)?);
    if bytes.starts_with(b"version https://git-lfs.") {
        return Err(
            "this is a Git LFS pointer, not the data; run `git lfs pull` to fetch it".into()
        );
    }
    Ok(bytes)
}
