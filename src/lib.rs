//! Compiles ONNX and TensorFlow models into NVIDIA TensorRT engines, and checks their numbers
//! without a GPU.
//!
//! ```no_run
//! use std::path::Path;
//! use trtforge::{Options, Profile, ShapeOptions, Unbounded};
//!
//! let model = trtforge::read_model(Path::new("model.onnx"))?;
//! let shapes = ShapeOptions { dims: vec!["batch=1:8:32".parse()?], ..ShapeOptions::default() };
//! let profile = Profile::resolve(&model, &shapes, Unbounded::Refuse)?;
//! let compiled = trtforge::compile(&model, profile, Options::default(), trtforge::converters()?)?;
//! let inputs = trtforge::read_inputs(Path::new("inputs.npz"), &model.names(&model.graph.inputs))?;
//! println!("{:?}", compiled.run_on_cpu(&inputs)?);
//! # Ok::<(), Box<dyn std::error::Error + Send + Sync>>(())
//! ```
//!
//! | To | Use | Example |
//! |---|---|---|
//! | Build an engine and run it | the modules `tensorrt` and `cuda` | `compile_and_run` |
//! | Add a converter | [`convert`], [`register_converters!`] | `custom_converter` |
//! | Add a logger | [`logger`] | `custom_logger` |
//! | Add a profiler or a cost measurement | [`profiler`] | `custom_profiler` |
//!
//! [`cli::main`] runs the whole command line with whatever you have added.

#![warn(missing_docs)]

pub mod cli;
mod startup;

#[doc(hidden)]
pub use startup::{Registration, inventory};
pub use startup::{StartupError, converters};
#[cfg(feature = "cuda")]
pub use trtforge_cuda as cuda;
pub use trtforge_formats::{ReadError, Selection, read_model, read_model_part};
pub use trtforge_graph::Model;
pub use trtforge_logger as logger;
pub use trtforge_lower::Options;
pub use trtforge_profiler as profiler;
pub use trtforge_runtime::{
    Compiled, Error, Profile, ShapeOptions, Unbounded, compile, read_inputs,
};
pub use trtforge_tensor::{DType, Tensor};
#[cfg(feature = "tensorrt")]
pub use trtforge_tensorrt as tensorrt;

/// What a converter is written with.
pub mod convert {
    pub use trtforge_converters::register_builtins;
    pub use trtforge_graph::{OpKind, OpKinds};
    pub use trtforge_layers as layers;
    pub use trtforge_lower::{Builder, Error, Result, Span, Value, decline, invalid, require};
    pub use trtforge_registry::{Call, Converter, Op, Registry};
    pub use trtforge_tensor::{DType, Dim, Tensor};
}

/// The options that build an engine for a compiled model's shapes.
#[cfg(feature = "tensorrt")]
pub fn build_options(compiled: &Compiled) -> tensorrt::BuildOptions {
    use trtforge_runtime::{Input, Range};

    let range = |input: &Input| {
        let Range { min, opt, max } = input.range();
        let values = input.value_range().map(|own| [own.min.0, own.opt.0, own.max.0]);
        tensorrt::ShapeRange {
            input: input.name.clone(),
            min: min.0,
            opt: opt.0,
            max: max.0,
            values,
        }
    };
    let ranges = |part: &Profile| {
        let inputs = part.inputs.iter().zip(&compiled.profile.inputs);
        inputs
            .filter(|(_, whole)| whole.is_dynamic() || !whole.values.is_empty())
            .map(|(own, _)| range(own))
            .collect()
    };
    let profiles = compiled.profile.each().iter().map(ranges).collect();
    tensorrt::BuildOptions { profiles, ..tensorrt::BuildOptions::default() }
}
