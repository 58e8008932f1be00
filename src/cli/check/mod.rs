//! `trtforge check`: runs the real converters, and builds nothing.

mod page;

use std::cmp::Reverse;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use serde_json::{Value, json};
use trtforge_fallback::{Cause, Plan};
use trtforge_precision::Reason;
use trtforge_runtime::{Refused, StaticCost};

use super::precision::Narrowed;
use super::terminal::{note, say, say_json, say_lines};
use super::units::{bytes, flops};
use super::{Environment, Status, model, split};
use crate::{Compiled, Error, Unbounded};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: model::Args,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// Print the layers that TensorRT would get
    #[arg(long, conflicts_with = "json")]
    layers: bool,
    /// Write a page that shows the graph, coloured by segment
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

pub fn run(args: &Args, environment: &Environment) -> Result<Status> {
    let model = args.model.read(environment)?;
    let (nodes, profile) =
        (model.graph.node_count(), args.model.profile(&model, Unbounded::Allow)?);
    let request = args.model.request(&model)?;
    let convert = || crate::compile(&model, profile.clone(), request.options, request.registry);
    let mut whole = match environment.measure("convert", convert) {
        Ok(compiled) => Ok(compiled),
        Err(Error::Refused(refused)) => Err(refused),
        Err(error) => return Err(error.into()),
    };
    let needs_plan =
        whole.is_err() || args.json || args.html.is_some() || !request.keep_out.is_empty();
    let mut plan = match needs_plan
        .then(|| environment.measure("convert", || Plan::new(&model, profile, &request)))
        .transpose()
    {
        Err(stranded @ trtforge_fallback::Error::Stranded(_)) => {
            return report_stranded(args, nodes, whole.err(), stranded);
        }
        plan => plan?,
    };
    if plan
        .iter()
        .flat_map(Plan::departures)
        .any(|(departure, _)| departure.cause == Cause::KeptOut)
    {
        whole = Err(Refused::default());
    }
    let networks: Vec<_> = match &mut whole {
        Ok(compiled) => vec![compiled],
        Err(_) => plan
            .iter_mut()
            .flat_map(|plan| &mut plan.segments)
            .map(|segment| &mut segment.compiled)
            .collect(),
    };
    let narrowed = args.model.narrow(networks);
    if let Some((path, plan)) = args.html.as_ref().zip(plan.as_ref()) {
        environment.create_output(path)?.finish(page::of(plan, &args.model.path).as_bytes())?;
    }
    match (&whole, &plan) {
        (Ok(compiled), Some(plan)) if args.json => {
            say_json(&with_split(converted_json(nodes, compiled), plan, &narrowed))?
        }
        (Ok(compiled), _) if args.layers => say_lines(&compiled.network)?,
        (Ok(compiled), _) => describe(nodes, compiled)?,
        (Err(refused), Some(plan)) if args.json => {
            say_json(&with_split(refused_json(nodes, refused), plan, &narrowed))?
        }
        (Err(_), Some(plan)) if args.layers && args.model.fallback => {
            plan.segments.iter().try_for_each(|segment| {
                say_lines(format_args!("# {}\n{}", segment.name, segment.compiled.network))
            })?
        }
        (Err(refused), Some(plan)) => describe_split(plan, refused, args.model.fallback)?,
        (Err(_), None) => unreachable!("a refused model is planned"),
    }
    if !args.json && !args.layers {
        for (reason, nodes) in &narrowed.report.float32 {
            say(format_args!("In float32, since {reason}:"))?;
            say(format_args!("  {}", split::some_of(nodes)))?;
        }
        narrowed.summary().iter().try_for_each(say)?;
    }
    Ok(if whole.is_ok() || args.model.fallback { Status::Done } else { Status::Refused })
}

/// For a model that cannot be split either.
fn report_stranded(
    args: &Args,
    nodes: usize,
    refused: Option<Refused>,
    stranded: trtforge_fallback::Error,
) -> Result<Status> {
    if args.html.is_some() {
        note("note: no page is written, since the model cannot be split");
    }
    match refused {
        Some(refused) if args.json => say_json(&refused_json(nodes, &refused))?,
        Some(refused) if !args.model.fallback => say_lines(refused)?,
        _ => return Err(stranded.into()),
    }
    Ok(Status::Refused)
}

