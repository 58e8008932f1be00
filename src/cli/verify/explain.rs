//! After a mismatch: names the node, and writes a model that shows it.

use std::path::Path;

use anyhow::{Context, Error, Result};
use trtforge_fallback::in_onnx_operators;
use trtforge_formats::onnx::export;
use trtforge_graph::Format;
use trtforge_runtime::{TensorFormat, shell_word, write_tensors};
use trtforge_verify::{Case, Judge};

use super::Args;
use crate::cli::terminal::say;

pub fn explain(case: &Case, judge: &mut Judge<Error>, args: &Args) -> Result<()> {
    let is_onnx = case.model.header.format == Format::Onnx;
    let mut standard = case.clone();
    if !is_onnx {
        standard.model = in_onnx_operators(&case.model, &case.profile, crate::converters()?)?;
    }
    let repro = match judge.locate(&standard)? {
        Some(found) => {
            say(format_args!(
                "The first node that diverges is `{}` ({}), at `{}`: {}",
                found.node, found.kind, found.output, found.difference
            ))?;
            found.repro
        }
        None if is_onnx => {
            say(
                "Every node agrees once its result is an output, so the cause is how nodes are fused or read.",
            )?;
            None
        }
        None => {
            return say(
                "Written in ONNX's operators, every node agrees with ONNX Runtime. So the stored outputs are not \
                 of these inputs, or trtforge misreads a TensorFlow operator.",
            );
        }
    };
    let Some(repro) = repro.or_else(|| Some(standard).filter(|whole| judge.fails(whole))) else {
        return say("No model that trtforge can write shows it, so there is no repro.");
    };
    let nodes = repro.model.graph.nodes.len();
    let Some(folder) = &args.repro else {
        return say(format_args!(
            "A model of {nodes} of the nodes shows it; --repro DIR writes that."
        ));
    };
    let options = options_for(&repro, args);
    write_repro(folder, &repro, &options)
        .with_context(|| format!("cannot write into {}", folder.display()))?;
    say(format_args!(
        "Wrote {}: a model of {nodes} of the nodes, its inputs, and the expected output. To see it again:",
        folder.display()
    ))?;
    let [model, inputs] = ["model.onnx", "test_data_set_0"]
        .map(|name| shell_word(&folder.join(name).to_string_lossy()));
    say(format!("  trtforge verify {model} --inputs {inputs} {options}").trim_end())
}

/// The options without which `verify` would convert or judge the repro differently.
fn options_for(repro: &Case, args: &Args) -> String {
    let mut words = Vec::new();
    for input in &repro.profile.inputs {
        if input.is_dynamic() {
            words.extend(["--shape".into(), format!("{}={}", input.name, input.range())]);
        }
        if let Some(values) = input.value_range() {
            words.extend(["--values".into(), format!("{}={values}", input.name)]);
        }
    }
    words.extend(args.model.conversion_options(&repro.model));
    words.extend(args.tolerance.iter().flat_map(|limit| ["--tolerance".into(), limit.to_string()]));
    if args.device == super::Device::Gpu {
        words.extend(["--device", "gpu"].map(String::from));
    }
    words.iter().map(|word| shell_word(word)).collect::<Vec<_>>().join(" ")
}

/// In the layout of ONNX's tests.
fn write_repro(folder: &Path, repro: &Case, options: &str) -> Result<()> {
    let (mut model, data) = (repro.model.clone(), folder.join("test_data_set_0"));
    // ONNX wants a type for each output.
    for (&id, tensor) in repro.model.graph.outputs.iter().zip(&repro.expected) {
        let shape = Some(vec![trtforge_graph::DeclaredDim::Unknown; tensor.rank()]);
        model[id]
            .declared
            .get_or_insert(trtforge_graph::DeclaredType { dtype: tensor.dtype(), shape });
    }
    for (prefix, ids, tensors) in [
        ("input", &model.graph.inputs, &repro.inputs),
        ("output", &model.graph.outputs, &repro.expected),
    ] {
        let named: Vec<_> = model.names(ids).into_iter().zip(tensors).collect();
        write_tensors(&data, prefix, &named, TensorFormat::Onnx, &[])?;
    }
    export(&model).map_err(Error::msg)?.write_into(folder)?;
    if !options.is_empty() {
        std::fs::write(folder.join("options.txt"), format!("{options}\n"))?;
    }
    Ok(())
}
