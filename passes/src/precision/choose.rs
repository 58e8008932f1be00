//! Decides in which type each layer computes.

use std::fmt;

use trtforge_layers::ElementWiseOperation::{Div, FloorDiv, Pow, Prod, Sub, Sum};
use trtforge_layers::UnaryOperation::{
    Abs, Ceil, Cos, Erf, Floor, IsInf, IsNan, Neg, Round, Sign, Sin,
};
use trtforge_layers::{Layer, LayerKind, Network, ReduceOperation, TensorId};
use trtforge_tensor::DType;

use crate::precision::bounds::{Sizes, is_bounded};
use crate::precision::scaling::{Evidence, Exponents, Operand, SMALLEST_NORMAL, Scaler};
use crate::precision::{Policy, Scaling, needs};

/// A lookup table with fewer elements is not worth the rounding error of 16 bits.
const SMALLEST_TABLE: usize = 4096;
/// Adding something this many times larger leaves a 16-bit number almost no digits.
const ABSORBING_RATIO: f64 = 256.0;
/// Both 16-bit types hold every integer up to this.
const EXACT_INTEGERS: f64 = 256.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Reason {
    Pinned,
    Measured,
    OutOfRange,
    Offset,
    Residual,
    Statistics,
    Unbounded,
    SmallValues,
    Positions,
    Steep,
    Rounded,
    Quantized,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Pinned => "it is pinned to float32",
            Self::Measured => "the outputs were measured to be off with it in 16 bits",
            Self::OutOfRange => "its values or constants may be beyond the 16-bit range",
            Self::Offset => "it adds a mask or an offset that would round 16-bit values away",
            Self::Residual => "it is a residual sum, along which rounding errors would add up",
            Self::Statistics => "it sums or normalizes many elements",
            Self::Unbounded => "it is a power, a quotient or another function that can overflow",
            Self::SmallValues => {
                "a logarithm or a division needs its small values, which 16 bits would lose"
            }
            Self::Positions => "it computes on integers, dimensions or positions",
            Self::Steep => "a sine or another steep function needs its digits",
            Self::Rounded => "its result becomes an integer, a coordinate or a selection",
            Self::Quantized => "it is quantized",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Choice {
    Narrow(Exponents, Evidence),
    Keep(Reason),
    /// The layer is unchanged: its inputs are in float32 anyway, or none is a float.
    Leave,
}

impl Choice {
    pub fn is_narrow(self) -> bool {
        matches!(self, Self::Narrow(..))
    }

    pub fn scaling(self) -> Scaling {
        use Reason::*;
        let exponents =
            if let Self::Narrow(exponents, _) = self { exponents } else { Exponents::default() };
        Scaling {
            exponents: [0, 1].map(|index| exponents.of_input(index)),
            needs_digits: matches!(self, Self::Keep(Positions | Rounded | SmallValues | Steep)),
        }
    }
}

/// How a tensor affects the precision of its readers. If a layer's inputs differ, the last variant
/// among them decides.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    /// A constant or a float32 result.
    Plain,
    Narrow,
    /// A tensor that needs float32's digits, such as a loop's running sum. Elementwise readers stay
    /// in float32, and only a matmul, a convolution or an attention may round it.
    Delicate,
}

#[derive(Clone, Copy)]
struct Facts {
    class: Class,
    operand: Operand,
    /// Whether the tensor is computed from constants alone.
    is_fixed: bool,
    /// Whether the tensor derives from float inputs or from weights that are looked up.
    is_data: bool,
    is_dequantized: bool,
    /// Whether it is a matrix of int4 weights, whose scales can have any float type.
    is_int4: bool,
}

struct Chooser<'c> {
    network: &'c Network,
    policy: &'c Policy,
    sizes: &'c Sizes,
    /// For each tensor, why its readers need it in float32.
    needs: Vec<Option<Reason>>,
    is_score: Vec<bool>,
    is_tested_for_nan: Vec<bool>,
    facts: Vec<Facts>,
}

/// `kept` has the exponents that a layer must keep, if it is in 16 bits already.
pub(crate) fn choose(
    network: &Network,
    policy: &Policy,
    sizes: &Sizes,
    kept: &[Option<Exponents>],
) -> Vec<Choice> {
    let operand = Operand {
        size: Default::default(),
        own_exponent: None,
        is_constant: false,
        measured: None,
    };
    let of_input = Facts {
        class: Class::Plain,
        operand,
        is_fixed: false,
        is_data: true,
        is_dequantized: false,
        is_int4: false,
    };
    let mut facts = vec![of_input; network.tensors.len()];
    for port in &network.inputs {
        let input = &mut facts[port.tensor.index()];
        input.operand.size = sizes[port.tensor];
        input.operand.measured = policy.samples.of_input(&port.name);
        if policy.narrows_ports && !network.state.hides(&port.name) {
            (input.class, input.operand.own_exponent) = (Class::Narrow, Some(0));
        }
    }
    let (needs, is_score) = (needs::float32_needs(network, policy, sizes), needs::scores(network));
    let mut is_tested_for_nan = vec![false; facts.len()];
    let tests = network.layers.iter().filter(|layer| layer.kind == LayerKind::Unary(IsNan));
    tests.flat_map(|layer| layer.inputs[0]).for_each(|id| is_tested_for_nan[id.index()] = true);
    let mut chooser = Chooser { network, policy, sizes, needs, is_score, is_tested_for_nan, facts };
    let kept = kept.iter().copied().chain(std::iter::repeat(None));
    network.layers.iter().zip(kept).map(|(layer, kept)| chooser.choose(layer, kept)).collect()
}

