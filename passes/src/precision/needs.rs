//! Finds the tensors whose readers need more than 16 bits of precision. Each need reaches back from its
//! reader, through tables, reductions and loop states too, as far as rounding would still show.

use std::collections::HashSet;

use trtforge_layers::ActivationType::ThresholdedRelu;
use trtforge_layers::ElementWiseOperation::{Div, FloorDiv, Pow, Prod, Sub, Sum};
use trtforge_layers::UnaryOperation::{
    Acos, Acosh, Asin, Atanh, Ceil, Cos, Exp, Floor, Log, Recip, Round, Sign, Sin, Sqrt, Tan,
};
use trtforge_layers::{Layer, LayerKind, Network, Origins, TensorId};
use trtforge_tensor::DType;

use crate::precision::bounds::{Size, Sizes, is_bounded};
use crate::precision::{MASK_FILL, Policy, Reason, Samples};

/// Float16 rounds a larger angle by more than 0.004.
const LARGEST_ANGLE: f64 = 16.0;
/// From here to 1, the inverse of a sine or of a tanh multiplies an error by more than 2.
const STEEP_FROM: f64 = 0.9;
/// An error in a score is the relative error of its weight.
const LARGEST_SCORE_ERROR: f64 = 0.125;
/// A tensor that stays above this has no small values to lose.
const NOT_SMALL: f64 = 1.0 / 1024.0;

struct Finder<'f> {
    network: &'f Network,
    policy: &'f Policy,
    sizes: &'f Sizes,
    origins: Origins<'f>,
    /// For each tensor, whether it follows from a ranking of scores.
    is_ranked: Vec<bool>,
}

/// For each tensor, why its readers need it in float32.
pub(crate) fn float32_needs(
    network: &Network,
    policy: &Policy,
    sizes: &Sizes,
) -> Vec<Option<Reason>> {
    let follows_product = network.downstream(|layer, follows| follows || layer.kind.is_product());
    let is_ranked = network.downstream(|layer, follows| {
        let ranks = matches!(layer.kind, LayerKind::TopK { .. })
            && layer.operands().any(|id| follows_product[id.index()]);
        (follows || ranks) && layer.kind != LayerKind::Shape
    });
    let finder = Finder { network, policy, sizes, origins: Origins::of(network), is_ranked };
    let is_counted = counted_masks(network);
    let mut needs = vec![None; network.tensors.len()];
    residual_sums(network).into_iter().for_each(|id| needs[id.index()] = Some(Reason::Residual));
    for (reason, is_needed) in [
        (Reason::SmallValues, finder.small_values()),
        (Reason::Steep, finder.digits()),
        (Reason::Rounded, finder.steps(&is_counted)),
        (Reason::Rounded, finder.ranked(&is_counted)),
        (Reason::Rounded, finder.integers()),
    ] {
        let marked = needs.iter_mut().zip(is_needed).filter(|(_, is_needed)| *is_needed);
        marked.for_each(|(need, _)| *need = Some(reason));
    }
    needs
}

impl<'f> Finder<'f> {
    fn floats(&self, inputs: &[Option<TensorId>]) -> Vec<TensorId> {
        let is_float = |id: &TensorId| self.network[*id].dtype == DType::Float32;
        inputs.iter().flatten().copied().filter(is_float).collect()
    }

