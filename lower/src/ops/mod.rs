//! The operations that converters are written in, with NumPy's broadcasting.

mod arithmetic;
mod indexing;
mod layout;
mod reduce;
mod spatial;

pub use arithmetic::Arg;
pub use indexing::Span;
pub(crate) use layout::View;
