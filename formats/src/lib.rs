//! Reads and writes models and tensor files.

mod beside;
mod foreign;
mod limits;
mod mapped;
mod model;
mod npy;
pub mod onnx;
mod safetensors;
mod sample_places;
mod tensor_set;
pub mod tensorflow;

use std::path::{Path, PathBuf};

pub use mapped::{MappedFile, check_unchanged, file_behind, map_private_file, was_read};
pub use model::{Selection, parse_model, read_model, read_model_part};
pub use npy::{encode_npy, encode_npz, read_npz};
pub use safetensors::read_safetensors;
pub use sample_places::{SamplePlaces, sample_files};
pub use tensor_set::{Assigned, Direction, TensorSet, file_stem, tensor_files};

/// A file that cannot be used, and why.
#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", .path.display())]
pub struct ReadError {
    pub path: PathBuf,
    pub problem: String,
}

/// What is wrong with a file, before its path is attached.
type Parsed<T> = Result<T, String>;

/// Maps any file.
pub fn map_file(path: &Path) -> Result<bytes::Bytes, ReadError> {
    in_file(path, || mapped::map(path))
}

/// Maps a file if it starts as a TensorRT plan does.
pub fn read_plan(path: &Path) -> Result<Option<bytes::Bytes>, ReadError> {
    if path.is_dir() {
        return Ok(None);
    }
    Ok(Some(map_file(path)?).filter(|file| is_plan(file)))
}

/// Whether the contents start as a TensorRT plan does.
pub fn is_plan(file: &[u8]) -> bool {
    file.get(1..4) == Some(b"trt")
}

fn in_file<T>(path: &Path, read: impl FnOnce() -> Parsed<T>) -> Result<T, ReadError> {
    read().map_err(|problem| ReadError { path: path.to_owned(), problem })
}
