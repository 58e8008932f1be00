//! The lines that several commands print for the library's reports.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::Result;

use super::hints;
use super::terminal::{note, say};
use crate::reports::units::bytes;
use crate::reports::{
    MeasuredError, MeasuredOn, PartitionReport, PrecisionReport, QuantizationReport, RetypedPort,
    SavedFile, WaitReport, some_of,
};

/// The most causes, and operators for one cause, that are printed.
const MOST_SHOWN: usize = 6;

/// What left TensorRT, and why.
pub fn outside_lines(partition: &PartitionReport) -> Vec<String> {
    let mut lines = Vec::new();
    for group in partition.outside.iter().take(MOST_SHOWN) {
        let (reason, hint) =
            (&group.departure.reason, hints::for_remedies(&group.departure.remedies));
        lines.push(format!("On ONNX Runtime, since {reason}{hint}:"));
        let mut operators: Vec<_> = group.by_operator.iter().collect();
        operators.sort_by_key(|(_, names)| Reverse(names.len()));
        let (shown, rest) = operators.split_at(operators.len().min(MOST_SHOWN));
        lines.extend(
            shown.iter().map(|(operator, names)| format!("  {operator}: {}", some_of(names))),
        );
        if !rest.is_empty() {
            let nodes: usize = rest.iter().map(|(_, names)| names.len()).sum();
            lines.push(format!("  and {nodes} nodes of {} other operators", rest.len()));
        }
    }
    if let Some(rest) = partition.outside.get(MOST_SHOWN..).filter(|rest| !rest.is_empty()) {
        let nodes: usize = rest.iter().map(|group| group.nodes.len()).sum();
        lines.push(format!("{nodes} more nodes are on ONNX Runtime for {} other reasons; `check --json` lists all.", rest.len()));
    }
    if !partition.unbounded_dims.is_empty() {
        lines.push(format!(
            "The dimensions that have no bound: {}",
            some_of(&partition.unbounded_dims)
        ));
    }
    let failure = partition.inference_failure.iter();
    lines.extend(
        failure.map(|error| format!("Only the types that the model declares are known. {error}")),
    );
    lines
}

/// Where the host waits for the GPU.
pub fn wait_lines(waits: &WaitReport) -> Vec<String> {
    let dimensions = match waits.dimensions.len() {
        0 => "Waits for a dimension that data decides: none".into(),
        count => format!(
            "Waits for a dimension that data decides: {count}, at {}",
            some_of(&waits.dimensions)
        ),
    };
    let conditions = Some(&waits.conditions).filter(|nodes| !nodes.is_empty());
    let conditions = conditions.map(|nodes| {
        format!("Loops and conditionals whose control the host waits for: {}", some_of(nodes))
    });
    [dimensions].into_iter().chain(conditions).collect()
}

/// Such as `91% int8, 9% float16`, from the largest. Shares below half a percent are left out.
fn shares(amounts: &BTreeMap<String, u64>) -> String {
    let total: f64 = amounts.values().map(|&amount| amount as f64).sum();
    let mut amounts: Vec<_> =
        amounts.iter().filter(|(_, amount)| **amount as f64 * 200.0 > total).collect();
    amounts.sort_by_key(|(_, amount)| Reverse(**amount));
    let share =
        |(name, &amount): (&String, &u64)| format!("{:.0}% {name}", amount as f64 * 100.0 / total);
    amounts.into_iter().map(share).collect::<Vec<_>>().join(", ")
}

fn quantization_lines(report: &QuantizationReport) -> Vec<String> {
    let QuantizationReport { max_error, set_aside, .. } = report;
    let origin = if report.cached { ", from the cache" } else { "" };
    let mut lines = vec![match report.error {
        Some(error) => format!("Quantized with an error of {error:.4} on the samples set aside ({set_aside}), where {max_error} is allowed{origin}."),
        None => "Quantized without samples, so the error on real inputs is unknown. --calibrate measures and limits it, and rounds better.".into(),
    }];
    lines.extend(
        (!report.flops.is_empty())
            .then(|| format!("FLOPs of matmuls and convolutions: {}.", shares(&report.flops))),
    );
    lines.push(format!(
        "Weights, {}: {}.",
        bytes(report.weight_bytes.values().sum()),
        shares(&report.weight_bytes)
    ));
    lines.extend(report.kept_wide.iter().map(|group| {
        format!("Kept in {}, since {}: {}", group.kind, group.reason, some_of(&group.nodes))
    }));
    lines.extend(report.oldest_gpu.map(|gpu| format!("These types run on {gpu} and newer.")));
    lines.extend(report.not_accelerated.iter().map(|reason| format!("Speed: {reason}.")));
    lines
}

fn measured_lines(precision: &PrecisionReport) -> Vec<String> {
    let Some(MeasuredError { on, sets, error, limit, widened, cached }) = &precision.measured
    else {
        let line = |reason| {
            format!(
                "Not measured, since the model runs on no generated inputs ({reason}). --calibrate measures it on real ones."
            )
        };
        return precision.not_measured.iter().map(line).collect();
    };
    let on = if *on == MeasuredOn::Samples { "the samples" } else { "generated inputs" };
    let origin = if *cached { ", from the cache" } else { "" };
    let measured = format!(
        "Measured beside float32 on {on} ({sets}): the worst error is {error:.1e}, where {limit} is allowed{origin}."
    );
    let widened =
        (!widened.is_empty()).then(|| format!("Widened to float32 for that: {}", some_of(widened)));
    [measured].into_iter().chain(widened).collect()
}

/// The share of the work that is in 16 bits or quantized, and what was assumed for it.
pub fn precision_lines(precision: &PrecisionReport) -> Vec<String> {
    let hint =
        if precision.may_gain_from_calibration { " With --calibrate, more may be." } else { "" };
    let share = precision.matmul_flops.map(|flops| match flops.percent_in_16_bits() {
        percent if flops.is_complete || percent == 100 => format!("{percent}% of the FLOPs of matmuls and convolutions are in 16 bits.{hint}"),
        _ => format!("Some matmuls or convolutions stay in float32; data decides their share of the FLOPs.{hint}"),
    });
    let share = precision.quantization.as_ref().map_or(Vec::from_iter(share), quantization_lines);
    let assumptions = precision.assumptions.iter();
    let assumptions =
        assumptions.map(|item| format!("Assumed: {}: {}", item.assumption, some_of(&item.names)));
    share.into_iter().chain(measured_lines(precision)).chain(assumptions).collect()
}

/// Tells on stderr what a command's conversion assumed, and what it left to ONNX Runtime.
pub fn note_conversion(precision: &PrecisionReport, partition: Option<&PartitionReport>) {
    precision_lines(precision)
        .into_iter()
        .chain(partition.into_iter().flat_map(outside_lines))
        .for_each(note);
}

/// Tells what a saved file has besides the model's own inputs, outputs and nodes.
pub fn what_was_saved(
    retyped: &[RetypedPort],
    partition: Option<&PartitionReport>,
    files_beside: &[SavedFile],
) -> Result<()> {
    for RetypedPort { name, in_model, in_engine } in retyped {
        note(format_args!(
            "note: TensorRT has no {in_model} inputs or outputs, so `{name}` is {in_engine} in the engine"
        ));
    }
    if let Some(partition) = partition {
        say(partition.summary())?;
        outside_lines(partition).iter().try_for_each(say)?;
    }
    for SavedFile { path, bytes: size } in files_beside {
        say(format_args!("Wrote {} ({}), which the model needs.", path.display(), bytes(*size)))?;
    }
    Ok(())
}
