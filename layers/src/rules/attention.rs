//! The rules of the attention, cache and rotary embedding layers.

use trtforge_tensor::Dim;

use super::*;
use crate::CausalMaskKind;

pub(super) fn attention(inputs: &Inputs, causal: CausalMaskKind) -> Result<TensorType> {
    let query = inputs.of(0, FLOATS)?;
    let keys = unify(&inputs.like(1, query)?.shape, &inputs.like(2, query)?.shape)?;
    let ([batch, heads, tokens, width], [_, key_heads, key_count, _]) =
        (&query.shape[..], &keys[..])
    else {
        return Err(RuleError::Mismatch(format!("attention needs a query of rank 4, not {query}")));
    };
    unify(&keys, &[batch, key_heads, key_count, width].map(Dim::clone))?;
    require!(
        !(heads.floor_div(key_heads) * key_heads).differs_from(heads),
        "{heads} query heads are not a multiple of {key_heads} key and value heads"
    );
    if inputs.has(3) {
        let (mask, scores) = (
            inputs.of(3, &[DType::Bool, query.dtype])?,
            [batch, heads, tokens, key_count].map(Dim::clone),
        );
        unify(&broadcast(&mask.shape, &scores)?, &scores)?;
        supported!(
            causal == CausalMaskKind::None,
            "TensorRT's attention cannot be both causal and masked"
        );
    }
    Ok(query.clone())
}

pub(super) fn cache_update(inputs: &Inputs) -> Result<TensorType> {
    let cache = inputs.of(0, FLOATS)?;
    let new = inputs.like(1, cache)?;
    let ([batch, heads, _, width], [_, _, tokens, _]) = (&cache.shape[..], &new.shape[..]) else {
        return Err(RuleError::Mismatch(format!("{cache} and {new} do not both have 4 axes")));
    };
    unify(&new.shape, &[batch, heads, tokens, width].map(Dim::clone))?;
    unify(&inputs.of(2, INDICES)?.shape, std::slice::from_ref(batch)).map(|_| cache.clone())
}

pub(super) fn rotary_embedding(inputs: &Inputs, width: usize) -> Result<TensorType> {
    let x = inputs.of(0, FLOATS)?;
    let [batch, _, tokens, head] = &x.shape[..] else {
        return Err(RuleError::Mismatch(format!(
            "a rotary embedding needs an input of rank 4, not {x}"
        )));
    };
    let width = if width == 0 { head.clone() } else { width.into() };
    require!(
        !width.is_at_least(head + 1) && !(width.floor_div(2) * 2).differs_from(&width),
        "the rotary dimension {width} must be even and at most the head size {head}"
    );
    let (angles, mut expected) = (
        unify(&inputs.like(1, x)?.shape, &inputs.like(2, x)?.shape)?,
        vec![batch.clone(), tokens.clone()],
    );
    if inputs.has(3) {
        unify(&inputs.of(3, INDICES)?.shape, &expected)?;
        expected = angles.iter().take(1).cloned().collect();
    }
    unify(&angles, &[expected, vec![width.floor_div(2)]].concat()).map(|_| x.clone())
}
