//! Finds the linear projections that give an attention its queries, keys and values.

use std::ops::Range;

use trtforge_layers::ElementWiseOperation::{Prod, Sum};
use trtforge_layers::{Layer, LayerKind, MatrixOperation, Reshape, SampleMode, Shuffle, TensorId};
use trtforge_tensor::{Dim, Tensor};

use super::matrix::Matrix;
use crate::edit::Editor;

/// From `[batch, tokens, heads, width]` to `[batch, heads, tokens, width]`.
pub(super) const HEADS_FIRST: [usize; 4] = [0, 2, 1, 3];
/// The same for keys that are transposed at once, to `[batch, heads, width, tokens]`.
const TOKENS_LAST: [usize; 4] = [0, 2, 3, 1];

/// How a tensor's last axis is split into heads.
#[derive(Clone)]
pub(super) struct Heads {
    pub batch: Dim,
    pub tokens: Dim,
    pub count: usize,
    pub width: usize,
    pub has_tokens_last: bool,
}

/// `(x · weights + bias) · factor`, split into heads.
pub(super) struct Projection {
    pub heads: Heads,
    pub x: TensorId,
    pub matmul: Layer,
    pub weights: Matrix,
    /// Those of the matmul's result. Some models compute all three projections in one.
    pub columns: Range<usize>,
    /// One element for each of `columns`.
    pub bias: Option<Vec<f32>>,
    pub factor: f32,
    /// The result, and each tensor on the way back to the matmul's.
    pub tensors: Vec<TensorId>,
}

fn fixed(dim: &Dim) -> Option<usize> {
    usize::try_from(dim.fixed()?).ok().filter(|&length| length > 0)
}

/// Whether a constant differs only along its last axis.
pub(super) fn is_row(tensor: &Tensor) -> bool {
    tensor.shape().last() == Some(&tensor.len())
}

impl Editor<'_> {
    pub(super) fn heads(&self, layer: &Layer) -> Option<Heads> {
        let LayerKind::Shuffle(Shuffle {
            first: None,
            reshape: Reshape::To(_) | Reshape::Input,
            second,
            ..
        }) = &layer.kind
        else {
            return None;
        };
        let [batch, count, third, fourth] = self.shape(layer.outputs[0]) else { return None };
        let (tokens, width, has_tokens_last) = match second.as_deref() {
            Some(order) if order == HEADS_FIRST => (third, fourth, false),
            Some(order) if order == TOKENS_LAST => (fourth, third, true),
            // A single token needs no transpose.
            None if *third == 1 => (third, fourth, false),
            _ => return None,
        };
        let (count, width) = (fixed(count)?, fixed(width)?);
        (fixed(self.shape(layer.inputs[0]?).last()?)? == count * width).then(|| Heads {
            batch: batch.clone(),
            tokens: tokens.clone(),
            count,
            width,
            has_tokens_last,
        })
    }

    /// The projection that a layer completes.
    pub(super) fn projection(&self, last: &Layer) -> Option<Projection> {
        let (mut tensors, mut factor, mut layer) =
            (vec![last.outputs.first().copied()?], 1.0, last);
        if layer.kind == LayerKind::ElementWise(Prod) {
            let (x, number) = self.with_constant(layer).filter(|(_, number)| number.len() == 1)?;
            (factor, layer) = (number.to_f32()[0], self.sole_producer(x)?);
            tensors.push(x);
        }
        let heads = self.heads(layer)?;
        let (mut id, mut columns, mut bias) =
            (layer.inputs[0]?, 0..heads.count * heads.width, None);
        loop {
            tensors.push(id);
            let (layer, shape) = (self.producer(id)?, self.shape(id));
            let (rank, input) = (shape.len(), layer.inputs.first().copied()??);
            id = match &layer.kind {
                LayerKind::Shuffle(Shuffle { first: None, second: None, .. })
                    if self.shape(input).last() == shape.last() =>
                {
                    input
                }
                LayerKind::Slice(slice) if slice.outside == SampleMode::StrictBounds => {
                    let (&first, leading) = slice.start.as_ref()?.split_last()?;
                    let takes_columns = leading.iter().all(|&start| start == 0)
                        && slice.stride.as_ref()?.iter().all(|&stride| stride == 1)
                        && self.shape(input)[..rank - 1] == shape[..rank - 1];
                    let first = usize::try_from(first).ok().filter(|_| takes_columns)?;
                    columns = columns.start + first..columns.end + first;
                    input
                }
                LayerKind::ElementWise(Sum) if bias.is_none() => {
                    let (x, row) = self.with_constant(layer).filter(|(_, row)| is_row(row))?;
                    bias = Some(row.to_f32().get(columns.clone())?.to_vec());
                    x
                }
                LayerKind::MatrixMultiply(MatrixOperation::None, MatrixOperation::None) => {
                    let (weights, matmul) = (
                        self.matrix(layer.inputs[1]?)
                            .filter(|weights| weights.can_take(&columns))?,
                        layer.clone(),
                    );
                    return Some(Projection {
                        heads,
                        x: input,
                        matmul,
                        weights,
                        columns,
                        bias,
                        factor,
                        tensors,
                    });
                }
                _ => return None,
            };
        }
    }
}

impl Projection {
    /// Its own columns of its matmul's weights, before its factor.
    pub fn own_weights(&self) -> Matrix {
        self.weights.clone().columns(&self.columns)
    }
}
