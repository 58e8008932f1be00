//! The options of every command that takes a model.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};

use super::shapes::ShapeArgs;
use crate::{
    Architecture, BuilderSettings, CacheSettings, Fallback, HalfSettings, Named, Precision,
    QuantizationSettings, Selection, Selector, Settings, ShapeOptions, Target, WeightStorage,
};

const MEGABYTE: u64 = 1_000_000;

#[derive(clap::Args)]
#[group(skip)]
pub struct ModelArgs {
    /// An ONNX file, a decoder's folder, a frozen TensorFlow graph, a SavedModel's folder or PyTorch's .pt2. On a GPU, `run`,
    /// `generate`, `inspect` and `bench` also take an engine or a model with engines
    #[arg(value_name = "MODEL")]
    pub path: PathBuf,
    #[command(flatten)]
    shapes: ShapeArgs,
    /// In the place of `shapes`, once a program has been exported for them.
    #[arg(skip)]
    pub exported_shapes: Option<Vec<ShapeOptions>>,
    /// Compute float64 tensors in float32, since TensorRT has no float64
    #[arg(long)]
    narrow_float64: bool,

    /// Keep a decoder's caches on the device, with room for this many tokens
    #[arg(long, value_name = "N", help_heading = "State")]
    context: Option<usize>,
    /// Keep this output on the device, as that input of the next run; repeat for each
    #[arg(long, value_name = "OUTPUT=INPUT", value_parser = state_pair, help_heading = "State")]
    pub state: Vec<(String, String)>,

    /// The arithmetic that the engine may use
    #[arg(long, default_value = "fp32", value_parser = precisions(), help_heading = "Precision")]
    precision: Precision,
    /// Real inputs to quantize by, which also let more into 16 bits: what --inputs takes, or a folder of those. A decoder also takes a text file
    #[arg(long, value_name = "DIR|FILE", help_heading = "Precision")]
    calibrate: Option<PathBuf>,
    /// Quantize the weights and not the activations, which needs no samples
    #[arg(long, help_heading = "Precision")]
    weights_only: bool,
    /// The most that quantization may move an output, over its standard deviation [default: 0.15, or 0.2 in 4 bits]
    #[arg(long, value_name = "X", allow_negative_numbers = true, help_heading = "Precision")]
    max_error: Option<f64>,
    /// Keep this node in float32; repeat for each
    #[arg(long, value_name = "NAME", help_heading = "Precision")]
    fp32_node: Vec<String>,
    /// Keep these operators, or families of them, in float32
    #[arg(long, value_name = "OPERATOR|FAMILY", value_delimiter = ',', help_heading = "Precision")]
    fp32_op: Vec<String>,
    /// Give the engine's float32 inputs and outputs the 16-bit type too
    #[arg(long, conflicts_with = "fallback", help_heading = "Precision")]
    half_io: bool,
    /// The values that an input holds, such as mask=0:1; a run outside them is an error
    #[arg(long, value_name = "NAME=LOW:HIGH", help_heading = "Precision")]
    input_range: Vec<Named<Ends>>,
    /// Let TensorRT sum float16 matmuls and convolutions in float16, which no check here covers
    #[arg(long, help_heading = "Precision")]
    fast_sums: bool,

    /// Build a plan without weights, which loading takes from the model's files
    #[arg(long, help_heading = "Weights")]
    strip_weights: bool,
    /// The same, and let `refit` change them
    #[arg(long, help_heading = "Weights")]
    refittable: bool,

    /// Neither reuse an earlier engine or calibration, nor keep this one
    #[arg(long, help_heading = "Engine cache")]
    no_cache: bool,
    /// The most that the cache may hold
    #[arg(long, value_name = "MEGABYTES", default_value_t = (CacheSettings::default().largest_bytes / MEGABYTE) as u32, help_heading = "Engine cache")]
    cache_size: u32,

