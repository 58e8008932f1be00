//! With fixed shapes in 16 bits, the fused attention reads its operands straight from three matmuls
//! that have no bias. No kernel then moves them.
//!
//! A layer normalization before the matmuls can supply the biases. Its result `z`, before scale and
//! shift, sums to 0 over its `n` channels. So `(z + c) · W = z · W + c · sum(W)` for any `c`, and
//! adding a number to a whole column of `W` changes only the second term, which becomes the bias.

use trtforge_layers::ElementWiseOperation::{Prod, Sum};
use trtforge_layers::{Layer, LayerKind, MatrixOperation, Shuffle, TensorId};
use trtforge_tensor::{DType, Dim, Tensor};

use super::heads::{HEADS_FIRST, Heads, Projection};
use super::scales::rounded;
use crate::edit::Editor;

/// `c`. It is small enough to cost `z + c` few digits, and large enough that a bias changes the
/// weights little.
const OFFSET: f32 = 0.25;
/// With fewer channels, a bias would drown the weights.
const FEWEST_CHANNELS: usize = 64;

/// How the three projections of one normalization lose their biases.
pub(super) struct Unbiased {
    pub normalization: Normalization,
    weights: Vec<Tensor>,
    batch: i64,
    tokens: i64,
}

pub(super) struct Normalization {
    pub layer: Layer,
    scale: Vec<f32>,
    shift: Vec<f32>,
}

