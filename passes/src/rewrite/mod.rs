//! The one way to change a network. A [`Rule`] is a pattern, conditions that each give their reason,
//! and a replacement. [`Graph`] applies rules, and [`Builder`] types, folds and shares what they emit.

mod graph;
mod matched;
pub(crate) mod pattern;

use std::sync::Arc;

pub(crate) use graph::Graph;
pub(crate) use matched::Match;
use pattern::Pattern;
use trtforge_lower::{Builder, Result, Value};

/// What rules are written with.
pub(crate) mod prelude {
    pub use trtforge_layers::{ElementWiseOperation::*, Layer, LayerKind, MatrixOperation};
    pub use trtforge_lower::{Builder, Result, Span, Value};
    pub use trtforge_tensor::{DType, Dim, Tensor};

    pub(crate) use super::pattern::*;
    pub(crate) use super::{Match, Rule, require, rule};
}

/// Declines with this reason unless the condition holds.
macro_rules! require {
    ($condition:expr, $reason:literal $(,)?) => {
        let holds: bool = $condition;
        if !holds {
            trtforge_lower::decline!($reason);
        }
    };
    (let $pattern:pat = $value:expr, $reason:literal $(,)?) => {
        let $pattern = $value else { trtforge_lower::decline!($reason) };
    };
}
pub(crate) use require;

type Replace<'r> = dyn FnMut(&Match, &Builder) -> Result<Value> + 'r;

pub struct Rule<'r> {
    /// What it does, as an order: "merge projections".
    pub name: &'static str,
    pattern: Pattern,
    replace: Box<Replace<'r>>,
    saves_kernels: bool,
    is_outside_regions: bool,
}

/// `replace` gives a value of the same type for the pattern's result. It gives that result itself if
/// there is nothing to do, and declines if there is and it cannot.
pub(crate) fn rule<'r>(
    name: &'static str,
    pattern: impl Into<Pattern>,
    replace: impl FnMut(&Match, &Builder) -> Result<Value> + 'r,
) -> Rule<'r> {
    let (pattern, replace) = (pattern.into(), Box::new(replace));
    Rule { name, pattern, replace, saves_kernels: false, is_outside_regions: false }
}

impl Rule<'_> {
    /// Keeps a rule out of loops and conditionals, where new shapes and operands can move a layer.
    pub(crate) fn outside_regions(self) -> Self {
        Self { is_outside_regions: true, ..self }
    }

    /// Marks a rule whose declines make the engine slower.
    pub(crate) fn saving_kernels(self) -> Self {
        Self { saves_kernels: true, ..self }
    }
}

/// A place where a rule's pattern matched, and one of its conditions did not hold.
#[derive(Clone, Debug, PartialEq)]
pub struct Declined {
    pub rule: &'static str,
    pub node: Arc<str>,
    pub reason: String,
    pub costs_speed: bool,
}
