//! Measures what each group does to the outputs when it alone is quantized.

use std::collections::HashSet;
use std::ops::Range;

use trtforge_layers::{LayerKind, Network, TensorId};
use trtforge_passes::quantization::Plan;
use trtforge_tensor::Tensor;

use super::Calibrator;
use crate::Result;
use crate::compile::measure::harm::harms;
use crate::compile::measure::trials::Trials;
use crate::samples::Sample;

/// The arithmetic to spend, where the model is so small that one row takes less. It is no time, so
/// that results are the same on every machine.
const FLOPS: f64 = 4e12;
const MOST_SAMPLES: usize = 16;
/// Up to the first number, each group has a trial of its own. More groups share the second.
const TRIALS: [usize; 2] = [128, 160];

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

impl Calibrator {
    /// The rows that the budget allows, of which each trial takes half the network on average.
    fn harm_samples(&self, trials: &Trials) -> Vec<Sample> {
        if trials.are_generated {
            return trials.samples[..1].into();
        }
        let rows_of = |sample: &&Sample| sample.rows.as_ref().map_or(1, ExactSizeIterator::len);
        let fitted =
            trials.samples.iter().enumerate().filter(|(at, _)| !self.set_aside.contains(at));
        let fitted: Vec<_> = fitted.map(|(_, sample)| sample).collect();
        let of_row = self.choices.iter().map(|group| group.flops).sum::<f64>()
            / fitted.iter().map(rows_of).sum::<usize>() as f64;
        let rows =
            ((FLOPS / (of_row * self.choices.len().min(TRIALS[1]) as f64 / 2.0)) as usize).max(1);
        let count = rows.div_ceil(rows_of(&fitted[0])).clamp(1, fitted.len().min(MOST_SAMPLES));
        (0..count)
            .map(|at| {
                fitted[at * fitted.len() / count].first_rows((rows / count).min(u32::MAX as usize))
            })
            .collect()
    }

    /// The outputs when only these groups are quantized.
    fn simulate(
        &self,
        trials: &Trials,
        sample: &Sample,
        run: Range<usize>,
        checkpoint: &mut Checkpoint,
    ) -> Result<Vec<Tensor>> {
        let (first_segment, first) = &self.groups[run.start].sites[0];
        let plan =
            Plan::of(self.choices[run].iter().filter_map(|group| group.candidates.first()), true);
        trials.run(sample, |number, inputs| {
            let segment = &trials.float.segments[number];
            let (inputs, mut network) = (segment.engine_inputs(inputs)?, segment.network.clone());
            self.sites[number].simulate(&mut network, &plan)?;
            if number != *first_segment {
                return Ok(segment.model_outputs(&trtforge_eval::run(&network, &inputs)?));
            }
            checkpoint.advance((number, &segment.network), inputs, first.layer)?;
            let wanted: Vec<_> = network.outputs.iter().map(|port| port.tensor).collect();
            Ok(segment.model_outputs(&trtforge_eval::resume(&network, &checkpoint.known, &wanted)?))
        })
    }

    /// For each group, the squared error that its narrowest candidate causes.
    pub(super) fn harms(&self, trials: &Trials) -> Result<Vec<f64>> {
        let (samples, count) = (self.harm_samples(trials), self.choices.len());
        let expected: Vec<_> =
            samples.iter().map(|sample| trials.expected_on(sample)).collect::<Result<_>>()?;
        let mut phase =
            trials.phase("Measuring each layer's harm", samples.len() * count.min(TRIALS[1]));
        let measure = |runs: &[Range<usize>]| {
            let mut harms = vec![0.0; runs.len()];
            for (sample, expected) in samples.iter().zip(&expected) {
                let mut checkpoint = Checkpoint::default();
                for (run, harm) in runs.iter().zip(&mut harms) {
                    let outputs = self.simulate(trials, sample, run.clone(), &mut checkpoint)?;
                    *harm +=
                        expected.errors(&outputs).iter().map(|error| error * error).sum::<f64>();
                    phase.advance()?;
                }
            }
            Ok(harms)
        };
        harms(count, TRIALS, |_| true, measure)
    }
}
