//! Tensors whose shape data decides.
//!
//! Such a dimension is a symbol whose value is a tensor on the GPU, with a *capacity*: an upper
//! bound that follows from the inputs' shapes. The tensor is *padded*: it lies at the start of a
//! *buffer* of that capacity, and the rest of the buffer holds anything. Layers run on the buffers,
//! with the padding masked wherever it could reach a result, so the network stays static.
//!
//! A dimension is made *exact* when it reaches an output, a layer that cannot be masked, or a layer
//! that would waste too much on padding, and at once if it has no capacity. The engine then copies
//! it to the host, which waits for the GPU.

mod buffers;
mod caches;
mod elements;
mod layers;
mod lengths;
mod movement;
mod selections;
mod value_range;

pub(crate) use buffers::Buffers;
pub(crate) use lengths::{Lengths, MAX_CAPACITY, largest};
pub(crate) use selections::Selections;
