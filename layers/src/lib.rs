//! The layer network: plain data with one variant for each TensorRT layer.
//!
//! TensorRT and the CPU evaluator consume the same [`Network`]. [`infer`] holds TensorRT's type and
//! shape rules, for symbolic shapes while converting and for concrete ones while evaluating.

mod assumptions;
mod batch;
mod kind;
mod modes;
mod nesting;
mod network;
mod outline;
mod parser;
mod placeholders;
mod print;
mod rules;
mod state;
mod sums;
mod target;
mod verify;
mod waits;

pub use assumptions::{Assumptions, BrokenAssumption, ValueRange};
pub use batch::NoBatch;
pub use kind::{
    Convolution, LayerKind, Padding, Pooling, Region, Reshape, Resize, ResizeTarget, Shuffle,
    Slice, Window,
};
pub use modes::*;
pub use nesting::Nesting;
pub use network::{Layer, Network, Origins, Port, TensorId, TensorType};
pub use outline::Outline;
pub use parser::ParserVersion;
pub use rules::{MAX_RANK, MAX_TOP_K, NVFP4_BLOCK, Operand, RuleError, infer};
pub use state::{Carried, Context, State};
pub use target::{Architecture, Release, TacticSource, Target, UnsupportedType};
pub use verify::Malformed;
pub use waits::Waits;

/// A layer's float parameter, comparable and hashable so that equal layers can be shared.
pub type Real = ordered_float::OrderedFloat<f32>;
