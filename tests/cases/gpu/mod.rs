//! The checks that need a GPU. Without one they are ignored, unless `TRTFORGE_REQUIRE_GPU` is set.
//! Most of them also run on the stand-in, where their names start with `stand_in::`.

mod commands;
mod cupti;
mod decoders;
mod execution;
mod race;
mod refit;
mod sums;

use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use libtest_mimic::{Completion, Trial};
use trtforge::convert::Builder;
use trtforge::cuda::{CudaContext, Driver};
use trtforge::internals::{Tolerance, sample_tensor};
use trtforge::tensorrt::{Architecture, BuildOptions, ContextOptions, Definition, Engine, Runner};
use trtforge::{DType, Precision, Segment, Settings, Tensor};
use trtforge_layers::{LayerKind, Network};

use crate::case::{Case, compare};
use crate::tensorflow::{Expectation, expectations};
use crate::{REFUSALS, builder, for_each_case, sampler, trial, unless_beyond_tensorrt};

/// A GPU's functions are less exact than the evaluator's.
const GPU_TOLERANCE: crate::case::Tolerance =
    crate::case::Tolerance { float32: 1e-3, least_size: 0.1 };

/// For the moments of 50,000 random numbers, this is six standard errors.
const SAMPLING_TOLERANCE: crate::case::Tolerance =
    crate::case::Tolerance { float32: 0.1, least_size: 0.1 };

const GROUPS: [&str; 17] = [
    "first_engine",
    "cupti",
    "execution",
    "commands",
    "layers",
    "onnx",
    "random",
    "graphs",
    "data_graphs",
    "exact",
    "workarounds",
    "half",
    "questions",
    "tensorflow",
    "decoders",
    "refit",
    "race",
];

pub fn is_stand_in() -> bool {
    std::env::var_os("STAND_IN").is_some()
}

fn prefix() -> &'static str {
    if is_stand_in() { "stand_in::" } else { "gpu::" }
}

fn gpu() -> Result<Arc<CudaContext>> {
    Ok(Driver::load()?.open(0)?)
}

pub fn trials(root: &Path) -> Vec<Trial> {
    if let Err(reason) = gpu() {
        let absent = |group| {
            let reason = reason.to_string();
            Trial::ignorable_test(format!("gpu::{group}"), || {
                match std::env::var_os("TRTFORGE_REQUIRE_GPU").or(std::env::var_os("STAND_IN")) {
                    Some(_) => Err(reason.into()),
                    None => Ok(Completion::ignored_with(reason)),
                }
            })
        };
        return GROUPS.map(absent).into();
    }
    let first = trial(format!("{}first_engine", prefix()), first_engine);
    if !root.exists() {
        return vec![first];
    }
    let mut layers = sampler::each_alone();
    // Only a session with state gives a cache's input and output one address, as in `decoders`.
    layers.retain(|(name, ..)| !name.starts_with("KvCacheUpdate"));
    let layers = layers.into_iter().map(|(name, network, options)| {
        trial(format!("{}layers::{name}", prefix()), move || layer(&network, options))
    });
    let set =
        |name, check: fn(&str, Case) -> Result<()>| for_each_case(root, name, prefix(), check);
    let case_name = |test: &Trial| test.name().rsplit("::").next().unwrap().to_owned();
    let mut operator_tests = set("onnx", |_, case| in_float32(&case.as_exported()));
    operator_tests.retain(|test| !REFUSALS.lines().any(|name| case_name(test) == name));
    let mut tensorflow = set("tensorflow", |_, case| in_float32(&case));
    tensorflow.retain(|test| {
        let folder = root.join("tensorflow").join(case_name(test));
        !expectations(&folder).is_ok_and(|expected| expected.contains(&Expectation::Split))
    });
    let mut groups = vec![
        vec![first],
        execution::trials(root),
        commands::trials(root),
        layers.collect(),
        operator_tests,
        set("random", |_, case| in_float32(&case)),
        set("graphs", |_, case| unless_beyond_tensorrt(&case, || in_float32(&case))),
        set("data_graphs", |_, case| unless_beyond_tensorrt(&case, || in_float32(&case))),
        set("exact", |_, case| in_float32(&case)),
        set("workarounds", |_, case| in_float32(&case)),
        set("half", |_, case| in_16_bits(&case)),
        set("questions", |_, case| {
            in_float32(&case).and_then(|()| in_16_bits(&case).context("in float16"))
        }),
        for_each_case(root, "race", &format!("{}refit::", prefix()), refit::matches_a_fresh_engine),
        sums::trials(),
        tensorflow,
        crate::decoders::trials(root, prefix(), decoders::generate_as_the_evaluator_does),
    ];
    // The stand-in runs no kernel, and its times say nothing of an engine.
    if is_stand_in() {
        let root = root.to_owned();
        groups.push(vec![trial("stand_in::script".into(), move || script_answers_first(&root))]);
    } else {
        groups.push(vec![trial("gpu::cupti".into(), cupti::sees_a_known_kernel_and_copy)]);
        groups.push(set("race", race::in_float32));
        groups.push(for_each_case(root, "race", "gpu::race::float16::", race::in_float16));
    }
    groups.into_iter().flatten().collect()
}

/// The least that shows whether this TensorRT runs on this GPU at all.
fn first_engine() -> Result<()> {
    let (b, x) = (Builder::default(), Tensor::vector(vec![1f32, 2.0]));
    b.output("y", &b.mul(&b.input("x", x.dtype(), vec![2.into()])?, 3f32)?)?;
    let outputs = runner(&engine(&b.finish(), BuildOptions::default())?)?.run(&[x])?;
    compare(&outputs[0], &Tensor::vector(vec![3f32, 6.0]), GPU_TOLERANCE)
}

