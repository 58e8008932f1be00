//! What runs on TensorRT, what runs on ONNX Runtime, and why.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::{Departure, NodeReport, PortReport, WaitReport};

/// What runs where. Nodes that are resolved while converting do not count.
#[derive(Clone, Debug, Default, Serialize)]
pub struct PartitionReport {
    /// The number of nodes that compute.
    pub nodes: usize,
    /// How many of them are in engines.
    pub nodes_on_tensorrt: usize,
    /// Of the nodes that convert, at the OPT shapes.
    pub flops: u64,
    /// How many of them are in engines.
    pub flops_on_tensorrt: u64,
    /// How many nodes' FLOPs are not known. With any, the two totals give no share.
    pub nodes_of_unknown_cost: usize,
    /// In the order in which they run.
    pub segments: Vec<SegmentReport>,
    /// The nodes on ONNX Runtime, grouped by why. Those that cause others to leave come first.
    pub outside: Vec<OutsideGroup>,
    /// The dimensions that keep nodes out of TensorRT until they are given a range.
    pub unbounded_dims: Vec<String>,
    /// Why ONNX Runtime could not infer the types after the refused nodes, if that kept nodes out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inference_failure: Option<String>,
    /// Every node of the main graph.
    #[serde(skip)]
    pub each_node: Vec<NodeReport>,
}

/// The part of a model that becomes one engine.
#[derive(Clone, Debug, Serialize)]
pub struct SegmentReport {
    /// The name of its node in the saved model.
    pub name: String,
    /// The names of the model's nodes in it.
    pub nodes: Vec<String>,
    /// At the OPT shapes.
    pub flops: u64,
    /// False if a dimension that data decides and nothing bounds has counted as 1.
    pub flops_are_complete: bool,
    /// Where the host waits for the GPU.
    #[serde(flatten)]
    pub waits: WaitReport,
    /// In order.
    pub inputs: Vec<PortReport>,
    /// In order.
    pub outputs: Vec<PortReport>,
}

/// Nodes that are on ONNX Runtime for one reason.
#[derive(Clone, Debug, Serialize)]
pub struct OutsideGroup {
    /// The reason.
    #[serde(flatten)]
    pub departure: Departure,
    /// Their operators.
    pub ops: BTreeSet<String>,
    /// Their names.
    pub nodes: Vec<String>,
    /// Their names, by operator.
    #[serde(skip)]
    pub by_operator: BTreeMap<String, Vec<String>>,
}

impl PartitionReport {
    /// One sentence with the share of the nodes that is on TensorRT, and of the FLOPs if all are known.
    pub fn summary(&self) -> String {
        // Rounded down, so that 100% means all.
        let percent = (u128::from(self.flops_on_tensorrt) * 100).checked_div(self.flops.into());
        let share = percent
            .filter(|_| self.nodes_of_unknown_cost == 0)
            .map_or(String::new(), |percent| format!(", with {percent}% of the FLOPs"));
        let (count, plural) =
            (self.segments.len(), if self.segments.len() == 1 { "" } else { "s" });
        format!(
            "TensorRT runs {} of the {} nodes that compute{share}, in {count} segment{plural}.",
            self.nodes_on_tensorrt, self.nodes
        )
    }
}
