//! Compiles a model into a layer network, and runs the result.

mod cache;
mod compile;
mod costs;
mod files;
mod output;
mod profile;
mod sample;
mod shapes;

use std::path::PathBuf;

pub use cache::{CacheKey, EngineCache, Recorder};
pub use compile::{Compiled, Output, Refused, compile};
pub use costs::{StaticCost, static_costs};
pub use files::{TensorFormat, override_defaults, read_inputs, read_tensors, write_tensors};
pub use output::OutputFile;
pub use profile::{Input, Length, Profile, Unbounded};
pub use sample::sample_tensor;
pub use shapes::{Named, Range, Shape, ShapeOptions, shell_word};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Read(#[from] trtforge_formats::ReadError),
    /// The options or the tensors do not fit the model's inputs.
    #[error("{0}")]
    Inputs(String),
    #[error("the model is invalid: {0}")]
    InvalidModel(String),
    #[error(transparent)]
    Fault(#[from] trtforge_registry::Fault),
    #[error(transparent)]
    Refused(#[from] Refused),
    #[error("the network fails at {0}")]
    Evaluation(trtforge_eval::Failure),
    #[error("cannot write {}: {problem}", .path.display())]
    Write { path: PathBuf, problem: String },
}

pub type Result<T> = std::result::Result<T, Error>;

/// Returns [`Error::Inputs`] with a formatted message.
macro_rules! misfit {
    ($($message:tt)+) => { return Err($crate::Error::Inputs(format!($($message)+))) };
}

pub(crate) use misfit;
