//! Compiles ONNX and TensorFlow models into NVIDIA TensorRT engines, and checks their numbers
//! without a GPU.
//!
//! ```no_run
//! use std::path::Path;
//! use trtforge::{Compiler, Device, Settings, ShapeOptions};
//!
//! let model = trtforge::read_model(Path::new("model.onnx"))?;
//! let shapes = ShapeOptions { dims: vec!["batch=1:8:32".parse()?], ..ShapeOptions::default() };
//! let compiled = Compiler::new(Settings { shapes: vec![shapes], ..Settings::default() }).compile(&model)?;
//! let inputs = trtforge::read_inputs(Path::new("inputs.npz"), &model.names(&model.graph.inputs))?;
//! println!("{}", compiled.verify(&inputs, Device::Cpu)?);
//! println!("{:?}", compiled.session(Device::Cpu)?.run(&inputs)?);
//! # Ok::<(), Box<dyn std::error::Error + Send + Sync>>(())
//! ```
//!
//! A [`Compiler`] has [`Settings`], and makes a [`Compiled`] model. That builds an [`Artifact`].
//! Either makes a [`Session`], which runs.
//!
//! | To | Use | Example |
//! |---|---|---|
//! | Verify, build and save | [`Compiled`] | `build_and_verify` |
//! | List an engine's kernels | [`Compiled::inspect`] | |
//! | Write ONNX for another TensorRT | [`Compiler::export`] | |
//! | Write a repository for Triton | [`Compiler::triton`] | |
//! | Change the weights of an engine | [`Settings::weights`], [`Compiled::refit`], [`Artifact::refit`] | |
//! | Run | [`Session`] | `compile_and_run` |
//! | Generate text | [`Settings::context`], [`Session::generate`], [`Tokenizer`] | |
//! | Run on your own streams and buffers | the modules `tensorrt` and `cuda` | |
//! | Add a converter | [`convert`], [`register_converters!`] | `custom_converter` |
//! | Add a logger | [`logger`] | `custom_logger` |
//! | Add a profiler or a cost measurement | [`profiler`] | `custom_profiler` |
//!
//! [`cli::main`] runs the whole command line with whatever you have added.

#![warn(missing_docs)]

#[cfg(feature = "tensorrt")]
mod allocator;
mod artifact;
mod bench;
#[cfg_attr(not(feature = "tensorrt"), path = "build/unavailable.rs")]
mod build;
mod cache;
pub mod cli;
mod compile;
mod difference;
mod doctor;
mod error;
mod export;
mod files;
mod generation;
mod inspect;
#[doc(hidden)]
mod made_up;
mod observer;
#[doc(hidden)]
pub mod onnx_runtime;
#[doc(hidden)]
pub mod partition;
mod precision;
mod progress;
mod ranges;
mod reports;
#[cfg(gpu)]
mod requirements;
mod samples;
mod segment;
mod session;
mod settings;
mod shapes;
mod startup;
mod text;
mod tokenizer;
mod trace;
mod triton;
pub mod verify;
mod weights;

pub use artifact::{Artifact, Opened};
pub use bench::{BenchResults, Benchmark, EngineChange, LayerTiming, TimingChange};
pub use compile::{Compiled, Compiler};
pub use doctor::diagnose;
pub use error::{Error, OpenInput, PortRefusal, Refused, Result, Setting};
pub use export::Exported;
pub use files::{
    FileClaims, OutputFile, ScratchFolder, TensorFiles, TensorFormat, read_inputs, read_outputs,
};
pub use generation::GenerationSettings;
pub use observer::{Notice, Observer, Progress, Stage, StageCosts};
pub use precision::Precision;
pub use progress::ProgressBars;
pub use ranges::{Named, Range, Shape, ShapeOptions};
pub use segment::{Output, Segment};
pub use session::{
    BenchSettings, Device, Inference, LayerTimes, Session, SessionSettings, StepSettings, Timings,
};
pub use settings::{
    BuilderSettings, CacheSettings, Fallback, HalfSettings, QuantizationSettings, Settings,
    WeightStorage,
};
pub use shapes::{Dimension, Input, Profile, Profiles};
#[doc(hidden)]
pub use startup::{Registration, inventory};
pub use startup::{StartupError, converters};
pub use tokenizer::Tokenizer;
pub use trace::Trace;
pub use triton::{TritonBackend, TritonReport};
#[cfg(feature = "cuda")]
pub use trtforge_cuda as cuda;
pub use trtforge_formats::{
    Direction, ReadError, Selection, parse_model, read_model, read_model_part,
};
pub use trtforge_graph::{Model, Selector, SourceFile};
pub use trtforge_layers::{Architecture, ParserVersion, Release, TacticSource, Target};
pub use trtforge_logger as logger;
pub use trtforge_lower::Remedy;
pub use trtforge_profiler as profiler;
pub use trtforge_registry::Refusal;
pub use trtforge_tensor::{DType, Tensor};
#[cfg(feature = "tensorrt")]
pub use trtforge_tensorrt as tensorrt;
pub use verify::{TestData, Verdict, VerifySettings};
pub use weights::{Lora, Refit, Weights};

/// What the driver found, as data that can be serialized.
pub mod report {
    pub use crate::compile::CheckReport;
    pub use crate::reports::*;
}

/// For trtforge's own tests and benchmarks. Any release may change it.
#[doc(hidden)]
#[allow(missing_docs)]
pub mod internals {
    pub use crate::artifact::stored;
    #[cfg(feature = "tensorrt")]
    pub use crate::build::blame::bisect;
    pub use crate::difference::Tolerance;
    pub use crate::made_up::{Generated, Generator};
    pub use crate::partition::Executor;
    pub use crate::shapes::{Unbounded, sample_tensor};
    pub use crate::triton::config::Config as TritonConfig;
}

/// What a converter is written with.
pub mod convert {
    pub use trtforge_converters::register_builtins;
    pub use trtforge_graph::{OpKind, OpKinds};
    pub use trtforge_layers as layers;
    pub use trtforge_lower::{
        Builder, Error, Remedy, Result, Span, Value, decline, invalid, require,
    };
    pub use trtforge_registry::{Call, Converter, Op, Registry};
    pub use trtforge_tensor::{DType, Dim, Tensor};
}
