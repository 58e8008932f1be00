//! Runs a loop, one iteration after another.

use rustc_hash::FxHashSet;
use trtforge_layers::{Layer, LayerKind, LoopOutput, Region, TensorId, TripLimit};
use trtforge_tensor::Tensor;

use super::{Machine, Result, TRIAL_STEP, at, input, is_true, undefined};
use crate::kernels::movement;
use crate::output_shapes;

impl Machine<'_> {
    /// The tensors that can change from one iteration to the next.
    fn body(&self, region: Region) -> Vec<TensorId> {
        let starts = |layer: &&Layer| {
            matches!(layer.kind, LayerKind::Recurrence(_) | LayerKind::Iterator { .. })
        };
        let mut body: Vec<TensorId> =
            self.boundary(region).filter(starts).flat_map(|l| l.outputs.clone()).collect();
        let mut seen: FxHashSet<TensorId> = body.iter().copied().collect();
        let mut visited = 0;
        while let Some(&id) = body.get(visited) {
            visited += 1;
            for reader in
                self.plan.readers[id.index()].iter().map(|&index| &self.network.layers[index])
            {
                let affected: Vec<&Layer> = match (&reader.kind, reader.kind.region()) {
                    (_, Some(other)) if other == region => continue,
                    (LayerKind::ConditionalInput(_) | LayerKind::ConditionalOutput(_), _)
                    | (_, None) => vec![reader],
                    (_, Some(inner)) => self.boundary(inner).collect(),
                };
                body.extend(
                    affected
                        .iter()
                        .flat_map(|layer| &layer.outputs)
                        .filter(|&&output| seen.insert(output)),
                );
            }
        }
        body
    }

    pub(super) fn run_loop(&mut self, region: Region) -> Result<()> {
        let (mut recurrences, mut outputs) = (Vec::new(), Vec::new());
        let (mut count, mut condition) = (i64::MAX, None);
        let mut state = Vec::new();
        for layer in self.boundary(region).collect::<Vec<_>>() {
            match layer.kind {
                LayerKind::Recurrence(_) => {
                    state.push(self.demand(input(layer, 0)?)?);
                    recurrences.push(layer);
                }
                LayerKind::TripLimit(_, TripLimit::Count) => {
                    count = self.demand(input(layer, 0)?)?.to_i64()[0]
                }
                LayerKind::TripLimit(_, TripLimit::While) => condition = Some(input(layer, 0)?),
                LayerKind::LoopOutput { kind, axis, .. } => {
                    outputs.push((layer, kind, axis, Vec::new()))
                }
                _ => {}
            }
        }
        let body = self.body(region);
        for step in 0usize.. {
            body.iter().for_each(|id| self.values[id.index()] = None);
            recurrences
                .iter()
                .zip(&state)
                .for_each(|(layer, value)| self.store(layer.outputs[0], value.clone()));
            self.running_loops.push((region, step));
            let continues = (step as i64) < count
                && condition.map_or(Ok(true), |id| self.demand(id).map(|c| is_true(&c)))?;
            if continues {
                for (layer, _, _, steps) in
                    outputs.iter_mut().filter(|output| output.1 != LoopOutput::LastValue)
                {
                    steps.push(self.demand(input(layer, 0)?)?);
                }
                for (layer, value) in recurrences.iter().zip(&mut state) {
                    let next = self.demand(input(layer, 1)?)?;
                    at(layer, output_shapes(&layer.kind, &[Some(value), Some(&next)]))?;
                    *value = next;
                }
            }
            self.running_loops.pop();
            if !continues {
                break;
            }
        }
        for (layer, kind, axis, mut steps) in outputs {
            if kind == LoopOutput::Reverse {
                steps.reverse();
            }
            let result = match kind {
                LoopOutput::LastValue => self.demand(input(layer, 0)?)?,
                _ => self.stack(region, layer, axis, &steps)?,
            };
            self.store(layer.outputs[0], result);
        }
        Ok(())
    }

    fn stack(
        &mut self,
        region: Region,
        layer: &Layer,
        axis: usize,
        steps: &[Tensor],
    ) -> Result<Tensor> {
        let length = self.demand(input(layer, 1)?)?;
        let sample = match steps.first() {
            Some(first) => first.clone(),
            // The loop never ran, so a trial iteration finds the shape.
            None => {
                self.running_loops.push((region, TRIAL_STEP));
                let trial = self.demand(input(layer, 0)?);
                self.running_loops.pop();
                trial?
            }
        };
        let shape =
            at(layer, output_shapes(&layer.kind, &[Some(&sample), Some(&length)]))?.remove(0);
        if steps.len() > shape[axis] || steps.iter().any(|step| step.shape() != sample.shape()) {
            return undefined(
                layer,
                format!(
                    "the loop's {} results cannot be stacked into a dimension of {}",
                    steps.len(),
                    shape[axis]
                ),
            );
        }
        Ok(movement::stack(sample.dtype(), steps, axis, &shape))
    }
}
