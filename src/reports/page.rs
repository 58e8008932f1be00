//! A partition and its kernels as one self-contained HTML page.

use serde_json::{Value, json};

use super::units::{bytes, flops};
use super::{EngineReport, InspectReport, Kernel, NodeReport, PartitionReport, Place};

impl PartitionReport {
    /// A page that shows the graph, coloured by segment, with each node's reason and cost.
    pub fn to_html(&self, title: &str) -> String {
        page(title, &self.summary(), Some(self), &[])
    }
}

impl InspectReport {
    /// The page of [`PartitionReport::to_html`], with the kernels. A model that is one engine gets its
    /// graph from `whole`, which [`Compiler::check_each_node`](crate::Compiler::check_each_node) gives.
    pub fn to_html(&self, title: &str, whole: Option<&PartitionReport>) -> String {
        let summary =
            self.totals.map_or("The kernels are not known.".into(), |totals| format!("{totals}."));
        page(title, &summary, self.partition.as_ref().or(whole), &self.engines)
    }
}

fn node(node: &NodeReport) -> Value {
    let (segment, reason) = match &node.place {
        Place::Resolved => (None, None),
        Place::Segment(number) => (Some(number), None),
        Place::OnnxRuntime(departure) => (None, Some(&departure.reason)),
    };
    json!({
        "name": node.name,
        "op": node.kind,
        "segment": segment,
        "reason": reason,
        "cost": format!("{}, {} of weights", flops(node.cost.flops), bytes(node.cost.weight_bytes)),
        "reads": node.producers,
    })
}

fn kernels(engine: &EngineReport) -> impl Iterator<Item = Value> {
    let kernel = |(number, kernel): (usize, &Kernel)| {
        let findings =
            engine.findings.iter().filter(|finding| finding.kernels.binary_search(&number).is_ok());
        let size = kernel.bytes.map_or(String::new(), |size| format!(", {}", bytes(size)));
        json!({
            "heading": format!("{number}: {}{size}", kernel.kind),
            "lines": [&kernel.name, &kernel.signature()],
            "findings": findings.map(|finding| finding.kind.to_string()).collect::<Value>(),
            "nodes": kernel.nodes,
        })
    };
    engine.kernels.iter().flatten().enumerate().map(kernel)
}

fn page(
    title: &str,
    summary: &str,
    partition: Option<&PartitionReport>,
    engines: &[EngineReport],
) -> String {
    let findings = engines.iter().flat_map(|engine| &engine.findings);
    let findings = findings.map(|finding| json!({ "heading": format!("{}: {}", finding.kind, finding.count), "nodes": finding.nodes }));
    let data = json!({
        "title": title,
        "summary": summary,
        "split": partition.unwrap_or(&PartitionReport::default()),
        "nodes": partition.iter().flat_map(|partition| &partition.each_node).map(node).collect::<Value>(),
        "kernels": engines.iter().flat_map(kernels).collect::<Value>(),
        "findings": findings.collect::<Value>(),
    });
    // Only `<` can end a script element, or start a comment in one.
    let data = data.to_string().replace('<', "\\u003c");
    include_str!("page.html")
        .replacen("SCRIPT", include_str!("page.js"), 1)
        .replacen("DATA", &data, 1)
}
