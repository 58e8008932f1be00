//! `trtforge build`.

#[cfg(feature = "tensorrt")]
mod write;

use std::path::PathBuf;

use super::model;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: model::Args,
    /// The engine or, with --fallback, the ONNX model. An existing file is replaced only by a complete one
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Write the build's times and sizes as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
}

#[cfg(feature = "tensorrt")]
pub use write::run;

#[cfg(not(feature = "tensorrt"))]
pub fn run(_: &Args, _: &super::Environment) -> anyhow::Result<super::Status> {
    Err(super::no_tensorrt())
}
