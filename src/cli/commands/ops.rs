//! `trtforge ops`.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use trtforge_graph::OpKind;
use trtforge_registry::{Converter, DEFAULT_PRIORITY};

use crate::cli::Status;
use crate::cli::terminal::{say, say_json, say_lines};
use crate::reports::OperatorReport;

#[derive(clap::Args)]
pub struct Args {
    /// Print the list as JSON
    #[arg(long)]
    json: bool,
    /// Print the list as a Markdown page, by family
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
}

fn converter_text(converter: &Converter) -> String {
    match converter.priority {
        DEFAULT_PRIORITY => format!("{} {}", converter.name, converter.opsets),
        priority => format!("{} {} (priority {priority})", converter.name, converter.opsets),
    }
}

fn say_markdown(list: &[(OpKind, Vec<Arc<Converter>>)], rows: &[OperatorReport]) -> Result<()> {
    let mut by_family: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for ((kind, converters), row) in list.iter().zip(rows) {
        let opsets: Vec<_> =
            converters.iter().map(|converter| converter.opsets.to_string()).collect();
        by_family.entry(row.families.join(" > ")).or_default().push(match kind.is_tensorflow() {
            true => format!("`{kind}`"),
            false => format!("`{kind}` {}", opsets.join(" and ")),
        });
    }
    say_lines(format_args!(
        "# Operators\n\n\
         These {} operators convert, ONNX's in the opsets shown. [Coverage](coverage.md) and\n\
         [TensorFlow](tensorflow.md) have the limits.\n\
         `trtforge ops --markdown` writes this page.\n\n\
         | Family | Operators |\n|---|---|",
        list.len()
    ))?;
    by_family
        .iter()
        .try_for_each(|(family, rows)| say(format_args!("| {family} | {} |", rows.join(", "))))
}

pub fn run(args: &Args) -> Result<Status> {
    let (list, rows) = (crate::converters()?.list(), OperatorReport::list(crate::converters()?));
    if args.json {
        return say_json(&rows).map(|()| Status::Done);
    }
    if args.markdown {
        return say_markdown(&list, &rows).map(|()| Status::Done);
    }
    let width = list.iter().map(|(kind, _)| kind.key().len()).max().unwrap_or(0);
    say(format_args!("{:width$}  {:24}  CONVERTERS AND OPSETS", "OPERATOR", "FAMILY"))?;
    for ((kind, converters), row) in list.iter().zip(&rows) {
        let converters: Vec<String> =
            converters.iter().map(|converter| converter_text(converter)).collect();
        say(format_args!(
            "{:width$}  {:24}  {}",
            kind.key(),
            row.families.join(" > "),
            converters.join(", ")
        ))?;
    }
    Ok(Status::Done)
}
