//! The builder folds the constants that follow a convolution into it. It crashes on a quotient
//! before a product, and fails on many constants after a 1D convolution ("nbdims_bias", "is_const",
//! "mask_dimensions"). One factor and then one term for each channel of an image always build.
//!
//! A large term may cancel most of the convolution's result, as in `(x - 1000) / 3`. Combining would
//! round it before it does. Such steps stay as they are, and are hidden from the builder's folding.

use trtforge_layers::ElementWiseOperation::{Div, Prod, Sub, Sum};
use trtforge_layers::{ElementWiseOperation, Layer, LayerKind, Network, Shuffle, TensorId};
use trtforge_tensor::Tensor;

use crate::edit::Editor;

/// The largest term that is combined with later steps, in float32 and in 16 bits. Its rounding error
/// stays far below the tolerance for results of size 1.
const LARGEST_MOVED_TERMS: [f64; 2] = [256.0, 4.0];

/// An operation with a constant, as `x · factor + term` for each channel.
struct Step {
    x: TensorId,
    operation: ElementWiseOperation,
    factors: Vec<f64>,
    terms: Vec<f64>,
}

pub(crate) fn combine_convolution_constants(network: &mut Network) -> bool {
    let is_convolution = |layer: &Layer| {
        matches!(layer.kind, LayerKind::Convolution(_) | LayerKind::Deconvolution(_))
    };
    let is_arithmetic =
        |layer: &Layer| matches!(layer.kind, LayerKind::ElementWise(Div | Prod | Sub | Sum));
    let mut follows = vec![false; network.tensors.len()];
    for layer in &network.layers {
        let continues = (is_arithmetic(layer) || matches!(layer.kind, LayerKind::Shuffle(_)))
            && layer.inputs.iter().flatten().any(|id| follows[id.index()]);
        layer
            .outputs
            .iter()
            .for_each(|id| follows[id.index()] = continues || is_convolution(layer));
    }
    let is_candidate = |layer: &Layer| is_arithmetic(layer) && follows[layer.outputs[0].index()];
    Editor::new(network).replace_layers(is_candidate, |editor, last| {
        if editor.sole_reader(last.outputs[0]).is_some_and(|next| editor.step(next).is_some()) {
            return None;
        }
        let (mut steps, mut squeeze) = (vec![editor.step(last)?], None);
        let (mut image, mut chain) = (steps[0].x, vec![(last.clone(), steps[0].x)]);
        loop {
            let layer = editor.sole_producer(image)?;
            image = match layer.kind {
                _ if is_convolution(layer) => break,
                LayerKind::Shuffle(Shuffle { first: None, second: None, .. }) => {
                    // A 1D convolution's image has width 1, which is added and removed on the way.
                    let (from, to) = (editor.shape(layer.inputs[0]?), editor.shape(image));
                    let is_row =
                        |shape: &[_]| shape.len() == 3 || (shape.len() == 4 && shape[3] == 1);
                    (is_row(from) && is_row(to) && from[..3] == to[..3]).then_some(())?;
                    squeeze = squeeze.or((from.len() > to.len()).then(|| layer.clone()));
                    layer.inputs[0]?
                }
                _ => {
                    steps.push(editor.step(layer)?);
                    steps.last()?.x
                }
            };
            chain.push((layer.clone(), image));
        }
        steps.reverse();
        let operations: Vec<_> = steps.iter().map(|step| step.operation).collect();
        if squeeze.is_none() && matches!(operations[..], [_] | [Prod, Sum]) {
            return None;
        }
        let Some(result) = editor.combined(image, &steps) else {
            let hidden = editor.opaque_copy(image);
            return Some(chain.iter().rev().fold(hidden, |x, (layer, input)| {
                editor.repeat(layer, usize::from(layer.inputs[0] != Some(*input)), x)
            }));
        };
        let is_image = editor.shape(result) == editor.shape(last.outputs[0]);
        Some(if is_image { result } else { editor.repeat(&squeeze?, 0, result) })
    })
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

impl Editor<'_> {
    fn step(&self, layer: &Layer) -> Option<Step> {
        let LayerKind::ElementWise(operation) = layer.kind else { return None };
        let (x, constant) =
            self.with_constant(layer).filter(|(_, constant)| constant.dtype().is_float())?;
        let channels = usize::try_from(self.shape(x).get(1)?.fixed()?).ok()?;
        (constant.len() == constant.shape()[1]).then_some(())?;
        let each = |of: fn(f64) -> f64| {
            constant.to_f64().iter().cycle().take(channels).map(|&number| of(number)).collect()
        };
        let [factors, terms]: [fn(f64) -> f64; 2] = match (operation, layer.inputs[0] == Some(x)) {
            (Prod, _) => [|number| number, |_| 0.0],
            (Div, true) => [f64::recip, |_| 0.0],
            (Sum, _) => [|_| 1.0, |number| number],
            (Sub, true) => [|_| 1.0, |number| -number],
            (Sub, false) => [|_| -1.0, |number| number],
            _ => return None,
        };
        Some(Step { x, operation, factors: each(factors), terms: each(terms) })
    }

    /// `None` if a combined constant overflows its type, a factor loses digits to underflow, or a term
    /// may cancel.
    fn combined(&mut self, image: TensorId, steps: &[Step]) -> Option<TensorId> {
        let (ty, channels) = (self.network[image].clone(), steps[0].factors.len());
        let largest = LARGEST_MOVED_TERMS[usize::from(ty.dtype.bits() < 32)];
        (0..channels).all(|channel| largest_moved_term(steps, channel) <= largest).then_some(())?;
        let (mut factors, mut terms) = (vec![1.0; channels], vec![0.0; channels]);
        for step in steps {
            for channel in 0..channels {
                factors[channel] *= step.factors[channel];
                terms[channel] = terms[channel] * step.factors[channel] + step.terms[channel];
            }
        }
        let shape = [vec![1, channels], vec![1; ty.shape.len() - 2]].concat();
        let [scale, shift] = [&factors, &terms].map(|numbers| {
            Tensor::from_f32(
                ty.dtype,
                &shape,
                numbers.iter().map(|&number| number as f32).collect(),
            )
        });
        let precision = if ty.dtype.bits() == 32 { 1e-6 } else { 4e-3 };
        let keeps_digits = scale
            .to_f64()
            .iter()
            .zip(&factors)
            .all(|(rounded, exact)| (rounded - exact).abs() <= exact.abs() * precision);
        (keeps_digits && shift.to_f64().iter().all(|term| term.is_finite())).then_some(())?;
        let has_factor = factors.iter().any(|&factor| factor != 1.0);
        let has_term = !has_factor || terms.iter().any(|&term| term != 0.0);
        let parts =
            [(Prod, scale, has_factor), (Sum, shift, has_term)].into_iter().filter(|part| part.2);
        Some(parts.fold(image, |x, (operation, numbers, _)| {
            let numbers = self.constant(numbers);
            self.add(LayerKind::ElementWise(operation), &[x, numbers])
        }))
    }
}
