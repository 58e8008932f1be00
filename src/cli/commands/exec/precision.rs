//! From trtexec's flags for types to one precision.

use std::io::Read;
use std::path::Path;

use anyhow::{Result, ensure};
use trtforge_converters::rounds_to_quantized;
use trtforge_graph::Node;

use super::Building;
use crate::cli::terminal::note;
use crate::{Model, Precision, QuantizationSettings, Settings};

fn is_quantized(model: &Model) -> bool {
    let mut nodes = model.graph.nodes.iter().flat_map(Node::with_inner_nodes);
    nodes
        .any(|node| rounds_to_quantized(node.kind) || node.kind.key().ends_with("DequantizeLinear"))
}

/// TensorRT's calibrators start their files with its version, as `TRT-8601-EntropyCalibration2`.
fn is_calibration_cache(path: &Path) -> bool {
    let mut start = [0; 4];
    path.is_file()
        && std::fs::File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && start == *b"TRT-"
}

/// The default settings with this precision.
pub fn settings(options: &Building, model: &Model) -> Result<Settings> {
    let flags = [
        (options.int8, Precision::Int8),
        (options.fp8, Precision::Fp8),
        (options.int4, Precision::Int4),
    ];
    let asked: Vec<_> = flags.into_iter().filter(|flag| flag.0).map(|flag| flag.1).collect();
    match asked[..] {
        [] if options.calib.is_some() => {
            note("note: --calib has no effect without --int8, --fp8 or --int4")
        }
        [] => {}
        [first, ..] if is_quantized(model) => note(format_args!(
            "note: the model is quantized already and keeps its types, so --{first} changes nothing"
        )),
        [precision, ..] => {
            ensure!(
                asked.len() == 1,
                "a float model is quantized to one type; give just one of --int8, --fp8 and --int4"
            );
            ensure!(
                options.calib.is_some() || precision == Precision::Int4,
                "--{precision} needs the ranges of a float model's activations. trtexec makes those up, and its results are then wrong; give real inputs with --calib=DIR, or a model with Q/DQ nodes"
            );
            if let Some(path) = &options.calib {
                ensure!(
                    !is_calibration_cache(path),
                    "{} is a calibration cache, whose ranges give no error to measure; give --calib the inputs that it was made from",
                    path.display()
                );
            }
            if options.bf16 {
                note(format_args!(
                    "note: beside --{precision} the 16-bit type is float16, so --bf16 has no effect"
                ));
            }
            let quantization =
                QuantizationSettings { max_error: options.max_error, weights_only: false };
            return Ok(Settings {
                precision,
                calibration: options.calib.clone(),
                quantization,
                ..Settings::default()
            });
        }
    }
    if options.fp16 && options.bf16 {
        note("note: an engine has one 16-bit type, so --bf16 has no effect beside --fp16");
    }
    let precision = match (options.fp16, options.bf16) {
        (true, _) => Precision::Fp16,
        (_, true) => Precision::Bf16,
        _ => Precision::Fp32,
    };
    Ok(Settings { precision, ..Settings::default() })
}