/// `gpu-check`'s script, where engines run, where only those for the default GPUs do, and where none does.
fn script_answers_first(cases: &Path) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let files = [
        ("run.sh", Path::new("xtask/gpu-check.sh").canonicalize()?),
        ("checks", std::env::current_exe()?),
        ("trtforge", env!("CARGO_BIN_EXE_trtforge").into()),
        ("cases", cases.canonicalize()?),
    ];
    let link = |(name, file): &(&str, std::path::PathBuf)| {
        std::os::unix::fs::symlink(file, folder.path().join(name))
    };
    files[..2].iter().try_for_each(link)?;
    let alone = Command::new(folder.path().join("run.sh")).output()?;
    let printed = String::from_utf8(alone.stdout)?;
    ensure!(
        alone.status.success() && printed.starts_with("ANSWER: this TensorRT runs"),
        "{printed}"
    );
    files[2..].iter().try_for_each(link)?;
    for (failing, answer, passed) in [
        ("", "runs on this GPU, with the target `current`", 1),
        ("buildForCurrent", "runs on this GPU, with the target `default`", 1),
        ("enqueueV3", "does not run on this GPU", 0),
    ] {
        let mut script = Command::new(folder.path().join("run.sh"));
        let output = script.arg("commands::run::whole").env("STAND_IN_FAIL", failing).output()?;
        let printed = String::from_utf8(output.stdout)?;
        let has_passed = printed.contains(&format!(" {passed} passed; 0 failed"))
            && output.status.success() == (passed > 0);
        ensure!(
            printed.contains(&format!("ANSWER: this TensorRT {answer}")) && has_passed,
            "{printed}"
        );
    }
    Ok(())
}

/// The current GPU, or TensorRT's default ones if `TRTFORGE_TARGET` is `default`.
fn targets() -> Vec<Architecture> {
    let is_default = std::env::var("TRTFORGE_TARGET").is_ok_and(|target| target == "default");
    if is_default { Vec::new() } else { vec![Architecture::Current] }
}

fn plan(definition: &Definition, options: BuildOptions) -> Result<Vec<u8>> {
    let mut plan = Vec::new();
    definition.build(&BuildOptions { targets: targets(), ..options }, &(), &mut plan)?;
    Ok(plan)
}

fn load(plan: &[u8]) -> Result<Engine> {
    Ok(Engine::load(plan, gpu()?, Arc::new(trtforge::logger::Tracing))?)
}

fn engine(network: &Network, options: BuildOptions) -> Result<Engine> {
    load(&plan(&builder()?.define(network)?, options)?)
}

fn runner(engine: &Engine) -> Result<Runner<'_>> {
    Ok(Runner::new(engine.context(&ContextOptions::default())?))
}

fn layer(network: &Network, options: BuildOptions) -> Result<()> {
    let ports = network.inputs.iter().zip(&options.profiles[0]).zip(0..);
    let inputs: Vec<_> = ports
        .map(|((port, range), seed)| sample_tensor(network[port.tensor].dtype, &range.opt, seed))
        .collect();
    let actual = runner(&engine(network, options)?)?.run(&inputs)?;
    let expected = trtforge_eval::run(network, &inputs)?;
    if !network.layers.iter().any(|layer| matches!(layer.kind, LayerKind::Random(_))) {
        return compare(&actual[0], &expected[0], GPU_TOLERANCE);
    }
    let moments = |x: &Tensor| {
        let mean_of =
            |power| x.to_f32().iter().map(|x| x.powi(power)).sum::<f32>() / x.len() as f32;
        Tensor::vector(vec![mean_of(1), mean_of(2)])
    };
    compare(&moments(&actual[0]), &moments(&expected[0]), SAMPLING_TOLERANCE)
}

fn compiled(case: &Case) -> Result<Segment> {
    case.compile(case.profile()?)?.map_err(|refusal| anyhow!(refusal))
}

fn compiled_in_float16(case: &Case) -> Result<Segment> {
    let settings = Settings { precision: Precision::Fp16, ..Settings::default() };
    Ok(case.compile_with(settings, case.profile()?)?.segments()[0].clone())
}

fn in_float32(case: &Case) -> Result<()> {
    matches_the_evaluator(case, compiled(case)?, |actual, expected| {
        compare(actual, expected, GPU_TOLERANCE)
    })
}

/// A GPU may round inside a layer, so these are judged as `verify` judges them.
fn in_16_bits(case: &Case) -> Result<()> {
    matches_the_evaluator(case, compiled_in_float16(case)?, |actual, expected| {
        let difference = Tolerance::of(&case.model, DType::Float16).compare(actual, expected);
        difference.is_tolerated().then_some(()).with_context(|| difference.to_string())
    })
}

fn matches_the_evaluator(
    case: &Case,
    compiled: Segment,
    compare: impl Fn(&Tensor, &Tensor) -> Result<()>,
) -> Result<()> {
    let engine = engine(&compiled.network, compiled.build_options(&Default::default()))?;
    let mut runner = runner(&engine)?;
    for data in &case.data_sets {
        let actual = compiled.model_outputs(&runner.run(&compiled.engine_inputs(&data.inputs)?)?);
        for ((actual, expected), output) in
            actual.iter().zip(compiled.run_on_cpu(&data.inputs)?).zip(&compiled.outputs)
        {
            compare(actual, &expected).with_context(|| format!("output `{}`", output.name))?;
        }
    }
    Ok(())
}
