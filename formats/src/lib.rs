//! Reads and writes models and tensor files.

mod mapped;
mod npy;
pub mod onnx;

use std::path::{Path, PathBuf};

pub use npy::read_npy;

/// A file that cannot be used, and why.
#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", .path.display())]
pub struct ReadError {
    pub path: PathBuf,
    pub problem: String,
}

/// What is wrong with a file, before its path is attached.
type Parsed<T> = Result<T, String>;

/// Maps a file if it starts as a TensorRT plan does.
pub fn read_plan(path: &Path) -> Result<Option<bytes::Bytes>, ReadError> {
    in_file(path, || Ok(Some(mapped::map(path)?).filter(|file| is_plan(file))))
}

fn is_plan(file: &[u8]) -> bool {
    file.get(1..4) == Some(b"trt")
}

fn in_file<T>(path: &Path, read: impl FnOnce() -> Parsed<T>) -> Result<T, ReadError> {
    read().map_err(|problem| ReadError { path: path.to_owned(), problem })
}
