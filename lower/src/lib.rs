//! [`Builder`], the one emitter of layers, which converters and rewrite rules call.
//!
//! It takes [`Value`]s of the model's own types and ranks, and does what TensorRT leaves to its
//! callers: it broadcasts, folds constants, resolves arithmetic on shapes, shares equal layers and
//! carries narrow types in wider ones.

mod builder;
mod carrier;
mod channels;
mod data_shapes;
mod emit;
mod float64;
mod float64_arithmetic;
mod high_rank;
mod limits;
mod ops;
mod regions;
mod reopen;
mod symbolic;
mod value;
mod workarounds;

pub use builder::{Builder, Lowering};
pub use ops::{Arg, Span, Strided};
pub use regions::{Branch, Growth, Loop};
pub use trtforge_layers as layers;
pub use value::Value;

use trtforge_eval::EvalError;
use trtforge_layers::RuleError;

/// A setting that would let a node convert.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Remedy {
    /// Narrower ranges for the inputs' dimensions.
    InputShapes,
    /// A range for the elements of an integer input.
    InputValues,
    /// A range for a dimension that data decides.
    DimensionRange,
    /// Computing float64 in float32.
    NarrowFloat64,
}

/// Why a converter gave no result.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The node may be valid, but this converter cannot convert it. The next one is tried.
    #[error("{0}")]
    Declined(String),
    /// The same, where a setting would let the node convert.
    #[error("{1}")]
    DeclinedUnless(Remedy, String),
    /// The model breaks its format's rules. Conversion stops.
    #[error("{0}")]
    Invalid(String),
    /// The converter or trtforge has a bug. Conversion stops.
    #[error("{0}")]
    Internal(String),
}

pub type Result<T> = std::result::Result<T, Error>;

/// Returns [`Error::Declined`] with a formatted reason. `unless REMEDY,` may come first.
#[macro_export]
macro_rules! decline {
    (unless $remedy:expr, $($reason:tt)+) => {
        return Err($crate::Error::DeclinedUnless($remedy, format!($($reason)+)))
    };
    ($($reason:tt)+) => { return Err($crate::Error::Declined(format!($($reason)+))) };
}

/// Returns [`Error::Invalid`] with a formatted reason.
#[macro_export]
macro_rules! invalid {
    ($($reason:tt)+) => { return Err($crate::Error::Invalid(format!($($reason)+))) };
}

/// Returns [`Error::Invalid`] unless the condition holds.
#[macro_export]
macro_rules! require {
    ($condition:expr, $($reason:tt)+) => {
        if !$condition {
            $crate::invalid!($($reason)+)
        }
    };
}

impl From<RuleError> for Error {
    fn from(error: RuleError) -> Self {
        match error {
            RuleError::Unsupported(reason) => Error::Declined(reason),
            RuleError::Mismatch(reason) => Error::Invalid(reason),
        }
    }
}

impl From<EvalError> for Error {
    fn from(error: EvalError) -> Self {
        match error {
            EvalError::Rule(rule) => rule.into(),
            other => Error::Invalid(other.to_string()),
        }
    }
}