impl Chooser<'_> {
    /// The facts of the layer's float32 operands, without an attention's mask.
    fn read(&self, layer: &Layer) -> Vec<Facts> {
        let count =
            if matches!(layer.kind, LayerKind::Attention { .. }) { 3 } else { layer.inputs.len() };
        let floats = layer.inputs[..count]
            .iter()
            .flatten()
            .filter(|&&id| self.network[id].dtype == DType::Float32);
        floats.map(|id| self.facts[id.index()]).collect()
    }

    /// Why a layer needs float32 regardless of the precision of its inputs.
    fn intrinsic_reason(&self, layer: &Layer) -> Option<Reason> {
        use LayerKind::*;
        let is_fixed =
            |index: usize| layer.inputs[index].is_some_and(|id| self.facts[id.index()].is_fixed);
        let is_representable = |number: f32| {
            number == 0.0
                || self.policy.dtype == DType::BFloat16
                || (SMALLEST_NORMAL..=self.policy.largest().into()).contains(&number.abs().into())
        };
        match &layer.kind {
            _ if self.policy.pinned.contains(&*layer.source) => Some(Reason::Pinned),
            Reduce { operation: ReduceOperation::Max | ReduceOperation::Min, .. }
            | Unary(Abs | Erf | IsInf | IsNan | Neg | Sign) => None,
            Activation { alpha, beta, .. }
                if !(is_representable(alpha.0) && is_representable(beta.0)) =>
            {
                Some(Reason::OutOfRange)
            }
            Cumulative { .. } | Lrn { .. } | Normalization { .. } | Reduce { .. } => {
                Some(Reason::Statistics)
            }
            ElementWise(Div) if !is_fixed(1) => Some(Reason::Unbounded),
            ElementWise(Prod) if layer.inputs[0] == layer.inputs[1] => Some(Reason::Unbounded),
            Unary(Ceil | Floor | Round) | ElementWise(FloorDiv) | GridSample { .. } => {
                Some(Reason::Rounded)
            }
            Unary(Cos | Sin) => Some(Reason::Positions),
            ElementWise(Pow) | Unary(_) => Some(Reason::Unbounded),
            Dequantize { .. } | DynamicQuantize { .. } | Quantize { .. } => Some(Reason::Quantized),
            _ => None,
        }
    }

    /// Whether the layer applies an offset or a mask so large that the 16-bit operand would be
    /// rounded away. A mask that is a network input holds huge numbers, whatever bound is assumed
    /// of inputs.
    fn absorbs(&self, layer: &Layer, read: &[Facts]) -> bool {
        let is_offset = |large: &Facts, small: &Facts| {
            (large.is_fixed || !large.is_data)
                && large.operand.size.usual > small.operand.size.usual * ABSORBING_RATIO
        };
        let may_be_mask = |input: &Facts| {
            self.is_score[layer.outputs[0].index()] && input.operand.size.depth == Some(0)
        };
        let swallows = |large: &Facts, small: &Facts| {
            large.class != Class::Narrow && (is_offset(large, small) || may_be_mask(large))
        };
        matches!(layer.kind, LayerKind::ElementWise(Sub | Sum) | LayerKind::Select)
            && matches!(read, [a, b] if swallows(a, b) || swallows(b, a))
    }

    fn is_lookup(&self, layer: &Layer) -> bool {
        let is_table = |id: TensorId| {
            let ty = &self.network[id];
            ty.dtype == DType::Float32
                && self.facts[id.index()].is_fixed
                && ty
                    .fixed_shape()
                    .is_some_and(|shape| shape.iter().product::<usize>() >= SMALLEST_TABLE)
        };
        matches!(layer.kind, LayerKind::Gather { .. }) && layer.inputs[0].is_some_and(is_table)
    }

    fn choose(&mut self, layer: &Layer, kept: Option<Exponents>) -> Choice {
        use LayerKind::*;
        let (kind, read) = (&layer.kind, self.read(layer));
        let (is_product, is_lookup) = (kind.is_product(), self.is_lookup(layer));
        let class = read.iter().map(|input| input.class).max().unwrap_or(Class::Plain);
        let source_type = layer.inputs.first().copied().flatten().map(|id| self.network[id].dtype);
        let is_data = is_lookup
            || kind.region().is_some()
            || read.iter().any(|input| input.is_data)
            || (matches!(kind, Cast(_) | Dequantize { .. })
                && source_type.is_some_and(|dtype| {
                    dtype.is_float() || (dtype.bits() == 8 && dtype != DType::Bool)
                }));
        let is_dequantized = read.iter().any(|input| input.is_dequantized);
        let has_int4_weights = matches!((kind, &read[..]), (MatrixMultiply(..), [x, weights]) if weights.is_int4 && !x.is_dequantized);
        let needed = layer.outputs.iter().find_map(|id| self.needs[id.index()]);
        let on_positions =
            !is_data && class == Class::Delicate && !read.iter().all(|input| input.is_fixed);
        let reason = (self.intrinsic_reason(layer))
            .or((is_product && is_dequantized && !has_int4_weights).then_some(Reason::Quantized))
            .or(needed)
            .or(on_positions.then_some(Reason::Positions));
        let choice = match (kind, reason) {
            _ if read.is_empty() || kind.region().is_some() => Choice::Leave,
            (Cast(_) | KvCacheUpdate | Shape | TopK { .. }, _) => Choice::Leave,
            (_, Some(reason)) => Choice::Keep(reason),
            _ if !(is_product || is_lookup || class == Class::Narrow) => Choice::Leave,
            // Casting a computed matrix takes as long as multiplying it by one vector.
            (MatrixMultiply(..), _)
                if self.network[layer.outputs[0]].shape.last() == Some(&1.into())
                    && read[0].class == Class::Delicate
                    && !read[1].is_fixed =>
            {
                Choice::Leave
            }
            _ if self.absorbs(layer, &read) => Choice::Keep(Reason::Offset),
            _ => {
                let (network, policy, sizes) = (self.network, self.policy, self.sizes);
                let operand = &|id: TensorId| self.facts[id.index()].operand;
                let scaler =
                    Scaler { network, policy, sizes, operand, layer, accepts: Default::default() };
                let scaled =
                    scaler.scale().and_then(|own| match kept.filter(|&kept| kept != own.0) {
                        Some(kept) => Some((kept, scaler.allows(kept)?.max(own.1))),
                        None => Some(own),
                    });
                match scaled {
                    Some((exponents, evidence)) => Choice::Narrow(exponents, evidence),
                    None => Choice::Keep(Reason::OutOfRange),
                }
            }
        };
        let is_fixed = kind.region().is_none()
            && layer.inputs.iter().flatten().all(|id| self.facts[id.index()].is_fixed);
        let is_dequantized = matches!(kind, Dequantize { .. })
            || (is_dequantized && (is_fixed || matches!(kind, Shuffle(_) | Slice(_))));
        let is_int4 = is_fixed
            && match kind {
                Dequantize { .. } => source_type == Some(DType::Int4),
                Shuffle(trtforge_layers::Shuffle { first: None, second: None, .. }) => {
                    read.iter().any(|input| input.is_int4)
                }
                _ => false,
            };
        for &id in &layer.outputs {
            let size = self.sizes[id];
            let class = match (choice, kind) {
                (Choice::Narrow(..), _) => Class::Narrow,
                // TensorRT-RTX fails on a float32 guard against NaN between a softmax and a 16-bit matmul.
                (_, SoftMax { .. }) if self.is_tested_for_nan[id.index()] => Class::Narrow,
                _ if is_bounded(kind) || *kind == KvCacheUpdate => Class::Plain,
                (_, Constant(_)) if size.bound > 0.0 && size.bound < SMALLEST_NORMAL => {
                    Class::Delicate
                }
                (_, Cast(_))
                    if source_type.is_some_and(|dtype| dtype.is_integer())
                        && size.bound > EXACT_INTEGERS =>
                {
                    Class::Delicate
                }
                (_, Recurrence(_)) if layer.inputs.get(1) != Some(&Some(id)) => Class::Delicate,
                (_, Fill(_))
                | (
                    Choice::Keep(
                        Reason::Offset
                        | Reason::Residual
                        | Reason::Statistics
                        | Reason::Unbounded
                        | Reason::Rounded,
                    ),
                    _,
                ) => Class::Delicate,
                _ if class == Class::Narrow => Class::Plain,
                _ => class,
            };
            let operand = Operand {
                size,
                own_exponent: if let Choice::Narrow(exponents, _) = choice {
                    Some(exponents.result)
                } else {
                    None
                },
                is_constant: matches!(kind, Constant(_)) || is_int4,
                measured: self.policy.samples.of_layer(layer).filter(|_| !is_fixed),
            };
            self.facts[id.index()] =
                Facts { class, operand, is_fixed, is_data, is_dequantized, is_int4 };
        }
        choice
    }
}
