//! What an export wrote.

use serde::Serialize;

use super::{PartitionReport, PrecisionReport, RetypedPort, SavedFile};

/// What an export wrote.
#[derive(Clone, Debug, Default, Serialize)]
pub struct ExportReport {
    /// Those of subgraphs included.
    pub nodes: usize,
    /// Of ONNX's own domain.
    pub opset: u32,
    /// The size of the model's own file.
    pub bytes: u64,
    /// The inputs and outputs whose type is not the model's.
    pub retyped: Vec<RetypedPort>,
    /// What was converted and what stays, if the settings allow fallback.
    #[serde(rename = "split", skip_serializing_if = "Option::is_none")]
    pub partition: Option<PartitionReport>,
    /// What is in 16 bits or quantized, and what was assumed for that.
    pub precision: PrecisionReport,
    /// The file with the weights, if the model needs one.
    pub files_beside: Vec<SavedFile>,
}
