//! Decides in which type each layer computes.

use std::fmt;

use trtforge_layers::ActivationType::{HardSigmoid, Sigmoid, Softsign, Tanh};
use trtforge_layers::ElementWiseOperation::{Div, FloorDiv, Pow, Prod};
use trtforge_layers::UnaryOperation::{
    Abs, Ceil, Cos, Erf, Floor, IsInf, IsNan, Neg, Round, Sign, Sin,
};
use trtforge_layers::{Layer, LayerKind, Network, ReduceOperation, TensorId};
use trtforge_tensor::{DType, Tensor};

use crate::{Policy, largest_finite};

/// Below this, float16 has few digits left. An epsilon would vanish.
const SMALLEST_NORMAL: f32 = 6.2e-5;
/// A smaller table is not worth a rounding.
const SMALLEST_TABLE: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Reason {
    Pinned,
    OutOfRange,
    Statistics,
    Unbounded,
    Positions,
    Rounded,
    Quantized,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Pinned => "an option pins it",
            Self::OutOfRange => "it has a constant or a calibrated value beyond the 16-bit range",
            Self::Statistics => "it sums or normalizes many elements",
            Self::Unbounded => "it is a power, a quotient or another function that can overflow",
            Self::Positions => "it computes on integers, lengths or positions",
            Self::Rounded => "its result becomes an integer or a coordinate",
            Self::Quantized => "it is quantized",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Choice {
    Narrow,
    Keep(Reason),
    /// Its operands are in float32 anyway, or it has none that are floats.
    Leave,
}

/// What a tensor is to its readers. Of several, the last one here counts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    /// A constant or a float32 result that 16 bits can hold.
    Fits,
    Narrow,
    /// Elementwise readers stay in float32. A product, whose operands are of ordinary size, does not.
    Delicate,
    /// No reader may narrow it.
    Huge,
}

#[derive(Clone, Copy)]
struct Facts {
    class: Class,
    is_constant: bool,
    /// Whether it derives from float inputs or from weights that are looked up.
    is_data: bool,
    is_dequantized: bool,
}

fn is_product(kind: &LayerKind) -> bool {
    matches!(
        kind,
        LayerKind::Attention(_)
            | LayerKind::Convolution(_)
            | LayerKind::Deconvolution(_)
            | LayerKind::MatrixMultiply(..)
    )
}

/// Whether the result is of ordinary size, whatever the input's.
fn is_bounded(kind: &LayerKind) -> bool {
    use LayerKind::*;
    matches!(
        kind,
        Activation { function: HardSigmoid | Sigmoid | Softsign | Tanh, .. }
            | Normalization { .. }
            | SoftMax { .. }
            | Unary(Cos | Erf | Sign | Sin)
    )
}

fn class_of(tensor: &Tensor, policy: &Policy) -> Class {
    match largest_finite(tensor) {
        size if size > policy.limit() => Class::Huge,
        size if size > 0.0 && size < SMALLEST_NORMAL => Class::Delicate,
        _ => Class::Fits,
    }
}

/// The tensors that are rounded or used as coordinates, back to the product that they come from.
fn needed_exactly(network: &Network) -> Vec<bool> {
    let mut is_needed = vec![false; network.tensors.len()];
    for layer in network.layers.iter().rev() {
        let inputs = match &layer.kind {
            LayerKind::Cast(to) if to.is_integer() => &layer.inputs[..],
            LayerKind::Unary(Ceil | Floor | Round) | LayerKind::ElementWise(FloorDiv) => {
                &layer.inputs[..]
            }
            LayerKind::GridSample { .. } => &layer.inputs[1..],
            kind if !is_product(kind) && layer.outputs.iter().any(|id| is_needed[id.index()]) => {
                &layer.inputs[..]
            }
            _ => &[],
        };
        inputs
            .iter()
            .flatten()
            .filter(|&&id| network[id].dtype == DType::Float32)
            .for_each(|id| is_needed[id.index()] = true);
    }
    is_needed
}

/// Why a layer needs float32, whatever it reads.
fn own_reason(layer: &Layer, facts: &[Facts]) -> Option<Reason> {
    use LayerKind::*;
    let is_constant =
        |index: usize| layer.inputs[index].is_some_and(|id| facts[id.index()].is_constant);
    match &layer.kind {
        Reduce { operation: ReduceOperation::Max | ReduceOperation::Min, .. }
        | Unary(Abs | Erf | IsInf | IsNan | Neg | Sign) => None,
        Cumulative { .. } | Lrn { .. } | Normalization { .. } | Reduce { .. } => {
            Some(Reason::Statistics)
        }
        ElementWise(Div) if !is_constant(1) => Some(Reason::Unbounded),
        ElementWise(Prod) if layer.inputs[0] == layer.inputs[1] => Some(Reason::Unbounded),
        Unary(Ceil | Floor | Round) | ElementWise(FloorDiv) | GridSample { .. } => {
            Some(Reason::Rounded)
        }
        Unary(Cos | Sin) => Some(Reason::Positions),
        ElementWise(Pow) | Unary(_) => Some(Reason::Unbounded),
        Dequantize { .. } | Quantize { .. } => Some(Reason::Quantized),
        _ => None,
    }
}

