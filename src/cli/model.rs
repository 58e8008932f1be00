//! The options that every command with a model shares.

use std::path::PathBuf;

use anyhow::Result;
use trtforge_runtime::{Named, Range, Shape};
#[cfg(feature = "tensorrt")]
use {
    clap::builder::{PossibleValuesParser, TypedValueParser},
    trtforge_tensorrt::Target,
};

use super::Environment;
use crate::{Compiled, Model, Options, Profile, ShapeOptions, Unbounded};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Precision {
    /// The model's own types, with full float32 products
    Fp32,
    /// The same, but the GPU may round the operands of float32 products to 10 bits
    Tf32,
}

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// An ONNX file or, for `run` and `bench` on a GPU, an engine
    #[arg(value_name = "MODEL")]
    pub path: PathBuf,
    /// An input's shape (1x3x224x224) or its range (1x8:4x64:16x512); repeat for each input
    #[arg(long = "shape", value_name = "NAME=SHAPE|NAME=MIN:OPT:MAX")]
    pub shapes: Vec<Named<Range<Shape>>>,
    /// A named length (8) or its range (1:8:32), in every input that has it
    #[arg(long = "dim", value_name = "SYMBOL=N|SYMBOL=MIN:OPT:MAX")]
    dims: Vec<Named<Range<usize>>>,
    /// The arithmetic that the engine may use
    #[arg(long, value_enum, default_value = "fp32")]
    pub precision: Precision,
    /// Compute float64 tensors in float32, since TensorRT has no float64
    #[arg(long)]
    narrow_float64: bool,
    /// The GPUs that TensorRT-RTX builds for [default: its own choice for `build`, or else `current`]
    #[cfg(feature = "tensorrt")]
    #[arg(long = "target", value_name = "GPU", value_delimiter = ',', value_parser = targets())]
    pub targets: Vec<Option<Target>>,
}

/// `default` is `None`.
#[cfg(feature = "tensorrt")]
fn targets() -> impl TypedValueParser<Value = Option<Target>> {
    let names = <Target as strum::VariantNames>::VARIANTS.iter().chain(&["default"]);
    PossibleValuesParser::new(names).map(|name| name.parse().ok())
}

impl Args {
    pub fn read(&self, environment: &Environment) -> Result<Model> {
        environment.protect([self.path.clone()]);
        let model = environment.measure("convert", || crate::read_model(&self.path))?;
        environment.protect(model.files.clone());
        Ok(model)
    }

    pub fn compile(
        &self,
        model: &Model,
        unbounded: Unbounded,
        environment: &Environment,
    ) -> Result<Compiled> {
        let shapes = ShapeOptions { shapes: self.shapes.clone(), dims: self.dims.clone() };
        let profile = Profile::resolve(model, &shapes, unbounded)?;
        let (options, converters) =
            (Options { narrow_float64: self.narrow_float64 }, crate::converters()?);
        Ok(environment
            .measure("convert", || crate::compile(model, profile, options, converters))?)
    }
}
