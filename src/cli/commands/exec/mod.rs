//! `trtforge exec`: trtexec's options, for the scripts that have them.

mod build;
mod inputs;
mod lists;
mod precision;
mod results;
mod run;
mod screen;
mod shapes;
mod summary;
mod values;

use std::num::NonZero;
use std::path::PathBuf;

use lists::{List, ShapeList};
use values::{
    IoFormats, Tactics, amount, bytes, duration, io_formats, percentile, tactics, workspace_pool,
};

pub use run::run;
pub use screen::screen;

#[derive(clap::Args)]
#[command(rename_all = "camelCase")]
pub struct Args {
    /// The model, which may be TensorFlow's too
    #[arg(long, value_name = "FILE", required_unless_present = "load_engine")]
    onnx: Option<PathBuf>,
    /// Write the engine
    #[arg(long, value_name = "FILE")]
    save_engine: Option<PathBuf>,
    /// Time this engine, or this model with engines, and build none
    #[arg(long, value_name = "FILE", conflicts_with_all = ["onnx", "save_engine"])]
    load_engine: Option<PathBuf>,
    /// Give the loaded engine the weights of this model
    #[arg(long, value_name = "FILE", requires = "load_engine")]
    refit_from_onnx: Option<PathBuf>,
    /// Stop once there is an engine; building needs no GPU
    #[arg(long, visible_aliases = ["buildOnly", "cpuOnly"], overrides_with = "skip_inference")]
    skip_inference: bool,
    /// The GPU to build for and to run on
    #[arg(long, value_name = "N", default_value_t = 0)]
    device: usize,
    /// Print TensorRT's whole log on stderr
    #[arg(long)]
    pub verbose: bool,
    /// The shapes to time and, for an input with no range, to build for
    #[arg(long, value_name = "SHAPES")]
    shapes: Option<ShapeList>,
    #[command(flatten)]
    building: Building,
    #[command(flatten)]
    timing: Timing,
    #[command(flatten)]
    reporting: Reporting,
}

#[derive(clap::Args, Default, PartialEq)]
#[command(rename_all = "camelCase", next_help_heading = "Building")]
struct Building {
    /// The least shapes, as NAME:1x3x224x224,'OTHER:0':1x8; once for each --profile
    #[arg(long, value_name = "SHAPES")]
    min_shapes: Vec<ShapeList>,
    /// The shapes to tune for
    #[arg(long, value_name = "SHAPES")]
    opt_shapes: Vec<ShapeList>,
    /// The greatest shapes
    #[arg(long, value_name = "SHAPES")]
    max_shapes: Vec<ShapeList>,
    /// Starts the shapes of an optimization profile; number them from 0, in order
    #[arg(long, value_name = "N")]
    profile: Vec<usize>,
    /// Use float16 wherever that keeps the results
    #[arg(long, visible_alias = "best", overrides_with = "fp16")]
    fp16: bool,
    /// The same in bfloat16
    #[arg(long)]
    bf16: bool,
    /// Quantize to int8 by the samples in --calib. A model that is quantized keeps its own types
    #[arg(long)]
    int8: bool,
    /// The same in float8
    #[arg(long)]
    fp8: bool,
    /// The same with 4-bit weights, which need no samples
    #[arg(long)]
    int4: bool,
    /// Real inputs, as a folder of .npz files. TensorRT's calibration caches are not read
    #[arg(long, visible_alias = "calibrate", value_name = "DIR|FILE")]
    calib: Option<PathBuf>,
    /// The most that quantization may move an output, as for `trtforge build`
    #[arg(long, value_name = "X", requires = "calib")]
    max_error: Option<f64>,
    /// Build a plan without weights, which loading takes from the model's files
    #[arg(long, aliases = ["stripAllWeights", "weightless"])]
    strip_weights: bool,
    /// The same, and let them change
    #[arg(long)]
    refit: bool,
    /// Keep float32 matmuls exact. As in trtexec, TF32 is allowed without this
    #[arg(long = "noTF32")]
    no_tf32: bool,
    /// workspace:SIZE, in MiB or with the suffix B, K, M or G
    #[arg(long, value_name = "POOL:SIZE", value_parser = workspace_pool, conflicts_with = "workspace")]
    mem_pool_size: Option<u64>,
    /// The same, in its older spelling
    #[arg(long, value_name = "SIZE", value_parser = bytes)]
    workspace: Option<u64>,
    /// From 0, the quickest build, to 5
    #[arg(long, value_name = "LEVEL", value_parser = clap::value_parser!(u8).range(..=5))]
    builder_optimization_level: Option<u8>,
    /// The inputs' types, as fp16:chw for all or as a list with one for each
    #[arg(long = "inputIOFormats", value_name = "FORMATS", value_parser = io_formats)]
    input_formats: Option<IoFormats>,
    /// The same for the outputs
    #[arg(long = "outputIOFormats", value_name = "FORMATS", value_parser = io_formats)]
    output_formats: Option<IoFormats>,
    /// Turns families of kernels off, as -JIT_CONVOLUTIONS,-EDGE_MASK_CONVOLUTIONS
    #[arg(long, value_name = "CHANGES", value_parser = tactics, allow_hyphen_values = true)]
    tactic_sources: Option<Tactics>,
    /// Keep TensorRT 11's timings of kernels in this file, for the next build
    #[arg(long, value_name = "FILE")]
    timing_cache_file: Option<PathBuf>,
    /// What the engine keeps of its layers; `detailed` has the model's nodes, and is slower
    #[arg(long, alias = "nvtxMode", value_name = "MODE", ignore_case = true)]
    profiling_verbosity: Option<Verbosity>,
    /// Always so: the network has the model's types, and the casts that 16 bits need
    #[arg(long)]
    strongly_typed: bool,
    /// Always so: the batch is an axis like any other
    #[arg(long)]
    explicit_batch: bool,
}

