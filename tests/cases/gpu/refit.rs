//! A refitted engine beside one that is built with the same weights.

use anyhow::{Result, ensure};
use trtforge::internals::{Tolerance, sample_tensor};
use trtforge::{
    Compiler, DType, Device, Precision, Refit, SessionSettings, Settings, Tensor, WeightStorage,
    Weights,
};

use crate::case::Case;

/// The same graph, with each weight moved by up to a quarter.
fn other_checkpoint(case: &Case) -> Case {
    let mut other = case.clone();
    for (seed, (_, weight)) in (0..).zip(&mut other.model.graph.constants) {
        if weight.dtype() == DType::Float32 && weight.len() > 1 {
            let noise = sample_tensor(DType::Float32, weight.shape(), seed);
            let moved = |(own, noise): (&f32, &f32)| own * (1.0 + noise.tanh() / 4.0);
            let values = weight.to_f32().iter().zip(&*noise.to_f32()).map(moved).collect();
            *weight = Tensor::from_f32(DType::Float32, weight.shape(), values);
        }
    }
    other
}

pub fn matches_a_fresh_engine(_: &str, case: Case) -> Result<()> {
    let (other, inputs) = (other_checkpoint(&case), &case.data_sets[0].inputs);
    let on_gpu = || SessionSettings { cuda_graph: true, ..Device::Gpu(0).into() };
    for precision in [Precision::Fp32, Precision::Fp16] {
        let compile = |case: &Case, weights| {
            let mut settings = Settings {
                precision,
                weights,
                cache: trtforge::CacheSettings::off(),
                ..Settings::default()
            };
            settings.target.gpus = Some(super::targets());
            anyhow::Ok(Compiler::new(settings).compile_for(&case.model, inputs)?)
        };
        let first = compile(&case, WeightStorage::Refittable)?;
        let mut session = first.session(on_gpu())?;
        // The graph is captured with the first weights.
        let before = (0..3).try_fold(Vec::new(), |_, _| session.run(inputs))?;
        let weights = Some(Weights::Model(other.model.clone().into()));
        session.refit(&first.refit(&Refit { weights, loras: Vec::new() })?)?;
        let fresh = compile(&other, WeightStorage::InPlan)?.session(on_gpu())?.run(inputs)?;
        let compare = |actual: &[Tensor]| {
            Tolerance::of(&case.model, DType::Float16).compare(&actual[0], &fresh[0])
        };
        let difference = compare(&session.run(inputs)?);
        ensure!(difference.is_tolerated(), "in {precision:?}: {difference}");
        ensure!(!compare(&before).is_tolerated(), "the two checkpoints give the same");
    }
    Ok(())
}
