//! Finds the powers of two that bring a layer's operands and result into the 16-bit range.

use trtforge_layers::ActivationType::{LeakyRelu, Relu};
use trtforge_layers::ElementWiseOperation::{Div, Equal, Greater, Less, Max, Min, Prod, Sub, Sum};
use trtforge_layers::UnaryOperation::{Abs, IsInf, IsNan, Neg};
use trtforge_layers::{Layer, LayerKind, Network, TensorId};
use trtforge_tensor::DType;

use crate::precision::bounds::{Size, Sizes};
use crate::precision::{ESTIMATE_MARGIN, GENERATED_MARGIN, Policy, SAMPLE_MARGIN, Samples};

/// Float16's largest number, less room for the rounding errors that bounds leave out.
const LARGEST: f64 = 60_000.0;
/// A tensor of this usual size loses no digits in elements down to a sixteenth of it.
const SMALLEST_USUAL: f64 = 1.0 / 1024.0;
/// Float16's smallest normal number. The magnitude of weights is exact, so they need less margin
/// than `SMALLEST_USUAL`.
pub(crate) const SMALLEST_NORMAL: f64 = 1.0 / 16384.0;
const LARGEST_EXPONENT: i32 = 60;

/// The scaling of a 16-bit layer. Each tensor is stored multiplied by `2^exponent`.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Exponents {
    /// The exponents of the first three inputs. A convolution's kernel and bias count as inputs 1
    /// and 2.
    operands: [i32; 3],
    pub result: i32,
}

impl Exponents {
    fn all(exponent: i32) -> Self {
        Self { operands: [exponent; 3], result: exponent }
    }

    /// The exponent of an input. Inputs after the third have the result's exponent.
    pub fn of_input(&self, index: usize) -> i32 {
        self.operands.get(index).copied().unwrap_or(self.result)
    }
}

/// A tensor that a layer reads or writes.
#[derive(Clone, Copy)]
pub(crate) struct Operand {
    pub size: Size,
    /// The tensor's exponent, if it is in 16 bits already.
    pub own_exponent: Option<i32>,
    pub is_constant: bool,
    /// The largest value that the tensor's node had on the calibration samples.
    pub measured: Option<f64>,
}

impl Operand {
    fn computed(size: Size, measured: Option<f64>) -> Self {
        Self { size, own_exponent: None, is_constant: false, measured }
    }

    fn weights(tensor: &trtforge_tensor::Tensor) -> Self {
        Self { is_constant: true, ..Self::computed(Size::of_weights(tensor), None) }
    }

    /// Whether reaching this exponent needs an extra layer.
    fn is_rescaled(&self, exponent: i32) -> bool {
        !self.is_constant && exponent != self.own_exponent.unwrap_or(0)
    }
}

/// The evidence, besides the weights, that a layer fits in 16 bits. Each variant includes the
/// earlier ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Evidence {
    #[default]
    Proof,
    InputSize,
    /// For a tensor several matmuls or convolutions past an input.
    Estimate,
    /// The user's, or generated ones.
    Samples,
}

pub(crate) struct Scaler<'s> {
    pub network: &'s Network,
    pub policy: &'s Policy,
    pub sizes: &'s Sizes,
    pub operand: &'s dyn Fn(TensorId) -> Operand,
    pub layer: &'s Layer,
    /// The weakest evidence to accept.
    pub accepts: Evidence,
}

