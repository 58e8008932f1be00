//! What `--dump*` prints and `--export*` writes, with the fields of trtexec's JSON.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use trtforge_profiler::Summary;

use super::Reporting;
use super::summary::{inform, latency, milliseconds};
use crate::reports::{EngineReport, Kernel, KernelTensor, ReportedDim};
use crate::{Inference, LayerTimes, OutputFile, Shape, Tensor};

/// Writes an array with one item on each line, if there is a file for it.
fn export(file: &Option<PathBuf>, items: impl Iterator<Item = Value>) -> Result<()> {
    let Some(file) = file else { return Ok(()) };
    let lines: Vec<_> = items.map(|item| item.to_string()).collect();
    Ok(OutputFile::write(file, &["[\n", &lines.join(",\n"), "\n]\n"])?)
}

/// The steps of a run are laid end to end from its start.
pub fn times(reporting: &Reporting, runs: &[Inference], is_one_engine: bool) -> Result<()> {
    let item = |run: &Inference| {
        let [start, upload, compute, download] =
            [run.start, run.upload, run.compute, run.download].map(milliseconds);
        let (uploaded, computed) = (start + upload, start + upload + compute);
        json!({
            "startEnqMs": start, "endEnqMs": start + milliseconds(run.enqueue),
            "startH2dMs": start, "endH2dMs": uploaded,
            "startComputeMs": uploaded, "endComputeMs": computed,
            "startD2hMs": computed, "endD2hMs": computed + download,
            "h2dMs": upload, "computeMs": compute, "d2hMs": download,
            "latencyMs": milliseconds(latency(run, is_one_engine)),
        })
    };
    export(&reporting.export_times, runs.iter().map(item))
}

pub fn profile(reporting: &Reporting, layers: &[LayerTimes], passes: usize) -> Result<()> {
    let of_pass = |pass: usize| layers.iter().map(|layer| layer.times[pass]).sum();
    let whole: Vec<Duration> = (0..passes).map(of_pass).collect();
    let total = |times: &[Duration]| milliseconds(times.iter().sum());
    let figures = |times: &[Duration]| {
        let median = Summary::of(times).map_or(0.0, |summary| summary.median * 1e3);
        [
            total(times),
            total(times) / passes as f64,
            median,
            100.0 * total(times) / total(&whole).max(f64::MIN_POSITIVE),
        ]
    };
    if reporting.dump_profile {
        inform(format_args!("=== Profile ({passes} iterations ) ==="))?;
        inform("   Time(ms)     Avg.(ms)   Median(ms)   Time(%)   Layer")?;
        let rows = layers.iter().map(|layer| (&*layer.name, &layer.times));
        for (name, times) in rows.chain([("Total", &whole)]) {
            let [time, mean, median, percent] = figures(times);
            inform(format_args!("{time:11.2}{mean:13.4}{median:13.4}{percent:10.1}   {name}"))?;
        }
    }
    let item = |LayerTimes { name, times, .. }: &LayerTimes| {
        let [time, mean, median, percent] = figures(times);
        json!({ "name": name, "timeMs": time, "averageMs": mean, "medianMs": median, "percentage": percent })
    };
    export(
        &reporting.export_profile,
        [json!({ "count": passes })].into_iter().chain(layers.iter().map(item)),
    )
}

/// JSON has no NaN or infinity, so those are null in the file.
pub fn outputs(reporting: &Reporting, names: &[&str], tensors: &[Tensor]) -> Result<()> {
    let dimensions = |tensor: &Tensor| Shape(tensor.shape().to_vec()).to_string();
    let numbers = |tensor: &Tensor| -> Vec<String> {
        match tensor.dtype().is_float() {
            true => tensor.to_f32().iter().map(|number| format!("{number:?}")).collect(),
            false => tensor.to_i64().iter().map(i64::to_string).collect(),
        }
    };
    if reporting.dump_output {
        inform("Output Tensors:")?;
        for (name, tensor) in names.iter().zip(tensors) {
            inform(format_args!("{name}: ({})", dimensions(tensor)))?;
            inform(numbers(tensor).join(" "))?;
        }
    }
    let item = |(name, tensor): (&&str, &Tensor)| {
        let values: Vec<Value> =
            numbers(tensor).iter().map(|text| text.parse().unwrap_or_default()).collect();
        json!({ "name": name, "dimensions": dimensions(tensor), "values": values })
    };
    export(&reporting.export_output, names.iter().zip(tensors).map(item))
}

/// The kernels from the builder's log, with the inspector's names for their fields.
pub fn listed_layers(engine: &EngineReport, as_json: bool) -> Result<String> {
    let kernels =
        engine.kernels.as_ref().context("the builder's log does not list the engine's layers")?;
    let tensor = |tensor: &KernelTensor| {
        let sizes = tensor
            .shape
            .iter()
            .map(|dim| if let ReportedDim::Fixed(size) = dim { *size } else { -1 });
        json!({ "Dimensions": Vec::from_iter(sizes), "Format/Datatype": tensor.dtype })
    };
    let layer = |kernel: &Kernel| {
        let [inputs, outputs] =
            [&kernel.inputs, &kernel.outputs].map(|all| Vec::from_iter(all.iter().map(tensor)));
        let nodes =
            String::from_iter(kernel.nodes.iter().map(|node| format!("[ONNX Layer: {node}]")));
        json!({ "Name": kernel.name, "LayerType": kernel.kind, "Inputs": inputs, "Outputs": outputs, "Metadata": nodes })
    };
    if !as_json {
        let line = |kernel: &Kernel| {
            format!("Name: {}, LayerType: {}, {}\n", kernel.name, kernel.kind, kernel.signature())
        };
        return Ok(kernels.iter().map(line).collect());
    }
    let ports = engine.inputs.iter().chain(&engine.outputs).map(|port| &port.name);
    Ok(json!({ "Layers": Vec::from_iter(kernels.iter().map(layer)), "Bindings": Vec::from_iter(ports) }).to_string())
}

/// `describe` gives each engine's text, as JSON or not. A model with several engines has an array of them in the file.
pub fn layer_information(
    reporting: &Reporting,
    describe: impl Fn(bool) -> Result<Vec<String>>,
) -> Result<()> {
    if reporting.dump_layer_info {
        inform("Layer Information:")?;
        describe(false)?.iter().flat_map(|text| text.lines()).try_for_each(inform)?;
    }
    let Some(file) = &reporting.export_layer_info else { return Ok(()) };
    Ok(match &describe(true)?[..] {
        [only] => OutputFile::write(file, &[only]),
        several => OutputFile::write(file, &["[", &several.join(","), "]\n"]),
    }?)
}
