//! Writes attention as two matmuls and a softmax, which TensorRT's builder fuses by itself.
//!
//! The fused kernel then writes its result in the order that the next matmul reads, where TensorRT's
//! attention layer needs one more kernel to transpose it. So the layer stays only if it is causal,
//! which spares half of the arithmetic, or reads a cache.

use trtforge_layers::{CausalMaskKind, Network, Release};

use super::is_16_bit;
use crate::Options;
use crate::rewrite::prelude::*;
use crate::state::is_cache;

/// The head widths that every GPU has a fused attention for.
const FUSED_WIDTHS: [i64; 3] = [32, 64, 128];

pub(super) fn in_pieces(network: &Network, options: &Options) -> Rule<'static> {
    let mut follows_16_bits: Vec<_> =
        network.tensors.iter().map(|ty| is_16_bit(ty.dtype)).collect();
    for layer in &network.layers {
        let follows = layer.inputs.iter().flatten().any(|id| follows_16_bits[id.index()]);
        layer.outputs.iter().for_each(|id| follows_16_bits[id.index()] |= follows);
    }
    // The layer fails inside a loop or conditional, and can crash the builder beside one.
    let (release, is_avoided) =
        (options.target.release, options.is_plain || !network.boundaries().is_empty());
    rule("write attention in pieces", layer!(Attention { .. }), move |m, b| {
        let LayerKind::Attention { causal, zeroes_nan } = m.layer.kind else {
            unreachable!("it matched")
        };
        // The builder fails or crashes on a float32 attention layer whose operands were 16-bit tensors.
        let is_narrow = is_16_bit(m.result.dtype());
        let is_mixed = follows_16_bits[m.layer.outputs[0].index()] && !is_narrow;
        // A parser makes a layer that must be fused, which TensorRT can only for some operands.
        let is_taken = match release {
            Release::Parser(parser) => {
                parser.has_attention()
                    && causal == CausalMaskKind::UpperLeft
                    && is_narrow
                    && FUSED_WIDTHS.iter().any(|&width| m.result.shape()[3] == width)
            }
            _ => true,
        };
        let [query, key, value] = [0, 1, 2].map(|index| m.graph.input(&m.layer, index));
        // The layer reads a cache in place, where matmuls get a copy.
        if is_cache(b, &key) && !(zeroes_nan || is_avoided) {
            return Ok(m.result.clone());
        }
        require!(
            causal == CausalMaskKind::None || zeroes_nan || is_mixed || is_avoided || !is_taken,
            "the causal layer spares half of the arithmetic"
        );
        let mask = (m.layer.inputs.len() > 3).then(|| m.graph.input(&m.layer, 3));
        let (query, factor) =
            without_factor(b, query, mask.is_none() && causal == CausalMaskKind::None);
        // The builder recognises this form of repeated heads, and copies nothing.
        let shared = |x: &Value| match query.shape()[1].floor_div(&x.shape()[1]) {
            repeats if repeats.fixed() > Some(1) => b.repeat_each(x, 1, &repeats),
            _ => Ok(x.clone()),
        };
        let product = |right| LayerKind::MatrixMultiply(MatrixOperation::None, right);
        let (key, value) = (shared(&key)?, shared(&value)?);
        let mut scores = b.layer(product(MatrixOperation::Transpose), &[&query, &key])?;
        if let Some(factor) = factor {
            scores = b.mul(scores, factor)?;
        }
        scores = match mask {
            Some(mask) if mask.dtype() == DType::Bool => {
                b.select(&mask, scores, f64::NEG_INFINITY)?
            }
            Some(mask) => b.add(scores, mask)?,
            None if causal == CausalMaskKind::None => scores,
            None => b.select(&keys_ahead(b, &scores, causal)?, f64::NEG_INFINITY, scores)?,
        };
        let mut weights = b.softmax(&scores, 3)?;
        if zeroes_nan {
            weights = b.select(&b.is_nan(&weights)?, 0, weights)?;
        }
        b.layer(product(MatrixOperation::None), &[&weights, &value])
    })
}

/// The builder takes a choice between 0 and -inf for a boolean mask, and prepares that in about seven
/// kernels. The logarithms of 1 and 0 are the same numbers.
pub(super) fn mask_as_logarithm() -> Rule<'static> {
    vars!(mask, is_allowed, is_hidden, sum);
    let choice = layer!(Select, is_allowed, 0.0, f64::NEG_INFINITY)
        | layer!(Select, is_hidden, f64::NEG_INFINITY, 0.0);
    let pattern = layer!(SoftMax { .. }, sum.is(Pattern::Any + mask.is(choice)));
    rule("write a mask as a logarithm", pattern.through_casts(), move |m, b| {
        if is_16_bit(m[sum].dtype()) {
            let logarithm = b.beside(&m[mask], || {
                let allowed =
                    m.get(is_allowed).map_or_else(|| b.not(&m[is_hidden]), |x| Ok(x.clone()))?;
                b.log(&b.cast(&allowed, m[mask].dtype())?)
            });
            m.also_replace(&m[mask], logarithm?);
        }
        Ok(m.result.clone())
    })
}

/// Splits a factor off the queries, where it is cheaper on the scores.
fn without_factor(b: &Builder, query: Value, has_no_mask: bool) -> (Value, Option<Value>) {
    let Some((LayerKind::ElementWise(Prod), inputs)) = b.producer(&query) else {
        return (query, None);
    };
    let [x, factor] = [0, 1].map(|index| inputs[index].clone());
    let before_cast =
        |x: &Value| b.producer(x).filter(|(kind, _)| matches!(kind, LayerKind::Cast(_)))?.1.pop();
    // A 16-bit mask comes with a 0 or 1 for each query. The fused kernel applies that to scores.
    let is_switch =
        std::iter::successors(Some(factor.clone()), before_cast).any(|x| x.dtype() == DType::Bool);
    // A float32 softmax is a kernel of its own, which reads scores twice if it starts with them.
    let is_scale = has_no_mask && factor.constant().is_some() && factor.dtype() == DType::Float32;
    match (is_switch || is_scale) && factor.shape()[3] == 1 && x.shape() == query.shape() {
        true => (x, Some(factor)),
        false => (query, None),
    }
}

/// For each score, whether its key comes after its query.
fn keys_ahead(b: &Builder, scores: &Value, causal: CausalMaskKind) -> Result<Value> {
    let [_, _, queries, keys] = scores.dims()?;
    let shape = Value::from_dims(&[1.into(), 1.into(), queries.clone(), keys.clone()]);
    let steps = Tensor::vector(vec![0i64, 0, -1, 1]).into();
    let distances =
        b.layer(LayerKind::Fill(DType::Int64), &[&shape, &Value::from_dim(0), &steps])?;
    if causal == CausalMaskKind::UpperLeft {
        return b.greater(distances, 0);
    }
    // Each of the two is a tensor's dimension, which their difference need not be.
    let [queries, keys] = [queries, keys].map(|dim| b.computed(&Value::from_dim(dim)));
    b.greater(distances, b.sub(keys?, queries?)?)
}
