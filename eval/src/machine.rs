//! Runs a network lazily, so that a branch that is not taken is never computed.

use std::collections::HashMap;
use std::sync::Arc;

use rustc_hash::FxHashSet;
use trtforge_layers::{
    Layer, LayerKind, LoopOutput, Network, Region, TensorId, TensorType, TripLimit,
};
use trtforge_tensor::{Dim, Tensor};

use crate::kernels::movement;
use crate::kernels::random::Noise;
use crate::{EvalError, evaluate, indices, output_shapes};

/// A layer that could not be computed.
#[derive(Debug, thiserror::Error)]
#[error("node `{node}` ({layer} layer): {error}")]
pub struct Failure {
    pub node: Arc<str>,
    pub layer: &'static str,
    pub error: EvalError,
}

type Result<T> = std::result::Result<T, Failure>;

/// The step number of an iteration that runs only to find shapes. Iterators output zeros in it.
const TRIAL_STEP: usize = usize::MAX;

fn at<T>(layer: &Layer, result: crate::Result<T>) -> Result<T> {
    result.map_err(|error| Failure { node: layer.source.clone(), layer: layer.kind.name(), error })
}

fn undefined<T>(layer: &Layer, problem: impl Into<String>) -> Result<T> {
    at(layer, Err(EvalError::Undefined(problem.into())))
}

/// Computes the network's outputs. `inputs` are in the order of `network.inputs`.
pub fn run(network: &Network, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    run_observed(network, inputs, &mut |_, _| {})
}

/// Like [`run`], and calls `observe` with every tensor as it is computed.
pub fn run_observed(
    network: &Network,
    inputs: &[Tensor],
    observe: &mut dyn FnMut(TensorId, &Tensor),
) -> Result<Vec<Tensor>> {
    run_with(network, inputs, observe, &|| false)
}

/// Like [`run`], and fails with [`EvalError::Stopped`] at the first layer after `is_stopped` is true.
pub fn run_until(
    network: &Network,
    inputs: &[Tensor],
    is_stopped: &dyn Fn() -> bool,
) -> Result<Vec<Tensor>> {
    run_with(network, inputs, &mut |_, _| {}, is_stopped)
}

fn run_with(
    network: &Network,
    inputs: &[Tensor],
    observe: &mut dyn FnMut(TensorId, &Tensor),
    is_stopped: &dyn Fn() -> bool,
) -> Result<Vec<Tensor>> {
    let outputs: Vec<_> = network.outputs.iter().map(|port| port.tensor).collect();
    let mut machine = Machine { is_stopped, ..Machine::new(network, &outputs, observe) };
    assert_eq!(inputs.len(), network.inputs.len(), "one tensor for each of the network's inputs");
    for (port, tensor) in network.inputs.iter().zip(inputs) {
        machine.store(port.tensor, tensor.clone());
    }
    for layer in network.layers.iter().filter(|layer| layer.kind == LayerKind::Assertion) {
        if machine.demand(input(layer, 0)?)?.bytes().contains(&0) {
            return undefined(
                layer,
                "the inputs' dimensions do not satisfy this node's shape constraints",
            );
        }
    }
    outputs.into_iter().map(|id| machine.demand(id)).collect()
}

/// Computes tensors outside any loop or conditional from `known` ones, which include the inputs.
pub fn resume(
    network: &Network,
    known: &[(TensorId, Tensor)],
    wanted: &[TensorId],
) -> Result<Vec<Tensor>> {
    let observe = &mut |_, _: &Tensor| {};
    let mut machine = Machine::new(network, wanted, observe);
    known.iter().for_each(|(id, tensor)| machine.store(*id, tensor.clone()));
    wanted.iter().map(|&id| machine.demand(id)).collect()
}