    /// The SavedModel's signature [default: serving_default, or the only one]
    #[arg(long, value_name = "NAME", help_heading = "TensorFlow")]
    signature: Option<String>,
    /// The tags of the SavedModel's graph [default: serve, or those of the only one]
    #[arg(long, value_name = "TAG", value_delimiter = ',', help_heading = "TensorFlow")]
    tags: Vec<String>,
    /// Make this tensor of a frozen graph an input; repeat for each [default: its placeholders]
    #[arg(long, value_name = "NODE[:N]", help_heading = "TensorFlow")]
    input_node: Vec<String>,
    /// Make this tensor of a frozen graph an output; repeat for each [default: its final nodes]
    #[arg(long, value_name = "NODE[:N]", help_heading = "TensorFlow")]
    output_node: Vec<String>,

    /// Run the nodes that do not convert on ONNX Runtime
    #[arg(long, help_heading = "Fallback")]
    fallback: bool,
    /// Keep this node out of TensorRT; repeat for each
    #[arg(long, value_name = "NAME", requires = "fallback", help_heading = "Fallback")]
    keep_out_node: Vec<String>,
    /// Keep these operators, or families of them, out of TensorRT
    #[arg(
        long,
        value_name = "OPERATOR|FAMILY",
        value_delimiter = ',',
        requires = "fallback",
        help_heading = "Fallback"
    )]
    keep_out_op: Vec<String>,
    /// Keep smaller segments out of TensorRT [default: judge each segment by its cost]
    #[arg(long, value_name = "NODES", requires = "fallback", help_heading = "Fallback")]
    min_segment_size: Option<usize>,

    /// The GPUs that TensorRT-RTX builds for [default: its own choice for `build`, or else `current`]
    #[arg(long = "target", value_name = "GPU", value_delimiter = ',', value_parser = targets(), help_heading = "Builder")]
    targets: Vec<Option<Architecture>>,
    /// The most scratch memory that a layer may use [default: the GPU's]
    #[arg(long, value_name = "MIB", help_heading = "Builder")]
    workspace: Option<u32>,
    /// From 0, the quickest build, to 5 [default: 3]
    #[arg(long, value_name = "LEVEL", value_parser = clap::value_parser!(u8).range(..=5), help_heading = "Builder")]
    optimization_level: Option<u8>,
}

/// `LOW:HIGH`.
#[derive(Clone)]
struct Ends([f64; 2]);

impl std::str::FromStr for Ends {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = |end: &str| end.trim().parse().ok();
        let ends = text.split_once(':').and_then(|(low, high)| Some([number(low)?, number(high)?]));
        ends.map(Self)
            .ok_or_else(|| format!("`{text}` is not two numbers as LOW:HIGH, such as 0:1"))
    }
}

fn state_pair(text: &str) -> Result<(String, String), &'static str> {
    let (output, input) = text.split_once('=').ok_or("it needs the form OUTPUT=INPUT")?;
    Ok((output.into(), input.into()))
}

fn precisions() -> impl TypedValueParser<Value = Precision> {
    let values = [
        ("fp32", "The model's own types, with exact float32 matmuls"),
        ("tf32", "The same, but the GPU may round the operands of float32 matmuls to 10 bits"),
        ("fp16", "Float16, except where that could overflow, underflow or lose integers"),
        ("bf16", "The same in bfloat16"),
        (
            "int8",
            "Weights and activations in 8-bit integers, within --max-error; the rest as for fp16",
        ),
        ("fp8", "The same in float8, for sm89 and newer"),
        ("int4", "Matmuls' weights in 4-bit integers, for sm80 and newer"),
        ("nvfp4", "Matmuls' weights and activations in 4-bit floats, for sm120 and newer"),
    ];
    PossibleValuesParser::new(values.map(|(name, help)| PossibleValue::new(name).help(help)))
        .try_map(|name| name.parse::<Precision>())
}

/// `default` is `None`.
fn targets() -> impl TypedValueParser<Value = Option<Architecture>> {
    let names = <Architecture as strum::VariantNames>::VARIANTS.iter().chain(&["default"]);
    PossibleValuesParser::new(names).map(|name| name.parse().ok())
}

