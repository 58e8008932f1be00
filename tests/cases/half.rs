//! The float16 form of a case.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use trtforge::internals::Tolerance;
use trtforge::{DType, Precision, Segment, Settings};
use trtforge_layers::UnaryOperation::{Ceil, Floor, Round, Sign};
use trtforge_layers::{LayerKind, Network};
use trtforge_passes::precision::{Policy, largest_finite};

use crate::case::Case;

/// The cases whose float16 results may differ, each with its excuse. None may join them unseen.
const EXCUSED: &str = include_str!("half_excused.txt");

/// Float32 rounding can take a value a little past its exact bound.
const ROUNDING: f64 = 1.001;

/// Compiles the case as `--precision fp16` does, checks that its bounds hold, and compares its outputs.
pub fn checked(case: &Case) -> Result<Segment> {
    let settings = Settings { precision: Precision::Fp16, ..Settings::default() };
    let whole = case.compile_with(settings, case.profile()?)?;
    let policy = whole.policy().context("float16 has a policy")?;
    check_bounds(case, &whole.recognised()[0], policy).context("in the bounds for float16")?;
    let compiled = whole.segments()[0].clone();
    let (tolerance, mut mismatch) = (Tolerance::of(&case.model, DType::Float16), None);
    for (number, data) in case.data_sets.iter().enumerate() {
        let outputs = crate::run_twice(&compiled, &data.inputs).context("in float16")?;
        for ((actual, expected), output) in outputs.iter().zip(&data.outputs).zip(&compiled.outputs)
        {
            let difference = tolerance.compare(actual, expected);
            if difference.is_tolerated() {
                continue;
            }
            let problem =
                format!("in float16, data set {number}, output `{}`: {difference}", output.name);
            let excuse = match () {
                _ if !data.inputs.iter().all(is_as_assumed) => "breaks the stated assumption",
                _ if jumps_on_rounded_values(&compiled.network) => "steps on a rounded value",
                _ => bail!(problem),
            };
            mismatch.get_or_insert((excuse, problem));
        }
    }
    let folder = case.model.files[0].path.parent().context("a case is a folder")?;
    let name: PathBuf = folder.iter().skip(folder.iter().count() - 2).collect();
    let listed =
        EXCUSED.lines().find_map(|line| line.strip_prefix(&format!("{} ", name.display())));
    match mismatch {
        None => {
            ensure!(listed.is_none(), "it agrees in float16 now; remove it from half_excused.txt")
        }
        Some((excuse, problem)) => {
            ensure!(
                listed == Some(excuse),
                "`{} {excuse}` is not in half_excused.txt: {problem}",
                name.display()
            )
        }
    }
    Ok(compiled)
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

/// Whether a step function reads a value that was rounded to 16 bits. Any result may then differ.
fn jumps_on_rounded_values(network: &Network) -> bool {
    let mut rounded = HashSet::new();
    network.layers.iter().any(|layer| {
        let reads_rounded = layer.inputs.iter().flatten().any(|id| rounded.contains(id));
        let rounds = layer.kind == LayerKind::Cast(DType::Float16);
        rounded.extend(
            layer
                .outputs
                .iter()
                .copied()
                .filter(|_| (reads_rounded || rounds) && layer.kind != LayerKind::Shape),
        );
        reads_rounded
            && match layer.kind {
                LayerKind::Cast(to) => !to.is_float(),
                LayerKind::ElementWise(operation) => operation.is_comparison(),
                LayerKind::TopK { .. } | LayerKind::Unary(Ceil | Floor | Round | Sign) => true,
                _ => false,
            }
    })
}
