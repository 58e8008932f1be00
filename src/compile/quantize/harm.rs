//! Measures what each group does to the outputs when it alone is quantized.

use std::collections::HashSet;

use trtforge_layers::{LayerKind, Network, TensorId};
use trtforge_passes::quantization::Plan;
use trtforge_tensor::Tensor;

use super::Calibrator;
use super::deviation::{Deviation, Expected};
use super::measure::Choices;
use crate::Result;
use crate::samples::Sample;

/// The arithmetic to spend, where the model is so small that one row takes less. It is no time, so
/// that results are the same on every machine.
const FLOPS: f64 = 4e12;
const MOST_SAMPLES: usize = 16;

/// The float values that the layers from some index on need from those before it.
#[derive(Default)]
struct Checkpoint {
    segment: Option<usize>,
    known: Vec<(TensorId, Tensor)>,
}

impl Checkpoint {
    /// Moves forward to a layer. With a loop or a conditional, each run starts from the inputs.
    fn advance(
        &mut self,
        (segment, network): (usize, &Network),
        inputs: Vec<Tensor>,
        layer: usize,
    ) -> Result<()> {
        if self.segment.replace(segment) != Some(segment) {
            self.known = network.inputs.iter().map(|port| port.tensor).zip(inputs).collect();
        }
        if !network.boundaries().is_empty() {
            return Ok(());
        }
        let (before, after) = network.layers.split_at(layer);
        let outputs = network.outputs.iter().map(|port| &port.tensor);
        let read: HashSet<_> =
            after.iter().flat_map(|layer| layer.inputs.iter().flatten()).chain(outputs).collect();
        let computed = before.iter().filter(|layer| !matches!(layer.kind, LayerKind::Constant(_)));
        let needed = computed.flat_map(|layer| &layer.outputs).filter(|id| read.contains(id));
        let wanted: Vec<_> =
            network.inputs.iter().map(|port| &port.tensor).chain(needed).copied().collect();
        let values = trtforge_eval::resume(network, &self.known, &wanted)?;
        self.known = wanted.into_iter().zip(values).collect();
        Ok(())
    }
}

impl Calibrator<'_> {
    /// The rows that the budget allows, of which each group's run takes half the network on average.
    fn harm_samples(&self, choices: &[Choices]) -> Vec<Sample> {
        let rows_of = |sample: &Sample| sample.rows.as_ref().map_or(1, ExactSizeIterator::len);
        let fitted = &self.samples.fitted;
        let of_row = choices.iter().map(|group| group.flops).sum::<f64>()
            / fitted.iter().map(rows_of).sum::<usize>() as f64;
        let rows = ((FLOPS / (of_row * choices.len() as f64 / 2.0)) as usize).max(1);
        let count = rows.div_ceil(rows_of(&fitted[0])).clamp(1, fitted.len().min(MOST_SAMPLES));
        (0..count)
            .map(|at| {
                fitted[at * fitted.len() / count].first_rows((rows / count).min(u32::MAX as usize))
            })
            .collect()
    }

    /// For each group, the squared error that its narrowest candidate causes.
    pub(super) fn harms(&self, choices: &[Choices]) -> Result<Vec<f64>> {
        let samples = self.harm_samples(choices);
        let mut phase = self.phase("Measuring each layer's harm", samples.len() * choices.len());
        let mut deviations: Vec<_> = choices.iter().map(|_| Deviation::default()).collect();
        for sample in &samples {
            let expected =
                Expected::all(&self.run(sample, |number, inputs| {
                    self.float.segments[number].run_on_cpu(inputs)
                })?);
            let mut checkpoint = Checkpoint::default();
            for ((group, choices), deviation) in
                self.groups.iter().zip(choices).zip(&mut deviations)
            {
                let (plan, (first_segment, first)) =
                    (Plan::of(choices.candidates.first(), true), &group.sites[0]);
                let outputs = self.run(sample, |number, inputs| {
                    let (segment, inputs) = (
                        &self.float.segments[number],
                        self.float.segments[number].engine_inputs(inputs)?,
                    );
                    let mut network = segment.network.clone();
                    self.sites[number].simulate(&mut network, &plan)?;
                    if number != *first_segment {
                        return Ok(segment.model_outputs(&trtforge_eval::run(&network, &inputs)?));
                    }
                    checkpoint.advance((number, &segment.network), inputs, first.layer)?;
                    let wanted: Vec<_> = network.outputs.iter().map(|port| port.tensor).collect();
                    Ok(segment.model_outputs(&trtforge_eval::resume(
                        &network,
                        &checkpoint.known,
                        &wanted,
                    )?))
                })?;
                deviation.add(&outputs, &expected);
                phase.advance()?;
            }
        }
        Ok(deviations.iter().map(Deviation::squared).collect())
    }
}
