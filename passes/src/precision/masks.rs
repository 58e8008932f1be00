//! Brings an attention's mask into 16 bits without changing what it does in float32.

use trtforge_layers::ReduceOperation;

use super::bounds::Size;
use super::narrow::Narrowing;
use crate::rewrite::prelude::*;

/// Adding a mask up to this magnitude does not round away the scores' digits.
const HARMLESS: f64 = 64.0;
/// Even in float32, adding a mask beyond this rounds the scores away, so the keys get equal
/// weights.
const SWALLOWS_SCORES: f64 = (1 << 26) as f64;

/// The queries and the mask of a 16-bit attention layer. `query` is in 16 bits already.
///
/// Each row of the mask is shifted so that its maximum is 0, which does not change the softmax. A value
/// that is then too low for 16 bits has no weight, and can be clamped.
pub(super) fn fit_mask(
    b: &Builder,
    to: &Narrowing,
    query: &Value,
    mask: &Value,
    size: Size,
) -> Result<(Value, Value)> {
    // A mask that comes from a network input holds huge numbers, whatever bound is assumed of inputs.
    let bound = if size.depth.is_some() { f64::INFINITY } else { size.bound };
    if mask.dtype() == DType::Bool || bound <= HARMLESS {
        return Ok((query.clone(), to.narrow(b, mask, 0)?));
    }
    let largest = b.reduce(ReduceOperation::Max, mask, &[3], true)?;
    let (shifted, floor) = (b.sub(mask, &largest)?, -to.policy.largest());
    // Select keeps a NaN, which Max might drop.
    let clamped = b.select(&b.less(&shifted, floor)?, floor, &shifted)?;
    // A row that is all -inf stays so, since a fused guard against NaN may look for that.
    let values = b.select(&b.equal(&largest, f64::NEG_INFINITY)?, f64::NEG_INFINITY, clamped)?;
    // 0 for each query whose scores the mask rounds away, and 1 for the others.
    let factor = b.cast(&b.less(b.abs(&largest)?, SWALLOWS_SCORES)?, DType::Float32)?;
    let is_needed = bound >= SWALLOWS_SCORES && !factor.is_all(1.0);
    let query = if is_needed { b.mul(query, to.narrow(b, &factor, 0)?)? } else { query.clone() };
    Ok((query, to.narrow(b, &values, 0)?))
}
