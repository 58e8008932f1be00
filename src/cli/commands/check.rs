//! `trtforge check`: runs the real converters, and builds nothing.

use std::path::PathBuf;

use anyhow::Result;

use crate::cli::options::ModelArgs;
use crate::cli::terminal::{note, say, say_json, say_lines};
use crate::cli::{Environment, Status, hints, print};
use crate::compile::CheckReport;
use crate::reports::units::{bytes, flops};
use crate::reports::{NetworkReport, NodeCost, PartitionReport, PortReport, some_of};
use crate::{Error, OutputFile};

/// How many segments, and inputs or outputs of one, are printed.
const MOST_SEGMENTS: usize = 5;
const MOST_PORTS: usize = 4;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub model: ModelArgs,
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
    environment.will_write(&args.html)?;
    let compiler = environment.compiler(args.model.settings()?);
    let model = environment.open(&compiler, &args.model.path)?.into_model()?;
    let has_fallback = compiler.settings().fallback.is_some();
    let lists_nodes = args.json || args.html.is_some();
    let report =
        if lists_nodes { compiler.check_each_node(&model) } else { compiler.check(&model) }?;
    match (&args.html, &report.partition) {
        (Some(path), Some(partition)) => {
            let title = args.model.path.file_name().unwrap_or_default().to_string_lossy();
            OutputFile::write(path, &[partition.to_html(&title)])?;
        }
        (Some(_), None) => note("note: no page is written, since the model cannot be partitioned"),
        (None, _) => {}
    }
    match (&report.network, &report.partition, &report.stranded) {
        _ if args.json => say_json(&report)?,
        (_, _, Some(stranded)) if has_fallback => {
            return Err(Error::Stranded(stranded.clone()).into());
        }
        (Some(_), ..) if args.layers => say_lines(&report.segments()[0].network)?,
        (Some(network), ..) => describe_whole(&report, network)?,
        (_, Some(partition), _) if args.layers && has_fallback => {
            for (named, segment) in partition.segments.iter().zip(report.segments()) {
                say_lines(format_args!("# {}\n{}", named.name, segment.network))?;
            }
        }
        (_, Some(partition), _) => describe_partition(&report, partition, has_fallback)?,
        _ => say_lines(report.refused.explained(hints::for_remedies))?,
    }
    if !args.json && !args.layers {
        for group in &report.precision.float32 {
            say(format_args!("In float32, since {}:", group.reason))?;
            say(format_args!("  {}", some_of(&group.nodes)))?;
        }
        print::precision_lines(&report.precision).iter().try_for_each(say)?;
    }
    let has_engine = report.converts || (has_fallback && !report.segments().is_empty());
    Ok(if has_engine { Status::Done } else { Status::Refused })
}

fn say_ports(inputs: &[PortReport], outputs: &[PortReport]) -> Result<()> {
    inputs.iter().try_for_each(|input| say(format_args!("  input   {input}")))?;
    outputs.iter().try_for_each(|output| say(format_args!("  output  {output}")))
}

fn describe_whole(report: &CheckReport, network: &NetworkReport) -> Result<()> {
    say(format_args!("All {} nodes convert, to {} layers.", report.nodes, network.layers))?;
    say_ports(&network.inputs, &network.outputs)?;
    let dynamic =
        report.segments()[0].profiles.span.inputs.iter().filter(|input| input.is_dynamic());
    let at: String =
        dynamic.map(|input| format!(", {}={}", input.name, input.range().opt)).collect();
    let (total, at) = (network.cost, at.replacen(',', ", with", 1));
    print::wait_lines(&network.waits).iter().try_for_each(say)?;
    let at = if network.flops_are_complete {
        at
    } else {
        at + "; a dimension that data decides counts as 1"
    };
    say(format_args!(
        "Cost: {}, {} of weights{at}",
        flops(total.flops),
        bytes(total.weight_bytes)
    ))?;
    network.heaviest.iter().try_for_each(|NodeCost { node, cost }| {
        say(format_args!("  {:>12}  {:>9}  {node}", flops(cost.flops), bytes(cost.weight_bytes)))
    })
}

fn describe_partition(
    report: &CheckReport,
    partition: &PartitionReport,
    has_fallback: bool,
) -> Result<()> {
    if !has_fallback {
        say("The model does not convert. With --fallback it would be partitioned like this.")?;
        for line in report.refused.port_lines(&hints::for_remedies) {
            say(format_args!("  {line}"))?;
        }
    }
    say(partition.summary())?;
    for segment in partition.segments.iter().take(MOST_SEGMENTS) {
        say(format_args!(
            "{}: {} nodes, {}{}",
            segment.name,
            segment.nodes.len(),
            if segment.flops_are_complete { "" } else { "at least " },
            flops(segment.flops)
        ))?;
        let [inputs, outputs] =
            [&segment.inputs, &segment.outputs].map(|ports| &ports[..ports.len().min(MOST_PORTS)]);
        say_ports(inputs, outputs)?;
        let hidden = segment.inputs.len() + segment.outputs.len() - inputs.len() - outputs.len();
        if hidden > 0 {
            say(format_args!("  and {hidden} more inputs and outputs"))?;
        }
        if !segment.waits.dimensions.is_empty() {
            print::wait_lines(&segment.waits)
                .iter()
                .try_for_each(|line| say(format_args!("  {line}")))?;
        }
    }
    if partition.segments.len() > MOST_SEGMENTS {
        say(format_args!(
            "There are {} more segments; --json lists all.",
            partition.segments.len() - MOST_SEGMENTS
        ))?;
    }
    print::outside_lines(partition).iter().try_for_each(say)
}
