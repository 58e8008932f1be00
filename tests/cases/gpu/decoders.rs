//! Generation on a GPU, whose caches are updated in place and whose steps replay as a CUDA graph.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use trtforge::{
    Compiled, Device, GenerationSettings, Precision, Session, SessionSettings, Settings, Tensor,
};

use crate::case::{Tolerance, compare};
use crate::decoders::{compile, gives_the_expected_tokens};

const IN_16_BITS: Tolerance = Tolerance { float32: 3e-2, least_size: 1.0 };

fn sessions(compiled: &Compiled) -> Result<[Session; 2]> {
    let on_gpu = SessionSettings { cuda_graph: true, ..Device::Gpu(0).into() };
    Ok([compiled.session(on_gpu)?, compiled.session(Device::Cpu)?])
}

pub fn generate_as_the_evaluator_does(folder: &Path) -> Result<()> {
    let mut settings = Settings::default();
    settings.target.gpus = Some(super::targets());
    let [mut gpu, mut cpu] = sessions(&compile(folder, settings.clone())?)?;
    gives_the_expected_tokens(folder, &mut gpu)?;
    let draws = GenerationSettings {
        temperature: 1.5,
        top_k: 20,
        top_p: 0.9,
        seed: 1,
        ..Default::default()
    };
    let drawn = |session: &mut Session| {
        session.generate(&[3, 1], &draws)?.collect::<trtforge::Result<Vec<_>>>()
    };
    let (actual, expected) = (drawn(&mut gpu)?, drawn(&mut cpu)?);
    ensure!(actual == expected, "it draws {actual:?}, and the evaluator {expected:?}");

    // Only float16 has the fused attention. Its rounding may decide a near tie, so the logits are compared.
    let [mut gpu, mut cpu] =
        sessions(&compile(folder, Settings { precision: Precision::Fp16, ..settings })?)?;
    for (start, end) in [(0, 6), (6, 7), (7, 8), (8, 9)] {
        let row = |values: Vec<i64>| Tensor::new(&[1, values.len()], values);
        let mut mask = vec![1; end as usize];
        // A model with a cache of its own has a mask of that length.
        mask.resize(mask.len().max(gpu.profiles().span.inputs[1].dims[1].range.min), 0);
        let inputs = [row((start..end).collect()), row(mask), row((start..end).collect())];
        compare(&gpu.run(&inputs)?[0], &cpu.run(&inputs)?[0], IN_16_BITS).context("in float16")?;
    }
    Ok(())
}
