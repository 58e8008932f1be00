//! What the driver found, as data that can be serialized.

mod build;
mod check;
mod engine;
mod export;
mod operators;
mod page;
mod partition;
mod placement;
mod precision;
mod quantization;
pub mod units;

pub use build::{BuildReport, RetypedPort, SavedFile};
pub use check::{NetworkReport, NodeCost, PortReport, ReportedDim, WaitReport};
pub use engine::{
    DeclinedRewrite, EngineReport, EngineTotals, Finding, FindingKind, InputRange, InspectReport,
    Kernel, KernelKind, KernelTensor, StepReport,
};
pub use export::ExportReport;
pub use operators::{ConverterReport, OperatorReport};
pub use partition::{OutsideGroup, PartitionReport, SegmentReport};
pub use placement::{Cause, Departure, NodeReport, Place, StaticCost};
pub use precision::{
    Assumption, Float32Group, MatmulFlops, MeasuredError, MeasuredOn, PrecisionReport,
};
pub use quantization::{QuantizationReport, WideGroup};

pub use crate::text::some_of;