struct Machine<'a> {
    network: &'a Network,
    producers: Vec<Option<usize>>,
    readers: Vec<Vec<usize>>,
    boundaries: HashMap<Region, Vec<usize>>,
    values: Vec<Option<Tensor>>,
    /// For each tensor, how many readers have yet to run. The tensor is freed when none is left.
    unread: Vec<usize>,
    /// The loops that are running, each with its current iteration.
    running_loops: Vec<(Region, usize)>,
    noise: Noise,
    observe: &'a mut dyn FnMut(TensorId, &Tensor),
    is_stopped: &'a dyn Fn() -> bool,
}

impl<'a> Machine<'a> {
    fn new(
        network: &'a Network,
        wanted: &[TensorId],
        observe: &'a mut dyn FnMut(TensorId, &Tensor),
    ) -> Self {
        let mut readers = vec![Vec::new(); network.tensors.len()];
        for (index, layer) in network.layers.iter().enumerate() {
            layer.inputs.iter().flatten().for_each(|input| readers[input.index()].push(index));
        }
        let mut unread: Vec<usize> = readers.iter().map(Vec::len).collect();
        wanted.iter().for_each(|id| unread[id.index()] += 1);
        Self {
            network,
            producers: network.producers(),
            boundaries: network.boundaries(),
            values: vec![None; network.tensors.len()],
            readers,
            unread,
            running_loops: Vec::new(),
            noise: Noise::default(),
            observe,
            is_stopped: &|| false,
        }
    }

    fn store(&mut self, id: TensorId, tensor: Tensor) {
        (self.observe)(id, &tensor);
        self.values[id.index()] = Some(tensor);
    }

    fn value(&self, id: TensorId) -> Option<&Tensor> {
        self.values[id.index()].as_ref()
    }

