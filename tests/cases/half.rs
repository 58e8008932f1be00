//! The 16-bit forms of a case.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use trtforge::internals::Tolerance;
use trtforge::{CacheSettings, Compiled, DType, Error, Precision, Segment, Settings};
use trtforge_passes::precision::{Policy, largest_finite};

use crate::case::Case;

/// The cases whose inputs are beyond what is assumed, so that their run is an error. None may join them unseen.
const REFUSED: &str = include_str!("half_refused.txt");

/// Float32 rounding can take a value a little past its exact bound.
const ROUNDING: f64 = 1.001;

/// Compiles the case as `--precision fp16` does, checks that its bounds hold, and compares its outputs.
pub fn checked(case: &Case) -> Result<Segment> {
    let (whole, refusal) = compared(case, Precision::Fp16, DType::Float16)?;
    let folder = case.model.files[0].path.parent().context("a case is a folder")?;
    let name: PathBuf = folder.iter().skip(folder.iter().count() - 2).collect();
    let is_listed = REFUSED.lines().any(|line| name.to_str() == Some(line));
    match refusal {
        Some(refusal) => ensure!(is_listed, "it is not in half_refused.txt, and {refusal}"),
        None => ensure!(!is_listed, "it runs in float16 now; remove it from half_refused.txt"),
    }
    Ok(whole.segments()[0].clone())
}

/// The case's inputs are none of those that the model was checked on. It is compared with its own float32
/// results, since ONNX Runtime loses the digits of some tiny ones.
pub fn in_both_16_bit_types(_: &str, mut case: Case) -> Result<()> {
    let float32 = case.compile(case.profile()?)?.map_err(anyhow::Error::msg)?;
    for data in &mut case.data_sets {
        data.outputs = float32.run_on_cpu(&data.inputs)?;
    }
    compared(&case, Precision::Bf16, DType::BFloat16)?;
    checked(&case).map(drop)
}

/// Also gives the assumption that a run broke, if any.
fn compared(case: &Case, precision: Precision, dtype: DType) -> Result<(Compiled, Option<String>)> {
    let settings = Settings { precision, cache: CacheSettings::off(), ..Settings::default() };
    let whole = case.compile_with(settings, case.profile()?)?;
    let policy = whole.policy().context("16 bits have a policy")?;
    check_bounds(case, &whole.recognised()[0], policy).context("in the bounds for 16 bits")?;
    let (compiled, mut refusal) = (&whole.segments()[0], None);
    for (number, data) in case.data_sets.iter().enumerate() {
        if let Err(Error::BrokenAssumption(broken)) = compiled.run_on_cpu(&data.inputs) {
            refusal = Some(broken.to_string());
            continue;
        }
        let outputs =
            crate::run_twice(compiled, &data.inputs).with_context(|| format!("in {dtype}"))?;
        let differences = whole.compare(Tolerance::of(&case.model, dtype), &outputs, &data.outputs);
        for (difference, output) in differences.iter().zip(&compiled.outputs) {
            ensure!(
                difference.is_tolerated(),
                "in {dtype}, data set {number}, output `{}`: {difference}",
                output.name
            );
        }
    }
    Ok((whole, refusal))
}

/// With no samples, the policy states that float inputs stay within ±256.
fn is_as_assumed(input: &trtforge::Tensor) -> bool {
    !input.dtype().is_float() || input.to_f64().iter().all(|x| x.abs() <= 256.0)
}

fn check_bounds(case: &Case, compiled: &Segment, policy: &Policy) -> Result<()> {
    let (network, bounds) = (&compiled.network, policy.bounds(&compiled.network));
    for data in case.data_sets.iter().filter(|data| data.inputs.iter().all(is_as_assumed)) {
        let mut beyond = None;
        trtforge_eval::run_observed(
            network,
            &compiled.engine_inputs(&data.inputs)?,
            &mut |id, tensor| {
                let largest = f64::from(largest_finite(tensor));
                if largest > bounds[id.index()] * ROUNDING + 1e-6 {
                    beyond.get_or_insert((id, largest));
                }
            },
        )?;
        if let Some((id, largest)) = beyond {
            let layer = network.producers()[id.index()].map(|index| &network.layers[index]);
            bail!("{layer:?} gives {largest}, beyond its bound of {}", bounds[id.index()]);
        }
    }
    Ok(())
}