impl Editor<'_> {
    pub(super) fn unbiased(&self, group: &[Projection]) -> Option<Unbiased> {
        let (x, heads) = (group[0].x, &group[0].heads);
        let (batch, tokens) = (heads.batch.fixed()?, heads.tokens.fixed()?);
        let is_operand = |projection: &Projection| {
            projection.heads.count == heads.count && self.is_matmul_operand(projection.tensors[0])
        };
        if group.len() != 3
            || self.network[x].dtype != DType::Float16
            || !group.iter().all(is_operand)
        {
            return None;
        }
        let normalization = self.normalization_before(x)?;
        let weights =
            group.iter().map(|projection| self.weights_with_bias(projection, &normalization));
        Some(Unbiased { weights: weights.collect::<Option<_>>()?, normalization, batch, tokens })
    }

    /// `z + c` in 16 bits, and the normalization's own result from it, for a residual connection.
    pub(super) fn offset_normalization(&mut self, unbiased: &Unbiased) -> (TensorId, TensorId) {
        let Normalization { layer, scale, shift } = &unbiased.normalization;
        let LayerKind::Normalization { epsilon, .. } = layer.kind else {
            unreachable!("it was found as one")
        };
        let (ty, channels) = (self.network[layer.outputs[0]].clone(), scale.len());
        let row = |editor: &mut Self, numbers| {
            editor.constant(Tensor::from_f32(ty.dtype, &[1, 1, channels], numbers))
        };
        let cast = |editor: &mut Self, x: TensorId, dtype| {
            if editor.network[x].dtype == dtype {
                x
            } else {
                editor.add(LayerKind::Cast(dtype), &[x])
            }
        };

        // The fused attention needs the tokens outermost. A transpose after the normalization would
        // split its kernel in two, and one before it does not.
        let swap = (unbiased.batch > 1).then_some([1, 0, 2].as_slice());
        let dims = [unbiased.batch.into(), unbiased.tokens.into(), channels.into()];
        let input = self.reshape(layer.inputs[0].expect("it is required"), &dims, swap);
        let [ones, offsets] = [1.0, OFFSET].map(|number| row(self, vec![number; channels]));
        let kind = LayerKind::Normalization { axes: vec![2], epsilon, groups: 1 };
        let exact = self.add(kind, &[input, ones, offsets]);
        let offset = cast(self, exact, DType::Float16);

        let reader = self.sole_reader(layer.outputs[0]);
        let is_rounded =
            reader.is_some_and(|reader| reader.kind == LayerKind::Cast(DType::Float16));
        let mut result = if is_rounded { cast(self, offset, ty.dtype) } else { exact };
        let terms = shift.iter().zip(scale).map(|(shift, scale)| shift - OFFSET * scale).collect();
        for (operation, numbers) in [(Prod, scale.clone()), (Sum, terms)] {
            let numbers = row(self, numbers);
            result = self.add(LayerKind::ElementWise(operation), &[result, numbers]);
        }
        let result = swap.map_or(result, |order| self.transpose(result, order));
        (offset, self.reshape(result, &ty.shape, None))
    }

    /// One of the projections from `z + c`, as `[batch, heads, tokens, width]`.
    pub(super) fn unbiased_heads(
        &mut self,
        unbiased: &Unbiased,
        place: usize,
        heads: &Heads,
        offset: TensorId,
    ) -> TensorId {
        let weights = &unbiased.weights[place];
        let weights = self.constant(weights.reshaped(&[&[1], weights.shape()].concat()));
        let product = self.add(
            LayerKind::MatrixMultiply(MatrixOperation::None, MatrixOperation::None),
            &[offset, weights],
        );
        let dims = [&self.shape(product)[..2], &[heads.count, heads.width].map(Dim::from)].concat();
        self.reshape(
            product,
            &dims,
            Some(if unbiased.batch > 1 { &[1, 2, 0, 3] } else { &HEADS_FIRST }),
        )
    }

    fn is_matmul_operand(&self, id: TensorId) -> bool {
        self.sole_reader(id)
            .is_some_and(|layer| matches!(layer.kind, LayerKind::MatrixMultiply(..)))
    }

    /// The normalization over the last axis whose result `x` is, but for casts and reshapes.
    fn normalization_before(&self, x: TensorId) -> Option<Normalization> {
        let (layer, shape) = (self.producer(x)?, self.shape(x));
        let (input, channels) = (layer.inputs.first().copied()??, shape.last()?);
        let row = |index: usize| {
            Some(self.value(layer.inputs[index]?)?.to_f32().into_owned())
                .filter(|row| *channels == row.len() as i64)
        };
        match &layer.kind {
            LayerKind::Cast(DType::Float16)
            | LayerKind::Shuffle(Shuffle { first: None, second: None, .. })
                if self.shape(input).last() == Some(channels) =>
            {
                self.normalization_before(input)
            }
            LayerKind::Normalization { axes, groups: 1, .. }
                if *axes == [shape.len() - 1]
                    && channels.is_at_least(FEWEST_CHANNELS)
                    && Dim::all_fixed(shape).is_some() =>
            {
                Some(Normalization { layer: layer.clone(), scale: row(1)?, shift: row(2)? })
            }
            _ => None,
        }
    }

    /// Weights that give the whole projection from `z + c`.
    fn weights_with_bias(
        &self,
        projection: &Projection,
        normalization: &Normalization,
    ) -> Option<Tensor> {
        let (matrix, width) = (projection.own_weights().into_floats()?, projection.columns.len());
        projection.matmul.inputs[1].filter(|&id| self.readers(id) == 1)?;
        let mut weights = matrix.to_f32().into_owned();
        let (mut biases, mut sums) =
            (projection.bias.clone().unwrap_or(vec![0.0; width]), vec![0.0; width]);
        for (row, (scale, shift)) in
            weights.chunks_mut(width).zip(normalization.scale.iter().zip(&normalization.shift))
        {
            for (weight, (bias, sum)) in row.iter_mut().zip(biases.iter_mut().zip(&mut sums)) {
                *bias += *weight * shift;
                *weight *= scale;
                *sum += *weight;
            }
        }
        let channels = normalization.scale.len() as f32;
        let terms: Vec<_> =
            biases.iter().zip(&sums).map(|(bias, sum)| (bias / OFFSET - sum) / channels).collect();
        for row in weights.chunks_mut(width) {
            row.iter_mut()
                .zip(&terms)
                .for_each(|(weight, term)| *weight = (*weight + term) * projection.factor);
        }
        rounded(&matrix, weights, width, |index| index % width)
    }
}
