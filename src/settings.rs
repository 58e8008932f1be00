//! How a model is compiled, as plain data.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use trtforge_formats::Selection;
use trtforge_graph::Selector;
use trtforge_layers::{Network, TacticSource, Target};
use trtforge_passes::quantization::{Format, Scheme};
use trtforge_tensor::DType;

use crate::error::bad_setting;
use crate::{
    Error, Model, Named, Precision, Profile, Range, Release, Result, Setting, ShapeOptions,
};

/// Everything that decides what a model becomes. The defaults give one float32 engine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The part of a TensorFlow model that [`Compiler::open`](crate::Compiler::open) reads.
    pub selection: Selection,
    /// The inputs' ranges, for each optimization profile. Empty for a model with fixed shapes.
    pub shapes: Vec<ShapeOptions>,
    /// The arithmetic that the engine may use.
    pub precision: Precision,
    /// Samples, as [`read_inputs`](crate::read_inputs) takes them, or a folder of those. Quantization
    /// takes its ranges and its error from them. A node that stays small on them may be in float16
    /// without a proof.
    pub calibration: Option<PathBuf>,
    /// The details of 16 bits, which a quantized precision uses too.
    pub half: HalfSettings,
    /// The details of the quantized precisions.
    pub quantization: QuantizationSettings,
    /// The types that these inputs and outputs have in the engine, which then casts them. A float
    /// may become another float, or as an input uint8. An int32 and an int64 may become each other.
    pub port_types: BTreeMap<String, DType>,
    /// Computes float64 tensors in float32, since TensorRT has no float64.
    pub narrow_float64: bool,
    /// Keeps a decoder's caches in its session, with room for this many tokens.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub context: Option<usize>,
    /// By the name of an output, the input that gets it in a session's next run.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub state: BTreeMap<String, String>,
    /// Whether the engine holds its weights.
    #[serde(skip_serializing_if = "WeightStorage::is_in_plan")]
    pub weights: WeightStorage,
    /// Runs the nodes that cannot be on TensorRT on ONNX Runtime.
    pub fallback: Option<Fallback>,
    /// The TensorRT and the GPUs to convert for.
    pub target: Target,
    /// The options of TensorRT's builder.
    pub builder: BuilderSettings,
    /// Where built engines and calibrations are kept.
    pub cache: CacheSettings,
}

/// Where an engine has its weights from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WeightStorage {
    /// The plan holds them.
    #[default]
    InPlan,
    /// Loading takes them from the model's files, and a build needs no memory for them.
    Stripped,
    /// The same, and [`Compiled::refit`](crate::Compiled::refit) can change them.
    Refittable,
}

impl WeightStorage {
    pub(crate) fn of(is_stripped: bool, is_refittable: bool) -> Self {
        match (is_refittable, is_stripped) {
            (true, _) => Self::Refittable,
            (false, true) => Self::Stripped,
            (false, false) => Self::InPlan,
        }
    }

    pub(crate) fn is_in_plan(&self) -> bool {
        *self == Self::InPlan
    }
}

impl Settings {
    /// `user` is what needs a plan with its weights.
    pub(crate) fn refuse_stripping(&self, user: &str) -> Result<()> {
        if !self.weights.is_in_plan() {
            bad_setting!(
                Weights,
                "only a session of one engine gives that its weights, and {user} cannot"
            );
        }
        Ok(())
    }

    pub(crate) fn has_state(&self) -> bool {
        self.context.is_some() || !self.state.is_empty()
    }

    /// `user` is what cannot keep state.
    pub(crate) fn refuse_state(&self, user: &str) -> Result<()> {
        let setting = if self.context.is_some() { Setting::Context } else { Setting::State };
        let problem = format!("only a session of one engine keeps state, and {user} cannot");
        if self.has_state() { Err(Error::Setting(setting, problem)) } else { Ok(()) }
    }

    pub(crate) fn scheme(&self) -> Option<Scheme> {
        let format = match self.precision {
            Precision::Fp32 | Precision::Tf32 | Precision::Fp16 | Precision::Bf16 => return None,
            Precision::Int8 => Format::Int8,
            Precision::Fp8 => Format::Fp8,
            Precision::Int4 => Format::Int4,
            Precision::Nvfp4 => Format::Nvfp4,
        };
        Some(Scheme {
            format,
            has_small_blocks: format == Format::Int4 && self.target.release == Release::Rtx1_7,
            has_activations: format != Format::Int4 && !self.quantization.weights_only,
        })
    }

    /// Fails if the details do not fit the precision, or a GPU that is named lacks it.
    pub(crate) fn check_precision(&self) -> Result<()> {
        let Self { precision, calibration, half, quantization, target, .. } = self;
        if precision.half_type().is_none()
            && (calibration.is_some() || *half != HalfSettings::default())
        {
            bad_setting!(
                Precision,
                "calibration and the details of 16 bits need fp16, bf16 or a quantized precision"
            );
        }
        let Some(scheme) = self.scheme() else {
            if *quantization != QuantizationSettings::default() {
                bad_setting!(
                    Quantization,
                    "{precision} quantizes nothing; int8, fp8, int4 and nvfp4 do"
                );
            }
            return Ok(());
        };
        match quantization.max_error {
            Some(error) if error.is_nan() || error <= 0.0 => {
                bad_setting!(Quantization, "the largest error must be above 0, and is {error}")
            }
            Some(_) if calibration.is_none() => {
                bad_setting!(Calibration, "an error budget needs samples to measure the error on")
            }
            _ => {}
        }
        if let Some([gpu, oldest]) = target.lacks(scheme.format.dtype()) {
            bad_setting!(Target, "{gpu} has no {precision}, which needs {oldest} or newer");
        }
        if matches!(target.release, Release::Parser(parser) if !parser.has_float4())
            && scheme.format == Format::Nvfp4
        {
            bad_setting!(ParserVersion, "nvfp4 needs TensorRT 10.8 or later");
        }
        Ok(())
    }

