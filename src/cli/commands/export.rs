//! `trtforge export`.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::cli::hints::shell_word;
use crate::cli::options::ModelArgs;
use crate::cli::terminal::say;
use crate::cli::{Environment, Status, print};
use crate::reports::units::bytes;
use crate::{Dimension, Input, ParserVersion, Precision, Profiles, Range};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub model: ModelArgs,
    /// The ONNX file. An existing file is replaced only by a complete one
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// The oldest TensorRT that must build it, such as 10.16 or rtx-1.7. A newer one allows newer operators
    #[arg(long, value_name = "VERSION", default_value_t)]
    tensorrt: ParserVersion,
}

pub fn run(args: &Args, environment: &Environment) -> Result<Status> {
    environment.will_write([&args.output])?;
    let compiler = environment.compiler(args.model.settings()?);
    let model = environment.open(&compiler, &args.model.path)?.into_model()?;
    let exported = compiler.export(&model, args.tensorrt)?;
    print::note_conversion(exported.compiled().precision(), None);
    let report = exported.save(&args.output)?;
    print::what_was_saved(&report.retyped, report.partition.as_ref(), &report.files_beside)?;
    let (path, size) = (args.output.display(), bytes(report.bytes));
    say(format_args!(
        "Wrote {path} ({size}): {} nodes of opset {}, for TensorRT {} and later.",
        report.nodes, report.opset, args.tensorrt
    ))?;
    if report.partition.is_some_and(|partition| !partition.outside.is_empty()) {
        say("Run it on ONNX Runtime with a TensorRT provider, which places the nodes.")?;
        return Ok(Status::Done);
    }
    let profiles = exported.compiled().profiles();
    let is_open =
        profiles.span.inputs.iter().flat_map(|input| &input.dims).any(|dim| !dim.is_limited());
    say(if is_open {
        "Build it with this, and a size in place of each <NAME>:"
    } else {
        "Build it with:"
    })?;
    let words = trtexec_words(&args.output, profiles, compiler.settings().precision);
    say(format_args!(
        "  {}",
        words.iter().map(|word| shell_word(word)).collect::<Vec<_>>().join(" ")
    ))?;
    Ok(Status::Done)
}

fn trtexec_words(path: &Path, profiles: &Profiles, precision: Precision) -> Vec<String> {
    let mut words =
        vec!["trtexec".into(), format!("--onnx={}", path.display()), "--stronglyTyped".into()];
    words.extend((precision != Precision::Tf32).then(|| "--noTF32".into()));
    let varies = |span: &Input| span.is_dynamic() || !span.values.is_empty();
    for (number, profile) in
        profiles.each().iter().enumerate().filter(|_| profiles.span.inputs.iter().any(varies))
    {
        words.extend((profiles.each().len() > 1).then(|| format!("--profile={number}")));
        for (end, option) in ["minShapes", "optShapes", "maxShapes"].into_iter().enumerate() {
            let inputs =
                profile.inputs.iter().zip(&profiles.span.inputs).filter(|(_, span)| varies(span));
            words.push(format!(
                "--{option}={}",
                inputs.map(|(input, _)| shape_of(input, end)).collect::<Vec<_>>().join(",")
            ));
        }
    }
    words.push(format!("--saveEngine={}", path.with_added_extension("engine").display()));
    words
}

/// For an input that decides shapes, trtexec takes its elements in place of its shape.
fn shape_of(input: &Input, end: usize) -> String {
    fn at<T: Copy + ToString>(range: &Range<T>, end: usize) -> String {
        [range.min, range.opt, range.max][end].to_string()
    }
    let size = |(axis, dim): (usize, &Dimension)| match dim.is_limited() {
        true => at(&dim.range, end),
        false => format!("<{}>", dim.name.clone().unwrap_or(format!("{}_{axis}", input.name))),
    };
    let numbers: Vec<_> = match input.values.is_empty() {
        true => input.dims.iter().enumerate().map(size).collect(),
        false => input.values.iter().map(|range| at(range, end)).collect(),
    };
    let quote = if input.name.contains(':') { "'" } else { "" };
    format!("{quote}{}{quote}:{}", input.name, numbers.join("x"))
}
