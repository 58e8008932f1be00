//! Converts, builds and evaluates the cases that `tests/generate` writes.

mod case;
mod decoders;
mod export;
#[cfg(feature = "tensorrt")]
mod features;
#[cfg(gpu)]
mod gpu;
mod half;
#[cfg(feature = "tensorrt")]
mod layers;
mod mutations;
#[cfg(feature = "tensorrt")]
mod parser_check;
#[cfg(feature = "tensorrt")]
mod sampler;
mod tensorflow;

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use libtest_mimic::{Arguments, Trial};
use trtforge::Range;
use trtforge::{Profile, Segment, Settings, Tensor};

use case::{Case, Tolerance};

/// ONNX's operator tests that do not convert. A name may leave this list, and none may join it.
const REFUSALS: &str = include_str!("refusals.txt");

/// The other forms of operator tests that do not convert, as `NAME inputs` and `NAME dynamic`. The
/// same holds for these.
const REFUSED_FORMS: &str = include_str!("refused_forms.txt");

/// Seeded graphs that TensorRT's builder fails on, until the driver retries with the plainest lowering.
const NEED_THE_PLAIN_LOWERING: [&str; 1] = ["seed_91"];

/// ONNX's own. Some of its expected values are written with four digits.
const ONNX_TOLERANCE: Tolerance = Tolerance { float32: 1e-3, least_size: 0.0 };
/// Random terms can cancel to almost nothing.
const RANDOM_TOLERANCE: Tolerance = Tolerance { float32: 2e-5, least_size: 0.1 };
/// Rounding errors grow along a graph. Its generator drops a step that magnifies them a hundredfold.
const GRAPH_TOLERANCE: Tolerance = Tolerance { float32: 3e-4, least_size: 0.1 };

