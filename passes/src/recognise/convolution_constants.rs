//! The builder folds the constants that follow a convolution into it. It crashes on a quotient
//! before a product, and fails on many constants after a 1D convolution ("nbdims_bias", "is_const",
//! "mask_dimensions"). One factor and then one term for each channel of an image always build.
//!
//! A large term may cancel most of the convolution's result, as in `(x - 1000) / 3`. Combining would
//! round it before it does. Such steps stay as they are, and are hidden from the builder's folding.

use trtforge_layers::Shuffle;

use crate::legalize::opaque_copy;
use crate::rewrite::Graph;
use crate::rewrite::prelude::*;

/// The largest term that is combined with later steps, in float32 and in 16 bits. Its rounding error
/// stays far below the tolerance for results of size 1.
const LARGEST_MOVED_TERMS: [f64; 2] = [256.0, 4.0];

/// An operation with a constant, as `x · factor + term` for each channel.
struct Step {
    factors: Vec<f64>,
    terms: Vec<f64>,
}

pub(super) fn combine() -> Rule<'static> {
    rule(
        "combine the constants after a convolution",
        layer!(Convolution(_) | Deconvolution(_)),
        |m, b| {
            // Each layer after the convolution, with the index of the input that continues the chain.
            let (mut chain, mut steps, mut x) = (Vec::new(), Vec::new(), m.result.clone());
            while let Some(layer) = m.graph.sole_reader(&x) {
                match Step::of(m.graph, &layer) {
                    Some(step) => steps.push(step),
                    None if adds_or_removes_width(m.graph, &layer) => {}
                    None => break,
                }
                let input = usize::from(layer.inputs[0] != x.tensor_id());
                x = m.graph.output(&layer);
                chain.push((layer, input));
            }
            while chain.pop_if(|(layer, _)| matches!(layer.kind, LayerKind::Shuffle(_))).is_some() {
            }
            let kinds: Vec<_> = chain.iter().map(|(layer, _)| &layer.kind).collect();
            if let [] | [_] | [LayerKind::ElementWise(Prod), LayerKind::ElementWise(Sum)] =
                kinds[..]
            {
                return Ok(m.result.clone());
            }
            let last = m.graph.output(&chain[chain.len() - 1].0);
            let result = b.beside(&last, || match combined(b, &m.result, &steps)? {
                Some(image) if image.rank() == last.rank() => Ok(image),
                Some(image) => b.squeeze(&image, &[3]),
                None => chain.iter().try_fold(opaque_copy(b, &m.result)?, |x, (layer, input)| {
                    b.like(layer, &[(*input, &x)])
                }),
            })?;
            m.also_replace(&last, result);
            Ok(m.result.clone())
        },
    )
}

/// A 1D convolution's image has width 1, which is added and removed on the way.
fn adds_or_removes_width(graph: &Graph, layer: &Layer) -> bool {
    let is_row = |x: &Value| x.rank() == 3 || (x.rank() == 4 && x.shape()[3] == 1);
    matches!(layer.kind, LayerKind::Shuffle(Shuffle { first: None, second: None, .. })) && {
        let (from, to) = (graph.input(layer, 0), graph.output(layer));
        is_row(&from) && is_row(&to) && from.shape()[..3] == to.shape()[..3]
    }
}

impl Step {
    fn of(graph: &Graph, layer: &Layer) -> Option<Self> {
        let LayerKind::ElementWise(operation) = layer.kind else { return None };
        let (x, constant) =
            graph.with_constant(layer).filter(|(_, constant)| constant.dtype().is_float())?;
        let channels = usize::try_from(x.shape().get(1)?.fixed()?).ok()?;
        let each = |of: fn(f64) -> f64| {
            constant.to_f64().iter().cycle().take(channels).map(|&number| of(number)).collect()
        };
        let [factors, terms]: [fn(f64) -> f64; 2] =
            match (operation, layer.inputs[0] == x.tensor_id()) {
                _ if constant.len() != constant.shape()[1] => return None,
                (Prod, _) => [|number| number, |_| 0.0],
                (Div, true) => [f64::recip, |_| 0.0],
                (Sum, _) => [|_| 1.0, |number| number],
                (Sub, true) => [|_| 1.0, |number| -number],
                (Sub, false) => [|_| -1.0, |number| number],
                _ => return None,
            };
        Some(Self { factors: each(factors), terms: each(terms) })
    }
}

/// Of the terms that another step follows, in the units of the convolution's result and of the last
/// step's.
fn largest_moved_term(steps: &[Step], channel: usize) -> f64 {
    let factor =
        |steps: &[Step]| steps.iter().map(|step| step.factors[channel].abs()).product::<f64>();
    let sizes = (1..steps.len()).flat_map(|count| {
        let ((before, after), term) =
            (steps.split_at(count), steps[count - 1].terms[channel].abs());
        [term / factor(before), term * factor(after)]
    });
    sizes.fold(0.0, f64::max)
}

/// `None` if a combined constant overflows its type, a factor loses digits to underflow, or a term may
/// cancel.
fn combined(b: &Builder, image: &Value, steps: &[Step]) -> Result<Option<Value>> {
    let (dtype, channels) = (image.dtype(), steps[0].factors.len());
    let (mut factors, mut terms) = (vec![1.0; channels], vec![0.0; channels]);
    for step in steps {
        for channel in 0..channels {
            factors[channel] *= step.factors[channel];
            terms[channel] = terms[channel] * step.factors[channel] + step.terms[channel];
        }
    }
    let [scale, shift] =
        [&factors, &terms].map(|numbers| Tensor::vector(numbers.clone()).cast(dtype));
    let largest = LARGEST_MOVED_TERMS[usize::from(dtype.bits() < 32)];
    let precision = if dtype.bits() == 32 { 1e-6 } else { 4e-3 };
    let keeps_digits =
        |(rounded, exact): (&f64, &f64)| (rounded - exact).abs() <= exact.abs() * precision;
    if !((0..channels).all(|channel| largest_moved_term(steps, channel) <= largest)
        && scale.to_f64().iter().zip(&factors).all(keeps_digits)
        && shift.to_f64().iter().all(|term| term.is_finite()))
    {
        return Ok(None);
    }
    let has_factor = factors.iter().any(|&factor| factor != 1.0);
    let has_term = !has_factor || terms.iter().any(|&term| term != 0.0);
    let mut parts =
        [(Prod, scale, has_factor), (Sum, shift, has_term)].into_iter().filter(|part| part.2);
    let apply = |x: Value, (operation, numbers, _): (_, Tensor, _)| {
        b.emit(LayerKind::ElementWise(operation), &[&x, &b.along(&numbers.into(), 1, x.rank())?])
    };
    parts.try_fold(image.clone(), apply).map(Some)
}