fn selector(names: &[String], kinds: &[String]) -> Selector {
    Selector { names: names.iter().cloned().collect(), kinds: kinds.to_vec() }
}

impl ModelArgs {
    pub fn settings(&self) -> Result<Settings> {
        ensure!(
            self.targets.len() == 1 || !self.targets.contains(&None),
            "the target `default` cannot be combined with others"
        );
        let state: BTreeMap<_, _> = self.state.iter().cloned().collect();
        ensure!(state.len() == self.state.len(), "--state: an output is named twice");
        let cache = if self.no_cache { CacheSettings::off() } else { CacheSettings::default() };
        let gpus =
            (!self.targets.is_empty()).then(|| self.targets.iter().flatten().copied().collect());
        Ok(Settings {
            selection: Selection {
                signature: self.signature.clone(),
                tags: self.tags.clone(),
                inputs: self.input_node.clone(),
                outputs: self.output_node.clone(),
            },
            shapes: self.exported_shapes.clone().map_or_else(|| self.shapes.options(), Ok)?,
            precision: self.precision,
            calibration: self.calibrate.clone(),
            quantization: QuantizationSettings {
                weights_only: self.weights_only,
                max_error: self.max_error,
            },
            half: HalfSettings {
                float32: selector(&self.fp32_node, &self.fp32_op),
                inputs_and_outputs: self.half_io,
                input_ranges: self
                    .input_range
                    .iter()
                    .map(|range| (range.name.clone(), range.value.0))
                    .collect(),
                fast_sums: self.fast_sums,
            },
            port_types: Default::default(),
            narrow_float64: self.narrow_float64,
            context: self.context,
            state,
            weights: WeightStorage::of(self.strip_weights, self.refittable),
            fallback: self.fallback.then(|| Fallback {
                keep_out: selector(&self.keep_out_node, &self.keep_out_op),
                min_segment_size: self.min_segment_size,
            }),
            target: Target { gpus, ..Target::default() },
            builder: BuilderSettings {
                workspace_bytes: self.workspace.map(|mebibytes| u64::from(mebibytes) << 20),
                optimization_level: self.optimization_level,
                ..BuilderSettings::default()
            },
            cache: CacheSettings { largest_bytes: u64::from(self.cache_size) * MEGABYTE, ..cache },
        })
    }

    /// The options that give these settings' conversion, as the words of a command.
    pub fn words_for(settings: &Settings) -> Vec<String> {
        let Settings { shapes, precision, half, narrow_float64, fallback, .. } = settings;
        let mut words = Vec::new();
        let mut add = |option: &str, value: String| words.extend([option.to_owned(), value]);
        for options in shapes {
            options
                .shapes
                .iter()
                .for_each(|shape| add("--shape", format!("{}={}", shape.name, shape.value)));
            options
                .values
                .iter()
                .for_each(|values| add("--values", format!("{}={}", values.name, values.value)));
        }
        if *precision != Precision::Fp32 {
            add("--precision", precision.to_string());
        }
        half.float32.names.iter().for_each(|name| add("--fp32-node", name.clone()));
        half.float32.kinds.iter().for_each(|kind| add("--fp32-op", kind.clone()));
        for (name, [low, high]) in &half.input_ranges {
            add("--input-range", format!("{name}={low}:{high}"));
        }
        if let Some(Fallback { keep_out, min_segment_size }) = fallback {
            keep_out.names.iter().for_each(|name| add("--keep-out-node", name.clone()));
            keep_out.kinds.iter().for_each(|kind| add("--keep-out-op", kind.clone()));
            min_segment_size.inspect(|size| add("--min-segment-size", size.to_string()));
        }
        let flags = [
            ("--weights-only", settings.quantization.weights_only),
            ("--half-io", half.inputs_and_outputs),
            ("--fast-sums", half.fast_sums),
            ("--narrow-float64", *narrow_float64),
            ("--fallback", fallback.is_some()),
        ];
        words.extend(
            flags.into_iter().filter(|(_, is_set)| *is_set).map(|(flag, _)| flag.to_owned()),
        );
        words
    }
}