fn main() {
    let trials = match std::env::var_os("TRTFORGE_TEST_CASES").map(PathBuf::from) {
        #[cfg(gpu)]
        Some(root) if gpu::is_stand_in() || !root.exists() => gpu::trials(&root),
        Some(root) => all_trials(&root),
        None => vec![
            Trial::test("cases", || Err("run `cargo xtask test`, which writes the cases".into()))
                .with_ignored_flag(true),
        ],
    };
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

fn all_trials(root: &Path) -> Vec<Trial> {
    let groups = [
        for_each_case(root, "onnx", "", operator_test),
        for_each_case(root, "random", "", random_case),
        for_each_case(root, "graphs", "", graph),
        for_each_case(root, "data_graphs", "", data_graph),
        for_each_case(root, "numeric_graphs", "", half::in_both_16_bit_types),
        for_each_case(root, "exact", "", random_case),
        for_each_case(root, "workarounds", "", builds_in_both_precisions),
        for_each_case(root, "questions", "", builds_in_both_precisions),
        for_each_case(root, "half", "", needs_care_in_float16),
        for_each_case(root, "tensorflow", "", tensorflow::test),
        decoders::trials(root, "", decoders::on_the_evaluator),
        export::trials(root),
        mutations::trials(root),
        #[cfg(feature = "tensorrt")]
        layers::trials(),
        #[cfg(feature = "tensorrt")]
        vec![trial("parser_check".into(), {
            let root = root.to_owned();
            move || parser_check::evaluator_agrees_with_the_parser(&root)
        })],
        #[cfg(feature = "tensorrt")]
        for_each_case(root, "race", "", race_model),
        #[cfg(gpu)]
        gpu::trials(root),
    ];
    groups.into_iter().flatten().collect()
}

fn trial(name: String, test: impl FnOnce() -> Result<()> + Send + 'static) -> Trial {
    Trial::test(name, || test().map_err(|error| format!("{error:#}").into()))
}

fn case_names(root: &Path, set: &str) -> BTreeSet<String> {
    let entries = root.join(set).read_dir().expect("the cases are written");
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

/// A trial for each case of a set, named `PREFIXset::case`.
fn for_each_case(
    root: &Path,
    set: &str,
    prefix: &str,
    test: impl Fn(&str, Case) -> Result<()> + Copy + Send + 'static,
) -> Vec<Trial> {
    let tolerance = match set {
        "onnx" => ONNX_TOLERANCE,
        "graphs" | "data_graphs" | "half" => GRAPH_TOLERANCE,
        _ => RANDOM_TOLERANCE,
    };
    let read = if set == "tensorflow" { tensorflow::read } else { Case::read };
    let of_case = |name: String| {
        let folder = root.join(set).join(&name);
        trial(format!("{prefix}{set}::{name}"), move || test(&name, read(&folder, tolerance)?))
    };
    case_names(root, set).into_iter().map(of_case).collect()
}

#[cfg(feature = "tensorrt")]
fn builder() -> Result<trtforge::tensorrt::EngineBuilder> {
    Ok(trtforge::tensorrt::EngineBuilder::new(std::sync::Arc::new(trtforge::logger::Tracing))?)
}

#[cfg(feature = "tensorrt")]
fn build(compiled: &Segment, only_define: bool) -> Result<()> {
    let network = Settings::default().with_sums(&compiled.network);
    let definition = builder()?.define(&network)?;
    if !only_define {
        definition.build(
            &compiled.build_options(&Default::default()),
            &(),
            &mut std::io::sink(),
        )?;
    }
    Ok(())
}

#[cfg(not(feature = "tensorrt"))]
fn build(_: &Segment, _: bool) -> Result<()> {
    Ok(())
}

/// A second run reads packed weights, and must give the bits of the first.
fn run_twice(segment: &Segment, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let mut evaluator = trtforge_eval::Evaluator::new(Cow::Borrowed(&segment.network));
    let inputs = segment.engine_inputs(inputs)?;
    let outputs = evaluator.run(&inputs, &|| false)?;
    ensure!(outputs == evaluator.run(&inputs, &|| false)?, "a second run gives other bits");
    Ok(segment.model_outputs(&outputs))
}

fn evaluate_and_build(case: &Case, compiled: &Segment, only_define: bool) -> Result<()> {
    case.check(|inputs| run_twice(compiled, inputs))?;
    build(compiled, only_define)
}

/// Gives the float16 form, once both are right and the float32 form is built.
fn in_both_precisions(case: &Case) -> Result<Segment> {
    let compiled = case.compile(case.profile()?)?.map_err(|refusal| anyhow!(refusal))?;
    evaluate_and_build(case, &compiled, false)?;
    half::checked(case)
}

fn random_case(_: &str, case: Case) -> Result<()> {
    build(&in_both_precisions(&case)?, true).context("in float16")
}

fn builds_in_both_precisions(_: &str, case: Case) -> Result<()> {
    build(&in_both_precisions(&case)?, false).context("in float16")
}

fn needs_care_in_float16(_: &str, case: Case) -> Result<()> {
    let compiled = in_both_precisions(&case)?;
    let trtforge::report::MatmulFlops { in_16_bits, all, .. } = compiled.matmul_flops();
    ensure!(in_16_bits == all, "a matmul stays in float32:\n{}", compiled.network);
    build(&compiled, false).context("in float16")
}

/// The one thing that a graph may be refused for is a limit of TensorRT's.
fn unless_beyond_tensorrt(case: &Case, test: impl FnOnce() -> Result<()>) -> Result<()> {
    match case.compile(case.profile()?)? {
        Err(refusal) if refusal.contains("inside a loop or conditional, where TensorRT") => Ok(()),
        _ => test(),
    }
}

fn graph(name: &str, case: Case) -> Result<()> {
    unless_beyond_tensorrt(&case, || random_case(name, case.clone()))
}

fn data_graph(name: &str, case: Case) -> Result<()> {
    if !NEED_THE_PLAIN_LOWERING.contains(&name) {
        return graph(name, case);
    }
    let mut settings = Settings::default();
    settings.cache.folder = None;
    let compiled = case.compile_with(settings, case.profile()?)?;
    case.check(|inputs| Ok(compiled.segments()[0].run_on_cpu(inputs)?))?;
    #[cfg(feature = "tensorrt")]
    ensure!(compiled.build()?.report().plain_lowering, "it builds at once now; unlist it");
    Ok(())
}

/// What can be known without a GPU of a model that is timed on one.
#[cfg(feature = "tensorrt")]
fn race_model(name: &str, case: Case) -> Result<()> {
    let options = case
        .compile(case.profile()?)?
        .map_err(|refusal| anyhow!(refusal))?
        .build_options(&Default::default());
    builder()?.parse_with_nvidia(&case.model.files[0].path)?.build(
        &options,
        &(),
        &mut std::io::sink(),
    )?;
    let half = case.model.files[0].path.with_file_name("model_fp16.onnx");
    builder()?.parse_with_nvidia(&half)?.build(&options, &(), &mut std::io::sink())?;
    random_case(name, case)
}

/// A form converts if and only if its line is not in the list.
fn check_form(
    case: &Case,
    profile: Profile,
    (list, line): (&str, &str),
    only_define: bool,
) -> Result<()> {
    match (case.compile(profile)?, list.lines().any(|listed| listed == line)) {
        (Ok(compiled), is_listed) => {
            evaluate_and_build(case, &compiled, only_define)?;
            ensure!(!is_listed, "it converts now; remove `{line}` from the list of refusals");
            Ok(())
        }
        (Err(refusal), false) => bail!("`{line}` is not a listed refusal: {refusal}"),
        (Err(_), true) => Ok(()),
    }
}

fn operator_test(name: &str, case: Case) -> Result<()> {
    let exported = case.as_exported();
    check_form(&exported, exported.profile()?, (REFUSALS, name), false)?;
    let other_form = |case: &Case, profile: Profile, form: &str, only_define| {
        // The other forms of a refused operator need no lines of their own.
        let is_refused =
            REFUSALS.lines().any(|line| line == name) && case.compile(profile.clone())?.is_err();
        if is_refused {
            Ok(())
        } else {
            check_form(case, profile, (REFUSED_FORMS, &format!("{name} {form}")), only_define)
        }
    };
    if case.model.graph.inputs.len() > exported.model.graph.inputs.len() {
        other_form(&case, case.profile()?, "inputs", false)
            .context("with every operand as an input")?;
    }
    // The ends of these ranges need not suit the operator, so no engine is built for them.
    let mut profile = exported.profile()?;
    for dim in
        profile.inputs.iter_mut().flat_map(|input| &mut input.dims).filter(|dim| dim.range.opt > 1)
    {
        dim.range = Range::new(1, dim.range.opt, dim.range.opt + 3);
    }
    other_form(&exported, profile, "dynamic", true).context("with dynamic shapes")
}
