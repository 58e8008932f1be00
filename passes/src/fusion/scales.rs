//! Folds a constant factor into the weights of the convolution or matmul before it, and a constant
//! term into a convolution's bias.

use trtforge_layers::ElementWiseOperation::{Prod, Sum};
use trtforge_layers::{
    ActivationType, Convolution, Layer, LayerKind, MatrixOperation, Network, TensorId,
};
use trtforge_tensor::{DType, Tensor};

use super::heads::is_row;
use crate::edit::Editor;

/// How many layers a factor moves back. Exporters put a handful between a projection and its scale.
const FURTHEST_WEIGHTS: usize = 6;

pub(crate) fn fold_scales(network: &mut Network) -> bool {
    let may_fold = |layer: &Layer| matches!(layer.kind, LayerKind::ElementWise(Prod | Sum));
    Editor::new(network).replace_layers(may_fold, |editor, layer| {
        let (x, constant) = editor
            .with_constant(layer)
            .filter(|(_, constant)| constant.dtype().is_float() && !constant.is_empty())?;
        let (constant, is_factor) = (constant.clone(), layer.kind == LayerKind::ElementWise(Prod));
        let before = editor.sole_producer(x)?.clone();
        match &before.kind {
            // In float32 this spares no kernel, and the builder may take more memory for it.
            LayerKind::Convolution(convolution)
                if before.inputs.len() == 1 && constant.dtype().bits() == 16 =>
            {
                let kind =
                    LayerKind::Convolution(with_channels(convolution, &constant, is_factor)?);
                Some(editor.repeat(&Layer { kind, ..before.clone() }, 0, before.inputs[0]?))
            }
            LayerKind::ElementWise(Sum) if !is_factor => editor.with_one_bias(&before, &constant),
            LayerKind::Activation { function: ActivationType::Relu, .. } if is_factor => {
                let convolved = editor.with_scaled_kernel(before.inputs[0]?, &constant)?;
                Some(editor.repeat(&before, 0, convolved))
            }
            _ if is_factor && is_row(&constant) => {
                editor.scaled(x, &constant.to_f32(), FURTHEST_WEIGHTS)
            }
            _ => None,
        }
    })
}

/// Rounds new weights to their type. `None` if one overflows, or if a channel would lose digits to
/// underflow. `channel_of` gives the channel of a weight's index.
pub(super) fn rounded(
    like: &Tensor,
    weights: Vec<f32>,
    channels: usize,
    channel_of: impl Fn(usize) -> usize,
) -> Option<Tensor> {
    let (smallest_normal, largest) = match like.dtype() {
        DType::Float16 => (2f32.powi(-14), 65504.0),
        _ => (f32::MIN_POSITIVE, 3e38),
    };
    let mut peaks = vec![0f32; channels];
    for (index, weight) in weights.iter().enumerate() {
        if weight.is_nan() {
            return None;
        }
        let peak = &mut peaks[channel_of(index)];
        *peak = peak.max(weight.abs());
    }
    let fits = |&peak: &f32| peak == 0.0 || (smallest_normal..=largest).contains(&peak);
    peaks.iter().all(fits).then(|| Tensor::from_f32(like.dtype(), like.shape(), weights))
}

/// A bias may underflow, since the sum that it is part of is rounded anyway.
pub(super) fn rounded_bias(dtype: DType, shape: &[usize], bias: Vec<f32>) -> Option<Tensor> {
    Some(Tensor::from_f32(dtype, shape, bias))
        .filter(|bias| bias.to_f32().iter().all(|number| number.is_finite()))
}

/// A matrix whose columns are multiplied by `factors`, of which there may be just one.
pub(super) fn scaled_columns(matrix: &Tensor, factors: &[f32]) -> Option<Tensor> {
    let (width, mut weights) =
        (*matrix.shape().last().filter(|&&width| width > 0)?, matrix.to_f32().into_owned());
    for row in weights.chunks_mut(width) {
        row.iter_mut().zip(factors.iter().cycle()).for_each(|(weight, factor)| *weight *= factor);
    }
    rounded(matrix, weights, width, |index| index % width)
}

/// A convolution that also multiplies by a number for each channel, or adds it.
fn with_channels(
    convolution: &Convolution,
    constant: &Tensor,
    is_factor: bool,
) -> Option<Convolution> {
    let (channels, kernel) = (convolution.output_channels, convolution.kernel.as_ref()?);
    let axis = constant.rank().checked_sub(convolution.window.size.len() + 1)?;
    let numbers =
        Some(constant.to_f32()).filter(|numbers| numbers.len() == constant.shape()[axis])?;
    let mut folded = convolution.clone();
    if is_factor {
        let (size, mut weights) = (
            kernel.len().checked_div(channels).filter(|&size| size > 0)?,
            kernel.to_f32().into_owned(),
        );
        for (filter, factor) in weights.chunks_mut(size).zip(numbers.iter().cycle()) {
            filter.iter_mut().for_each(|weight| *weight *= factor);
        }
        folded.kernel = Some(rounded(kernel, weights, channels, |index| index / size)?);
    }
    if !is_factor || convolution.bias.is_some() {
        let bias = convolution
            .bias
            .as_ref()
            .map_or(vec![0.0; channels], |bias| bias.to_f32().into_owned());
        let apply =
            |(bias, number): (f32, &f32)| if is_factor { bias * number } else { bias + number };
        folded.bias = Some(rounded_bias(
            kernel.dtype(),
            &[channels],
            bias.into_iter().zip(numbers.iter().cycle()).map(apply).collect(),
        )?);
    }
    Some(folded)
}

