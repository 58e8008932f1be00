//! `trtforge inspect`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use strum::VariantArray;

use crate::cli::options::ModelArgs;
use crate::cli::terminal::{note, say, say_fitted, say_json, width};
use crate::cli::{Environment, Status, kernel_table, print};
use crate::reports::units::bytes;
use crate::reports::{
    DeclinedRewrite, EngineReport, Finding, FindingKind, InspectReport, Kernel, PartitionReport,
    some_of,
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
    /// Exit with 4 if an engine, or a decoder's step for one token, has one of these findings
    #[arg(long, value_name = "FINDING", value_delimiter = ',', value_parser = findings())]
    deny: Vec<FindingKind>,
}

fn findings() -> impl TypedValueParser<Value = FindingKind> {
    PossibleValuesParser::new(FindingKind::VARIANTS.iter().map(|kind| kind.name()))
        .try_map(|name| serde_json::from_value(name.into()))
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
    if args.json { say_json(&report) } else { describe(&report) }?;
    let has_details = |engine: &EngineReport| {
        engine.kernels.as_ref().is_some_and(|all| {
            all.is_empty() || all.iter().any(|kernel| !kernel.outputs.is_empty())
        })
    };
    ensure!(
        args.deny.is_empty() || report.engines.iter().all(has_details),
        "--deny needs the details of the engine's kernels, and they are not known"
    );
    let findings = report.engines.iter().flat_map(|engine| &engine.findings);
    let denied = Vec::from_iter(findings.filter(|finding| args.deny.contains(&finding.kind)));
    denied.iter().for_each(|finding| note(format_args!("denied: {}", finding_line(finding))));
    Ok(if denied.is_empty() { Status::Done } else { Status::Differs })
}

fn describe(report: &InspectReport) -> Result<()> {
    total_lines(report).iter().try_for_each(say)?;
    if let Some(partition) = &report.partition {
        say(partition.summary())?;
        print::outside_lines(partition).iter().try_for_each(say)?;
    }
    for (number, engine) in report.engines.iter().enumerate() {
        say(format_args!(
            "Engine {} of {}, for {}",
            number + 1,
            report.engines.len(),
            report.tensorrt
        ))?;
        engine.findings.iter().map(finding_line).try_for_each(say_fitted)?;
        for DeclinedRewrite { rewrite, reason, nodes } in &engine.declined {
            say(format_args!("Could not {rewrite} at {}: {reason}", some_of(nodes)))?;
        }
        engine_lines(engine).iter().try_for_each(say_fitted)?;
        list(engine.kernels.as_deref().unwrap_or_default())?;
    }
    let Some(prefill) = &report.prefill else { return Ok(()) };
    say("The step for a chunk of a prompt:")?;
    prefill.findings.iter().map(finding_line).try_for_each(say_fitted)?;
    list(&prefill.kernels)
}

fn list(kernels: &[Kernel]) -> Result<()> {
    kernel_table::lines(kernels, width().is_some()).iter().try_for_each(say_fitted)
}

fn total_lines(report: &InspectReport) -> Vec<String> {
    if let Some((decode, prefill)) = report.decode.as_ref().zip(report.prefill.as_ref()) {
        let steps = [("Decode", decode), ("Prefill", prefill)].into_iter();
        return steps
            .filter_map(|(name, step)| Some(format!("{name}: {}.", step.totals?)))
            .collect();
    }
    let Some(totals) = report.totals else { return Vec::new() };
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
    vec![format!("Total: {totals}.{hint}")]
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
    let [weights, activations] =
        [engine.weight_bytes, engine.activation_bytes].map(|size| size.map_or("?".into(), bytes));
    lines.push(format!("  GPUs     {}", engine.gpus.join(", ")));
    lines.push(format!("  memory   {weights} of weights, {activations} of activations"));
    lines
}

fn finding_line(Finding { kind, count, nodes, .. }: &Finding) -> String {
    let places = if nodes.is_empty() { String::new() } else { format!(", at {}", some_of(nodes)) };
    format!("{kind}: {count}{places}")
}
