//! The operators that have a converter.

use serde::Serialize;
use trtforge_graph::{OpKind, OpKinds};
use trtforge_registry::Registry;

/// An operator that has a converter.
#[derive(Clone, Debug, Serialize)]
pub struct OperatorReport {
    /// The operator.
    #[serde(rename = "op")]
    pub kind: OpKind,
    /// From the broadest down.
    pub families: Vec<String>,
    /// In the order in which they are tried.
    pub converters: Vec<ConverterReport>,
}

/// One of an operator's converters.
#[derive(Clone, Debug, Serialize)]
pub struct ConverterReport {
    /// What refusals call it.
    pub name: String,
    /// The highest is tried first.
    pub priority: i32,
    /// The oldest opset that it takes.
    pub first_opset: u32,
    /// The newest, if there is one.
    pub last_opset: Option<u32>,
}

impl OperatorReport {
    /// By name, with ONNX's own first.
    pub fn list(registry: &Registry) -> Vec<Self> {
        let mut list = Vec::new();
        for (kind, converters) in registry.list() {
            let lineage = OpKinds::global().lineage(kind);
            let families =
                lineage.iter().rev().filter(|&&family| family != OpKind::ROOT && family != kind);
            let converters = converters.iter().map(|converter| ConverterReport {
                name: converter.name.clone(),
                priority: converter.priority,
                first_opset: converter.opsets.first,
                last_opset: Some(converter.opsets.last).filter(|&last| last != u32::MAX),
            });
            list.push(Self {
                kind,
                families: families.map(OpKind::to_string).collect(),
                converters: converters.collect(),
            });
        }
        list
    }
}
