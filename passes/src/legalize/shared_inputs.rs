//! Gives each matmul of quantized weights in a loop or conditional an input of its own.
//!
//! The builder merges such matmuls if they read one tensor, as those of a gated layer do, and inside a
//! region it then fails ("op->parent()", "_M_range_check").

use rustc_hash::FxHashMap;

use super::opaque_copy;
use crate::rewrite::prelude::*;

pub(super) fn separate(everywhere: bool) -> Rule<'static> {
    vars!(x, weights);
    let mut readers = FxHashMap::<_, usize>::default();
    rule(
        "give a quantized matmul an input of its own",
        layer!(MatrixMultiply(..), x, weights),
        move |m, b| {
            let is_dequantized = |x: &Value| {
                matches!(b.producer(&before_views(b, x)), Some((LayerKind::Dequantize { .. }, _)))
            };
            if !is_dequantized(&m[weights])
                || is_dequantized(&m[x])
                || !(everywhere || m.graph.is_in_region(&m.layer))
            {
                return Ok(m.result.clone());
            }
            let count = readers.entry(before_views(b, &m[x]).tensor_id()).or_default();
            match std::mem::replace(count, *count + 1) {
                0 => Ok(m.result.clone()),
                earlier => b.like(
                    &m.layer,
                    &[(0, &(0..earlier).try_fold(m[x].clone(), |x, _| opaque_copy(b, &x))?)],
                ),
            }
        },
    )
}

/// The builder sees through these layers.
fn before_views(b: &Builder, x: &Value) -> Value {
    use LayerKind::*;
    let before = |x: &Value| {
        let (kind, mut inputs) = b.producer(x)?;
        matches!(kind, Cast(_) | ConditionalInput(_) | Identity | Shuffle(_))
            .then(|| inputs.swap_remove(0))
    };
    std::iter::successors(Some(x.clone()), before).last().unwrap_or(x.clone())
}
