//! Computes a 16-bit matmul of weights, and what follows it row by row, on a matrix of rows.
//!
//! With more axes, the builder puts a reshape after the matmul, and no activation is fused across that.
//! It also keeps the order in which the fused attention writes, tokens outermost, until a late transpose
//! splits a normalization's kernel or needs one of its own.

use rustc_hash::FxHashSet;
use trtforge_layers::Shuffle;

use super::heads::HEADS_FIRST;
use super::is_16_bit;
use crate::rewrite::prelude::*;

pub(super) fn flatten() -> Rule<'static> {
    let pattern = layer!(
        MatrixMultiply(MatrixOperation::None, _)
            | Activation { .. }
            | Cast(_)
            | ElementWise(_)
            | Normalization { groups: 1, .. }
            | Reduce { keep_dims: true, .. }
            | Select
            | Shuffle(trtforge_layers::Shuffle { first: None, second: None, .. })
            | Unary(_)
    );
    let mut from_rows = FxHashSet::default();
    rule("compute on a matrix of rows", pattern, move |m, b| {
        let inputs = Vec::from_iter(m.layer.operands().map(|id| b.value(id)));
        let rows = match m.result.shape().split_last() {
            Some((_, leading)) if matches!(m.layer.kind, LayerKind::MatrixMultiply(..)) => {
                product(m, b, &inputs, leading)?
            }
            // The model's own reshapes of rows vanish, or start another run of them.
            Some((width, _)) if matches!(m.layer.kind, LayerKind::Shuffle(_)) => {
                let x = &inputs[0];
                let is_rows = x.tensor_id().is_some_and(|id| from_rows.contains(&id))
                    || (x.rank() == 2 && is_16_bit(x.dtype()));
                (is_rows && x.shape().last() == Some(width)).then(|| as_matrix(b, x)).transpose()?
            }
            Some((_, leading)) if m.layer.operands().any(|id| from_rows.contains(&id)) => {
                row_by_row(b, &m.layer.kind, &inputs, leading)?
            }
            _ => None,
        };
        let Some(rows) = rows else { return Ok(m.result.clone()) };
        let result = b.reshape(&rows, m.result.shape())?;
        from_rows.extend(result.tensor_id());
        Ok(result)
    })
    .outside_regions()
}

fn as_matrix(b: &Builder, x: &Value) -> Result<Value> {
    b.merge_axes(x, 0..x.rank() - 1)
}

fn product(m: &Match, b: &Builder, inputs: &[Value], leading: &[Dim]) -> Result<Option<Value>> {
    let (x, weights) = (&inputs[0], &inputs[1]);
    let is_worth_it = is_16_bit(x.dtype())
        && leading.iter().filter(|&dim| *dim != 1).count() > 1
        && weights.constant().is_some()
        && weights.shape().iter().rev().skip(2).all(|dim| *dim == 1);
    if !is_worth_it {
        return Ok(None);
    }
    let weights = b.beside(weights, || as_matrix(b, weights))?;
    let multiply = |x: &Value| b.emit(m.layer.kind.clone(), &[&as_matrix(b, x)?, &weights]);
    if !joins_heads(b, x) {
        return multiply(x).map(Some);
    }
    let heads = b.producer(x).expect("it joins heads").1.remove(0);
    let [batch, tokens, width] = m.result.dims()?;
    let swapped = b.merge_axes(&b.transpose(&heads, &[2, 0, 1, 3])?, 2..4)?;
    b.transpose(&b.reshape(&multiply(&swapped)?, &[tokens, batch, width])?, &[1, 0, 2]).map(Some)
}

/// Whether `x` is `[batch, tokens, heads · width]` of an attention that is written in pieces.
fn joins_heads(b: &Builder, x: &Value) -> bool {
    let Some((LayerKind::Shuffle(Shuffle { first: Some(order), second: None, .. }), inputs)) =
        b.producer(x)
    else {
        return false;
    };
    order == HEADS_FIRST
        && x.rank() == 3
        && x.shape()[..2] == [inputs[0].shape()[0].clone(), inputs[0].shape()[2].clone()]
        && matches!(b.producer(&inputs[0]), Some((LayerKind::MatrixMultiply(..), _)))
}

fn row_by_row(
    b: &Builder,
    kind: &LayerKind,
    inputs: &[Value],
    leading: &[Dim],
) -> Result<Option<Value>> {
    let (mut kind, last) = (kind.clone(), leading.len());
    if let LayerKind::Normalization { axes, .. } | LayerKind::Reduce { axes, .. } = &mut kind {
        if *axes != [last] {
            return Ok(None);
        }
        *axes = vec![1];
    }
    let has_all_rows_or_one = |x: &Value| {
        x.rank() == last + 1
            && (x.shape()[..last] == *leading || x.shape()[..last].iter().all(|dim| *dim == 1))
    };
    if !inputs.iter().all(has_all_rows_or_one) {
        return Ok(None);
    }
    let matrices = inputs.iter().map(|x| as_matrix(b, x)).collect::<Result<Vec<_>>>()?;
    b.emit(kind, &Vec::from_iter(&matrices)).map(Some)
}
