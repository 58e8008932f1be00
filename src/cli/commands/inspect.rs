//! `trtforge inspect`.

use std::path::PathBuf;

use anyhow::Result;

use crate::cli::options::ModelArgs;
use crate::cli::terminal::{say, say_json};
use crate::cli::{Environment, Status, print};
use crate::reports::units::bytes;
use crate::reports::{
    DeclinedRewrite, EngineReport, Finding, InspectReport, Kernel, PartitionReport, some_of,
};
use crate::{Opened, OutputFile};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub model: ModelArgs,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// Write a page that shows the kernels beside the model's graph
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

pub fn run(args: &Args, environment: &Environment) -> Result<Status> {
    environment.will_write(&args.html)?;
    let mut compiler = environment.compiler_for_engines(args.model.settings()?);
    compiler.lists_nodes = args.html.is_some();
    let (report, graph) = match environment.open(&compiler, &args.model.path)? {
        Opened::Artifact(artifact) => (artifact.inspect(0)?, None),
        Opened::Model(model) => {
            let compiled = compiler.compile(&model)?;
            print::note_conversion(compiled.precision(), None);
            (compiled.inspect()?, PartitionReport::new(&compiled.partition))
        }
    };
    if let Some(path) = &args.html {
        let title = args.model.path.file_name().unwrap_or_default().to_string_lossy();
        OutputFile::write(path, &[report.to_html(&title, graph.as_ref())])?;
    }
    if args.json { say_json(&report) } else { describe(&report) }.map(|()| Status::Done)
}

fn describe(report: &InspectReport) -> Result<()> {
    for (number, engine) in report.engines.iter().enumerate() {
        say(format_args!(
            "Engine {} of {}, for {}",
            number + 1,
            report.engines.len(),
            report.tensorrt
        ))?;
        engine_lines(engine).iter().try_for_each(say)?;
    }
    if let Some((decode, prefill)) = report.decode.as_ref().zip(report.prefill.as_ref()) {
        say("The step for a chunk of a prompt:")?;
        kernel_lines(&prefill.kernels, &prefill.findings).iter().try_for_each(say)?;
        for (name, step) in [("Decode", decode), ("Prefill", prefill)] {
            step.totals.iter().try_for_each(|totals| say(format_args!("{name}: {totals}.")))?;
        }
        return Ok(());
    }
    if let Some(partition) = &report.partition {
        say(partition.summary())?;
        print::outside_lines(partition).iter().try_for_each(say)?;
    }
    let Some(totals) = report.totals else { return Ok(()) };
    let is_dynamic = report
        .engines
        .iter()
        .flat_map(|engine| &engine.profiles)
        .any(|profile| !profile.is_empty());
    let hint = if totals.traffic_bytes.is_none() && is_dynamic {
        " With fixed shapes, the traffic is known too."
    } else {
        ""
    };
    say(format_args!("Total: {totals}.{hint}"))
}

fn size(size: Option<u64>) -> String {
    size.map_or("?".into(), bytes)
}

fn engine_lines(engine: &EngineReport) -> Vec<String> {
    let mut lines = Vec::new();
    lines.extend(engine.inputs.iter().map(|input| format!("  input    {input}")));
    lines.extend(engine.outputs.iter().map(|output| format!("  output   {output}")));
    for (number, profile) in
        engine.profiles.iter().enumerate().filter(|(_, profile)| !profile.is_empty())
    {
        let ranges: Vec<_> = profile.iter().map(ToString::to_string).collect();
        lines.push(format!("  profile  {number}: {}", ranges.join(", ")));
    }
    lines.push(format!("  GPUs     {}", engine.gpus.join(", ")));
    lines.push(format!(
        "  memory   {} of weights, {} of activations",
        size(engine.weight_bytes),
        size(engine.activation_bytes)
    ));
    lines.extend(kernel_lines(engine.kernels.as_deref().unwrap_or_default(), &engine.findings));
    lines.extend(engine.declined.iter().map(|DeclinedRewrite { rewrite, reason, nodes }| {
        format!("Could not {rewrite} at {}: {reason}", some_of(nodes))
    }));
    lines
}

fn kernel_lines(kernels: &[Kernel], findings: &[Finding]) -> Vec<String> {
    let mut lines = Vec::new();
    for (number, kernel) in kernels.iter().enumerate() {
        let (kind, origin) = (
            kernel.kind.to_string(),
            if kernel.nodes.is_empty() { kernel.name.clone() } else { some_of(&kernel.nodes) },
        );
        lines.push(format!("{number:>5}  {kind:11}  {:>9}  {origin}", size(kernel.bytes)));
        if !kernel.outputs.is_empty() {
            lines.push(format!("{:31}{}", "", kernel.signature()));
        }
    }
    for finding in findings {
        let nodes = if finding.nodes.is_empty() {
            String::new()
        } else {
            format!(", at {}", some_of(&finding.nodes))
        };
        lines.push(format!("{}: {}{nodes}", finding.kind, finding.count));
    }
    lines
}