    /// Marks the float inputs that `needed` picks of each layer, and goes on through the layers that `passes`.
    fn reach(
        &self,
        needed: impl Fn(&'f Layer) -> &'f [Option<TensorId>],
        passes: impl Fn(&Layer) -> bool,
    ) -> Vec<bool> {
        let seeds = self.network.layers.iter().flat_map(|layer| self.floats(needed(layer)));
        self.network
            .upstream(seeds, |layer| self.floats(if passes(layer) { &layer.inputs } else { &[] }))
    }

    /// Whether the layer takes the rows that a ranking has chosen. Any rounding can change which those are.
    fn picks(&self, layer: &Layer) -> bool {
        matches!(layer.kind, LayerKind::Gather { .. })
            && layer.inputs[1].is_some_and(|id| self.is_ranked[id.index()])
    }

    fn numbers(&self, id: Option<TensorId>) -> Option<Vec<f32>> {
        Some(self.origins.constant(id?)?.to_f32().into())
    }

    /// A logarithm, a root or a divisor. Small sums come from small terms only if no term is negative.
    fn small_values(&self) -> Vec<bool> {
        use LayerKind::*;
        let needed = |layer: &'f Layer| {
            let operand = match layer.kind {
                Unary(Log | Recip | Sqrt) => &layer.inputs[..1],
                ElementWise(Div) => &layer.inputs[1..],
                ElementWise(Pow)
                    if self
                        .numbers(layer.inputs[1])
                        .is_none_or(|powers| powers.iter().any(|&power| power < 1.0)) =>
                {
                    &layer.inputs[..1]
                }
                _ => return &[][..],
            };
            if operand[0].is_some_and(|id| self.sizes[id].low >= NOT_SMALL) { &[] } else { operand }
        };
        // A norm is small only where the whole tensor is, which the bounds look after.
        let sums_squares = |layer: &Layer| {
            layer.inputs[0].and_then(|id| self.origins.producer(id)).is_some_and(is_square)
        };
        self.reach(needed, |layer| match &layer.kind {
            kind if is_bounded(kind) => false,
            Unary(Exp) | Attention { .. } => false,
            kind if kind.is_product() || matches!(kind, Reduce { .. }) => {
                self.sizes[layer.outputs[0]].low >= 0.0 && !sums_squares(layer)
            }
            _ => true,
        })
    }

    /// Reaches back through matmuls. Before a normalization, an attention or a convolution lies most of a
    /// deep model, so the check of the outputs decides on that.
    fn digits(&self) -> Vec<bool> {
        use LayerKind::*;
        self.reach(
            |layer| if self.is_steep(layer) { &layer.inputs } else { &[] },
            |layer| {
                matches!(layer.kind, MatrixMultiply(..))
                    || !(layer.kind.is_product()
                        || self.sizes[layer.outputs[0]].is_normalized
                        || self.picks(layer))
            },
        )
    }

    fn is_steep(&self, layer: &Layer) -> bool {
        // Such a softmax picks one of two close scores by their rounding, and such a tanh is a step. Few inputs
        // show either.
        if matches!(layer.kind, LayerKind::SoftMax { .. } | LayerKind::Activation { .. }) {
            let digits = if self.policy.dtype == DType::Float16 { 11 } else { 8 };
            let size = self.policy.samples.saturations.get(&Samples::key(layer));
            return size
                .is_some_and(|&size| f64::from(size) * 0.5f64.powi(digits) > LARGEST_SCORE_ERROR);
        }
        let (LayerKind::Unary(function), &[Some(x)]) = (&layer.kind, &layer.inputs[..]) else {
            return false;
        };
        // Converters write a logarithm near 1 with Atanh, far from where that is steep.
        let is_within_node =
            self.origins.producer(x).is_some_and(|before| before.source == layer.source);
        let x = self.sizes[x];
        // Close to an input, the bound is as good as an estimate.
        let may_be_large = x.is_unbounded
            || x.depth.is_some_and(|depth| depth < 2)
            || x.usual_peak * 4.0 > LARGEST_ANGLE;
        match function {
            Atanh if is_within_node => false,
            Sin | Cos => x.bound > LARGEST_ANGLE && may_be_large,
            Acos | Asin | Atanh | Tan => x.bound > STEEP_FROM,
            Acosh => x.low * STEEP_FROM < 1.0,
            _ => false,
        }
    }

