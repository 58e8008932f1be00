//! Pads operands with zeros where the builder would do so in kernels of their own, or would not fuse without.

use trtforge_layers::Convolution;

use super::is_16_bit;
use crate::rewrite::prelude::*;

/// The builder fuses no attention whose heads are narrower.
const NARROWEST_FUSED: i64 = 9;
/// How many layers may lie between an attention's scores and its softmax: factors, masks and casts.
const FURTHEST_SCORES: usize = 5;

fn padded_to(b: &Builder, x: &Value, axis: usize, length: impl Into<Dim>) -> Result<Value> {
    b.pad_axis(x, axis, (0.into(), length.into() - &x.shape()[axis]), 0)
}

/// A 16-bit convolution needs at least two input channels.
pub(super) fn single_channel() -> Rule<'static> {
    vars!(x);
    let pattern = layer!(Convolution(trtforge_layers::Convolution { kernel: Some(_), .. }), x);
    rule("pad a single input channel", pattern, move |m, b| {
        let LayerKind::Convolution(convolution @ Convolution { kernel: Some(kernel), .. }) =
            &m.layer.kind
        else {
            unreachable!("it matched")
        };
        let (axis, filters) =
            (m[x].rank() - convolution.window.size.len() - 1, convolution.output_channels);
        if !is_16_bit(m[x].dtype()) || m[x].shape()[axis] != 1 || b.producer(&m[x]).is_none() {
            return Ok(m.result.clone());
        }
        let padded = |x: &Value, axis| padded_to(b, x, axis, 2);
        let kernel = padded(&kernel.reshaped(&[filters, 1, kernel.len() / filters]).into(), 1)?;
        let shape = [&[filters, 2], &convolution.window.size[..]].concat();
        let kernel = kernel.constant().map(|kernel| kernel.reshaped(&shape));
        let kind = LayerKind::Convolution(Convolution { kernel, ..convolution.clone() });
        b.like(&Layer { kind, ..m.layer.clone() }, &[(0, &padded(&m[x], axis)?)])
    })
    .outside_regions()
}

/// The fused attention needs keys and values of one width. Zeros may double a head, which costs less than
/// writing the scores.
pub(super) fn heads() -> Rule<'static> {
    vars!(scores, value);
    let softmax = || layer!(SoftMax { axis: 3 }, scores);
    let guarded = layer!(Select, Pattern::Any, 0.0, softmax());
    rule(
        "pad heads to one width",
        matmul(softmax() | guarded, value).through_casts(),
        move |m, b| {
            let earlier = |layer: &Layer| {
                let is_pointwise = matches!(
                    layer.kind,
                    LayerKind::ElementWise(_) | LayerKind::Select | LayerKind::Cast(_)
                );
                let mut operands = layer.operands().map(|id| b.value(id));
                let next =
                    operands.find(|x| x.dtype().is_float() && x.shape() == m[scores].shape());
                m.graph.producer(&next.filter(|_| is_pointwise)?)
            };
            let product = std::iter::successors(m.graph.producer(&m[scores]), earlier)
                .take(FURTHEST_SCORES)
                .last();
            let Some(
                product @ Layer {
                    kind: LayerKind::MatrixMultiply(MatrixOperation::None, order),
                    ..
                },
            ) = product.filter(|_| m.result.rank() == 4 && is_16_bit(m.result.dtype()))
            else {
                return Ok(m.result.clone());
            };
            let [query, key] = [0, 1].map(|index| m.graph.input(&product, index));
            let Some((keys, values)) = query.shape()[3].fixed().zip(m[value].shape()[3].fixed())
            else {
                return Ok(m.result.clone());
            };
            let width = if keys.max(values) < NARROWEST_FUSED { 16 } else { keys.max(values) };
            if width == keys.min(values) || !is_16_bit(query.dtype()) {
                return Ok(m.result.clone());
            }
            require!(width <= 2 * keys.min(values), "zeros would more than double a head");
            let key =
                padded_to(b, &key, if order == MatrixOperation::Transpose { 3 } else { 2 }, width)?;
            let query = padded_to(b, &query, 3, width)?;
            m.also_replace(&m.graph.output(&product), b.like(&product, &[(0, &query), (1, &key)])?);
            let operands = [&m.graph.input(&m.layer, 0), &padded_to(b, &m[value], 3, width)?];
            b.slice(&b.emit(m.layer.kind.clone(), &operands)?, 3, Span::new(0, values))
        },
    )
    .outside_regions()
    .saving_kernels()
}

/// A matmul needs an even number of columns. Linear attention has a column of ones beside its values, which
/// the builder would pad and slice for each of its two matmuls.
pub(super) fn odd_columns() -> Rule<'static> {
    vars!(query, key, value, summary);
    let product = |a: Var, b: Pattern| layer!(MatrixMultiply(_, MatrixOperation::None), a, b);
    let pattern = product(query, summary.is(product(key, value.into())));
    rule("pad the columns of two matmuls once", pattern.through_casts(), move |m, b| {
        let last = m.result.rank() - 1;
        let columns = &m.result.shape()[last];
        let is_odd = columns.fixed().is_some_and(|columns| columns > 1 && columns % 2 == 1);
        if !is_odd || m[value].constant().is_some() || !m.is_private(summary) {
            return Ok(m.result.clone());
        }
        let operands = [&m[key], &padded_to(b, &m[value], last, columns + 1)?];
        let wide = b.beside(&m[summary], || b.emit(m.layer_of(summary).kind, &operands))?;
        let operands = [&m[query], &b.cast(&wide, m.result.dtype())?];
        b.slice(&b.emit(m.layer.kind.clone(), &operands)?, last, Span::new(0, columns))
    })
    .outside_regions()
}
