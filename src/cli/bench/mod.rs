//! `trtforge bench`.

#[cfg(gpu)]
mod latency;
#[cfg(feature = "tensorrt")]
mod measure;
#[cfg(feature = "tensorrt")]
mod results;

use std::num::NonZero;
use std::path::PathBuf;

#[cfg(feature = "tensorrt")]
pub use measure::run;

use super::model;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub model: model::Args,
    /// Write the results, with versions and hardware, as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Compare with an earlier --json file, and exit with 4 if anything is slower
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// How much slower a median may be, beyond the measured noise
    #[arg(long, value_name = "PERCENT", default_value_t = 10)]
    threshold: u32,
    /// How often to convert and build
    #[arg(long, value_name = "N", default_value = "3")]
    rounds: NonZero<usize>,
    #[cfg(gpu)]
    #[command(flatten)]
    latency: latency::Args,
}

#[cfg(not(feature = "tensorrt"))]
pub fn run(_: &Args, _: &super::Environment) -> anyhow::Result<super::Status> {
    Err(super::no_tensorrt())
}
