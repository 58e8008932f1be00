//! `softmax(query · keyᵀ · scale + mask) · value`, on `[batch, heads, tokens, width]`.

use std::ops::RangeInclusive;

use trtforge_layers::UnaryOperation::IsNan;
use trtforge_layers::{CausalMaskKind, Shuffle};

use crate::rewrite::prelude::*;

/// How many layers to search back for a projection. Exporters put a handful before the attention.
const FURTHEST_PROJECTION: usize = 12;
/// The factors that float16 queries take without overflow, and without losing their small values.
const FLOAT16_SCALES: RangeInclusive<f64> = 1.0 / 1024.0..=1.0;

pub(super) fn attention() -> Rule<'static> {
    vars!(query, key, value, mask, product, weights, guarded, of_query, of_key, of_scores);
    let scores = || {
        let operands = layer!(
            MatrixMultiply(
                MatrixOperation::None,
                MatrixOperation::None | MatrixOperation::Transpose
            ),
            scaled(query, of_query),
            scaled(key, of_key)
        );
        scaled(product.is(operands), of_scores)
    };
    let softmax = || weights.is(layer!(SoftMax { .. }, scores() | (scores() + mask)));
    // PyTorch writes this guard for a query whose keys are all masked.
    let zeros_for_nan = guarded.is(layer!(Select, unary(IsNan, softmax()), 0.0, weights));
    let pattern = matmul(softmax() | zeros_for_nan, value).through_casts();
    rule("recognise attention", pattern, move |m, b| {
        require!(
            m[weights].rank() == 4,
            "it does not have the four axes of batch, heads, tokens and width"
        );
        require!(
            m.layer_of(weights).kind == LayerKind::SoftMax { axis: 3 },
            "its softmax is not over the keys"
        );
        // The builder also fails on an attention layer beside a matmul that computes the same scores.
        require!(m.is_private(product), "another layer reads its scores or weights");
        let (dtype, scale) =
            (m.result.dtype(), m.factor(of_query) * m.factor(of_key) * m.factor(of_scores));
        let operands = [key, product].into_iter().map(|x| &m[x]).chain(m.get(mask));
        require!(
            operands.into_iter().all(|x| x.dtype() == dtype),
            "its scores have another type than its values"
        );
        require!(
            m[query].dtype() != DType::Float16 || FLOAT16_SCALES.contains(&scale.abs()),
            "its factor could take float16 queries out of range"
        );
        let keys = match m.layer_of(product).kind {
            LayerKind::MatrixMultiply(_, MatrixOperation::Transpose) => m[key].clone(),
            _ => before_transpose(b, &m[key])?,
        };
        let ([batch, heads, tokens, width], [.., key_count, _]) =
            (m[query].dims()?, m[value].dims::<4>()?);
        require!(
            [&keys, &m[value]]
                .iter()
                .all(|x| x.shape().iter().eq([&batch, &heads, &key_count, &width]))
                && m[weights].shape().iter().eq([&batch, &heads, &tokens, &key_count]),
            "its queries, keys and values differ in batch, heads or width"
        );
        require!(
            Dim::all_fixed(&[heads, width]).is_some(),
            "the number or the width of its heads is dynamic"
        );
        require!(tokens.is_at_least(1) && key_count.is_at_least(1), "it may have no tokens");
        // In self-attention, a NaN in a query or key is also in the values, so the result is NaN
        // despite the guard.
        let sources = [query, key, value].map(|x| projection_input(b, &m[x]));
        let guard_has_no_effect = m.get(mask).is_none_or(|mask| is_finite(b, mask))
            && sources.iter().all(|source| *source == sources[0]);
        let zeroes_nan = m.get(guarded).is_some() && !guard_has_no_effect;
        let queries = b.cast(&b.mul(&m[query], scale)?, dtype)?;
        let inputs: Vec<_> = [&queries, &keys, &m[value]].into_iter().chain(m.get(mask)).collect();
        b.layer(LayerKind::Attention { causal: CausalMaskKind::None, zeroes_nan }, &inputs)
    })
    .saving_kernels()
}

/// The input of the linear layer that computes a query, key or value, or else the tensor itself.
fn projection_input(b: &Builder, x: &Value) -> Value {
    let mut x = x.clone();
    for _ in 0..FURTHEST_PROJECTION {
        let Some((kind, mut inputs)) = b.producer(&x) else { break };
        let last = inputs.first().map_or(0, |input| input.rank().saturating_sub(1));
        match kind {
            LayerKind::Shuffle(_) | LayerKind::RotaryEmbedding { .. } => inputs.truncate(1),
            LayerKind::Slice(_) if inputs[0].shape()[..last] == x.shape()[..last] => {
                inputs.truncate(1)
            }
            LayerKind::ElementWise(Sum | Prod | Div) | LayerKind::MatrixMultiply(..) => {
                inputs.retain(|input| input.constant().is_none())
            }
            _ => break,
        }
        let Ok([source]) = <[Value; 1]>::try_from(inputs) else { break };
        x = source;
        if matches!(kind, LayerKind::MatrixMultiply(..)) {
            break;
        }
    }
    x
}

/// Whether a mask leaves every score finite. In float16, a sum with the lowest number overflows.
pub(crate) fn is_finite(b: &Builder, mask: &Value) -> bool {
    let largest = if mask.dtype() == DType::Float16 { 32768.0 } else { f32::MAX };
    let is_finite =
        |x: &Value| x.constant().is_some_and(|x| x.to_f32().iter().all(|x| x.abs() <= largest));
    is_finite(mask)
        || matches!(b.producer(mask), Some((LayerKind::Select, inputs)) if inputs[1..].iter().all(is_finite))
}

/// Undoes the transpose of the keys' last two axes, in the shuffle that made it if there is one.
fn before_transpose(b: &Builder, transposed: &Value) -> Result<Value> {
    let [batch, heads, width, tokens] = transposed.dims()?;
    let shuffle = |x: &Value| match b.producer(x)? {
        (LayerKind::Shuffle(shuffle), mut inputs) => Some((shuffle, inputs.swap_remove(0))),
        _ => None,
    };
    // PyTorch transposes with batch and heads merged into one axis.
    if let Some((Shuffle { first: None, second: None, .. }, merged)) = shuffle(transposed)
        && let Some((Shuffle { first: None, second: Some(order), .. }, keys)) = shuffle(&merged)
        && order == [0, 2, 1]
        && merged.shape()[1..].iter().eq([&width, &tokens])
    {
        return b.reshape(&keys, &[batch, heads, tokens, width]);
    }
    b.transpose(transposed, &[0, 1, 3, 2])
}
