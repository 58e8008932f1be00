//! Safe TensorRT: from a layer network to an engine.
//!
//! An [`EngineBuilder`] takes a [`Network`](trtforge_layers::Network) and becomes a [`Definition`], which
//! builds. TensorRT accepts many bad calls in silence, so every layer is checked as it is added.

#![expect(unsafe_code)]

mod build;
mod builder;
mod callbacks;
mod codes;
mod definition;
mod encode;
mod engine_name;
#[cfg(feature = "cuda")]
mod execute;
mod listing;
#[cfg(feature = "oracle")]
mod oracle;

use std::sync::Arc;

pub use build::{BuildOptions, Progress, ShapeRange};
pub use builder::EngineBuilder;
pub use definition::Definition;
#[cfg(feature = "cuda")]
pub use execute::{
    Allocate, Context, ContextOptions, DeviceTensor, Engine, EngineMemory, EnginePort, LayerTime,
    Operand, Runner, Step, StepTimes, layer_profiler,
};
pub use listing::{BuildLog, ListedStep, ListedTensor, inspected_steps};
#[cfg(feature = "oracle")]
pub use oracle::read_network;
pub use trtforge_layers::Architecture;
pub use trtforge_trt_sys::{Library, LibraryError, Product, Version};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Library(#[from] LibraryError),
    #[error("{version} cannot build engines here: {reason}")]
    NoBuilder { version: Version, reason: String },
    #[error("TensorRT rejects `{name}`: {reason}")]
    Port { name: String, reason: String },
    #[error("TensorRT rejects the {layer} layer of node `{node}`: {reason}")]
    Layer { node: Arc<str>, layer: &'static str, reason: String },
    #[error("TensorRT's builder failed: {0}")]
    Build(String),
    #[error("TensorRT's builder ran out of memory: {0}")]
    OutOfMemory(String),
    #[error("TensorRT's builder needs a larger workspace: {0}")]
    Workspace(String),
    #[error("the timing cache is not one of this TensorRT and GPU; give a new file")]
    TimingCache,
    #[error("the build was cancelled")]
    Cancelled,
    #[error("cannot write the engine: {0}")]
    Write(std::io::Error),
    #[cfg(feature = "oracle")]
    #[error("cannot read TensorRT's network: {0}")]
    ReadBack(String),
    #[error("{version} cannot load the engine: {reason}")]
    Load { version: Version, reason: String },
    #[error("the engine cannot run: {0}")]
    Run(String),
    #[error("this call cannot be captured in a CUDA graph, since {0}")]
    Capture(String),
    #[cfg(feature = "cuda")]
    #[error(transparent)]
    Cuda(#[from] trtforge_cuda::Error),
}

#[cfg(feature = "cuda")]
impl From<trtforge_cuda::cudarc::driver::DriverError> for Error {
    fn from(error: trtforge_cuda::cudarc::driver::DriverError) -> Self {
        Error::Cuda(error.into())
    }
}

impl Error {
    /// The lack of memory or workspace that a report of TensorRT's tells of, if any. TensorRT gives
    /// both the code of an internal error, so only its words tell.
    pub fn shortage_in(report: &str) -> Option<Self> {
        const NO_MEMORY: [&str; 7] = [
            "outofmemory (",
            "out of memory",
            "std::bad_alloc",
            "cannot allocate memory",
            "memory allocation of",
            "could not be allocated",
            // What starting a thread fails with, for want of room for its stack.
            "resource temporarily unavailable",
        ];
        const NO_WORKSPACE: [&str; 3] =
            ["insufficient workspace", "increase the workspace", "increasing the workspace"];
        let lowercase = report.to_lowercase();
        let tells_of = |phrases: &[&str]| phrases.iter().any(|phrase| lowercase.contains(phrase));
        match () {
            _ if tells_of(&NO_MEMORY) => Some(Self::OutOfMemory(report.into())),
            _ if tells_of(&NO_WORKSPACE) => Some(Self::Workspace(report.into())),
            _ => None,
        }
    }
}

pub type Result<T> = std::result::Result<T, Error>;

/// Calls an entry of the shim's table, all of which are set.
macro_rules! call {
    ($api:expr, $function:ident($($argument:expr),* $(,)?)) => {
        ($api.$function.expect("the shim fills its table"))($($argument),*)
    };
}

pub(crate) use call;
