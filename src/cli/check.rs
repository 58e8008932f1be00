//! `trtforge check`: runs the real converters, and builds nothing.

use std::cmp::Reverse;

use anyhow::Result;
use serde_json::{Value, json};
use trtforge_layers::Port;
use trtforge_runtime::{Refused, StaticCost};

use super::terminal::{say, say_json};
use super::units::{bytes, flops};
use super::{Environment, Status, model};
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
}

pub fn run(args: &Args, environment: &Environment) -> Result<Status> {
    let model = args.model.read(environment)?;
    let nodes = model.graph.node_count();
    match args.model.compile(&model, Unbounded::Allow, environment) {
        Ok(compiled) if args.json => say_json(&converted_json(nodes, &compiled))?,
        Ok(compiled) if args.layers => say(compiled.network.to_string().trim_end())?,
        Ok(compiled) => describe(nodes, &compiled)?,
        Err(error) => {
            let Some(Error::Refused(refused)) = error.downcast_ref() else { return Err(error) };
            if args.json { say_json(&refused_json(nodes, refused)) } else { say(refused) }?;
            return Ok(Status::Refused);
        }
    }
    Ok(Status::Done)
}

const HEAVIEST: usize = 5;

fn describe(nodes: usize, compiled: &Compiled) -> Result<()> {
    let network = &compiled.network;
    say(format_args!("All {nodes} nodes convert, to {} layers.", network.layers.len()))?;
    for (direction, ports) in [("input ", &network.inputs), ("output", &network.outputs)] {
        ports.iter().try_for_each(|port| {
            say(format_args!("  {direction}  {}: {}", port.name, network[port.tensor]))
        })?;
    }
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
    let port = |port: &Port| {
        let ty = &network[port.tensor];
        let shape: Vec<Value> = ty
            .shape
            .iter()
            .map(|dim| dim.fixed().map_or_else(|| dim.to_string().into(), Value::from))
            .collect();
        json!({ "name": port.name, "type": ty.dtype.to_string(), "shape": shape })
    };
    json!({
           "converts": true,
           "nodes": nodes,
           "refusals": [],
           "layers": network.layers.len(),
    "flops": total.flops,
    "weight_bytes": total.weight_bytes,
    "heaviest": heaviest(by_node).into_iter().map(cost).collect::<Value>(),
           "inputs": network.inputs.iter().map(port).collect::<Value>(),
           "outputs": network.outputs.iter().map(port).collect::<Value>(),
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
