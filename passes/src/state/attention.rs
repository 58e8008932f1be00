//! Lets attention read a cache where it lies.

use trtforge_layers::{CausalMaskKind, ReduceOperation, SampleMode, Shuffle};

use crate::recognise::is_finite;
use crate::rewrite::prelude::*;

pub(crate) fn is_cache(b: &Builder, x: &Value) -> bool {
    matches!(b.producer(x), Some((LayerKind::KvCacheUpdate, _)))
}

/// The cache whose heads a tensor repeats, each in place, and whether it has its last two axes swapped.
fn before_repetition(b: &Builder, x: &Value) -> Option<(Value, bool)> {
    let before = |x: &Value| b.producer(x).map(|(kind, mut inputs)| (kind, inputs.swap_remove(0)));
    let (LayerKind::Shuffle(Shuffle { first: None, second, .. }), expanded) = before(x)? else {
        return None;
    };
    let (LayerKind::Slice(slice), column) = before(&expanded)? else { return None };
    let (LayerKind::Shuffle(Shuffle { first: None, second: None, .. }), cache) = before(&column)?
    else {
        return None;
    };
    let ([batch, heads, rows, width], repeats) = (cache.dims().ok()?, expanded.shape().get(2)?);
    let with = |repeats: &Dim| [&batch, &heads, repeats, &rows, &width].map(Dim::clone);
    let (mut merged, is_transposed) =
        ([&batch, &(&heads * repeats), &rows, &width].map(Dim::clone), second.is_some());
    merged[2..].rotate_left(usize::from(is_transposed));
    let repeats_heads = is_cache(b, &cache)
        && column.shape() == with(&1.into())
        && expanded.shape() == with(repeats)
        && slice.outside == SampleMode::StrictBounds
        && slice.start == Some(vec![0; 5])
        && slice
            .stride
            .is_some_and(|stride| stride[3..] == [1, 1] && (stride[1] == 1 || heads == 1))
        && second.is_none_or(|order| order == [0, 1, 3, 2])
        && x.shape() == merged;
    repeats_heads.then_some((cache, is_transposed))
}

pub(super) fn read_shared_heads() -> Rule<'static> {
    vars!(key, value);
    let pattern = layer!(Attention { .. }, Pattern::Any, key, value);
    rule("attend to the shared heads of a cache", pattern, move |m, b| {
        match [key, value].map(|x| before_repetition(b, &m[x])) {
            [Some((key, false)), Some((value, false))] if key.shape() == value.shape() => {
                b.like(&m.layer, &[(1, &key), (2, &value)])
            }
            _ => Ok(m.result.clone()),
        }
    })
}

/// The queries of the heads that share keys become the rows of one matrix.
pub(crate) fn multiply_shared_heads() -> Rule<'static> {
    vars!(x, repeated, factor);
    let operation = layer!(
        MatrixMultiply(MatrixOperation::None, MatrixOperation::None | MatrixOperation::Transpose),
        x,
        scaled(repeated, factor)
    );
    rule("multiply by the shared heads of a cache", operation, move |m, b| {
        let Some((cache, is_transposed)) = before_repetition(b, &m[repeated])
            .filter(|_| m[x].shape()[..2] == m[repeated].shape()[..2])
        else {
            return Ok(m.result.clone());
        };
        let ([batch, heads, tokens, depth], shared) = (m[x].dims()?, cache.shape()[1].clone());
        let rows = [batch, shared.clone(), heads.floor_div(shared) * tokens, depth];
        let reads_transposed = m.layer.kind
            == LayerKind::MatrixMultiply(MatrixOperation::None, MatrixOperation::Transpose);
        let rows = b.reshape(&b.mul(&m[x], m.factor(factor))?, &rows)?;
        let product =
            b.matmul_transposed(&rows, false, &cache, is_transposed != reads_transposed)?;
        b.reshape(&product, m.result.shape())
    })
}

/// A guard against NaN gives zeros for a query whose keys are all masked. Such a query attends to a spare row
/// of the cache instead, which holds zeros. A NaN in a cached key is also in its value, where no guard helps.
pub(super) fn drop_guard(capacity: usize) -> Rule<'static> {
    vars!(key, mask);
    let pattern = layer!(Attention { zeroes_nan: true, .. }, Pattern::Any, key, Pattern::Any, mask);
    rule("guard the attention to a cache by its mask", pattern, move |m, b| {
        if !is_cache(b, &m[key]) {
            return Ok(m.result.clone());
        }
        let kind = LayerKind::Attention { causal: CausalMaskKind::None, zeroes_nan: false };
        let unguarded = b.like(&Layer { kind: kind.clone(), ..m.layer.clone() }, &[])?;
        // The mask's last layer hides the rows beyond the tokens so far.
        if matches!(b.producer(&m[mask]), Some((LayerKind::Select, inputs)) if is_finite(b, &inputs[1]))
        {
            return Ok(unguarded);
        }
        let largest = b.reduce(ReduceOperation::Max, &m[mask], &[3], true)?;
        let (is_blind, rows) = (b.equal(largest, f64::NEG_INFINITY)?, &m[key].shape()[2]);
        if rows.is_at_most(capacity) {
            return b.select(&is_blind, 0, unguarded);
        }
        let is_spare = b.equal(b.iota(rows, DType::Int32)?, capacity)?;
        let mask = b.select(&b.and(is_blind, is_spare)?, 0, &m[mask])?;
        b.like(&Layer { kind, ..m.layer.clone() }, &[(3, &mask)])
    })
}
