//! What a dry run found.

use std::fmt;

use serde::Serialize;
use trtforge_layers::{Network, Port};
use trtforge_tensor::{DType, Dim, ShapeText};

use super::StaticCost;

/// One network, at the OPT shapes.
#[derive(Clone, Debug, Serialize)]
pub struct NetworkReport {
    /// The number of layers.
    pub layers: usize,
    /// The total.
    #[serde(flatten)]
    pub cost: StaticCost,
    /// Whether the FLOPs are all known. A dimension that data decides and nothing bounds counts as 1.
    pub flops_are_complete: bool,
    /// Where the host waits for the GPU.
    #[serde(flatten)]
    pub waits: WaitReport,
    /// The nodes with the most arithmetic, then those with the most weights.
    pub heaviest: Vec<NodeCost>,
    /// In order.
    pub inputs: Vec<PortReport>,
    /// In order.
    pub outputs: Vec<PortReport>,
}

/// Where an engine's host thread waits for the GPU. Any wait rules out a CUDA graph.
#[derive(Clone, Debug, Default, Serialize)]
pub struct WaitReport {
    /// For each dimension that the host waits for, the node that decides it.
    #[serde(rename = "waits")]
    pub dimensions: Vec<String>,
    /// The node of each loop and conditional that data or a dynamic shape controls.
    #[serde(rename = "data_conditions")]
    pub conditions: Vec<String>,
}

/// One node's share of a network's cost.
#[derive(Clone, Debug, Serialize)]
pub struct NodeCost {
    /// The node's name.
    pub node: String,
    /// Its share.
    #[serde(flatten)]
    pub cost: StaticCost,
}

/// An input or output of an engine.
#[derive(Clone, Debug, Serialize)]
pub struct PortReport {
    /// The engine's name for it.
    pub name: String,
    /// The engine's type for it.
    #[serde(rename = "type")]
    pub dtype: DType,
    /// One for each axis.
    pub shape: Vec<ReportedDim>,
}

/// A dimension of an input or output.
#[derive(Clone, Debug, Serialize, strum::Display)]
#[serde(untagged)]
pub enum ReportedDim {
    /// Its size.
    #[strum(to_string = "{0}")]
    Fixed(i64),
    /// An expression of the inputs' dimensions, such as `2*batch`.
    #[strum(to_string = "{0}")]
    Dynamic(String),
}

impl fmt::Display for PortReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}{}", self.name, self.dtype, ShapeText(&self.shape))
    }
}

impl PortReport {
    pub(crate) fn list(network: &Network, ports: &[Port]) -> Vec<Self> {
        let dim = |dim: &Dim| match dim.fixed() {
            Some(size) => ReportedDim::Fixed(size),
            // A long expression over a symbol with no name tells the reader nothing.
            None if dim.complexity() > 3
                && dim.symbols().iter().any(|symbol| symbol.name().is_none()) =>
            {
                ReportedDim::Dynamic("?".into())
            }
            None => ReportedDim::Dynamic(dim.to_string()),
        };
        let report = |Port { name, tensor }: &Port| {
            let ty = &network[*tensor];
            Self { name: name.clone(), dtype: ty.dtype, shape: ty.shape.iter().map(dim).collect() }
        };
        ports.iter().map(report).collect()
    }
}
