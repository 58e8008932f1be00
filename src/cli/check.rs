//! `trtforge check`: runs the real converters, and builds nothing.

use anyhow::Result;
use serde_json::{Value, json};
use trtforge_layers::{Network, Port};
use trtforge_runtime::Refused;

use super::terminal::{say, say_json};
use super::{Status, model};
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

pub fn run(args: &Args) -> Result<Status> {
    let model = args.model.read()?;
    let nodes = model.graph.node_count();
    match args.model.compile(&model, Unbounded::Allow) {
        Ok(compiled) if args.json => say_json(&converted_json(nodes, &compiled))?,
        Ok(compiled) if args.layers => say(compiled.network.to_string().trim_end())?,
        Ok(compiled) => describe(nodes, &compiled.network)?,
        Err(error) => {
            let Some(Error::Refused(refused)) = error.downcast_ref() else { return Err(error) };
            if args.json { say_json(&refused_json(nodes, refused)) } else { say(refused) }?;
            return Ok(Status::Refused);
        }
    }
    Ok(Status::Done)
}

fn describe(nodes: usize, network: &Network) -> Result<()> {
    say(format_args!("All {nodes} nodes convert, to {} layers.", network.layers.len()))?;
    for (direction, ports) in [("input ", &network.inputs), ("output", &network.outputs)] {
        ports.iter().try_for_each(|port| {
            say(format_args!("  {direction}  {}: {}", port.name, network[port.tensor]))
        })?;
    }
    Ok(())
}

fn converted_json(nodes: usize, Compiled { network, .. }: &Compiled) -> Value {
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
