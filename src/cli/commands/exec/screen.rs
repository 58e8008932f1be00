//! trtexec's other options. They are taken out before parsing, so that one error can list all that
//! cannot be honoured, and so that no help or suggestion offers them.

use std::ffi::OsString;

use super::values::{io_formats, workspace_pool};
use crate::cli::terminal::note;

/// Options that change nothing here, separated by spaces, and why.
const WITHOUT_EFFECT: [(&str, &str); 9] = [
    (
        "minShapesCalib optShapesCalib maxShapesCalib calibProfile",
        "calibration takes its shapes from the samples",
    ),
    (
        "avgTiming minTiming noBuilderCache noCompilationCache heuristic maxTactics",
        "the builder's search keeps its defaults",
    ),
    ("allowGPUFallback", "every layer is on the GPU"),
    ("directIO", "inputs and outputs are always linear"),
    ("explicitPrecision precisionConstraints strictTypes", "the network is strongly typed"),
    ("exposeDMA threads", "inferences run one at a time"),
    ("pluginInstanceNorm pi ignoreParsedPluginLibs", "no plugin is used"),
    ("tempdir tempfileControls asyncFileReader", "trtforge reads the engine itself"),
    ("monitorMemory", "the builder's memory is not reported"),
];

/// Options that cannot be honoured, and the way forward.
const REFUSED: [(&str, &str); 15] = [
    (
        "useDLACore buildDLAStandalone layerDeviceTypes adjustForDLA reportCapabilityDLA uint8AsymmetricQuantizationDLA",
        "trtforge builds for GPUs only; leave it out to run on the GPU, or use trtexec for the DLA",
    ),
    (
        "plugins staticPlugins dynamicPlugins setPluginsToSerialize safetyPlugins enablePluginOverride",
        "no plugin library is loaded; leave it out, and `trtforge check` shows whether each node converts without it",
    ),
    (
        "layerPrecisions layerOutputTypes",
        "leave it out, as --fp16 keeps what needs it in float32; `trtforge build` can pin more nodes",
    ),
    ("batch maxBatch", "the batch is an axis of the inputs; give it in --shapes"),
    (
        "deploy model output uff uffInput uffNHWC",
        "Caffe and UFF are not read; give an ONNX or TensorFlow model to --onnx",
    ),
    (
        "streams infStreams",
        "inferences run one at a time; leave it out, or use a context for each thread from Rust",
    ),
    ("useProfile", "the profile follows from the shapes; give --shapes that lie in it"),
    ("sparsity", "weights are dense; leave it out, which gives the same results"),
    (
        "dumpRefit timeRefit",
        "a refit goes by the model's own names, and is timed as part of `trtforge refit`; leave it out",
    ),
    (
        "allowWeightStreaming weightStreamingBudget",
        "an engine has all its weights on the GPU; leave it out, or quantize them",
    ),
    (
        "versionCompatible vc excludeLeanRuntime useRuntime leanDLLPath hardwareCompatibilityLevel runtimePlatform computeCapabilities useGpu",
        "leave it out: with --skipInference, TensorRT-RTX builds for several GPUs, and `trtforge build` can name them",
    ),
    ("safe consistency restricted", "the safety runtime is not supported; use trtexec for it"),
    (
        "loadRefOutputs refPair atol rtol accuracyAlgorithm accuracyThreshold markDebug saveDebugTensors saveAllDebugTensors markUnfusedTensorsAsDebugTensors",
        "`trtforge verify` compares results, and finds the node at fault",
    ),
    (
        "dumpRawBindingsToFile dumpOptimizationProfile timeDeserialize getPlanVersionOnly",
        "leave it out; --exportOutput, --dumpLayerInfo and --trace report on an engine",
    ),
    (
        "maxAuxStreams preview tilingOptimizationLevel l2LimitForTiling errorOnTimingCacheMiss allocationStrategy persistentCacheRatio useManagedMemory idleTime sleepTime",
        "leave it out, for TensorRT's default",
    ),
];

/// Values of refused options that ask for what happens anyway.
const DEFAULTS: [&str; 8] = [
    "streams=1",
    "infStreams=1",
    "useProfile=0",
    "useRuntime=full",
    "sparsity=disable",
    "hardwareCompatibilityLevel=none",
    "allocationStrategy=static",
    "useDLACore=-1",
];

enum Verdict {
    /// For the parser.
    Keep,
    Drop,
    NoEffect(&'static str),
    Refuse(String),
    Unknown,
}

fn judge(word: &OsString, is_known: impl Fn(&str) -> bool) -> Verdict {
    let word = word.to_string_lossy();
    let Some(option) = word.strip_prefix("--") else { return Verdict::Keep };
    let (name, value) =
        option.split_once('=').map_or((option, None), |(name, value)| (name, Some(value)));
    let find = |table: &[(&str, &'static str)]| {
        Some(table.iter().find(|(names, _)| names.split(' ').any(|listed| listed == name))?.1)
    };
    let objection = match (name, value) {
        _ if DEFAULTS.contains(&option) => return Verdict::Drop,
        ("inputIOFormats" | "outputIOFormats", Some(value)) => io_formats(value).err(),
        ("memPoolSize", Some(value)) => workspace_pool(value).err(),
        _ => find(&REFUSED).map(String::from),
    };
    match (objection, find(&WITHOUT_EFFECT)) {
        (Some(objection), _) => Verdict::Refuse(objection),
        (_, Some(reason)) => Verdict::NoEffect(reason),
        _ if is_known(name) => Verdict::Keep,
        _ => Verdict::Unknown,
    }
}

/// Returns the words for the parser, or prints the options that `exec` refuses and returns `None`.
pub fn screen(words: Vec<OsString>, cli: &clap::Command) -> Option<Vec<OsString>> {
    let command = words.iter().skip(1).find_map(|word| cli.find_subcommand(word));
    let Some(exec) = command.filter(|command| command.get_name() == "exec") else {
        return Some(words);
    };
    let is_known = |name: &str| {
        let mut options = exec.get_arguments().chain(cli.get_arguments());
        name == "help"
            || options.any(|option| {
                option.get_long() == Some(name)
                    || option.get_all_aliases().is_some_and(|all| all.contains(&name))
            })
    };
    let judged: Vec<_> = words.into_iter().map(|word| (judge(&word, is_known), word)).collect();
    let is_refused = judged.iter().any(|(verdict, _)| matches!(verdict, Verdict::Refuse(_)));
    if is_refused {
        note("error: exec cannot honour these options:");
    }
    for (verdict, word) in &judged {
        match (verdict, word.display(), is_refused) {
            (Verdict::Refuse(way), word, _) => note(format_args!("  {word}: {way}")),
            (Verdict::Unknown, word, true) => note(format_args!(
                "  {word}: it is unknown; `trtforge exec --help` lists the options"
            )),
            (Verdict::NoEffect(reason), word, false) => {
                note(format_args!("note: {word} has no effect, since {reason}"))
            }
            _ => {}
        }
    }
    let kept = judged
        .into_iter()
        .filter(|(verdict, _)| matches!(verdict, Verdict::Keep | Verdict::Unknown));
    (!is_refused).then(|| kept.map(|(_, word)| word).collect())
}
