//! `softmax(query · keyᵀ · scale + mask) · value`, on `[batch, heads, tokens, width]`.

use std::collections::HashMap;

use trtforge_layers::ElementWiseOperation::Sum;
use trtforge_layers::{
    CausalMaskKind, LayerKind, MatrixOperation, Network, ReduceOperation, Shuffle, TensorId,
    UnaryOperation,
};
use trtforge_tensor::Dim;

use super::{Fused, either_order, is_same};
use crate::{Builder, Result, Value};

/// An attention layer's result, and what to use instead if its scores are needed as well.
pub(crate) struct Fusion {
    fused: TensorId,
    in_pieces: TensorId,
    product: TensorId,
}

/// TensorRT-RTX 1.7 fails on an attention beside its own product, which would be computed twice anyway.
pub(crate) fn undo_where_scores_are_read(network: &mut Network, fusions: &[Fusion]) {
    if fusions.is_empty() {
        return;
    }
    let mut live = network.clone();
    live.remove_dead_layers();
    let producers = live.producers();
    let undone = fusions.iter().filter(|fusion| producers[fusion.product.index()].is_some());
    let undone: HashMap<_, _> = undone.map(|fusion| (fusion.fused, fusion.in_pieces)).collect();
    let reads = network.layers.iter_mut().flat_map(|layer| layer.inputs.iter_mut().flatten());
    for id in reads.chain(network.outputs.iter_mut().map(|port| &mut port.tensor)) {
        *id = undone.get(id).copied().unwrap_or(*id);
    }
}

struct Scores {
    product: Value,
    query: Value,
    key: Value,
    key_operation: MatrixOperation,
    scale: f64,
}

impl Builder {
    pub(super) fn attention(&self, weights: &Value, value: &Value) -> Fused {
        let guarded = self.with_zeros_for_nan(weights);
        let (LayerKind::SoftMax { axis: 3 }, inputs) =
            self.producer(guarded.as_ref().unwrap_or(weights))?
        else {
            return None;
        };
        let masked = || {
            either_order(self.operands(&inputs[0], Sum)?.each_ref(), |product, mask| {
                Some((self.scores(product)?, Some(mask.clone())))
            })
        };
        let (scores, mask) =
            self.scores(&inputs[0]).map(|scores| (scores, None)).or_else(masked)?;
        let ([batch, heads, tokens, width], [.., key_count, _]) =
            (scores.query.dims().ok()?, value.dims::<4>().ok()?);
        let key_shape = match scores.key_operation {
            MatrixOperation::Transpose => [&batch, &heads, &key_count, &width],
            _ => [&batch, &heads, &width, &key_count],
        };
        let fits = value.shape().iter().eq([&batch, &heads, &key_count, &width])
            && scores.key.shape().iter().eq(key_shape)
            && weights.shape().iter().eq([&batch, &heads, &tokens, &key_count])
            && Dim::all_fixed(&[heads, width]).is_some()
            && tokens.is_at_least(1)
            && key_count.is_at_least(1);
        fits.then(|| {
            let kind = LayerKind::MatrixMultiply(MatrixOperation::None, MatrixOperation::None);
            let (in_pieces, product) = (
                self.layer_outputs(kind, &[Some(weights), Some(value)])?.swap_remove(0),
                scores.product.clone(),
            );
            let mask = mask
                .map(|mask| self.expand(&mask, &[tokens, key_count]).map(|whole| (mask, whole)))
                .transpose()?;
            let result = self.attend(scores, value, mask.as_ref().map(|(_, whole)| whole))?;
            let result = match mask.filter(|(mask, _)| guarded.is_some() && !self.is_finite(mask)) {
                Some((mask, _)) => {
                    let largest = self.reduce(ReduceOperation::Max, &mask, &[3], true)?;
                    self.select(&self.equal(largest, f64::NEG_INFINITY)?, 0, result)?
                }
                None => result,
            };
            let id = |value: &Value| self.emitter.borrow_mut().tensor(value);
            let fusion =
                Fusion { fused: id(&result)?, in_pieces: id(&in_pieces)?, product: id(&product)? };
            self.fusions.borrow_mut().push(fusion);
            Ok(result)
        })
    }

    fn attend(&self, scores: Scores, value: &Value, mask: Option<&Value>) -> Result<Value> {
        let (key, key_scale) = self.scaled(&scores.key);
        let key = match (scores.key_operation, self.before_batched_transpose(&key)) {
            (MatrixOperation::Transpose, _) => key,
            (_, Some(key)) => key,
            _ => self.transpose(&key, &[0, 1, 3, 2])?,
        };
        let (query, query_scale) = self.scaled(&scores.query);
        let scale = scores.scale * key_scale * query_scale;
        let query = if scale == 1.0 { query } else { self.mul(query, scale)? };
        let inputs: Vec<_> = [&query, &key, value].into_iter().chain(mask).collect();
        self.layer(LayerKind::Attention(CausalMaskKind::None), &inputs)
    }

    fn scores(&self, value: &Value) -> Option<Scores> {
        let (product, scale) = self.scaled(value);
        let (LayerKind::MatrixMultiply(MatrixOperation::None, key_operation), inputs) =
            self.producer(&product)?
        else {
            return None;
        };
        let [query, key] = inputs.try_into().ok()?;
        Some(Scores { product, query, key, key_operation, scale })
    }

    /// PyTorch writes `where(isnan(x), 0, x)`, for a query whose every key is masked.
    fn with_zeros_for_nan(&self, value: &Value) -> Option<Value> {
        let (LayerKind::Select, inputs) = self.producer(value)? else { return None };
        let x = self.argument(&inputs[0], UnaryOperation::IsNan)?;
        (inputs[1].is_all(0.0) && is_same(&x, &inputs[2])).then_some(x)
    }

    fn is_finite(&self, mask: &Value) -> bool {
        let is_number = |choice: &Value| choice.as_number().is_some_and(f64::is_finite);
        matches!(self.producer(mask), Some((LayerKind::Select, inputs)) if inputs[1..].iter().all(is_number))
    }

    /// PyTorch transposes the keys with their batch and heads merged into one axis.
    fn before_batched_transpose(&self, transposed: &Value) -> Option<Value> {
        let (LayerKind::Shuffle(Shuffle { first: None, second: None, .. }), outer) =
            self.producer(transposed)?
        else {
            return None;
        };
        let (LayerKind::Shuffle(Shuffle { first: None, second: Some(order), .. }), inner) =
            self.producer(&outer[0])?
        else {
            return None;
        };
        let [batch, heads, width, tokens] = transposed.dims().ok()?;
        let is_match = order == [0, 2, 1]
            && outer[0].shape()[1..].iter().eq([&width, &tokens])
            && inner[0].shape() == [batch, heads, tokens, width];
        is_match.then(|| inner[0].clone())
    }
}
