//! The source graph: a model as its file describes it, before any converter has seen it.

mod attribute;
mod kind;
mod model;
mod passes;

pub use attribute::Attribute;
pub use kind::{KindError, OpKind, OpKinds};
pub use model::{DeclaredDim, DeclaredType, Graph, Model, Node, ValueId, ValueInfo};
pub use passes::GraphError;
