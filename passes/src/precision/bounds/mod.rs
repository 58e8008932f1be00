//! How large each tensor of a network can get, from the weights alone.
//!
//! Interval arithmetic, channel by channel, gives a bound. The output of a normalization or a
//! softmax is bounded whatever its input, and only some of its elements can be large at once. Means
//! and variances estimate the usual magnitude, which tells how far a tensor may be scaled down.

mod cell;
mod envelope;
mod layers;
mod movement;
mod norms;
mod pointwise;
mod products;

use std::cell::OnceCell;
use std::collections::HashMap;
use std::rc::Rc;

use trtforge_layers::ActivationType::{Clip, HardSigmoid, ScaledTanh, Sigmoid, Softsign, Tanh};
use trtforge_layers::UnaryOperation::{Cos, Cosh, Erf, Exp, Recip, Sign, Sin, Sinh, Tan};
use trtforge_layers::{ElementWiseOperation, Layer, LayerKind, Network, TensorId, TensorType};
use trtforge_tensor::{DType, Dim, Tensor};

use super::Policy;
use cell::Cell;
use envelope::Envelope;
use norms::Norm;

/// The dimension that estimates assume for a dynamic axis that may be larger.
const USUAL_LENGTH: f64 = 256.0;
/// Each pass over the network can bound the states of one more level of loops.
const MOST_PASSES: usize = 4;
/// A bound within float16's range needs no estimate.
const USEFUL_BOUND: f64 = 65504.0;

/// A summary of what is known of a tensor's elements.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Size {
    /// No element is larger in absolute value.
    pub bound: f64,
    /// No element is less.
    pub low: f64,
    /// No element is greater.
    pub high: f64,
    /// The estimated root mean square.
    pub usual: f64,
    /// The estimated root mean square of the largest channel.
    pub usual_peak: f64,
    /// If the bound depends on the assumed magnitude of an input, the most matmuls, convolutions
    /// and attentions on a path from that input.
    pub depth: Option<u32>,
    /// Whether it grows with something that nothing bounds, so that the estimates mean nothing.
    pub is_unbounded: bool,
    /// Whether it is a normalization's result, whole or in pieces.
    pub is_normalized: bool,
}

impl Size {
    pub fn of_weights(tensor: &Tensor) -> Self {
        Self::of(&Known::within(Envelope::of(tensor), None))
    }

    fn of(known: &Known) -> Self {
        let (envelope, Known { depth, is_unbounded, is_normalized, .. }) =
            (known.envelope(), known);
        let squares = || envelope.cells.iter().map(|cell| cell.mean_square());
        Self {
            bound: envelope.cells.iter().map(|cell| cell.bound()).fold(0.0, f64::max),
            low: envelope.cells.iter().map(|cell| cell.low).fold(f64::INFINITY, f64::min),
            high: envelope.cells.iter().map(|cell| cell.high).fold(f64::NEG_INFINITY, f64::max),
            usual: (squares().sum::<f64>() / envelope.cells.len() as f64).sqrt(),
            usual_peak: squares().fold(0.0, f64::max).sqrt(),
            depth: *depth,
            is_unbounded: *is_unbounded,
            is_normalized: *is_normalized,
        }
    }
}

pub(crate) struct Sizes {
    tensors: Vec<Size>,
    /// The size of the scores inside each attention layer, keyed by the layer's output.
    pub scores: HashMap<TensorId, Size>,
}

impl Sizes {
    pub fn bounds(&self) -> Vec<f64> {
        self.tensors.iter().map(|size| size.bound).collect()
    }
}

impl std::ops::Index<TensorId> for Sizes {
    type Output = Size;

    fn index(&self, id: TensorId) -> &Size {
        &self.tensors[id.index()]
    }
}

/// A joint constraint on the elements along one axis.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Constraint {
    /// The elements lie in the ellipsoid that is inscribed in their intervals.
    Ellipsoid(usize),
    /// The elements are not negative, and add up to at most 1.
    Simplex(usize),
}

#[derive(Clone, Default)]
struct Known {
    constant: Option<Tensor>,
    /// For a constant, the envelope is computed when it is first needed.
    envelope: OnceCell<Envelope>,
    constraint: Option<Constraint>,
    /// The two terms of a sum of which one lies in an ellipsoid, such as a normalization plus
    /// positions. A matmul of each has a far lower bound than one of the sum.
    terms: Option<[Rc<Known>; 2]>,
    norm: Option<Norm>,
    /// These three are as in [`Size`].
    depth: Option<u32>,
    is_unbounded: bool,
    is_normalized: bool,
    /// Whether it comes from a sum over many elements, as a norm does. Dividing by one evens sizes out.
    is_statistic: bool,
    /// For the result of `x > level`, those two.
    exceeds: Option<(TensorId, f64)>,
}

