//! Compiles ONNX models into NVIDIA TensorRT engines, and checks their numbers without a GPU.
//!
//! ```no_run
//! use std::path::Path;
//! use trtforge::{Options, Profile, ShapeOptions, Unbounded};
//!
//! let model = trtforge::read_model(Path::new("model.onnx"))?;
//! let shapes = ShapeOptions { dims: vec!["batch=1:8:32".parse()?], ..ShapeOptions::default() };
//! let profile = Profile::resolve(&model, &shapes, Unbounded::Refuse)?;
//! let compiled = trtforge::compile(&model, profile, Options::default(), trtforge::converters()?)?;
//! println!("{}", compiled.network);
//! # Ok::<(), Box<dyn std::error::Error + Send + Sync>>(())
//! ```
//!
//! To add converters and keep the whole command line, see [`register_converters!`].

pub mod cli;
mod startup;

#[doc(hidden)]
pub use startup::{Registration, inventory};
pub use startup::{StartupError, converters};
pub use trtforge_formats::{Selection, read_model, read_model_part};
pub use trtforge_graph::Model;
pub use trtforge_lower::Options;
pub use trtforge_runtime::{Compiled, Error, Profile, ShapeOptions, Unbounded, compile};
pub use trtforge_tensor::{DType, Tensor};
#[cfg(feature = "tensorrt")]
pub use trtforge_tensorrt as tensorrt;
pub use {
    trtforge_eval as eval, trtforge_fallback as fallback, trtforge_formats as formats,
    trtforge_layers as layers, trtforge_logger as logger, trtforge_precision as precision,
    trtforge_runtime as runtime, trtforge_verify as verify,
};

#[cfg(feature = "cuda")]
pub use trtforge_cuda as cuda;
pub use trtforge_profiler as profiler;

/// What a converter is written with.
pub mod convert {
    pub use trtforge_converters::register_builtins;
    pub use trtforge_graph::{OpKind, OpKinds};
    pub use trtforge_lower::{Builder, Error, Result, Span, Value, decline, invalid, require};
    pub use trtforge_registry::{Call, Converter, Op, Registry};
    pub use trtforge_tensor::{DType, Dim, Tensor};
}

/// The options that build an engine for a compiled model's shapes.
#[cfg(feature = "tensorrt")]
pub fn build_options(compiled: &Compiled) -> tensorrt::BuildOptions {
    let range = |input: &runtime::Input| {
        let runtime::Range { min, opt, max } = input.range();
        tensorrt::ShapeRange { input: input.name.clone(), min: min.0, opt: opt.0, max: max.0 }
    };
    let ranges =
        compiled.profile.inputs.iter().filter(|input| input.is_dynamic()).map(range).collect();
    tensorrt::BuildOptions { ranges, ..tensorrt::BuildOptions::default() }
}