    /// Fails if a GPU that is named lacks the network's matmuls. With fallback, the build moves them out.
    pub(crate) fn check_matmuls(&self, network: &Network) -> Result<()> {
        let node =
            self.target.float32_matmul_on_turing(network).filter(|_| self.fallback.is_none());
        let Some(node) = node else { return Ok(()) };
        let remedy = match self.precision.half_type() {
            None => "use the precision fp16",
            Some(_) => "fp16 keeps it in float32, so calibrate on samples, or leave out sm75",
        };
        bad_setting!(
            Target,
            "TensorRT-RTX has no float32 matmul on sm75, which node `{node}` needs; {remedy}"
        )
    }

    /// A finished network in the form that asks TensorRT for the sums that are wanted.
    #[doc(hidden)]
    pub fn with_sums(&self, network: &Network) -> Network {
        if self.half.fast_sums { network.clone() } else { network.with_float32_sums(true) }
    }

    /// The ranges that are given for dimensions that no input has.
    pub(crate) fn inner_dims(&self, model: &Model) -> Vec<Named<Range<usize>>> {
        let of_inputs = Profile::dim_names(model);
        let dims = self.shapes.iter().take(1).flat_map(|options| &options.dims);
        dims.filter(|dim| !of_inputs.contains(&*dim.name)).cloned().collect()
    }

    pub(crate) fn max_error(&self) -> f64 {
        self.quantization.max_error.or(self.precision.default_max_error()).unwrap_or(0.0)
    }
}

/// What is quantized, and how much that may lose.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct QuantizationSettings {
    /// Leaves the activations in floats, as [`Precision::Int4`] always does. That needs no samples.
    pub weights_only: bool,
    /// The largest error of an output on the samples that are set aside: the root mean square of its
    /// differences, over its standard deviation.
    pub max_error: Option<f64>,
}

/// What goes into 16 bits.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HalfSettings {
    /// The nodes that stay in float32.
    pub float32: Selector,
    /// Gives the engine's float32 inputs and outputs the 16-bit type too.
    pub inputs_and_outputs: bool,
    /// By the name of an input, its least and its greatest value. A run outside them is an error.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub input_ranges: BTreeMap<String, [f64; 2]>,
    /// Lets TensorRT sum float16 matmuls and convolutions in float16, which may be faster, and which the
    /// evaluator does not check.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub fast_sums: bool,
}

/// What runs on ONNX Runtime, besides the nodes that do not convert.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Fallback {
    /// The nodes to keep out of TensorRT.
    pub keep_out: Selector,
    /// Keeps segments of fewer nodes out. By default each segment is judged by its cost.
    pub min_segment_size: Option<usize>,
}

/// The options of TensorRT's builder.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct BuilderSettings {
    /// The most scratch memory that a layer may use. By default the GPU's.
    pub workspace_bytes: Option<u64>,
    /// From 0, the quickest build, to 5. By default 3.
    pub optimization_level: Option<u8>,
    /// Allows TF32 at any precision, as trtexec does.
    pub tf32: bool,
    /// Keeps the names of the nodes behind each fused layer in the engine, for profiling.
    pub keep_node_names: bool,
    /// Lists the kernels in the build's report. That makes a detailed engine, as `keep_node_names` does.
    pub list_kernels: bool,
    /// Keeps not even the layers' own names, unless `keep_node_names` is set.
    pub hide_layer_names: bool,
    /// The kernels that the builder may not choose.
    pub excluded_tactics: Vec<TacticSource>,
    /// A file that keeps TensorRT 11's timings of kernels between builds.
    pub timing_cache: Option<PathBuf>,
}

/// The engine cache.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CacheSettings {
    /// `None` turns the cache off. By default `trtforge` in the user's cache folder.
    pub folder: Option<PathBuf>,
    /// Beyond this size, the entries that were used longest ago are removed.
    pub largest_bytes: u64,
}

impl Default for CacheSettings {
    fn default() -> Self {
        let folder = dirs::cache_dir().map(|folder| folder.join("trtforge"));
        Self { folder, largest_bytes: 10_000_000_000 }
    }
}

impl CacheSettings {
    /// Neither reuses an earlier engine nor keeps a new one.
    pub fn off() -> Self {
        Self { folder: None, ..Self::default() }
    }
}

/// `purpose` ends the message.
pub(crate) fn check_selector(selector: &Selector, model: &Model, purpose: &str) -> Result<()> {
    if selector.is_empty() {
        return Ok(());
    }
    if let Some(name) = selector.unknown_name(&model.graph) {
        bad_setting!(NodeNames, "the model has no node `{name}` to {purpose}");
    }
    if let Some(kind) = selector.unknown_kind() {
        bad_setting!(OperatorKinds, "`{kind}` is no operator and no family");
    }
    Ok(())
}