    fn boundary(&self, region: Region) -> impl Iterator<Item = &'a Layer> {
        self.boundaries[&region].iter().map(|&index| &self.network.layers[index])
    }

    /// Computes `wanted` and all that it depends on. Uses an explicit stack, since recursion on a
    /// deep network could overflow the thread's.
    fn demand(&mut self, wanted: TensorId) -> Result<Tensor> {
        let mut pending = vec![wanted];
        while let Some(&id) = pending.last() {
            if self.value(id).is_some() {
                pending.pop();
                continue;
            }
            let layer =
                &self.network.layers[self.producers[id.index()].expect("inputs are never freed")];
            let needed = self.operands(layer)?;
            let waiting = pending.len();
            pending.extend(
                needed.iter().rev().flatten().filter(|&&input| self.value(input).is_none()),
            );
            if pending.len() == waiting {
                self.compute(layer, &needed)?;
            }
        }
        Ok(self.value(wanted).expect("it was just computed").clone())
    }

    /// The tensors that a layer needs next. A conditional needs its condition, and only then one
    /// branch.
    fn operands(&self, layer: &Layer) -> Result<Vec<Option<TensorId>>> {
        Ok(match layer.kind {
            LayerKind::ConditionalOutput(region) => {
                let condition = self
                    .boundary(region)
                    .find(|other| matches!(other.kind, LayerKind::Condition(_)));
                let Some(condition) = condition else {
                    return undefined(layer, "the conditional has no condition");
                };
                let condition = input(condition, 0)?;
                match self.value(condition) {
                    Some(holds) => vec![Some(input(layer, usize::from(!is_true(holds)))?)],
                    None => vec![Some(condition)],
                }
            }
            LayerKind::LoopOutput { .. } | LayerKind::Recurrence(_) => Vec::new(),
            _ => layer.inputs.clone(),
        })
    }

    fn compute(&mut self, layer: &'a Layer, operands: &[Option<TensorId>]) -> Result<()> {
        if (self.is_stopped)() {
            return at(layer, Err(EvalError::Stopped));
        }
        let inputs: Vec<_> = operands.iter().map(|&id| self.value(id?)).collect();
        let outputs = match layer.kind {
            LayerKind::LoopOutput { region, .. } => return self.run_loop(region),
            LayerKind::Recurrence(_) => {
                return undefined(layer, "a loop's value is read outside the loop");
            }
            LayerKind::ConditionalInput(_) | LayerKind::ConditionalOutput(_) => {
                at(layer, evaluate(&LayerKind::Identity, &inputs))?
            }
            LayerKind::Random(distribution) => {
                let shape = at(layer, output_shapes(&layer.kind, &inputs))?.remove(0);
                let parameters =
                    [1, 2].map(|index| inputs[index].expect("the rules require it").to_f32()[0]);
                vec![self.noise.draw(distribution, parameters, &shape)]
            }
            LayerKind::Iterator { region, axis, reverse } => {
                let shape = at(layer, output_shapes(&layer.kind, &inputs))?.remove(0);
                let whole = inputs[0].expect("the rules require it");
                let length = whole.shape()[axis];
                match self.running_loops.iter().find(|(running, _)| *running == region) {
                    Some(&(_, TRIAL_STEP)) => vec![movement::take(whole, axis, &[None], &shape)],
                    Some(&(_, step)) if step < length => {
                        let index = if reverse { length - 1 - step } else { step };
                        vec![movement::take(whole, axis, &[Some(index)], &shape)]
                    }
                    _ => {
                        return undefined(
                            layer,
                            format!("the loop runs past the {length} slices of its input"),
                        );
                    }
                }
            }
            _ => {
                let outputs = at(layer, evaluate(&layer.kind, &inputs))?;
                self.check_indices(layer, &inputs, &outputs)?;
                outputs
            }
        };
        for (&id, tensor) in layer.outputs.iter().zip(outputs) {
            self.check_prediction(layer, id, &tensor)?;
            self.store(id, tensor);
        }
        // The next iteration of a loop reads the same tensors again.
        if self.running_loops.is_empty() {
            for input in layer.inputs.iter().flatten().map(|id| id.index()) {
                self.unread[input] = self.unread[input].saturating_sub(1);
                if self.unread[input] == 0 && self.producers[input].is_some() {
                    self.values[input] = None;
                }
            }
        }
        Ok(())
    }

    /// Checks a tensor against its inferred type and bounds, which later layers were simplified to
    /// rely on.
    fn check_prediction(&self, layer: &Layer, id: TensorId, tensor: &Tensor) -> Result<()> {
        let predicted = &self.network[id];
        let holds = |(dim, &length): (&Dim, &usize)| dim.bounds().contains(length as i64);
        if predicted.dtype == tensor.dtype()
            && predicted.shape.len() == tensor.rank()
            && predicted.shape.iter().zip(tensor.shape()).all(holds)
        {
            return Ok(());
        }
        undefined(
            layer,
            format!("the result is {}, where {predicted} was expected", TensorType::of(tensor)),
        )
    }

    /// A trial iteration has made-up values.
    fn check_indices(
        &self,
        layer: &Layer,
        inputs: &[Option<&Tensor>],
        outputs: &[Tensor],
    ) -> Result<()> {
        let is_trial = self.running_loops.iter().any(|&(_, step)| step == TRIAL_STEP);
        match layer.inputs.first().copied().flatten().filter(|_| !is_trial) {
            Some(data) => {
                at(layer, indices::check(&layer.kind, inputs, outputs, &self.network[data].shape))
            }
            None => Ok(()),
        }
    }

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
            for reader in self.readers[id.index()].iter().map(|&index| &self.network.layers[index])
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

    fn run_loop(&mut self, region: Region) -> Result<()> {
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

fn input(layer: &Layer, index: usize) -> Result<TensorId> {
    layer
        .inputs
        .get(index)
        .copied()
        .flatten()
        .map_or_else(|| undefined(layer, format!("input {index} is missing")), Ok)
}

fn is_true(condition: &Tensor) -> bool {
    condition.bytes().iter().any(|&byte| byte != 0)
}
