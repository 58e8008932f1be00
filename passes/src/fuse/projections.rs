//! Makes the projections of one tensor a single matmul with a single bias, splits that into heads
//! once, and only then takes the queries, keys and values apart. One kernel then moves all three.

use trtforge_layers::{SampleMode, Shuffle};

use super::heads::{HEADS_FIRST, Projection, group_of};
use super::matrix::Matrix;
use super::rotations::rotation_of;
use super::scales::finite_bias;
use super::unbiased::suits_fused_attention;
use crate::rewrite::prelude::*;

/// With `rotates_together`, those with a rotary embedding are put side by side.
pub(super) fn merge(rotates_together: bool) -> Rule<'static> {
    vars!(x);
    rule("merge projections", layer!(MatrixMultiply(_, MatrixOperation::None), x), move |m, b| {
        let mut group = group_of(m.graph, &m.layer)?;
        group.sort_by_key(|of| rotates_together && rotation_of(m.graph, &of.result).is_none());
        let Some(Projection { heads, .. }) = group.first() else { return Ok(m.result.clone()) };
        let is_bare =
            |of: &Projection| of.bias.is_none() && of.factor == 1.0 && of.has_all_columns();
        if heads.batch == 1 && group.iter().all(is_bare) && suits_fused_attention(m.graph, &group) {
            return Ok(m.result.clone());
        }
        let weights = |of: &Projection| of.weights().scaled(b, &Tensor::vector(vec![of.factor]));
        let weights = Matrix::joined(&group.iter().map(weights).collect::<Result<Vec<_>>>()?);
        let mut all = b.layer(m.layer.kind.clone(), &[&m[x], &weights.emit(b, m[x].rank())?])?;
        if group.iter().any(|projection| projection.bias.is_some()) {
            let terms = |of: &Projection| match &of.bias {
                Some(bias) => b.mul(bias, of.factor),
                None => b.full(&[(of.heads.count * heads.width).into()], all.dtype(), 0),
            };
            let bias = b.concat(&group.iter().map(terms).collect::<Result<Vec<_>>>()?, 0)?;
            all = b.add(&all, Value::from(finite_bias(&bias)?))?;
        }
        let count: usize = group.iter().map(|projection| projection.heads.count).sum();
        let dims = [heads.batch.clone(), heads.tokens.clone(), count.into(), heads.width.into()];
        let (all, mut first) = (b.transpose(&b.reshape(&all, &dims)?, &HEADS_FIRST)?, 0);
        for Projection { heads, matmul, result, .. } in &group {
            b.set_source(matmul.source.clone());
            m.also_replace(
                result,
                heads.in_order(b, b.slice(&all, 1, Span::new(first, heads.count))?)?,
            );
            first += heads.count;
        }
        Ok(m.result.clone())
    })
    .saving_kernels()
}

/// Some models split one projection into `[3, heads, width]`, and then take a third. Here that becomes a range
/// of columns, which `merge` knows.
pub(super) fn take_columns_first() -> Rule<'static> {
    vars!(x, split, part);
    let reshaped = layer!(Shuffle(trtforge_layers::Shuffle { first: None, second: None, .. }), x);
    let pattern = layer!(Shuffle(_), part.is(layer!(Slice(_), split.is(reshaped))));
    rule("take columns before they are split", pattern, move |m, b| {
        let (LayerKind::Slice(slice), LayerKind::Shuffle(Shuffle { first: None, second, .. })) =
            (m.layer_of(part).kind, &m.layer.kind)
        else {
            return Ok(m.result.clone());
        };
        let (Ok([batch, tokens, _, heads, width]), Some(&[0, 0, third, 0, 0]), Some(order)) =
            (m[split].dims(), slice.start.as_deref(), second)
        else {
            return Ok(m.result.clone());
        };
        let (columns, dims) = (&heads * &width, [batch, tokens, heads, width]);
        let is_third = slice.outside == SampleMode::StrictBounds
            && slice.stride == Some(vec![1; 5])
            && m[x].rank() == 3
            && m[x].shape()[..2] == dims[..2]
            && m[part].shape()[2] == 1
            && m[part].volume() == dims.iter().product::<Dim>()
            && order.iter().map(|&axis| dims.get(axis)).eq(m.result.shape().iter().map(Some));
        if !is_third {
            return Ok(m.result.clone());
        }
        b.transpose(
            &b.reshape(&b.slice(&m[x], 2, Span::new(&columns * third, columns))?, &dims)?,
            order,
        )
    })
}
