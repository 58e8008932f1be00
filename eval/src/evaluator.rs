//! What is worked out once for all runs of a network.

use std::borrow::Cow;
use std::collections::HashMap;

use trtforge_layers::{Layer, LayerKind, Network, Region, TensorId};
use trtforge_tensor::{Tensor, in_pool};

use crate::buffers::Reuse;
use crate::kernels::matrix;
use crate::machine::{Failure, Machine};
use crate::shapes::Shapes;
use crate::weights::{MOST_LAYERS, Store, Weights};

type Result<T> = std::result::Result<T, Failure>;

/// Sees each tensor as it is computed, and may put another of its type in its place.
pub type Observe<'o> = &'o mut (dyn FnMut(TensorId, &mut Tensor) + Send);

/// Runs one network many times. Weights that a matmul reads a second time are packed and kept.
pub struct Evaluator<'n> {
    plan: Plan<'n>,
    store: Store,
    /// One for each layer.
    shapes: Vec<Shapes>,
}

pub(crate) struct Plan<'n> {
    pub network: Cow<'n, Network>,
    pub producers: Vec<Option<usize>>,
    pub readers: Vec<Vec<usize>>,
    pub boundaries: HashMap<Region, Vec<usize>>,
    /// For each layer, the weights that it can read packed.
    pub weights: Vec<Option<Weights>>,
}

impl<'n> Plan<'n> {
    fn new(network: Cow<'n, Network>) -> Self {
        let mut readers = vec![Vec::new(); network.tensors.len()];
        // For each tensor, the layers that compute it from constants alone.
        let mut sizes = vec![usize::MAX; network.tensors.len()];
        for (index, layer) in network.layers.iter().enumerate() {
            let inputs = layer.inputs.iter().flatten();
            inputs.clone().for_each(|input| readers[input.index()].push(index));
            let is_pure =
                layer.kind.region().is_none() && !matches!(layer.kind, LayerKind::Random(_));
            if let (&[result], true) = (&layer.outputs[..], is_pure) {
                sizes[result.index()] =
                    inputs.fold(1usize, |sum, id| sum.saturating_add(sizes[id.index()]));
            }
        }
        let weights = |layer: &Layer| {
            let (&LayerKind::MatrixMultiply(_, operation), &[_, Some(id)]) =
                (&layer.kind, &layer.inputs[..])
            else {
                return None;
            };
            let shape = network[id].fixed_shape().filter(|shape| !shape.contains(&0))?;
            let is_one =
                matrix::layout(&shape, operation, false).0.iter().all(|&length| length == 1);
            (is_one && sizes[id.index()] <= MOST_LAYERS).then_some((id, operation))
        };
        let weights = network.layers.iter().map(weights).collect();
        Self {
            producers: network.producers(),
            boundaries: network.boundaries(),
            readers,
            weights,
            network,
        }
    }
}

impl<'n> Evaluator<'n> {
    pub fn new(network: Cow<'n, Network>) -> Self {
        let shapes = vec![Shapes::default(); network.layers.len()];
        Self { store: Store::new(&network), shapes, plan: Plan::new(network) }
    }

    /// The bytes of the packed weights that it keeps.
    pub fn kept_bytes(&self) -> usize {
        self.store.size()
    }

    /// Computes the network's outputs. `inputs` are in the order of `network.inputs`. It fails with
    /// [`EvalError::Stopped`](crate::EvalError::Stopped) soon after `is_stopped` is true.
    pub fn run(&mut self, inputs: &[Tensor], is_stopped: &dyn Fn() -> bool) -> Result<Vec<Tensor>> {
        self.run_observed(inputs, &mut |_, _| {}, is_stopped)
    }

    /// The same, and calls `observe` with every tensor as it is computed.
    pub fn run_observed(
        &mut self,
        inputs: &[Tensor],
        observe: Observe,
        is_stopped: &dyn Fn() -> bool,
    ) -> Result<Vec<Tensor>> {
        let network = &self.plan.network;
        assert_eq!(
            inputs.len(),
            network.inputs.len(),
            "one tensor for each of the network's inputs"
        );
        let known: Vec<_> =
            network.inputs.iter().map(|port| port.tensor).zip(inputs.to_vec()).collect();
        let outputs: Vec<_> = network.outputs.iter().map(|port| port.tensor).collect();
        self.compute((&known, &outputs), true, observe, is_stopped)
    }

    fn compute(
        &mut self,
        (known, wanted): (&[(TensorId, Tensor)], &[TensorId]),
        checks_assertions: bool,
        observe: Observe,
        is_stopped: &dyn Fn() -> bool,
    ) -> Result<Vec<Tensor>> {
        let _reuse = Reuse::start();
        in_pool(is_stopped, |is_stopped| {
            let mut machine = Machine::new(
                &self.plan,
                (&mut self.store, &mut self.shapes),
                wanted,
                observe,
                is_stopped,
            );
            known.iter().for_each(|(id, tensor)| machine.store(*id, tensor.clone()));
            if checks_assertions {
                machine.check_assertions()?;
            }
            wanted.iter().map(|&id| machine.demand(id)).collect()
        })
    }
}

/// One [`Evaluator::run`].
pub fn run(network: &Network, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    run_observed(network, inputs, &mut |_, _| {})
}

/// Like [`run`], and calls `observe` with every tensor as it is computed.
pub fn run_observed(network: &Network, inputs: &[Tensor], observe: Observe) -> Result<Vec<Tensor>> {
    Evaluator::new(Cow::Borrowed(network)).run_observed(inputs, observe, &|| false)
}

/// Computes tensors outside any loop or conditional from `known` ones, which include the inputs.
pub fn resume(
    network: &Network,
    known: &[(TensorId, Tensor)],
    wanted: &[TensorId],
) -> Result<Vec<Tensor>> {
    Evaluator::new(Cow::Borrowed(network))
        .compute((known, wanted), false, &mut |_, _| {}, &|| false)
}