impl Editor<'_> {
    /// Adds a bias to the term that quantization has given a matmul.
    fn with_one_bias(&mut self, sum: &Layer, bias: &Tensor) -> Option<TensorId> {
        let (x, terms) =
            self.with_constant(sum).filter(|(_, terms)| terms.shape() == bias.shape())?;
        let matmul = self.producer(x).filter(|layer| {
            matches!(layer.kind, LayerKind::MatrixMultiply(..)) && layer.source == sum.source
        })?;
        self.dequantized(matmul.inputs[1]?)?;
        let sums =
            terms.to_f32().iter().zip(&*bias.to_f32()).map(|(term, bias)| term + bias).collect();
        let bias = self.constant(rounded_bias(bias.dtype(), bias.shape(), sums)?);
        Some(self.add(sum.kind.clone(), &[x, bias]))
    }

    /// The result of a quantized convolution times a positive factor for each channel. TensorRT 10
    /// fuses a convolution with the next Quantize layer only if no product lies between.
    fn with_scaled_kernel(&mut self, x: TensorId, factors: &Tensor) -> Option<TensorId> {
        let layer = self.sole_producer(x)?.clone();
        let (LayerKind::Convolution(convolution), &[Some(input), Some(kernel)]) =
            (&layer.kind, &layer.inputs[..])
        else {
            return None;
        };
        let dequantize = self
            .sole_producer(kernel)
            .filter(|layer| matches!(layer.kind, LayerKind::Dequantize { axis: Some(0), .. }))?
            .clone();
        let (scales, numbers) = (self.value(dequantize.inputs[1]?)?, factors.to_f32());
        let is_by_channel =
            scales.shape() == [numbers.len()] && factors.shape()[1] == numbers.len();
        let scales = scaled_columns(
            Some(scales).filter(|_| is_by_channel && numbers.iter().all(|&factor| factor > 0.0))?,
            &numbers,
        )?;
        let mut convolution = convolution.clone();
        if let Some(bias) = &mut convolution.bias {
            let terms =
                bias.to_f32().iter().zip(&*numbers).map(|(bias, factor)| bias * factor).collect();
            *bias = rounded_bias(bias.dtype(), bias.shape(), terms)?;
        }
        let scales = self.constant(scales);
        let kernel = self.repeat(&dequantize, 1, scales);
        self.source = layer.source;
        Some(self.add_typed(
            LayerKind::Convolution(convolution),
            vec![Some(input), Some(kernel)],
            self.network[x].clone(),
        ))
    }

    /// `x` times one factor, or one for each element of its last axis, if weights can take that.
    fn scaled(&mut self, x: TensorId, factors: &[f32], depth: usize) -> Option<TensorId> {
        let (layer, depth) = (self.sole_producer(x)?.clone(), depth.checked_sub(1)?);
        match layer.kind {
            LayerKind::MatrixMultiply(
                MatrixOperation::None | MatrixOperation::Transpose,
                MatrixOperation::None,
            ) => {
                // Weights that others read too would be in the engine twice.
                let weights = layer.inputs[1].filter(|&id| self.readers(id) == 1)?;
                self.source = layer.source.clone();
                let rank = self.shape(weights).len();
                let weights = match self.value(weights) {
                    Some(floats) => self.constant(scaled_columns(floats, factors)?),
                    None => self.add_matrix(self.matrix(weights)?.scaled(factors)?, rank),
                };
                Some(self.repeat(&layer, 1, weights))
            }
            LayerKind::ElementWise(Sum) => {
                let (unbiased, bias) = self
                    .with_constant(&layer)
                    .filter(|(_, bias)| is_row(bias) && bias.len() >= factors.len())?;
                let terms = bias
                    .to_f32()
                    .iter()
                    .zip(factors.iter().cycle())
                    .map(|(bias, factor)| bias * factor)
                    .collect();
                let bias = rounded_bias(bias.dtype(), bias.shape(), terms)?;
                let product = self.scaled(unbiased, factors, depth)?;
                self.source = layer.source.clone();
                let bias = self.constant(bias);
                Some(self.add(layer.kind, &[product, bias]))
            }
            LayerKind::Shuffle(_) | LayerKind::RotaryEmbedding { width: 0, .. }
                if factors.len() == 1 =>
            {
                let input = self.scaled(layer.inputs[0]?, factors, depth)?;
                Some(self.repeat(&layer, 0, input))
            }
            _ => None,
        }
    }
}