fn with_split(mut report: Value, plan: &Plan, narrowed: &Narrowed) -> Value {
    let group = |(reason, nodes): (&Reason, &Vec<Arc<str>>)| {
        let nodes: Value = nodes.iter().map(|node| &**node).collect();
        json!({ "reason": reason.to_string(), "nodes": nodes })
    };
    report["float32"] = narrowed.report.float32.iter().map(group).collect();
    let assumptions = narrowed.report.assumptions().into_iter();
    report["assumptions"] =
        assumptions.map(|(text, names)| json!({ "assumption": text, "names": names })).collect();
    if let [half, all @ (1..)] = narrowed.product_flops {
        report["product_flops"] = json!({ "in_16_bits": half, "all": all });
    }
    report["split"] = split::json(plan);
    report
}

fn describe_split(plan: &Plan, refused: &Refused, has_fallback: bool) -> Result<()> {
    if !has_fallback {
        say("The model does not convert. With --fallback it would be split like this.")?;
        refused.ports.iter().try_for_each(|port| say(format_args!("  {port}")))?;
    }
    say(split::summary(plan))?;
    for (number, segment) in plan.segments.iter().enumerate() {
        let (nodes, cost) = split::size(plan, number);
        say(format_args!("{}: {nodes} nodes, {}", segment.name, flops(cost)))?;
        say_ports(&segment.compiled)?;
    }
    split::explanation(plan).iter().try_for_each(say)
}

fn say_ports(compiled: &Compiled) -> Result<()> {
    let network = &compiled.network;
    for (direction, ports) in [("input ", &network.inputs), ("output", &network.outputs)] {
        ports.iter().try_for_each(|port| {
            say(format_args!("  {direction}  {}: {}", port.name, network[port.tensor]))
        })?;
    }
    Ok(())
}

const HEAVIEST: usize = 5;

fn describe(nodes: usize, compiled: &Compiled) -> Result<()> {
    let network = &compiled.network;
    say(format_args!("All {nodes} nodes convert, to {} layers.", network.layers.len()))?;
    say_ports(compiled)?;
    let (total, by_node) = compiled.static_costs();
    let dynamic = compiled.profile.inputs.iter().filter(|input| input.is_dynamic());
    let at: String =
        dynamic.map(|input| format!(", {}={}", input.name, input.range().opt)).collect();
    say(format_args!(
        "Cost: {}, {} of weights{}",
        flops(total.flops),
        bytes(total.weight_bytes),
        at.replacen(',', ", with", 1)
    ))?;
    for (node, cost) in heaviest(by_node) {
        say(format_args!("  {:>12}  {:>9}  {node}", flops(cost.flops), bytes(cost.weight_bytes)))?;
    }
    Ok(())
}

/// The nodes with the most arithmetic, then those with the most weights.
fn heaviest(mut nodes: Vec<(&str, StaticCost)>) -> Vec<(&str, StaticCost)> {
    nodes.retain(|(_, cost)| *cost != StaticCost::default());
    nodes.sort_by_key(|(_, cost)| Reverse(cost.flops));
    let mut rest = nodes.split_off(HEAVIEST.min(nodes.len()));
    rest.retain(|(_, cost)| cost.weight_bytes > 0);
    rest.sort_by_key(|(_, cost)| Reverse(cost.weight_bytes));
    nodes.extend(rest.into_iter().take(HEAVIEST));
    nodes
}

fn converted_json(nodes: usize, compiled: &Compiled) -> Value {
    let (network, (total, by_node)) = (&compiled.network, compiled.static_costs());
    let cost = |(node, cost): (&str, StaticCost)| json!({ "node": node, "flops": cost.flops, "weight_bytes": cost.weight_bytes });
    json!({
        "converts": true,
        "nodes": nodes,
        "refusals": [],
        "layers": network.layers.len(),
        "flops": total.flops,
        "weight_bytes": total.weight_bytes,
        "heaviest": heaviest(by_node).into_iter().map(cost).collect::<Value>(),
        "inputs": split::ports_json(network, &network.inputs),
        "outputs": split::ports_json(network, &network.outputs),
    })
}

fn refused_json(nodes: usize, refused: &Refused) -> Value {
    let refusals = refused
        .nodes
        .iter()
        .map(|own| json!({ "node": own.node, "op": own.kind.to_string(), "reasons": own.reasons }));
    json!({
        "converts": false,
        "nodes": nodes,
        "refusals": refusals.collect::<Value>(),
        "refused_ports": refused.ports,
        "unchecked": refused.unchecked,
    })
}
