//! The shapes and types that a model's inputs may have.

mod fit;
mod profile;
mod resolve;
mod sample;
pub(crate) mod state;
mod terms;

pub use profile::{Dimension, Input, Profile, Profiles};
pub use resolve::Unbounded;
pub use sample::sample_tensor;

use crate::ranges::{Named, Range, Shape, ShapeOptions};

fn quoted<'n>(names: impl IntoIterator<Item = &'n str>) -> String {
    let names: Vec<String> = names.into_iter().map(|name| format!("`{name}`")).collect();
    if names.is_empty() { "none".into() } else { names.join(", ") }
}
