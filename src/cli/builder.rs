//! The options for TensorRT's builder.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use trtforge_tensorrt::Target;

#[derive(clap::Args, Default)]
#[group(skip)]
pub struct Args {
    /// The GPUs that TensorRT-RTX builds for [default: its own choice for `build`, or else `current`]
    #[arg(long = "target", value_name = "GPU", value_delimiter = ',', value_parser = targets(), help_heading = "Builder")]
    pub targets: Vec<Option<Target>>,
    /// The most scratch memory that a layer may use [default: the GPU's]
    #[arg(long = "workspace", value_name = "MIB", value_parser = mebibytes(), help_heading = "Builder")]
    pub workspace_bytes: Option<u64>,
    /// From 0, the quickest build, to 5 [default: 3]
    #[arg(long, value_name = "LEVEL", value_parser = clap::value_parser!(u8).range(..=5), help_heading = "Builder")]
    pub optimization_level: Option<u8>,
}

/// `default` is `None`.
fn targets() -> impl TypedValueParser<Value = Option<Target>> {
    let names = <Target as strum::VariantNames>::VARIANTS.iter().chain(&["default"]);
    PossibleValuesParser::new(names).map(|name| name.parse().ok())
}

fn mebibytes() -> impl TypedValueParser<Value = u64> {
    clap::value_parser!(u32).map(|count| u64::from(count) << 20)
}
