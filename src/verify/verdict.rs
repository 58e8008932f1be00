//! What verification found.

use std::fmt;

use serde::Serialize;
use trtforge_graph::OpKind;

use super::{Comparison, Difference, Repro};

/// What verification found.
#[derive(Serialize)]
#[must_use]
pub struct Verdict {
    /// Where the expected outputs came from.
    pub reference: Reference,
    /// One for each set of inputs, up to the first that shows a mismatch.
    pub comparisons: Vec<Comparison>,
    /// `None` if every output agrees.
    pub mismatch: Option<Mismatch>,
}

/// Where the expected outputs came from.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reference {
    /// ONNX Runtime computed them, with no fusion.
    OnnxRuntime,
    /// The caller gave them.
    Stored,
}

/// An output that is wrong, and what the search for the cause found.
#[derive(Serialize)]
pub struct Mismatch {
    /// The cause, as far as it is known.
    pub finding: Finding,
    /// The smallest model found that shows the mismatch.
    #[serde(skip)]
    pub repro: Option<Repro>,
}

/// The cause of a mismatch, as far as it is known.
#[derive(Clone, Debug, Serialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
pub enum Finding {
    /// One node is the first to give a wrong result.
    #[error("The first node that diverges is `{}` ({}), at `{}`: {}", .0.node, .0.kind, .0.output, .0.difference)]
    Diverges(Divergence),
    /// No node is wrong by itself.
    #[error(
        "Every node agrees once its result is an output, so the cause is how nodes are fused or read."
    )]
    AgreesUnfused,
    /// The stored outputs of an ONNX model differ, and ONNX Runtime's do not.
    #[error(
        "Every node agrees with ONNX Runtime. So the expected outputs are probably not of these inputs \
         and weights, or the model's export to ONNX is at fault."
    )]
    AgreesWithOnnxRuntime,
    /// The same for a TensorFlow model.
    #[error(
        "Written in ONNX's operators, every node agrees with ONNX Runtime. So the stored outputs are not \
         of these inputs, or trtforge misreads a TensorFlow operator."
    )]
    AgreesInOnnxOperators,
    /// The search ended in this error.
    #[error("The search for the node at fault failed: {0}")]
    SearchFailed(String),
}

/// The first node whose result differs.
#[derive(Clone, Debug, Serialize)]
pub struct Divergence {
    /// Its name.
    pub node: String,
    /// Its operator.
    #[serde(rename = "op")]
    pub kind: OpKind,
    /// The name of the result that differs.
    pub output: String,
    /// By how much.
    pub difference: Difference,
}

impl Verdict {
    /// Whether every output agrees with the reference's.
    pub fn agrees(&self) -> bool {
        self.mismatch.is_none()
    }
}

/// The conclusion, in a sentence or two.
impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.mismatch, self.reference) {
            (Some(mismatch), _) => mismatch.finding.fmt(f),
            (None, Reference::OnnxRuntime) => {
                f.write_str("Every output agrees with ONNX Runtime's.")
            }
            (None, Reference::Stored) => f.write_str("Every output agrees with the stored one."),
        }
    }
}
