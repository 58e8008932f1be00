//! Raw bindings to trtforge's C shim over TensorRT, and the loading of TensorRT's library.
//!
//! The shim is compiled once for TensorRT-RTX 1.7 and once for TensorRT 11. [`Library::load`]
//! picks the copy that matches the library it finds.

#![expect(unsafe_code)]

#[rustfmt::skip]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings;
mod library;

pub use bindings::*;
pub use library::{Library, LibraryError, Product, Version};
