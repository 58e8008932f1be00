//! The operations that converters are written in, with NumPy's broadcasting.

mod arithmetic;
mod floats;
mod indexing;
mod integer_product;
mod layout;
mod quantized;
mod random;
mod reduce;
mod sort;
mod spatial;

pub use arithmetic::Arg;
pub use indexing::Span;
pub(crate) use quantized::is_worth_compressing;
