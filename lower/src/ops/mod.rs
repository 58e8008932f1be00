//! The operations that converters are written in, with NumPy's broadcasting.

mod arithmetic;
mod floats;
mod indexing;
mod integer_product;
mod layout;
mod overlap_add;
mod quantized;
mod random;
mod reduce;
mod sort;
mod spatial;
mod strided;

pub use arithmetic::Arg;
pub use indexing::Span;
pub(crate) use overlap_add::Windows;
pub(crate) use quantized::is_worth_compressing;
pub use strided::Strided;