#[derive(clap::Args)]
#[command(rename_all = "camelCase", next_help_heading = "Timing")]
struct Timing {
    /// Inputs as NAME:FILE,..., each a .npy file or raw bytes of the engine's type [default: generated]
    #[arg(long, value_name = "FILES")]
    load_inputs: Option<List<PathBuf>>,
    /// Time at least this many inferences
    #[arg(long, value_name = "N", default_value_t = 10)]
    iterations: usize,
    /// Run this long before timing
    #[arg(long, value_name = "MILLISECONDS", default_value = "200", value_parser = amount)]
    warm_up: f64,
    /// Time for at least this long or, with -1, run until Ctrl-C
    #[arg(long, value_name = "SECONDS", default_value = "3", value_parser = duration, allow_negative_numbers = true)]
    duration: f64,
    /// Launch each inference as one CUDA graph
    #[arg(long, overrides_with = "no_cuda_graph")]
    use_cuda_graph: bool,
    /// The default
    #[arg(long)]
    no_cuda_graph: bool,
    /// Leave the inputs and outputs on the GPU
    #[arg(long, overrides_with = "include_data_transfers")]
    no_data_transfers: bool,
    /// The default
    #[arg(long)]
    include_data_transfers: bool,
    /// Sleep while waiting for the GPU
    #[arg(long, overrides_with = "use_spin_wait")]
    no_spin_wait: bool,
    /// The default
    #[arg(long)]
    use_spin_wait: bool,
    /// Keep the kernels that TensorRT-RTX compiles in this file, for the next run
    #[arg(long, value_name = "FILE")]
    runtime_cache_file: Option<PathBuf>,
}

#[derive(clap::Args)]
#[command(rename_all = "camelCase", next_help_heading = "Reporting")]
struct Reporting {
    /// Print the mean of every N inferences too
    #[arg(long, value_name = "N")]
    avg_runs: Option<NonZero<usize>>,
    /// The percentiles in the summary
    #[arg(long, value_name = "PERCENT", value_delimiter = ',', default_value = "90,95,99", value_parser = percentile)]
    percentile: Vec<f64>,
    /// Write each inference's times as JSON
    #[arg(long, value_name = "FILE")]
    export_times: Option<PathBuf>,
    /// Print each layer's time
    #[arg(long)]
    dump_profile: bool,
    /// Write that as JSON
    #[arg(long, value_name = "FILE")]
    export_profile: Option<PathBuf>,
    /// Always so: layers are timed in a pass of their own
    #[arg(long)]
    separate_profile_run: bool,
    /// Print the engine's layers
    #[arg(long)]
    dump_layer_info: bool,
    /// Write them as JSON
    #[arg(long, value_name = "FILE")]
    export_layer_info: Option<PathBuf>,
    /// Print the outputs
    #[arg(long)]
    dump_output: bool,
    /// Write them as JSON
    #[arg(long, value_name = "FILE")]
    export_output: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
enum Verbosity {
    #[value(alias = "default")]
    LayerNamesOnly,
    #[value(alias = "verbose")]
    Detailed,
    None,
}
