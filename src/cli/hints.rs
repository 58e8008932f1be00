//! The options that answer the library's errors and refusals.

use std::collections::{BTreeSet, HashSet};

use trtforge_graph::DeclaredDim;

use crate::{Error, OpenInput, Range, Remedy, Setting};

/// Whose options a command takes.
#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    Trtforge,
    Trtexec,
}

/// A word of a command that is printed for the user to paste, quoted if a shell would read more into it.
pub fn shell_word(word: &str) -> String {
    match word.chars().all(|c| c.is_ascii_alphanumeric() || "_-.:=/".contains(c)) {
        true => word.into(),
        false => format!("'{}'", word.replace('\'', "'\\''")),
    }
}

/// What follows the reason for a refusal.
pub fn for_remedies(remedies: &BTreeSet<Remedy>) -> String {
    let hint = |remedy: &Remedy| match remedy {
        Remedy::InputShapes => "; --shape or --dim can fix the inputs' dimensions",
        Remedy::InputValues => " with --values",
        Remedy::DimensionRange => "; --dim NAME=MIN:OPT:MAX gives one",
        Remedy::NarrowFloat64 => "; pass --narrow-float64 to compute in float32 instead",
    };
    remedies.iter().map(hint).collect()
}

/// The lines of an error's message, with the options to change.
pub fn explained(error: &Error, dialect: Dialect) -> Vec<String> {
    match dialect {
        Dialect::Trtforge => in_trtforge_options(error),
        Dialect::Trtexec => in_trtexec_options(error),
    }
}

fn lines(text: String) -> Vec<String> {
    text.lines().map(String::from).collect()
}

/// What `exec` has no option for is left to another command.
fn in_trtexec_options(error: &Error) -> Vec<String> {
    let hint = |remedy: &Remedy| match remedy {
        Remedy::InputShapes => "; --shapes or --optShapes can fix the inputs' dimensions",
        Remedy::InputValues => " with --minShapes, --optShapes and --maxShapes",
        Remedy::DimensionRange => "",
        Remedy::NarrowFloat64 => "; `trtforge build` can compute it in float32",
    };
    let hints = |remedies: &BTreeSet<Remedy>| remedies.iter().map(hint).collect();
    let fallback =
        "`trtforge build` can leave such nodes to ONNX Runtime, and --loadEngine takes its result.";
    match error {
        Error::Refused(refused) => lines(format!("{}\n{fallback}", refused.explained(hints))),
        Error::Rejected { nodes, .. } if !nodes.is_empty() => {
            vec![error.to_string(), fallback.into()]
        }
        Error::Unbounded(_) => {
            vec![format!("{error}; give each one a shape, as in --shapes=NAME:1x3x224x224")]
        }
        #[cfg(feature = "tensorrt")]
        Error::TensorRt(crate::tensorrt::Error::Workspace(_)) => {
            vec![format!("{error}; raise --memPoolSize or --workspace, or leave it out")]
        }
        _ => vec![error.to_string()],
    }
}