pub(crate) fn choose(network: &Network, policy: &Policy) -> Vec<Choice> {
    use LayerKind::*;
    let is_float = |id: &&TensorId| network[**id].dtype == DType::Float32;
    let (is_needed, unknown) = (
        needed_exactly(network),
        Facts { class: Class::Fits, is_constant: false, is_data: true, is_dequantized: false },
    );
    let mut facts = vec![unknown; network.tensors.len()];
    if policy.narrows_ports {
        network.inputs.iter().for_each(|port| facts[port.tensor.index()].class = Class::Narrow);
    }
    let choose_for = |layer: &Layer| {
        let (kind, is_product) = (&layer.kind, is_product(&layer.kind));
        // An attention's mask is clamped into the range instead.
        let operands =
            &layer.inputs[..if matches!(kind, Attention(_)) { 3 } else { layer.inputs.len() }];
        let read: Vec<Facts> =
            operands.iter().flatten().filter(is_float).map(|id| facts[id.index()]).collect();
        let weights = kind.weights().into_iter().filter(|tensor| tensor.dtype() == DType::Float32);
        let overflows = policy.overflowing.contains(&*layer.source).then_some(Class::Huge);
        let class = read
            .iter()
            .map(|own| own.class)
            .chain(weights.map(|tensor| class_of(tensor, policy)))
            .chain(overflows)
            .max()
            .unwrap_or(Class::Fits);
        let is_lookup = matches!(kind, Gather { .. })
            && read.first().is_some_and(|table| table.is_constant)
            && layer.inputs[0]
                .and_then(|id| network[id].fixed_shape())
                .is_some_and(|shape| shape.iter().product::<usize>() >= SMALLEST_TABLE);
        let source_type = layer.inputs.first().copied().flatten().map(|id| network[id].dtype);
        let is_data = is_lookup
            || kind.region().is_some()
            || read.iter().any(|own| own.is_data)
            || (matches!(kind, Cast(_) | Dequantize { .. })
                && source_type
                    .is_some_and(|own| own.is_float() || (own.bits() == 8 && own != DType::Bool)));
        let is_dequantized = read.iter().any(|own| own.is_dequantized);
        let reason = match own_reason(layer, &facts) {
            _ if policy.pinned.contains(&*layer.source) => Some(Reason::Pinned),
            _ if class == Class::Huge => Some(Reason::OutOfRange),
            _ if is_product && is_dequantized => Some(Reason::Quantized),
            None if layer.outputs.iter().any(|id| is_needed[id.index()]) && !is_lookup => {
                Some(Reason::Rounded)
            }
            None if !is_data
                && (is_product || class == Class::Delicate)
                && !read.iter().all(|own| own.is_constant) =>
            {
                Some(Reason::Positions)
            }
            reason => reason,
        };
        let choice = match (kind, reason) {
            _ if read.is_empty() || kind.region().is_some() => Choice::Leave,
            (Cast(_) | Shape | TopK { .. }, _) => Choice::Leave,
            (_, Some(reason)) => Choice::Keep(reason),
            _ if is_product || class == Class::Narrow || (is_lookup && class == Class::Fits) => {
                Choice::Narrow
            }
            _ => Choice::Leave,
        };
        let is_constant = kind.region().is_none()
            && layer.inputs.iter().flatten().all(|id| facts[id.index()].is_constant);
        let class = match (choice, kind) {
            (Choice::Narrow, _) => Class::Narrow,
            _ if overflows.is_some() => Class::Huge,
            _ if is_bounded(kind) => Class::Fits,
            (_, Cast(_)) if source_type.is_some_and(|own| own.is_integer() && own.bits() > 8) => {
                Class::Delicate
            }
            (_, Fill(_))
            | (Choice::Keep(Reason::Statistics | Reason::Unbounded | Reason::Rounded), _) => {
                class.max(Class::Delicate)
            }
            _ if class == Class::Narrow => Class::Fits,
            _ => class,
        };
        let is_dequantized = matches!(kind, Dequantize { .. })
            || (is_dequantized && (is_constant || matches!(kind, Shuffle(_) | Slice(_))));
        layer.outputs.iter().for_each(|id| {
            facts[id.index()] = Facts { class, is_constant, is_data, is_dequantized }
        });
        choice
    };
    network.layers.iter().map(choose_for).collect()
}
