//! The weights of matmuls, packed for a network that runs again. Quantized weights stay quantized.

use rustc_hash::FxHashMap;
use trtforge_layers::{
    ElementWiseOperation, Layer, LayerKind, MatrixOperation, Network, TensorId, UnaryOperation,
};
use trtforge_tensor::{DType, Tensor};

use crate::kernels::matrix::Matrix;
use crate::kernels::packed::{Blocks, Packed, Step};
use crate::kernels::view::View;
use crate::kernels::{pieces, quantize};
use crate::{Result, compute};

/// A longer computation from constants is no way to store weights.
pub(crate) const MOST_LAYERS: usize = 48;
/// Even a tiny network may keep this much, for the padding of its panels.
const LEAST_ROOM: usize = 1 << 20;

/// A matmul's right operand, and how the matmul reads it.
pub(crate) type Weights = (TensorId, MatrixOperation);

enum State {
    /// Packing costs as much as a first use, so it waits for the second.
    ReadOnce,
    Kept(Packed),
    TooLarge,
}

/// Packed weights, which together take no more memory than the network's own.
pub(crate) struct Store {
    states: FxHashMap<Weights, State>,
    room: usize,
}

impl Store {
    pub fn new(network: &Network) -> Self {
        let room = network.weights().map(Tensor::size).sum::<usize>().max(LEAST_ROOM);
        Self { states: FxHashMap::default(), room }
    }

    pub fn size(&self) -> usize {
        let size = |state: &State| if let State::Kept(packed) = state { packed.size() } else { 0 };
        self.states.values().map(size).sum()
    }

    pub fn note_use(&mut self, weights: Weights) {
        self.states.entry(weights).or_insert(State::ReadOnce);
    }

    /// Whether the next use should go through [`Store::with`].
    pub fn serves(&self, weights: Weights) -> bool {
        matches!(self.states.get(&weights), Some(State::ReadOnce | State::Kept(_)))
    }

    pub fn with<T>(
        &mut self,
        weights: Weights,
        constants: &Constants,
        read: impl FnOnce(&Packed) -> T,
    ) -> Result<T> {
        if let Some(State::Kept(packed)) = self.states.get(&weights) {
            return Ok(read(packed));
        }
        let packed = constants.pack(weights)?;
        let (result, rest) = (read(&packed), self.room.checked_sub(packed.size()));
        self.states.insert(
            weights,
            if rest.is_some() { State::Kept(packed.tightened()) } else { State::TooLarge },
        );
        self.room = rest.unwrap_or(self.room);
        Ok(result)
    }
}

/// Computes tensors that depend on constants alone.
pub(crate) struct Constants<'n> {
    pub network: &'n Network,
    pub producers: &'n [Option<usize>],
}

/// A tensor as stored numbers, and the steps that lead from them to it.
struct Stored {
    /// Numbers of `dtype`, in a type that holds them and that a Shuffle takes.
    numbers: Tensor,
    dtype: DType,
    /// An operand has the shape of `numbers`, or one element.
    steps: Vec<Step<Tensor>>,
}

impl Stored {
    fn new(x: Tensor) -> Self {
        let numbers =
            if x.dtype().bits() <= 8 { pieces::cast(&x, DType::BFloat16) } else { x.clone() };
        Self { numbers, dtype: x.dtype(), steps: Vec::new() }
    }

    fn then(mut self, step: Option<Step<Tensor>>, result: DType) -> Self {
        let is_one = |step: &Step<Tensor>| matches!(step, Step::Multiply(by) if by.len() == 1 && by.to_f32()[0] == 1.0);
        self.steps.extend(step.filter(|step| !is_one(step)));
        self.steps.extend((result != DType::Float32).then_some(Step::Round(result)));
        self
    }
}

impl Constants<'_> {
    fn layer(&self, id: TensorId) -> &Layer {
        &self.network.layers[self.producers[id.index()].expect("it is computed from constants")]
    }

    fn value(&self, id: TensorId) -> Result<Tensor> {
        let layer = self.layer(id);
        if let LayerKind::Constant(tensor) = &layer.kind {
            return Ok(tensor.made());
        }
        let inputs = layer.inputs.iter().map(|input| input.map(|id| self.value(id)).transpose());
        let inputs: Vec<_> = inputs.collect::<Result<_>>()?;
        Ok(compute(&layer.kind, &inputs.iter().map(Option::as_ref).collect::<Vec<_>>())?.remove(0))
    }

    fn stored(&self, id: TensorId) -> Result<Stored> {
        use ElementWiseOperation::{Prod, Sub, Sum};
        let (layer, result) = (self.layer(id), &self.network[id]);
        Ok(match (&layer.kind, &layer.inputs[..]) {
            (LayerKind::Shuffle(_) | LayerKind::Identity, &[Some(x)]) => {
                let Stored { numbers, dtype, steps } = self.stored(x)?;
                let moved = |x: Tensor| match x.len() == numbers.len() {
                    true => compute(&layer.kind, &[Some(&x)]).map(|mut moved| moved.remove(0)),
                    false => Ok(x),
                };
                let steps =
                    steps.into_iter().map(|step| step.try_map(moved)).collect::<Result<_>>()?;
                Stored { numbers: moved(numbers.clone())?, dtype, steps }
            }
            (LayerKind::Cast(to), &[Some(x)])
                if to.is_float()
                    && (self.network[x].dtype.is_float() || self.network[x].dtype.bits() == 8) =>
            {
                self.stored(x)?.then(None, *to)
            }
            (&LayerKind::Dequantize { axis, to }, &[Some(x), Some(scale)]) => {
                let (codes, mut scale) = (Stored::new(self.value(x)?), self.value(scale)?);
                if scale.len() > 1 {
                    scale = quantize::scales_of(&codes.numbers, &scale, axis);
                }
                codes.then(Some(Step::Multiply(scale)), to)
            }
            (
                &LayerKind::ElementWise(operation @ (Sum | Sub | Prod)),
                &[Some(x), Some(operand)],
            ) if result.dtype.is_float() && self.network[x].shape == result.shape => {
                let (stored, mut operand) = (self.stored(x)?, self.value(operand)?);
                if operation == Sub {
                    let negate = LayerKind::Unary(UnaryOperation::Neg);
                    operand = compute(&negate, &[Some(&operand)])?.remove(0);
                }
                if operand.len() > 1 {
                    let shape = stored.numbers.shape();
                    operand = View::broadcast(&operand, shape).to_tensor(shape);
                }
                let step =
                    if operation == Prod { Step::Multiply(operand) } else { Step::Add(operand) };
                stored.then(Some(step), result.dtype)
            }
            _ => Stored::new(self.value(id)?),
        })
    }

    /// `id` is one matrix, which a matmul reads on its right.
    fn pack(&self, (id, operation): Weights) -> Result<Packed> {
        let Stored { numbers, dtype, steps } = self.stored(id)?;
        let blocks = |operand: Tensor| match operand.len() {
            1 => Ok(Blocks::uniform(operand.to_f32()[0])),
            _ => Ok(Blocks::new(Matrix::right(&operand, operation))),
        };
        let steps = steps.into_iter().map(|step| step.try_map(blocks)).collect::<Result<_>>()?;
        Ok(Packed::new(Matrix::right(&numbers, operation), dtype, steps))
    }
}
