//! Converts, builds and evaluates the cases that `tests/generate` writes.

mod case;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use libtest_mimic::{Arguments, Trial};
use trtforge::Compiled;
use trtforge::runtime::Range;

use case::Case;

/// ONNX's operator tests that do not convert. A name may leave this list, and none may join it.
const REFUSALS: &str = include_str!("refusals.txt");

/// Their first input decides the output's shape too.
const GENERATORS: [&str; 6] = [
    "BlackmanWindow",
    "ConstantOfShape",
    "HammingWindow",
    "HannWindow",
    "MelWeightMatrix",
    "Range",
];

/// ONNX's own. Some of its expected values are written with four digits.
const ONNX_TOLERANCE: f64 = 1e-3;
const RANDOM_TOLERANCE: f64 = 2e-5;

fn main() {
    let trials = match std::env::var_os("TRTFORGE_TEST_CASES").map(PathBuf::from) {
        Some(root) => [
            trials(&root, "onnx", ONNX_TOLERANCE, operator_test),
            trials(&root, "random", RANDOM_TOLERANCE, random_case),
        ]
        .into_iter()
        .flatten()
        .collect(),
        None => vec![
            Trial::test("cases", || Err("run `cargo xtask test`, which writes the cases".into()))
                .with_ignored_flag(true),
        ],
    };
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

fn trials(
    root: &Path,
    set: &str,
    tolerance: f64,
    test: fn(&str, Case) -> Result<()>,
) -> Vec<Trial> {
    let entries = root.join(set).read_dir().expect("the cases are written");
    let names: BTreeSet<String> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    let trial = |name: String| {
        let folder = root.join(set).join(&name);
        Trial::test(format!("{set}::{name}"), move || {
            Case::read(&folder, tolerance)
                .and_then(|case| test(&name, case))
                .map_err(|error| format!("{error:#}").into())
        })
    };
    names.into_iter().map(trial).collect()
}

#[cfg(feature = "tensorrt")]
fn build(compiled: &Compiled, only_define: bool) -> Result<()> {
    let session = trtforge::tensorrt::Session::new(std::sync::Arc::new(trtforge::logger::Tracing))?;
    let definition = session.define(&compiled.network)?;
    if !only_define {
        definition.build(&trtforge::build_options(compiled), &(), &mut std::io::sink())?;
    }
    Ok(())
}

#[cfg(not(feature = "tensorrt"))]
fn build(_: &Compiled, _: bool) -> Result<()> {
    Ok(())
}

fn evaluate_and_build(case: &Case, compiled: &Compiled, only_define: bool) -> Result<()> {
    case.check(|inputs| Ok(compiled.run_on_cpu(inputs)?))?;
    build(compiled, only_define)
}

fn random_case(_: &str, case: Case) -> Result<()> {
    evaluate_and_build(
        &case,
        &case.compile(case.profile()?)?.map_err(|refusal| anyhow!(refusal))?,
        false,
    )
}

/// The test passes every operand as an input, and an exported model has all but the first as
/// constants. That form must convert. The others may be refused, but never be wrong.
fn operator_test(name: &str, case: Case) -> Result<()> {
    let is_generator =
        case.model.graph.nodes.iter().any(|node| GENERATORS.contains(&&*node.kind.key()));
    let exported = case.with_constants_from(usize::from(!is_generator));
    match (exported.compile(exported.profile()?)?, REFUSALS.lines().any(|line| line == name)) {
        (Ok(compiled), is_listed) => {
            evaluate_and_build(&exported, &compiled, false)?;
            ensure!(!is_listed, "it converts now; remove it from refusals.txt");
        }
        (Err(refusal), false) => bail!(refusal),
        (Err(_), true) => {}
    }
    if case.model.graph.inputs.len() > exported.model.graph.inputs.len()
        && let Ok(compiled) = case.compile(case.profile()?)?
    {
        evaluate_and_build(&case, &compiled, false).context("with every operand as an input")?;
    }
    // The ends of these ranges need not suit the operator, so no engine is built for them.
    let mut profile = exported.profile()?;
    for length in profile
        .inputs
        .iter_mut()
        .flat_map(|input| &mut input.lengths)
        .filter(|length| length.range.opt > 1)
    {
        length.range = Range { min: 1, opt: length.range.opt, max: length.range.opt + 3 };
    }
    match exported.compile(profile)? {
        Ok(compiled) => {
            evaluate_and_build(&exported, &compiled, true).context("with dynamic shapes")
        }
        Err(_) => Ok(()),
    }
}
