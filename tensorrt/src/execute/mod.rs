//! Runs engines on a GPU.
//!
//! An [`Engine`] is shared between threads. Each thread has a [`Context`], which runs on the
//! caller's own buffers, or a [`Runner`], which adds buffers and copies.

mod callbacks;
mod context;
mod device_tensor;
mod engine;
mod graph;
mod layer_times;
mod on_device;
mod runner;
mod state;

pub use context::{Context, ContextOptions};
pub use device_tensor::{DeviceTensor, Operand};
pub use engine::{Engine, EngineMemory, EnginePort};
pub use layer_times::{LayerTime, layer_profiler};
pub use on_device::Allocate;
pub use runner::{Runner, Step, StepTimes};
