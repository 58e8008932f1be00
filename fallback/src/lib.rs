//! Splits a model into TensorRT segments and the rest, which runs on ONNX Runtime.

mod annotations;
mod blame;
mod execute;
mod expansion;
mod levels;
pub mod onnx_runtime;
mod place;
mod plan;
mod saved;
mod slice;
mod splitter;
mod stable_forms;
mod survey;

pub use annotations::without_types;
pub use blame::{bisect, named_in};
pub use execute::{Executor, segment_nodes, standing_for};
pub use expansion::in_onnx_operators;
pub use place::{Cause, Departure};
pub use plan::{NodeReport, Place, Plan, Request, Segment};
pub use saved::{Provider, SavedFiles, is_saved, saved_engines};

/// The operator that stands for a segment.
const SEGMENT_OPERATOR: &str = "com.microsoft::EPContext";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Compile(#[from] trtforge_runtime::Error),
    #[error(transparent)]
    Read(#[from] trtforge_formats::ReadError),
    #[error("{0}")]
    NoRuntime(String),
    /// TensorFlow nodes that neither side can run.
    #[error("{0}\nFallback does not help, since ONNX Runtime cannot run these either.")]
    Stranded(trtforge_runtime::Refused),
    #[error("ONNX Runtime fails: {0}")]
    Runtime(String),
    /// An option or a file does not fit.
    #[error("{0}")]
    Unfit(String),
}

pub type Result<T> = std::result::Result<T, Error>;
