//! Safe TensorRT: from a layer network to an engine.
//!
//! A [`Session`] takes a [`Network`](trtforge_layers::Network) and becomes a [`Definition`], which
//! builds. TensorRT accepts many bad calls in silence, so every layer is checked as it is added.

#![expect(unsafe_code)]

mod callbacks;
mod codes;
mod decode;
mod definition;
mod encode;
#[cfg(feature = "cuda")]
mod execute;
#[cfg(feature = "oracle")]
mod oracle;
mod plan;
mod read_back;
mod session;

use std::sync::Arc;

pub use definition::Definition;
#[cfg(feature = "cuda")]
pub use execute::{Context, ContextOptions, Engine, EnginePort, LayerTime, Runner, layer_profiler};
pub use plan::{BuildOptions, Progress, ShapeRange, Target};
pub use session::Session;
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
    #[error("the build was cancelled")]
    Cancelled,
    #[error("cannot write the engine: {0}")]
    Write(std::io::Error),
    #[error("cannot read TensorRT's network: {0}")]
    ReadBack(String),
    #[error("{version} cannot load the engine: {reason}")]
    Load { version: Version, reason: String },
    #[error("the engine cannot run: {0}")]
    Run(String),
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

pub type Result<T> = std::result::Result<T, Error>;

/// Calls an entry of the shim's table, all of which are set.
macro_rules! call {
    ($api:expr, $function:ident($($argument:expr),* $(,)?)) => {
        ($api.$function.expect("the shim fills its table"))($($argument),*)
    };
}

pub(crate) use call;
