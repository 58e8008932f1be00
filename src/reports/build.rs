//! How a build went.

use std::path::PathBuf;

use serde::Serialize;
use trtforge_tensor::DType;

use super::{EngineReport, EngineTotals, PartitionReport};

/// How a build went.
#[derive(Clone, Debug, Default, Serialize)]
pub struct BuildReport {
    /// The seconds spent converting the model, and handing every layer to TensorRT.
    pub convert_s: f64,
    /// The seconds spent in TensorRT's builder, or on reading the cache.
    pub build_s: f64,
    /// Of all the engines' networks.
    pub layers: usize,
    /// Whether every engine came from the cache.
    pub cached: bool,
    /// The size of the saved file or, before saving, of all the engines.
    pub engine_bytes: u64,
    /// TensorRT's product and version.
    pub tensorrt: String,
    /// Whether the builder failed at first, so that the engines are of the plainest lowering.
    pub plain_lowering: bool,
    /// Set if [`list_kernels`](crate::BuilderSettings) is, and TensorRT's log could be read.
    pub totals: Option<EngineTotals>,
    /// Each engine's kernels, with that same setting.
    #[serde(skip)]
    pub engines: Vec<EngineReport>,
    /// The inputs and outputs of a plain engine whose type is not the model's.
    pub retyped: Vec<RetypedPort>,
    /// What runs where, if the settings allow fallback.
    #[serde(rename = "split", skip_serializing_if = "Option::is_none")]
    pub partition: Option<PartitionReport>,
    /// The files that a saved model needs beside it.
    pub files_beside: Vec<SavedFile>,
}

/// An input or output that has another type in the engine.
#[derive(Clone, Debug, Serialize)]
pub struct RetypedPort {
    /// The engine's name for it.
    pub name: String,
    /// Its type in the model.
    pub in_model: DType,
    /// Its type in the engine.
    pub in_engine: DType,
}

/// A file that was written.
#[derive(Clone, Debug, Serialize)]
pub struct SavedFile {
    /// Where it is.
    pub path: PathBuf,
    /// Its size.
    pub bytes: u64,
}
