//! `trtforge check`: runs the real converters, and builds nothing.

mod page;

use std::cmp::Reverse;
use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Value, json};
use trtforge_fallback::{Cause, Plan};
use trtforge_runtime::{Refused, StaticCost};

use super::precision::Kept;
use super::terminal::{say, say_json};
use super::units::{bytes, flops};
use super::{Environment, Status, model, split};
use crate::{Compiled, Error, Unbounded};
use std::sync::Arc;
use trtforge_precision::Reason;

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
    let mut plan =
        environment.measure("convert", || Plan::new(&model, profile.clone(), &request))?;
    let mut kept = Kept::new();
    for (reason, nodes) in
        plan.segments.iter_mut().flat_map(|segment| args.model.narrow(&mut segment.compiled))
    {
        kept.entry(reason).or_default().extend(nodes);
    }
    if let Some(path) = &args.html {
        environment.create_output(path)?.finish(page::of(&plan, &args.model.path).as_bytes())?;
    }
    let whole = match plan.departures().keys().any(|departure| departure.cause == Cause::KeptOut) {
        true => Err(Refused::default()),
        false => match args.model.compile(&model, profile, environment) {
            Ok(compiled) => Ok(compiled),
            Err(error) => match error.downcast()? {
                Error::Refused(refused) => Err(refused),
                error => return Err(error.into()),
            },
        },
    };
    match &whole {
        Ok(compiled) if args.json => {
            say_json(&with_split(converted_json(nodes, compiled), &plan, &kept))?
        }
        Err(refused) if args.json => {
            say_json(&with_split(refused_json(nodes, refused), &plan, &kept))?
        }
        Ok(compiled) if args.layers => say(compiled.network.to_string().trim_end())?,
        Err(_) if args.layers && args.model.fallback => {
            plan.segments.iter().try_for_each(|segment| {
                say(format_args!("# {}\n{}", segment.name, segment.compiled.network))
            })?
        }
        Ok(compiled) => describe(nodes, compiled)?,
        Err(refused) => describe_split(&plan, refused, args.model.fallback)?,
    }
    for (reason, nodes) in kept.iter().filter(|_| !args.json && !args.layers) {
        say(format_args!("In float32, since {reason}:\n  {}", split::some_of(nodes)))?;
    }
    Ok(if whole.is_ok() || args.model.fallback { Status::Done } else { Status::Refused })
}

fn with_split(mut report: Value, plan: &Plan, kept: &Kept) -> Value {
    let group = |(reason, nodes): (&Reason, &Vec<Arc<str>>)| json!({ "reason": reason.to_string(), "nodes": nodes.iter().map(|node| &**node).collect::<Value>() });
    report["float32"] = kept.iter().map(group).collect();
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