impl Known {
    fn within(envelope: Envelope, depth: Option<u32>) -> Self {
        Self { envelope: envelope.into(), depth, ..Self::default() }
    }

    fn of_type(ty: &TensorType) -> Self {
        let cell = match ty.dtype.integer_range() {
            Some((low, high)) if ty.dtype.bits() <= 8 => Cell::uniform(low as f64, high as f64),
            _ if ty.dtype == DType::Bool => Cell::uniform(0.0, 1.0),
            _ => Cell::UNBOUNDED,
        };
        let is_unbounded = cell == Cell::UNBOUNDED;
        Self { is_unbounded, ..Self::within(Envelope::all(ty.shape.len(), cell), None) }
    }

    fn envelope(&self) -> &Envelope {
        self.envelope
            .get_or_init(|| Envelope::of(self.constant.as_ref().expect("all others have one")))
    }

    /// Whether one ellipsoid holds along `axis`. Cells that also vary along other axes describe
    /// several.
    fn is_ellipsoid_along(&self, axis: usize) -> bool {
        self.constraint == Some(Constraint::Ellipsoid(axis))
            && self.envelope().shape[axis] == self.envelope().cells.len()
    }
}

/// The minimum, usual and maximum value of a dimension.
fn counts(length: &Dim) -> [f64; 3] {
    let [fewest, most] =
        [length.bounds().min, length.bounds().max].map(|count| count.max(0) as f64);
    [fewest, most.min(USUAL_LENGTH).max(fewest).max(1.0), most]
}

/// Whether the layer's output is bounded whatever its input.
pub fn is_bounded(kind: &LayerKind) -> bool {
    use LayerKind::*;
    matches!(
        kind,
        Activation { function: HardSigmoid | ScaledTanh | Sigmoid | Softsign | Tanh, .. }
            | Normalization { .. }
            | SoftMax { .. }
            | Unary(Cos | Erf | Sign | Sin)
    )
}

type Facts = Vec<Option<Rc<Known>>>;

/// A layer, with what is known of its inputs.
struct Operands<'o> {
    network: &'o Network,
    facts: &'o Facts,
    layer: &'o Layer,
    result: &'o TensorType,
}