    /// A function that jumps, which turns a last-bit difference into a whole step.
    fn steps(&self, is_counted: &[bool]) -> Vec<bool> {
        use LayerKind::*;
        // An activation that is written as a choice between `x` and a function of it has no jump. Neither has
        // a function that a converter computes by different formulas in different ranges.
        let is_activation = |select: &Layer, test: &Layer| {
            let other = [1, 2].into_iter().find(|&at| {
                test.inputs.contains(&select.inputs[at])
                    && self.numbers(select.inputs[at]).is_none()
            });
            other.is_some_and(|at| match self.numbers(select.inputs[3 - at]) {
                Some(level) => {
                    test.inputs.iter().any(|&id| self.numbers(id).as_ref() == Some(&level))
                }
                None => true,
            })
        };
        let selects = self.network.layers.iter().filter(|layer| layer.kind == Select);
        let is_smooth: HashSet<_> = selects
            .filter_map(|select| {
                select.inputs[0].filter(|&id| {
                    self.origins.producer(id).is_some_and(|test| {
                        test.source == select.source || is_activation(select, test)
                    })
                })
            })
            .collect();
        // A key that barely enters an attention's mask has little weight either way.
        let of_attentions = self.network.layers.iter().filter_map(|layer| match layer.kind {
            Attention { .. } => layer.inputs.get(3).copied()?,
            _ => None,
        });
        let is_weighed = before_softmax(self.network, of_attentions.clone());
        let is_fill = |id: TensorId| {
            let Size { low, high, .. } = self.sizes[id];
            low.max(-high) >= MASK_FILL
        };
        let fills = self.network.layers.iter().filter(|layer| {
            layer.kind == Select
                && is_weighed[layer.outputs[0].index()]
                && layer.operands().skip(1).any(is_fill)
        });
        let masks = of_attentions.chain(fills.filter_map(|layer| layer.inputs[0]));
        let is_mask = self.network.upstream(masks, |layer| {
            layer.operands().filter(|&id| self.network[id].dtype == DType::Bool).collect()
        });
        let jumps = |layer: &Layer| match layer.kind {
            Cast(to) => !to.is_float(),
            Unary(Ceil | Floor | Round | Sign) | Activation { function: ThresholdedRelu, .. } => {
                true
            }
            ElementWise(operation) if operation.is_comparison() => {
                let result = layer.outputs[0];
                let tests_infinity = layer.operands().any(|id| {
                    self.origins.constant(id).is_some() && self.sizes[id].bound >= f32::MAX.into()
                });
                !(is_counted[result.index()]
                    || is_mask[result.index()]
                    || is_smooth.contains(&result)
                    || tests_infinity)
            }
            _ => false,
        };
        // Few inputs lie at a jump, so the check of the outputs would not see it.
        self.reach(
            |layer| if jumps(layer) { &layer.inputs } else { &[] },
            |layer| !self.picks(layer),
        )
    }

    /// Scores that are ranked or select rows, and coordinates. Those that nearly tie change places with any
    /// rounding, so only their last matmul or convolution is kept, or the squares that a distance sums.
    fn ranked(&self, is_counted: &[bool]) -> Vec<bool> {
        use LayerKind::*;
        let needed = |layer: &'f Layer| match layer.kind {
            TopK { .. } => &layer.inputs[..1],
            ElementWise(operation)
                if operation.is_comparison() && is_counted[layer.outputs[0].index()] =>
            {
                &layer.inputs[..]
            }
            GridSample { .. } => &layer.inputs[1..],
            _ => &[],
        };
        self.reach(needed, |layer| !layer.kind.is_product() && !is_square(layer))
    }

    /// An integer is right only if all that it is computed from is exact. That leaves out 8-bit codes and
    /// pixels, the corners that are interpolated between, and what a ranking has picked.
    fn integers(&self) -> Vec<bool> {
        use LayerKind::*;
        let is_corner = |layer: &Layer| {
            let corner = layer.inputs[1].filter(|_| layer.kind == ElementWise(Sub))?;
            let floor = self.origins.producer(corner)?;
            (floor.kind == Unary(Floor) && floor.inputs[0] == layer.inputs[0]).then_some(corner)
        };
        let pairs = self.network.layers.iter().filter(|layer| layer.inputs.len() == 2);
        let corners: HashSet<_> = pairs.filter_map(is_corner).collect();
        let passes = |layer: &Layer| !corners.contains(&layer.outputs[0]) && !self.picks(layer);
        let needed = |layer: &'f Layer| match layer.kind {
            Cast(to) if to.is_integer() && to.bits() > 8 && passes(layer) => &layer.inputs[..],
            Unary(Ceil | Floor) | ElementWise(FloorDiv) if passes(layer) => &layer.inputs[..],
            _ => &[],
        };
        self.reach(needed, passes)
    }
}

