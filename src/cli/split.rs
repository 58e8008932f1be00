//! Splits a model, and tells what runs where.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde_json::{Value, json};
use trtforge_fallback::onnx_runtime::Library;
use trtforge_fallback::{Cause, NodeReport, Place, Plan, Request};
use trtforge_layers::{Network, Port};

use super::{Environment, model};
use crate::{Model, Profile};

const NAMES_SHOWN: usize = 5;

/// A plan that is to be built or run.
pub fn plan(
    model: &Model,
    profile: Profile,
    request: &Request,
    args: &model::Args,
    environment: &Environment,
) -> Result<Plan> {
    let mut plan = environment.measure("convert", || Plan::new(model, profile, request))?;
    args.narrow_aloud(plan.segments.iter_mut().map(|segment| &mut segment.compiled));
    if !plan.departures().is_empty() {
        Library::load()?;
    }
    Ok(plan)
}

fn total<'n>(nodes: impl Iterator<Item = &'n NodeReport>) -> (usize, u64) {
    nodes.fold((0, 0), |(count, flops), node| (count + 1, flops.saturating_add(node.cost.flops)))
}

/// A segment's nodes and FLOPs.
pub fn size(plan: &Plan, segment: usize) -> (usize, u64) {
    total(plan.nodes.iter().filter(|node| node.place == Place::Segment(segment)))
}

/// The nodes and FLOPs on TensorRT, and those of all nodes that compute.
fn shares(plan: &Plan) -> [(usize, u64); 2] {
    let computing = || plan.nodes.iter().filter(|node| node.place != Place::Resolved);
    [total(computing().filter(|node| matches!(node.place, Place::Segment(_)))), total(computing())]
}

pub fn summary(plan: &Plan) -> String {
    let [(nodes, flops), (all_nodes, all_flops)] = shares(plan);
    // Rounded down, so that 100% means all.
    let percent = (u128::from(flops) * 100).checked_div(all_flops.into());
    let share =
        percent.map_or(String::new(), |percent| format!(", with {percent}% of the known FLOPs"));
    let segments = if plan.segments.len() == 1 { "segment" } else { "segments" };
    format!(
        "TensorRT runs {nodes} of the {all_nodes} nodes that compute{share}, in {} {segments}.",
        plan.segments.len()
    )
}

pub fn some_of(names: &[impl std::borrow::Borrow<str>]) -> String {
    let (shown, more) = names.split_at(names.len().min(NAMES_SHOWN));
    let more = if more.is_empty() { String::new() } else { format!(" and {} more", more.len()) };
    format!("`{}`{more}", shown.join("`, `"))
}

/// What left TensorRT, and why.
pub fn explanation(plan: &Plan) -> Vec<String> {
    let mut lines = Vec::new();
    for (departure, nodes) in plan.departures() {
        let mut by_operator: BTreeMap<String, Vec<&str>> = BTreeMap::new();
        nodes.iter().for_each(|node| {
            by_operator.entry(node.kind.to_string()).or_default().push(&node.name)
        });
        lines.push(format!("On ONNX Runtime, since {}:", departure.reason));
        for (operator, names) in by_operator {
            lines.push(format!("  {operator}: {}", some_of(&names)));
        }
    }
    let is_affected = plan.departures().keys().any(|departure| departure.cause == Cause::Tied);
    let failure = plan.inference_failure.as_ref().filter(|_| is_affected);
    lines.extend(
        failure.map(|error| format!("Only the types that the model declares are known. {error}")),
    );
    lines
}

pub fn ports_json(network: &Network, ports: &[Port]) -> Value {
    let port = |port: &Port| {
        let ty = &network[port.tensor];
        let shape: Value = ty
            .shape
            .iter()
            .map(|dim| dim.fixed().map_or_else(|| dim.to_string().into(), Value::from))
            .collect();
        json!({ "name": port.name, "type": ty.dtype.to_string(), "shape": shape })
    };
    ports.iter().map(port).collect()
}

pub fn json(plan: &Plan) -> Value {
    let [(nodes, flops), (all_nodes, all_flops)] = shares(plan);
    let mut members = vec![Vec::new(); plan.segments.len()];
    for node in &plan.nodes {
        if let Place::Segment(number) = node.place {
            members[number].push(node);
        }
    }
    let names =
        |nodes: &[&NodeReport]| nodes.iter().map(|node| node.name.as_str()).collect::<Value>();
    let segments = plan.segments.iter().zip(members).map(|(segment, members)| {
        let network = &segment.compiled.network;
        json!({
            "name": segment.name,
            "nodes": names(&members),
            "flops": total(members.into_iter()).1,
            "inputs": ports_json(network, &network.inputs),
            "outputs": ports_json(network, &network.outputs),
        })
    });
    let outside = plan.departures().into_iter().map(|(departure, nodes)| {
        let cause = match departure.cause {
            Cause::Refused => "refused",
            Cause::Rejected => "rejected",
            Cause::KeptOut => "kept_out",
            Cause::Tied => "tied",
            Cause::Unprofitable => "unprofitable",
        };
        let operators: BTreeSet<_> = nodes.iter().map(|node| node.kind.to_string()).collect();
        json!({ "cause": cause, "reason": departure.reason, "ops": operators, "nodes": names(&nodes) })
    });
    json!({
        "nodes": all_nodes,
        "nodes_on_tensorrt": nodes,
        "flops": all_flops,
        "flops_on_tensorrt": flops,
        "segments": segments.collect::<Value>(),
        "outside": outside.collect::<Value>(),
    })
}