impl Scaler<'_> {
    /// The layer's exponents, and the strongest evidence that allows them.
    pub fn scale(&self) -> Option<(Exponents, Evidence)> {
        use Evidence::*;
        if self.policy.dtype == DType::BFloat16 {
            return Some((Exponents::default(), Proof));
        }
        let with = |accepts| Self { accepts, ..*self }.exponents();
        // Samples are used only for a layer that would otherwise stay in float32.
        let (exponents, weakest) = [Estimate, Samples]
            .into_iter()
            .find_map(|evidence| Some((with(evidence)?, evidence)))?;
        let strongest =
            [Proof, InputSize].into_iter().find(|&evidence| with(evidence) == Some(exponents));
        Some((exponents, strongest.unwrap_or(weakest)))
    }

    /// The strongest evidence that allows exponents which were chosen for other weights.
    pub fn allows(&self, exponents: Exponents) -> Option<Evidence> {
        use Evidence::*;
        let weights = self.layer.kind.weights().into_iter().map(Operand::weights).zip(1..);
        let inputs =
            (0..self.layer.inputs.len()).filter_map(|index| Some((self.input(index)?, index)));
        let operands = Vec::from_iter(inputs.chain(weights));
        let is_product = self.layer.kind.is_product();
        [Proof, InputSize, Estimate, Samples].into_iter().find(|&accepts| {
            let scaler = Self { accepts, ..*self };
            let fits = |(x, index): &(Operand, usize)| match is_product && *index < 2 {
                true => scaler.fits(x, exponents.of_input(*index)),
                false => scaler.stays_below(x, exponents.of_input(*index), LARGEST),
            };
            operands.iter().all(fits)
                && self.result().is_none_or(|x| scaler.fits(&x, exponents.result))
        })
    }

    fn stays_below(&self, x: &Operand, exponent: i32, limit: f64) -> bool {
        let (accepts, Size { bound, usual_peak, depth, is_unbounded, .. }) = (self.accepts, x.size);
        let is_proven = bound * 2f64.powi(exponent) <= limit
            && (depth.is_none() || accepts >= Evidence::InputSize);
        let samples_fit = x.measured.map(|largest| largest * SAMPLE_MARGIN <= limit);
        // Intervals grow far faster than real values through matmuls and convolutions with no
        // normalization between. Only a proven bound justifies scaling, since a wrong guess would
        // then lose the small values.
        let is_estimated = accepts >= Evidence::Estimate
            && depth.is_some_and(|depth| depth > 1)
            && !is_unbounded
            && usual_peak * ESTIMATE_MARGIN <= limit
            && samples_fit != Some(false);
        let is_measured = accepts == Evidence::Samples
            && match self.policy.samples.are_generated {
                // Only the assumed size of the inputs covers what lies just past them.
                true => {
                    !is_unbounded
                        && depth.is_none_or(|depth| depth > 1)
                        && x.measured.is_some_and(|largest| largest * GENERATED_MARGIN <= limit)
                }
                false => samples_fit == Some(true),
            };
        x.own_exponent == Some(exponent)
            || is_proven
            || (exponent == 0 && (is_estimated || is_measured))
    }

    fn fits(&self, x: &Operand, exponent: i32) -> bool {
        let smallest = if x.is_constant { SMALLEST_NORMAL } else { SMALLEST_USUAL };
        let sampled =
            x.measured.filter(|&largest| largest > 0.0 && !self.policy.samples.are_generated);
        let usual = x.size.usual.min(x.size.bound).min(sampled.unwrap_or(f64::INFINITY));
        let keeps_digits = x.size.bound == 0.0
            || x.own_exponent == Some(exponent)
            || usual * 2f64.powi(exponent) >= smallest
            || (self.accepts == Evidence::Samples
                && exponent == 0
                && x.measured.is_some_and(|largest| largest >= 64.0 * smallest));
        keeps_digits && self.stays_below(x, exponent, LARGEST)
    }

    /// The exponents that fit, the cheapest first.
    fn choices(&self, x: &Operand) -> Vec<i32> {
        let by_distance = (0..=LARGEST_EXPONENT).flat_map(|distance| [distance, -distance]).skip(1);
        x.own_exponent
            .into_iter()
            .chain(by_distance)
            .filter(|&exponent| self.fits(x, exponent))
            .collect()
    }

    fn input(&self, index: usize) -> Option<Operand> {
        let id = self.layer.inputs.get(index).copied().flatten();
        id.filter(|&id| self.network[id].dtype == DType::Float32).map(self.operand)
    }

    fn result(&self) -> Option<Operand> {
        let id = self.layer.outputs[0];
        let result = Operand::computed(self.sizes[id], self.policy.samples.of_layer(self.layer));
        (self.network[id].dtype == DType::Float32).then_some(result)
    }

    fn exponents(&self) -> Option<Exponents> {
        use LayerKind::*;
        let inputs = || (0..self.layer.inputs.len()).filter_map(|index| self.input(index));
        match &self.layer.kind {
            MatrixMultiply(..) => self.product([self.input(0)?, self.input(1)?], true),
            ElementWise(Prod) => self.product([self.input(0)?, self.input(1)?], false),
            Convolution(layer) | Deconvolution(layer) => {
                let kernel =
                    layer.kernel.as_ref().map(Operand::weights).or_else(|| self.input(1))?;
                let mut exponents = self.product([self.input(0)?, kernel], true)?;
                exponents.operands[2] = exponents.result;
                let bias = layer.bias.as_ref().map(Operand::weights).or_else(|| self.input(2));
                bias.is_none_or(|bias| self.stays_below(&bias, exponents.result, LARGEST))
                    .then_some(exponents)
            }
            Attention { .. } => self.attention(),
            Gather { .. } if self.input(0)?.is_constant => {
                self.choices(&self.input(0)?).first().copied().map(Exponents::all)
            }
            ElementWise(Div) => {
                let exponent = self.input(0)?.own_exponent.unwrap_or(0);
                let fits = self.fits(&self.input(0)?, exponent) && self.fits(&self.input(1)?, 0);
                let exponents = Exponents { operands: [exponent, 0, 0], result: exponent };
                (fits && self.fits(&self.result()?, exponent)).then_some(exponents)
            }
            kind => {
                let exponent = inputs().find_map(|x| x.own_exponent).unwrap_or(0);
                let is_small_enough = |x: Operand| {
                    !x.is_rescaled(exponent) && self.stays_below(&x, exponent, LARGEST)
                };
                let fits = (exponent == 0 || commutes_with_scaling(kind))
                    && inputs()
                        .chain(kind.weights().into_iter().map(Operand::weights))
                        .all(is_small_enough)
                    && self.result().is_none_or(|result| {
                        only_moves(self.layer, inputs().count()) || self.fits(&result, exponent)
                    });
                fits.then_some(Exponents::all(exponent))
            }
        }
    }

    /// The exponents of a layer that multiplies `a` by `b`. Scaling a constant is free. Scaling a
    /// computed operand pays only for a matmul or a convolution.
    fn product(&self, [a, b]: [Operand; 2], may_rescale: bool) -> Option<Exponents> {
        let result = self.result()?;
        let of = |x: i32, y: i32| Exponents { operands: [x, y, 0], result: x + y };
        if [a, b].iter().all(|x| x.own_exponent.unwrap_or(0) == 0)
            && [a, b, result].iter().all(|x| self.fits(x, 0))
        {
            return Some(of(0, 0));
        }
        let (lefts, rights, results) = (self.choices(&a), self.choices(&b), self.choices(&result));
        let rescalings =
            |&(x, y): &(i32, i32)| u8::from(a.is_rescaled(x)) + u8::from(b.is_rescaled(y));
        let pairs = lefts.iter().flat_map(|&x| rights.iter().map(move |&y| (x, y)));
        let pairs = pairs.filter(|pair| {
            results.contains(&(pair.0 + pair.1)) && (may_rescale || rescalings(pair) == 0)
        });
        pairs
            .min_by_key(|pair| {
                (rescalings(pair), (pair.0 + pair.1).abs(), pair.0.abs() + pair.1.abs())
            })
            .map(|(x, y)| of(x, y))
    }

    /// The exponents of an attention layer. TensorRT may hold the scores in 16 bits, where a masked
    /// score must stay below the others.
    fn attention(&self) -> Option<Exponents> {
        let (query, key, value) = (self.input(0)?, self.input(1)?, self.input(2)?);
        let mut scores = self.sizes.scores[&self.layer.outputs[0]];
        scores.depth = scores.depth.map(|depth| depth + 2);
        let measured =
            self.policy.samples.scores.get(&Samples::key(self.layer)).copied().map(f64::from);
        let of_query =
            self.choices(&query).into_iter().find(|exponent| self.fits(&key, -exponent))?;
        let of_value = *self.choices(&value).first()?;
        self.stays_below(&Operand::computed(scores, measured), 0, LARGEST / 2.0)
            .then_some(Exponents { operands: [of_query, -of_query, of_value], result: of_value })
    }
}

/// Whether scaling all float operands by one factor scales the result by it, or leaves it alone.
fn commutes_with_scaling(kind: &LayerKind) -> bool {
    use LayerKind::*;
    matches!(
        kind,
        Activation { function: LeakyRelu | Relu, .. }
            | Concatenation { .. }
            | ElementWise(Equal | Greater | Less | Max | Min | Sub | Sum)
            | Gather { .. }
            | Identity
            | Pooling(_)
            | Reduce { .. }
            | Resize(_)
            | ReverseSequence { .. }
            | Scatter { .. }
            | Select
            | Shuffle(_)
            | Slice(_)
            | Unary(Abs | IsInf | IsNan | Neg)
    )
}

/// Whether each output element is zero or an element of the layer's only float input.
fn only_moves(layer: &Layer, float_operands: usize) -> bool {
    use LayerKind::*;
    float_operands == 1
        && matches!(
            layer.kind,
            Activation { function: Relu, .. } | Gather { .. } | Identity | Shuffle(_) | Slice(_)
        )
}
