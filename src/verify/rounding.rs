//! Tells rounding from a fault, where a difference is beyond the limit.

use std::collections::HashMap;

use trtforge_converters::rounds_to_quantized;
use trtforge_graph::{Graph, Node, ValueId};
use trtforge_tensor::{DType, Tensor};

use super::divergence::reference;
use super::judge::{Case, Judge};
use crate::Result;
use crate::difference::{Difference, Excuse, Tolerance};
use crate::onnx_runtime::{OrtModel, Purpose};

/// A few units in the last place of a float32.
const JITTER: f32 = 1e-6;
const JITTERED_RUNS: u64 = 3;
/// So few runs show only a part of how far rounding can move a result.
const JITTER_MARGIN: f64 = 16.0;
/// An error of this many times the limit is a fault, however it arose.
const MOST_ACCUMULATED: f64 = 8.0;

fn excuse(difference: &mut Difference, excuse: Excuse) {
    *difference = Difference::Rounding(difference.clone().into(), excuse);
}

fn jittered(x: &Tensor, rng: &mut fastrand::Rng) -> Tensor {
    if x.dtype() != DType::Float32 {
        return x.clone();
    }
    let moved = |value: &f32| value * (1.0 + JITTER * (2.0 * rng.f32() - 1.0));
    Tensor::new(x.shape(), x.to_f32().iter().map(moved).collect())
}

fn largest_gap(a: &Tensor, b: &Tensor) -> f64 {
    a.to_f64().iter().zip(&*b.to_f64()).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max)
}

impl Judge<'_> {
    /// What is left where numbers cancel changes with the last bits of the inputs. A result that is
    /// merely small does not, and neither does its error.
    pub(crate) fn excuse_cancellation(
        &mut self,
        case: &Case,
        actual: &[Tensor],
        differences: &mut [Difference],
    ) -> Result<()> {
        if differences.iter().all(|difference| difference.residue().is_none()) {
            return Ok(());
        }
        let is_onnx = !case.model.header.format.expands_to_onnx();
        let mut reference =
            is_onnx.then(|| OrtModel::of(&case.model, Purpose::Reference)).transpose()?;
        let can_jitter = case.inputs.iter().any(|input| input.dtype() == DType::Float32);
        let mut noise = vec![if can_jitter { 0.0 } else { f64::INFINITY }; differences.len()];
        for mut rng in (0..JITTERED_RUNS).filter(|_| can_jitter).map(fastrand::Rng::with_seed) {
            let inputs: Vec<_> =
                case.inputs.iter().map(|input| jittered(input, &mut rng)).collect();
            let ours = (self.run)(&case.model, case.profiles.clone(), &inputs)?;
            let theirs =
                reference.as_mut().map(|model| model.run(&inputs)).transpose()?.unwrap_or_default();
            for (index, noise) in noise.iter_mut().enumerate() {
                let of_reference = theirs
                    .get(index)
                    .and_then(Option::as_ref)
                    .map(|output| largest_gap(output, &case.expected[index]));
                *noise = noise
                    .max(largest_gap(&ours[index], &actual[index]))
                    .max(of_reference.unwrap_or(0.0));
            }
        }
        for (difference, noise) in differences.iter_mut().zip(noise) {
            if difference.residue().is_some_and(|gap| gap <= noise * JITTER_MARGIN) {
                excuse(difference, Excuse::Cancellation);
            }
        }
        Ok(())
    }

    /// Each quantization turns some last-bit differences into whole steps, and those add up. So the
    /// parts between them are compared, each on ONNX Runtime's inputs to it.
    pub(crate) fn excuse_quantization(
        &mut self,
        case: &Case,
        tolerance: Tolerance,
        differences: &mut [Difference],
    ) -> Result<()> {
        let may_be_rounding = |difference: &Difference| matches!(*difference, Difference::Floats { error, limit, .. } if error > limit && error <= limit * MOST_ACCUMULATED);
        let parts = differences.iter().any(may_be_rounding).then(|| case.cut_at_roundings());
        let Some(parts) = parts.transpose()?.flatten() else { return Ok(()) };
        let actual = (self.run)(&parts.model, parts.profiles.clone(), &parts.inputs)?;
        let tolerance = tolerance.between_roundings(self.engine_type);
        if actual.iter().zip(&parts.expected).all(|(a, b)| tolerance.compare(a, b).is_tolerated()) {
            differences
                .iter_mut()
                .filter(|difference| may_be_rounding(difference))
                .for_each(|difference| excuse(difference, Excuse::Quantization));
        }
        Ok(())
    }
}

impl Case {
    /// The model in which each quantizing node's result is an output, and its readers take ONNX
    /// Runtime's as an input. `None` if there is nothing to cut.
    pub(crate) fn cut_at_roundings(&self) -> Result<Option<Self>> {
        let rounding = self.model.graph.nodes.iter().filter(|node| rounds_to_quantized(node.kind));
        let rounded: Vec<_> = rounding.flat_map(Node::writes).collect();
        if rounded.is_empty() || self.model.header.format.expands_to_onnx() {
            return Ok(None);
        }
        let (mut model, mut inputs, mut expected) =
            (self.model.clone(), self.inputs.clone(), self.expected.clone());
        let mut stand_ins = HashMap::new();
        for (id, tensor) in reference(&self.model, rounded, &self.inputs)? {
            let stand_in = model.add_value(&self.model[id].name, None);
            stand_ins.insert(id, stand_in);
            model.graph.inputs.push(stand_in);
            inputs.push(tensor.clone());
            if !model.graph.outputs.contains(&id) {
                model.graph.outputs.push(id);
                expected.push(tensor);
            }
        }
        redirect(&mut model.graph, &stand_ins);
        model.make_names_unique();
        Self::with_fixed_shapes(&model, inputs, expected).map(Some)
    }
}

fn redirect(graph: &mut Graph, stand_ins: &HashMap<ValueId, ValueId>) {
    for node in &mut graph.nodes {
        node.inputs
            .iter_mut()
            .flatten()
            .for_each(|id| *id = stand_ins.get(id).copied().unwrap_or(*id));
        node.subgraphs_mut().for_each(|graph| redirect(graph, stand_ins));
    }
}
