//! Drops the bias of an attention's keys. It adds one number to all scores of a query, which the
//! softmax takes out again.
//!
//! Training does not restrain such a bias. DETR's is so large that its scores would not fit in 16 bits.

use crate::fuse::{Heads, is_row};
use crate::rewrite::prelude::*;

pub(super) fn drop_key_bias() -> Rule<'static> {
    vars!(x, bias, sum, keys);
    let pattern = layer!(
        Attention { .. },
        Pattern::Any,
        keys.is(layer!(Shuffle(_), sum.is(x + constant(bias))))
    );
    rule("drop the keys' bias", pattern, move |m, b| {
        let split = m.layer_of(keys);
        require!(
            Heads::of(m.graph, &split).is_some_and(|heads| !heads.has_tokens_last)
                && is_row(m.tensor(bias))
                && m[x].shape() == m[sum].shape(),
            "the bias differs from key to key"
        );
        require!(
            m.tensor(bias).to_f32().iter().all(|term| term.is_finite()),
            "the bias is not finite"
        );
        require!(m.is_private(sum), "another layer reads the keys");
        b.like(&m.layer, &[(1, &b.like(&split, &[(0, &m[x])])?)])
    })
}