impl Operands<'_> {
    fn id(&self, index: usize) -> TensorId {
        self.layer.inputs[index].expect("the layer's rules require this input")
    }

    fn known(&self, index: usize) -> &Known {
        self.facts[self.id(index).index()].as_ref().expect("layers come after those that they read")
    }

    fn envelope(&self, index: usize) -> &Envelope {
        self.known(index).envelope()
    }

    fn shape(&self, index: usize) -> &[Dim] {
        &self.network[self.id(index)].shape
    }

    /// The largest [`Size::depth`] among the inputs at these positions.
    fn depth(&self, operands: std::ops::Range<usize>) -> Option<u32> {
        operands
            .filter(|&index| self.layer.inputs[index].is_some())
            .filter_map(|index| self.known(index).depth)
            .max()
    }

    /// Whether one of these inputs is unbounded, and decides the size of the result. Indices do not.
    fn reads_unbounded(&self, operands: std::ops::Range<usize>) -> bool {
        let is_value = |index: usize| {
            let is_float = self.layer.inputs[index].map(|id| self.network[id].dtype.is_float());
            is_float.is_some_and(|is_float| is_float || index == 0 || !self.result.dtype.is_float())
        };
        operands.filter(|&index| is_value(index)).any(|index| self.known(index).is_unbounded)
    }

    /// Whether the layer can give values far beyond its usual ones, if its bound allows them.
    fn has_long_tail(&self) -> bool {
        use {ElementWiseOperation::*, LayerKind::*};
        let may_be_small = |index: usize| {
            let least =
                if self.known(index).is_statistic { 0.0 } else { USEFUL_BOUND.sqrt().recip() };
            let is_small = |cell: &Cell| cell.low.max(-cell.high) <= least;
            self.known(index).constant.is_none() && self.envelope(index).cells.iter().any(is_small)
        };
        match self.layer.kind {
            Unary(Cosh | Exp | Sinh | Tan) => true,
            Unary(Recip) => may_be_small(0),
            ElementWise(Div) => may_be_small(1) || self.reads_unbounded(0..1),
            ElementWise(Pow) if self.envelope(1).whole().low < 0.0 => may_be_small(0),
            Attention { .. } => self.reads_unbounded(2..3),
            KvCacheUpdate => self.reads_unbounded(1..2),
            _ => self.reads_unbounded(0..self.layer.inputs.len()),
        }
    }

    fn terms(&self) -> Option<[Rc<Known>; 2]> {
        let last = self.result.shape.len().checked_sub(1)?;
        let is_sum = self.layer.kind == LayerKind::ElementWise(ElementWiseOperation::Sum)
            && (0..2).all(|index| self.shape(index)[last] == self.result.shape[last])
            && (0..2).any(|index| self.known(index).is_ellipsoid_along(last));
        let term = |index| self.facts[self.id(index).index()].clone();
        is_sum.then(|| Some([term(0)?, term(1)?]))?
    }

    /// The floats that int4 weights stand for, from their Dequantize layer or from a reshape after it.
    fn expanded_int4(&self) -> Option<Tensor> {
        let constants = || (0..self.layer.inputs.len()).map(|at| self.known(at).constant.as_ref());
        let is_weights = match self.layer.kind {
            LayerKind::Dequantize { .. } => self.network[self.id(0)].dtype == DType::Int4,
            LayerKind::Shuffle(trtforge_layers::Shuffle { first: None, second: None, .. }) => {
                self.result.dtype.is_float()
            }
            _ => false,
        };
        (is_weights && constants().all(|constant| constant.is_some())).then_some(())?;
        trtforge_eval::fold(&self.layer.kind, &constants().collect::<Vec<_>>()).ok()?.pop()
    }

    fn result(&self) -> Known {
        let kind = &self.layer.kind;
        if let LayerKind::Constant(tensor) = kind {
            return Known { constant: Some(tensor.clone()), ..Known::default() };
        }
        if let Some(weights) = self.expanded_int4() {
            return Known { constant: Some(weights), ..Known::default() };
        }
        if *kind == LayerKind::ElementWise(ElementWiseOperation::Greater) {
            let exceeds = Some((self.id(0), self.envelope(1).whole().low));
            return Known { exceeds, ..Known::of_type(self.result) };
        }
        let Some(envelope) = self.result_envelope() else { return Known::of_type(self.result) };
        let is_clipped = matches!(kind, LayerKind::Activation { function: Clip, alpha, beta } if beta.0 - alpha.0 < f32::MAX / 2.0);
        let is_normalized =
            matches!(kind, LayerKind::Normalization { .. }) || self.divides_by_norm().is_some();
        let is_restarted = is_bounded(kind) || is_clipped || is_normalized;
        let is_unbounded =
            !is_restarted && self.has_long_tail() && envelope.whole().bound() > USEFUL_BOUND;
        let depth = match kind {
            _ if is_restarted || *kind == LayerKind::Shape => None,
            LayerKind::Attention { .. } => self.depth(2..3),
            LayerKind::KvCacheUpdate => self.depth(1..2),
            // Indices do not decide how large the result is.
            LayerKind::Gather { .. } => self.depth(0..1),
            _ => self
                .depth(0..self.layer.inputs.len())
                .map(|depth| depth + u32::from(kind.is_product())),
        };
        let constraint = self.result_constraint();
        Known {
            constraint,
            terms: self.terms().filter(|_| constraint.is_none()),
            norm: self.norm(),
            is_unbounded,
            is_normalized,
            is_statistic: match kind {
                LayerKind::Reduce { .. } => true,
                _ if kind.is_product() => envelope.cells.iter().any(|cell| cell.low >= 0.0),
                _ => !is_restarted && self.layer.inputs[0].is_some() && self.known(0).is_statistic,
            },
            ..Known::within(envelope, depth)
        }
    }
}

/// Bounds every tensor.
pub(crate) fn sizes(network: &Network, policy: &Policy) -> Sizes {
    // A loop's state is unbounded until a pass bounds its next value independently of the state.
    let mut next_states: HashMap<TensorId, Rc<Known>> = HashMap::new();
    for pass in 1.. {
        let (sizes, found) = one_pass(network, policy, &next_states);
        let is_same = |(id, known): (&TensorId, &Rc<Known>)| {
            next_states.get(id).is_some_and(|earlier| earlier.envelope() == known.envelope())
        };
        if pass == MOST_PASSES || found.iter().all(is_same) {
            return sizes;
        }
        next_states = found;
    }
    unreachable!("the last pass returns")
}