fn in_trtforge_options(error: &Error) -> Vec<String> {
    vec![match error {
        Error::Refused(refused) => {
            let hint = "With --fallback, what does not convert runs on ONNX Runtime.";
            return lines(format!("{}\n{hint}", refused.explained(for_remedies)));
        }
        Error::Stranded(refused) => {
            let why = "Fallback does not help, since ONNX Runtime cannot run these either.";
            return lines(format!("{}\n{why}", refused.explained(for_remedies)));
        }
        Error::NoEngine(partition) => {
            return [vec![error.to_string()], super::print::outside_lines(partition)].concat();
        }
        Error::Unbounded(inputs) => {
            let has_caches = inputs.iter().any(|input| input.name.starts_with("past"));
            format!(
                "add these options, with numbers: {}; {error}{}",
                bounding_options(inputs).join(" "),
                if has_caches { "; or let --context N keep a decoder's caches" } else { "" }
            )
        }
        Error::Setting(setting, _) => match setting {
            Setting::Shapes => format!("--shape: {error}"),
            Setting::Dims => format!("--dim: {error}"),
            Setting::Values => format!("--values: {error}"),
            Setting::Fallback => format!("--fallback: {error}"),
            Setting::HalfInputsAndOutputs => format!("--half-io: {error}"),
            Setting::InputRanges => format!("--input-range: {error}"),
            Setting::Precision => {
                "--calibrate, --fp32-node, --fp32-op, --input-range, --fast-sums and --half-io need --precision fp16 or bf16, or a quantized one"
                    .into()
            }
            Setting::Calibration => format!("{error}; give a folder of inputs with --calibrate"),
            Setting::Quantization => format!("--max-error or --weights-only: {error}"),
            Setting::Target => format!("--target: {error}"),
            Setting::ParserVersion => format!("{error}; say which one builds the file with --tensorrt"),
            Setting::OperatorKinds => format!("{error}; `trtforge ops` lists both"),
            Setting::Context => format!("--context: {error}"),
            Setting::Weights => format!("--strip-weights or --refittable: {error}"),
            Setting::State => format!("--state: {error}"),
            Setting::Generation | Setting::NodeNames | Setting::PortTypes => error.to_string(),
        },
        Error::NotRefittable => format!("{error}; build it with --refittable"),
        Error::Rejected { nodes, can_fall_back: true, .. } if !nodes.is_empty() => {
            format!("{error}; with --fallback, that node runs on ONNX Runtime")
        }
        Error::TooInaccurate { .. } => format!("{error}; allow more with --max-error, or try --weights-only or a wider --precision"),
        Error::ContextFull { .. } => format!("{error}; raise --context"),
        Error::Pass(trtforge_passes::PassError::State(_)) => format!("--context: {error}"),
        Error::PortsTooNarrow { .. } => format!("{error}; leave out --half-io"),
        Error::BrokenAssumption(_) => format!("{error}; build it for such inputs with --calibrate or --input-range"),
        Error::NothingToQuantize { .. } => format!("{error}; --precision fp16 or fp32 builds it"),
        Error::Unverified(_) => format!("{error}; give those with --inputs"),
        #[cfg(feature = "tensorrt")]
        Error::TensorRt(crate::tensorrt::Error::Workspace(_)) => {
            format!("{error}; raise --workspace, or leave it out")
        }
        _ => error.to_string(),
    }]
}

fn bounding_options(inputs: &[OpenInput]) -> Vec<String> {
    let (mut options, mut seen) = (
        inputs.iter().flat_map(|input| options_for(input, inputs)).collect::<Vec<_>>(),
        HashSet::new(),
    );
    options.retain(|option| seen.insert(option.clone()));
    options
}

fn options_for(OpenInput { name, declared, ranges }: &OpenInput, all: &[OpenInput]) -> Vec<String> {
    let option = |flag: &str, value: String| format!("{flag} {}", shell_word(&value));
    let Some(declared) = declared else {
        return vec![option("--shape", format!("{name}=1x3x224x224"))];
    };
    let open =
        || declared.iter().zip(ranges).filter(|(_, range)| range.is_none()).map(|(dim, _)| dim);
    if open().all(|dim| *dim != DeclaredDim::Unknown) {
        let needed = open().filter(|dim| !OpenInput::follows_from(&dim.to_string(), all));
        return needed.map(|dim| option("--dim", format!("{dim}=MIN:OPT:MAX"))).collect();
    }
    let shape = |blank: &str, pick: fn(&Range<usize>) -> usize| {
        let sizes = ranges
            .iter()
            .map(|range| range.as_ref().map_or(blank.into(), |range| pick(range).to_string()));
        sizes.collect::<Vec<_>>().join("x")
    };
    let shapes = [shape("MIN", |r| r.min), shape("OPT", |r| r.opt), shape("MAX", |r| r.max)];
    vec![option("--shape", format!("{name}={}", shapes.join(":")))]
}
