//! Runs a network lazily, so that a branch that is not taken is never computed.

mod loops;

use std::borrow::Cow;
use std::sync::Arc;

use trtforge_layers::{Layer, LayerKind, Network, Operand, Region, TensorId, TensorType};
use trtforge_tensor::{Dim, Tensor};

use crate::evaluator::{Observe, Plan};
use crate::kernels::random::Noise;
use crate::kernels::{self, Inputs, matrix, movement};
use crate::shapes::Shapes;
use crate::weights::{Constants, Store, Weights};
use crate::{EvalError, compute, fitting_types, indices, operand, output_shapes};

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

/// One run.
pub(crate) struct Machine<'a> {
    plan: &'a Plan<'a>,
    network: &'a Network,
    packed: &'a mut Store,
    shapes: &'a mut [Shapes],
    values: Vec<Option<Tensor>>,
    /// For each tensor, how many readers have yet to run. The tensor is freed when none is left.
    unread: Vec<usize>,
    /// The loops that are running, each with its current iteration.
    running_loops: Vec<(Region, usize)>,
    noise: Noise,
    observe: Observe<'a>,
    is_stopped: &'a dyn Fn() -> bool,
}

impl<'a> Machine<'a> {
    pub fn new(
        plan: &'a Plan,
        (packed, shapes): (&'a mut Store, &'a mut [Shapes]),
        wanted: &[TensorId],
        observe: Observe<'a>,
        is_stopped: &'a dyn Fn() -> bool,
    ) -> Self {
        let mut unread: Vec<usize> = plan.readers.iter().map(Vec::len).collect();
        wanted.iter().for_each(|id| unread[id.index()] += 1);
        let (network, values, noise) = (&*plan.network, vec![None; unread.len()], Noise::default());
        Self {
            plan,
            network,
            packed,
            shapes,
            values,
            unread,
            running_loops: Vec::new(),
            noise,
            observe,
            is_stopped,
        }
    }

    pub fn check_assertions(&mut self) -> Result<()> {
        for layer in self.network.layers.iter().filter(|layer| layer.kind == LayerKind::Assertion) {
            if self.demand(input(layer, 0)?)?.bytes().contains(&0) {
                return undefined(
                    layer,
                    "the inputs' dimensions do not satisfy this node's shape constraints",
                );
            }
        }
        Ok(())
    }

    pub fn store(&mut self, id: TensorId, mut tensor: Tensor) {
        (self.observe)(id, &mut tensor);
        self.values[id.index()] = Some(tensor);
    }

    fn value(&self, id: TensorId) -> Option<&Tensor> {
        self.values[id.index()].as_ref()
    }

    fn boundary(&self, region: Region) -> impl Iterator<Item = &'a Layer> {
        self.plan.boundaries[&region].iter().map(|&index| &self.network.layers[index])
    }

    /// Computes `wanted` and all that it depends on. Uses an explicit stack, since recursion on a
    /// deep network could overflow the thread's.
    pub fn demand(&mut self, wanted: TensorId) -> Result<Tensor> {
        let mut pending = vec![wanted];
        while let Some(&id) = pending.last() {
            if self.value(id).is_some() {
                pending.pop();
                continue;
            }
            let index = self.plan.producers[id.index()].expect("inputs are never freed");
            let needed = self.operands(index)?;
            let waiting = pending.len();
            pending.extend(
                needed.iter().rev().flatten().filter(|&&input| self.value(input).is_none()),
            );
            if pending.len() == waiting {
                self.compute(index, &needed)?;
            }
        }
        Ok(self.value(wanted).expect("it was just computed").clone())
    }

    /// The tensors that a layer needs next. A conditional needs its condition, and only then one
    /// branch.
    fn operands(&self, index: usize) -> Result<Cow<'a, [Option<TensorId>]>> {
        let layer = &self.network.layers[index];
        Ok(match layer.kind {
            _ if self.reads_packed(index).is_some() => layer.inputs[..1].into(),
            LayerKind::ConditionalOutput(region) => {
                let condition = self
                    .boundary(region)
                    .find(|other| matches!(other.kind, LayerKind::Condition(_)));
                let Some(condition) = condition else {
                    return undefined(layer, "the conditional has no condition");
                };
                let condition = input(condition, 0)?;
                match self.value(condition) {
                    Some(holds) => vec![Some(input(layer, usize::from(!is_true(holds)))?)].into(),
                    None => vec![Some(condition)].into(),
                }
            }
            LayerKind::LoopOutput { .. } | LayerKind::Recurrence(_) => Cow::default(),
            _ => layer.inputs[..].into(),
        })
    }

    fn reads_packed(&self, index: usize) -> Option<Weights> {
        self.plan.weights[index].filter(|&weights| self.packed.serves(weights))
    }

    fn multiply_packed(&mut self, layer: &Layer, weights: Weights) -> crate::Result<Tensor> {
        let (LayerKind::MatrixMultiply(operation, _), Some(Some(left))) =
            (&layer.kind, layer.inputs[0].map(|id| &self.values[id.index()]))
        else {
            unreachable!("it is a matmul whose left operand is computed")
        };
        let right = Operand { ty: self.network[weights.0].clone(), elements: None };
        let operands = [Some(operand(&layer.kind, 0, left)), Some(right)];
        let (_, shape) = fitting_types(&layer.kind, &operands)?.remove(0);
        let constants = Constants { network: self.network, producers: &self.plan.producers };
        self.packed.with(weights, &constants, |right| {
            matrix::multiply_packed((left, *operation), right, &shape)
        })
    }

    /// Whether only matmuls read a tensor, which keep it packed if they run again.
    fn is_for_packing(&self, id: TensorId) -> bool {
        let packs =
            |&reader: &usize| self.plan.weights[reader].is_some_and(|weights| weights.0 == id);
        self.plan.readers[id.index()].iter().all(packs)
    }

    fn compute(&mut self, index: usize, operands: &[Option<TensorId>]) -> Result<()> {
        let layer = &self.network.layers[index];
        if (self.is_stopped)() {
            return at(layer, Err(EvalError::Stopped));
        }
        let inputs: Vec<_> = operands.iter().map(|&id| self.values[id?.index()].as_ref()).collect();
        let outputs = match layer.kind {
            _ if let Some(weights) = self.reads_packed(index) => {
                vec![at(layer, self.multiply_packed(layer, weights))?]
            }
            LayerKind::Constant(ref tensor) if self.is_for_packing(layer.outputs[0]) => {
                vec![tensor.made()]
            }
            LayerKind::LoopOutput { region, .. } => return self.run_loop(region),
            LayerKind::Recurrence(_) => {
                return undefined(layer, "a loop's value is read outside the loop");
            }
            LayerKind::ConditionalInput(_) | LayerKind::ConditionalOutput(_) => {
                at(layer, compute(&LayerKind::Identity, &inputs))?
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
                let shapes = at(layer, self.shapes[index].of(&layer.kind, &inputs))?;
                let outputs = at(layer, kernels::compute(&layer.kind, &Inputs(&inputs), shapes))?;
                self.check_indices(layer, &inputs, &outputs)?;
                self.plan.weights[index]
                    .into_iter()
                    .for_each(|weights| self.packed.note_use(weights));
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
                if self.unread[input] == 0 && self.plan.producers[input].is_some() {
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