/// Bounds every tensor once. Also returns the next value of each recurrence, where it is bounded.
fn one_pass(
    network: &Network,
    policy: &Policy,
    next_states: &HashMap<TensorId, Rc<Known>>,
) -> (Sizes, HashMap<TensorId, Rc<Known>>) {
    let mut facts: Facts = vec![None; network.tensors.len()];
    let mut sizes = Sizes { tensors: vec![Size::default(); facts.len()], scores: HashMap::new() };
    let mut readers = vec![0usize; facts.len()];
    network
        .layers
        .iter()
        .flat_map(|layer| layer.inputs.iter().flatten())
        .for_each(|id| readers[id.index()] += 1);
    let is_mask = super::needs::added_masks(network);
    for port in &network.inputs {
        let ty = &network[port.tensor];
        let known = match policy.input_range(&port.name, ty.dtype) {
            Some(_)
                if is_mask[port.tensor.index()]
                    && ty.dtype.is_float()
                    && !policy.input_ranges.contains_key(&port.name) =>
            {
                Known { depth: Some(0), ..Known::of_type(ty) }
            }
            Some((range, usual)) => {
                let mut cell = Cell::uniform(range.low, range.high);
                if range.low == -range.high {
                    cell.variance = usual * usual;
                }
                // A declared range is checked in every run, and an assumed one only if something rests on it.
                let is_assumed =
                    ty.dtype.is_float() || !policy.input_ranges.contains_key(&port.name);
                Known::within(Envelope::all(ty.shape.len(), cell), is_assumed.then_some(0))
            }
            None if matches!(ty.dtype, DType::Int8 | DType::UInt8) => {
                Known { depth: Some(0), ..Known::of_type(ty) }
            }
            None => Known::of_type(ty),
        };
        sizes.tensors[port.tensor.index()] = Size::of(&known);
        facts[port.tensor.index()] = Some(known.into());
    }
    for layer in &network.layers {
        for (position, &id) in layer.outputs.iter().enumerate() {
            let operands = Operands { network, facts: &facts, layer, result: &network[id] };
            let known = match (&layer.kind, next_states.get(&id)) {
                (LayerKind::Recurrence(_), _) if layer.inputs.get(1) == Some(&Some(id)) => {
                    operands.known(0).clone()
                }
                (LayerKind::Recurrence(_), Some(next)) => Known {
                    is_unbounded: operands.known(0).is_unbounded || next.is_unbounded,
                    ..Known::within(
                        operands.envelope(0).zip(next.envelope(), |first, next| {
                            first.either(next).estimated_as(next)
                        }),
                        operands.known(0).depth.max(next.depth),
                    )
                },
                (LayerKind::Recurrence(_), None) => Known::of_type(operands.result),
                _ if position > 0 => Known::of_type(operands.result),
                _ => operands.result(),
            };
            if let LayerKind::Attention { .. } = layer.kind {
                let scores = Known::within(operands.scores(), operands.depth(0..2));
                let is_unbounded = operands.reads_unbounded(0..2);
                sizes.scores.insert(id, Size::of(&Known { is_unbounded, ..scores }));
            }
            sizes.tensors[id.index()] = Size::of(&known);
            facts[id.index()] = Some(known.into());
        }
        // A recurrence's read of its next value is never counted, so that value's facts stay until
        // the end.
        let read =
            if matches!(layer.kind, LayerKind::Recurrence(_)) { 1 } else { layer.inputs.len() };
        for id in layer.inputs[..read].iter().flatten() {
            readers[id.index()] -= 1;
            facts[id.index()].take_if(|_| readers[id.index()] == 0);
        }
    }
    let next_state = |layer: &Layer| {
        let (LayerKind::Recurrence(_), &[_, Some(next)]) = (&layer.kind, &layer.inputs[..]) else {
            return None;
        };
        let is_bounded = next != layer.outputs[0] && sizes[next].bound < f32::MAX.into();
        Some((layer.outputs[0], facts[next.index()].clone().filter(|_| is_bounded)?))
    };
    let found = network.layers.iter().filter_map(next_state).collect();
    (sizes, found)
}