fn is_square(layer: &Layer) -> bool {
    layer.kind == LayerKind::ElementWise(Prod) && layer.inputs[0] == layer.inputs[1]
}

/// For each tensor, whether it is a boolean or an integer that a running count is taken of, as the
/// mask of a selection is.
pub(crate) fn counted_masks(network: &Network) -> Vec<bool> {
    let whole = |layer: &Layer| {
        layer.operands().filter(|&id| !network[id].dtype.is_float()).collect::<Vec<_>>()
    };
    let counts =
        network.layers.iter().filter(|layer| matches!(layer.kind, LayerKind::Cumulative { .. }));
    network.upstream(counts.flat_map(whole), whole)
}

/// The sums that both a normalization and the next sum read. Rounding errors add up along such a
/// chain.
fn residual_sums(network: &Network) -> Vec<TensorId> {
    let is_sum = |layer: &&Layer| layer.kind == LayerKind::ElementWise(Sum);
    let normalizes =
        |layer: &&Layer| matches!(layer.kind, LayerKind::Normalization { .. }) || is_square(layer);
    let normalized: HashSet<_> =
        network.layers.iter().filter(normalizes).flat_map(|layer| layer.inputs[0]).collect();
    let sums = || network.layers.iter().filter(is_sum);
    let summed: HashSet<_> = sums().flat_map(Layer::operands).collect();
    sums()
        .map(|layer| layer.outputs[0])
        .filter(|id| normalized.contains(id) && summed.contains(id))
        .collect()
}

/// Marks the tensors between a softmax, whole or in pieces, and the matmuls, convolutions or attentions
/// before it.
pub(crate) fn scores(network: &Network) -> Vec<bool> {
    before_softmax(network, [])
}

/// The same, and what leads to these masks of attention layers.
fn before_softmax(network: &Network, masks: impl IntoIterator<Item = TensorId>) -> Vec<bool> {
    let is_softmax =
        |layer: &&Layer| matches!(layer.kind, LayerKind::SoftMax { .. } | LayerKind::Unary(Exp));
    let seeds = network.layers.iter().filter(is_softmax).flat_map(Layer::operands).chain(masks);
    network.upstream(seeds, |layer| {
        layer.operands().filter(|_| !layer.kind.is_product() && !is_bounded(&layer.kind)).collect()
    })
}

/// For each tensor, whether it is an input that is only added to scores. Such a mask holds huge numbers.
pub(crate) fn added_masks(network: &Network) -> Vec<bool> {
    let (is_score, origins) = (scores(network), Origins::of(network));
    let computed = |layer: &Layer| {
        let is_data =
            |id: &TensorId| network[*id].dtype.is_float() && origins.constant(*id).is_none();
        layer.operands().filter(is_data).collect::<Vec<_>>()
    };
    let sources = |is_reader: &dyn Fn(&Layer) -> bool| {
        let seeds = network.layers.iter().filter(|layer| is_reader(layer)).flat_map(computed);
        network.upstream(seeds, |layer| {
            Some(computed(layer))
                .filter(|only| only.len() == 1 && !layer.kind.is_product())
                .unwrap_or_default()
        })
    };
    let is_added = sources(&|layer| {
        layer.kind == LayerKind::ElementWise(Sum)
            && is_score[layer.outputs[0].index()]
            && computed(layer).len() == 2
    });
    let is_data = sources(&|layer| layer.kind.is_product());
    is_added.into_iter().zip(is_data).map(|(is_added, is_data)| is_added && !is_data).collect()
}
