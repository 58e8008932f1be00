//! Quantizes a float network's matmuls, convolutions and lookup tables.
//!
//! [`Group`]s of [`Site`]s are measured on samples, and each is rounded in one or two formats. The
//! driver picks among those to make a [`Plan`]. A plan knows weights by their content, so it fits
//! every conversion of the model, whatever its shapes or its target.

mod feedback;
mod format;
mod groups;
mod insert;
mod plan;
mod ranges;
mod rounding;
mod sites;
mod statistics;

pub use format::{Format, Scheme};
pub use groups::{Candidate, Form, Group};
pub(crate) use insert::{Quantizer, SMALLEST_SCALE};
pub use plan::Plan;
pub use sites::{Site, Sites};
pub use statistics::Statistics;
