//! One kernel for each layer. The layer's rules have already checked the inputs and inferred the
//! output shapes.

mod attention;
mod convolution;
mod elementwise;
mod erf;
pub mod float64;
pub mod indexing;
pub mod matrix;
pub mod movement;
pub mod packed;
pub mod pieces;
mod product;
pub mod quantize;
pub mod random;
mod reduce;
mod sampling;
pub mod view;
mod walk;
mod windows;

use std::ops::Index;

use trtforge_layers::LayerKind;
use trtforge_tensor::Tensor;

use crate::{EvalError, Result};

pub struct Inputs<'a>(pub &'a [Option<&'a Tensor>]);

impl Inputs<'_> {
    fn optional(&self, index: usize) -> Option<&Tensor> {
        *self.0.get(index)?
    }
}

impl Index<usize> for Inputs<'_> {
    type Output = Tensor;

    fn index(&self, index: usize) -> &Tensor {
        self.optional(index).expect("the rules require this input")
    }
}

pub fn compute(kind: &LayerKind, x: &Inputs, shapes: &[Vec<usize>]) -> Result<Vec<Tensor>> {
    use LayerKind::*;
    // A session runs many times, so it keeps the weights that recipes make.
    kind.weights().into_iter().for_each(|weights| _ = weights.bytes());
    let shape = shapes.first().map_or(&[][..], Vec::as_slice);
    Ok(vec![match kind {
        Activation { function, alpha, beta } => {
            elementwise::activation(&x[0], *function, alpha.0, beta.0)
        }
        Attention { causal, zeroes_nan } => attention::attend(x, *causal, *zeroes_nan),
        Cast(to) => pieces::cast(&x[0], *to),
        Concatenation { axis } => {
            movement::concatenate(x.0.iter().flatten().copied(), *axis, shape)
        }
        Constant(tensor) => tensor.made(),
        Convolution(layer) => convolution::convolve(layer, x, shape),
        Cumulative { exclusive, reverse } => {
            reduce::cumulative_sum(&x[0], x[1].to_i64()[0], *exclusive, *reverse)
        }
        Deconvolution(layer) => convolution::deconvolve(layer, x, shape),
        Dequantize { axis, to } => quantize::dequantize(&x[0], &x[1], *axis, *to),
        ElementWise(operation) => elementwise::binary(&x[0], &x[1], *operation, shape)?,
        Fill(_) => movement::linspace(&x[1], &x[2], shape),
        Gather { mode, axis, batch_dims } => {
            indexing::gather(&x[0], &x[1], *mode, *axis, *batch_dims, shape)
        }
        GridSample { interpolation, align_corners, outside } => {
            sampling::grid_sample(&x[0], &x[1], *interpolation, *align_corners, *outside, shape)
        }
        Identity => x[0].clone(),
        KvCacheUpdate => attention::update_cache(&x[0], &x[1], &x[2])?,
        Lrn { window, alpha, beta, k } => {
            reduce::local_response(&x[0], *window, [alpha.0, beta.0, k.0])
        }
        MatrixMultiply(left, right) => matrix::multiply((&x[0], *left), (&x[1], *right), shape),
        Normalization { axes, epsilon, groups } => reduce::normalize(x, axes, epsilon.0, *groups),
        OneHot { axis } => indexing::one_hot(&x[0], &x[1], *axis, shape),
        ParametricRelu => elementwise::parametric_relu(&x[0], &x[1]),
        Pooling(layer) => convolution::pool(layer, &x[0], shape),
        DynamicQuantize { axis } => {
            return Ok(quantize::dynamically(&x[0], x[1].to_f32()[0], *axis, &shapes[1]));
        }
        Quantize { axis, to } => quantize::quantize(&x[0], &x[1], *axis, *to),
        Reduce { operation, axes, .. } => reduce::reduce(&x[0], *operation, axes, shape),
        Resize(layer) => sampling::resize(layer, &x[0], shape),
        ReverseSequence { batch_axis, sequence_axis } => {
            indexing::reverse_sequence(&x[0], &x[1], *batch_axis, *sequence_axis)
        }
        RotaryEmbedding { interleaved, width } => attention::rotate(x, *interleaved, *width),
        Scale { axis, scale, shift } => {
            elementwise::scale(&x[0], *axis, scale.as_ref(), shift.as_ref())
        }
        Scatter { mode, axis } => indexing::scatter(x, *mode, *axis)?,
        Select => movement::select(&x[0], &x[1], &x[2], shape),
        Shape => Tensor::vector(x[0].shape().iter().map(|&length| length as i64).collect()),
        Shuffle(layer) => movement::shuffle(layer, &x[0], shape),
        Slice(layer) => movement::slice(layer, x, shape),
        SoftMax { axis } => reduce::softmax(&x[0], *axis),
        TopK { operation, axis, indices, .. } => {
            return Ok(indexing::top_k(&x[0], *operation, *axis, *indices, shape));
        }
        Unary(operation) => elementwise::unary(&x[0], *operation),
        Assertion
        | Condition(_)
        | ConditionalInput(_)
        | ConditionalOutput(_)
        | Iterator { .. }
        | LoopOutput { .. }
        | Random(_)
        | Recurrence(_)
        | TripLimit(..) => {
            return Err(EvalError::Undefined(format!(
                "a {} layer has no value outside its network",
                kind.name()
            )));
        }
    }])
}
