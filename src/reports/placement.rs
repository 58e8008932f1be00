//! Where each node runs, and what it costs.

use std::collections::BTreeSet;

use serde::Serialize;
use trtforge_graph::OpKind;
use trtforge_lower::Remedy;

/// What some layers cost, as far as their shapes tell.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct StaticCost {
    /// A multiply-add counts as two, any other computed element as one, and a loop's body once.
    pub flops: u64,
    /// The size of their weights.
    pub weight_bytes: u64,
}

impl std::ops::AddAssign for StaticCost {
    fn add_assign(&mut self, other: Self) {
        self.flops = self.flops.saturating_add(other.flops);
        self.weight_bytes += other.weight_bytes;
    }
}

/// The kind of reason for which a node is not on TensorRT.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// No converter takes it.
    Refused,
    /// TensorRT's builder fails on it.
    Rejected,
    /// The settings keep it out.
    KeptOut,
    /// It shares a value with a node outside, and that value cannot be an engine's input or output.
    Tied,
    /// Its segment would compute too little to pay for its transfers.
    Unprofitable,
}

/// Why a node is not on TensorRT.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Departure {
    /// The kind of reason.
    pub cause: Cause,
    /// The reason in words.
    pub reason: String,
    /// The settings that would let the node in.
    pub remedies: BTreeSet<Remedy>,
}

impl Departure {
    pub(crate) fn new(cause: Cause, reason: impl Into<String>) -> Self {
        Self { cause, reason: reason.into(), remedies: BTreeSet::new() }
    }

    pub(crate) fn refused(reason: String, remedies: &BTreeSet<Remedy>) -> Self {
        Self { cause: Cause::Refused, reason, remedies: remedies.clone() }
    }
}

/// Where a node runs.
#[derive(Clone, Debug, PartialEq)]
pub enum Place {
    /// It is resolved while converting, or computes on shapes, which each side does for itself.
    Resolved,
    /// In the engine of this segment.
    Segment(usize),
    /// On ONNX Runtime, for this reason.
    OnnxRuntime(Departure),
}

/// A node of the main graph, and where it runs.
#[derive(Clone, Debug)]
pub struct NodeReport {
    /// The model's name for it, made unique.
    pub name: String,
    /// Its operator.
    pub kind: OpKind,
    /// Where it runs.
    pub place: Place,
    /// Zero if it does not convert.
    pub cost: StaticCost,
    /// False if it does not convert, or computes on a dimension that has no bound.
    pub is_cost_known: bool,
    /// The indices of the nodes whose results it reads.
    pub producers: Vec<usize>,
}
