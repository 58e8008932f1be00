//! The page that `check --html` writes.

use std::path::Path;

use serde_json::{Value, json};
use trtforge_fallback::{NodeReport, Place, Plan};

use crate::cli::split;
use crate::cli::units::{bytes, flops};

pub fn of(plan: &Plan, model: &Path) -> String {
    let node = |node: &NodeReport| {
        let (segment, reason) = match &node.place {
            Place::Resolved => (None, None),
            Place::Segment(number) => (Some(number), None),
            Place::Runtime(departure) => (None, Some(&departure.reason)),
        };
        json!({
            "name": node.name,
            "op": node.kind.to_string(),
            "segment": segment,
            "reason": reason,
            "cost": format!("{}, {} of weights", flops(node.cost.flops), bytes(node.cost.weight_bytes)),
            "reads": node.producers,
        })
    };
    let data = json!({
        "title": model.file_name().unwrap_or_default().to_string_lossy(),
        "summary": split::summary(plan),
        "split": split::json(plan),
        "nodes": plan.nodes.iter().map(node).collect::<Value>(),
    });
    // Only `<` can end a script element, or start a comment in one.
    let data = data.to_string().replace('<', "\\u003c");
    include_str!("page.html")
        .replacen("SCRIPT", include_str!("page.js"), 1)
        .replacen("DATA", &data, 1)
}
