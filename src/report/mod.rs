//! What the driver found, as data that can be serialized.

mod build;
mod check;
mod engine;
mod export;
mod operators;
mod page;
mod partition;
mod precision;
pub(crate) mod quantization;
pub mod units;

pub use build::{BuildReport, RetypedPort, SavedFile};
pub use check::{CheckReport, NetworkReport, NodeCost, PortReport, ReportedDim, WaitReport};
pub use engine::{
    EngineReport, EngineTotals, Finding, FindingKind, InputRange, InspectReport, Kernel,
    KernelKind, KernelTensor,
};
pub use export::ExportReport;
pub use operators::{ConverterReport, OperatorReport};
pub use partition::{OutsideGroup, PartitionReport, SegmentReport};
pub use precision::{Assumption, Float32Group, MatmulFlops, PrecisionReport};
pub use quantization::{QuantizationReport, WideGroup};

pub use crate::compile::flops::StaticCost;
pub use crate::partition::{Cause, Departure, NodeReport, Place};

const NAMES_SHOWN: usize = 5;

/// The first few names, quoted, and how many more there are.
pub fn some_of(names: &[impl std::borrow::Borrow<str>]) -> String {
    let (shown, more) = names.split_at(names.len().min(NAMES_SHOWN));
    let more = if more.is_empty() { String::new() } else { format!(" and {} more", more.len()) };
    format!("`{}`{more}", shown.join("`, `"))
}
