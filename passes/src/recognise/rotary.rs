//! `x · cos + concat(-second half, first half) · sin`, on `[batch, heads, tokens, width]`.

use trtforge_layers::UnaryOperation::Neg;
use trtforge_layers::{GatherMode, SampleMode, Shuffle};

use crate::rewrite::prelude::*;

/// How many layers to search back from a table of sines or cosines. Exporters put a handful between
/// the angles and their use.
const DEEPEST_TABLE: usize = 8;

pub(super) fn rotary_embedding() -> Rule<'static> {
    vars!(x, first, second, swapped, cosines, sines);
    let half = |name: Var| name.is(layer!(Slice(_), x));
    let turned =
        swapped.is(layer!(Concatenation { axis: 3 }, unary(Neg, half(second)), half(first)));
    rule(
        "recognise a rotary embedding",
        (turned * sines + x * cosines).through_casts(),
        move |m, b| {
            require!(let Ok([batch, _, tokens, width]) = m[x].dims(), "it does not have four axes");
            let half = width.floor_div(2);
            let is_half = |part, start: Option<i64>| {
                matches!(m.layer_of(part).kind, LayerKind::Slice(slice)
                if start.is_some_and(|start| slice.start == Some(vec![0, 0, 0, start]))
                    && slice.stride == Some(vec![1; 4])
                    && slice.outside == SampleMode::StrictBounds)
                    && m[part].shape()[3] == half
            };
            require!(
                is_half(first, Some(0))
                    && is_half(second, half.fixed())
                    && m[swapped].shape() == m[x].shape()
                    && m.result.dtype().is_float(),
                "it does not swap the two halves of each head"
            );
            let has_row_for_each_token = |table: Var| {
                let is_like =
                    |rows: &Dim| m[table].shape().iter().eq([rows, &1.into(), &tokens, &width]);
                is_like(&1.into()) || is_like(&batch)
            };
            require!(
                [cosines, sines].into_iter().all(has_row_for_each_token),
                "its angles differ from head to head"
            );
            require!(
                [cosines, sines].into_iter().all(|table| has_equal_halves(
                    b,
                    &m[table],
                    DEEPEST_TABLE
                )),
                "the two halves of a head may have different angles"
            );
            let (dtype, shape) = (m.result.dtype(), [batch.clone(), tokens.clone(), half.clone()]);
            let angles = |table: Var| {
                let rows = b.squeeze(&b.cast(&m[table], dtype)?, &[1])?;
                b.expand(&b.slice(&rows, 2, Span::new(0, &half))?, &shape)
            };
            let kind = LayerKind::RotaryEmbedding { interleaved: false, width: 0 };
            b.layer(kind, &[&b.cast(&m[x], dtype)?, &angles(cosines)?, &angles(sines)?])
        },
    )
    .saving_kernels()
}

/// Whether both halves of the table's last axis are equal. TensorRT's layer has one angle for each
/// pair of elements.
fn has_equal_halves(b: &Builder, table: &Value, depth: usize) -> bool {
    let Some(width) = table.shape().last().and_then(Dim::fixed).filter(|&width| width > 0) else {
        return false;
    };
    if let Some(tensor) = table.constant() {
        let is_repeated = |row: &[f32]| row[..row.len() / 2] == row[row.len() / 2..];
        return tensor.to_f32().chunks(width as usize).all(is_repeated);
    }
    let Some((kind, inputs)) = b.producer(table).filter(|_| depth > 0) else { return false };
    let inherits =
        |x: &Value| x.shape().last() == table.shape().last() && has_equal_halves(b, x, depth - 1);
    match kind {
        LayerKind::Concatenation { axis } => {
            axis + 1 == table.rank() && matches!(&inputs[..], [a, b] if a == b)
        }
        LayerKind::Cast(_)
        | LayerKind::Unary(_)
        | LayerKind::Shuffle(Shuffle { first: None, second: None, .. }) => inherits(&inputs[0]),
        LayerKind::Gather { mode: GatherMode::Default, axis, .. } => {
            axis + 1 < inputs[0].rank() && inherits(&inputs[0])
        }
        LayerKind::Slice(slice) => {
            slice.outside == SampleMode::StrictBounds
                && slice.stride.is_some_and(|stride| stride.last() == Some(&1))
                && inherits(&inputs[0])
        }
        LayerKind::ElementWise(_) => inputs.iter().all(|x| x.as_number().is_some() || inherits(x)),
        _ => false,
    }
}
