//! Finds the linear projections that give an attention its queries, keys and values.

use std::ops::Range;

use trtforge_layers::{Reshape, SampleMode, Shuffle};

use super::is_row;
use super::matrix::Matrix;
use crate::rewrite::Graph;
use crate::rewrite::prelude::*;

/// From `[batch, tokens, heads, width]` to `[batch, heads, tokens, width]`.
pub(super) const HEADS_FIRST: [usize; 4] = [0, 2, 1, 3];
/// The same for keys that are transposed at once, to `[batch, heads, width, tokens]`.
const TOKENS_LAST: [usize; 4] = [0, 2, 3, 1];

/// How a tensor's last axis is split into heads.
#[derive(Clone)]
pub(crate) struct Heads {
    pub batch: Dim,
    pub tokens: Dim,
    pub count: usize,
    pub width: usize,
    pub has_tokens_last: bool,
}

fn fixed(dim: &Dim) -> Option<usize> {
    usize::try_from(dim.fixed()?).ok().filter(|&length| length > 0)
}

impl Heads {
    /// `None` unless the layer splits heads.
    pub fn of(graph: &Graph, layer: &Layer) -> Option<Self> {
        let LayerKind::Shuffle(Shuffle {
            first: None,
            reshape: Reshape::To(_) | Reshape::Input,
            second,
            ..
        }) = &layer.kind
        else {
            return None;
        };
        let [batch, count, third, fourth] = graph.output(layer).dims().ok()?;
        let (tokens, width, has_tokens_last) = match second.as_deref() {
            Some(order) if order == HEADS_FIRST => (third, fourth, false),
            Some(order) if order == TOKENS_LAST => (fourth, third, true),
            // A single token needs no transpose.
            None if third == 1 => (third, fourth, false),
            _ => return None,
        };
        let (count, width) = (fixed(&count)?, fixed(&width)?);
        (fixed(graph.input(layer, 0).shape().last()?)? == count * width).then_some(Self {
            batch,
            tokens,
            count,
            width,
            has_tokens_last,
        })
    }

    /// Takes `[batch, heads, tokens, width]`, and gives the axes the order that these heads have.
    pub fn in_order(&self, b: &Builder, x: Value) -> Result<Value> {
        if self.has_tokens_last { b.transpose(&x, &[0, 1, 3, 2]) } else { Ok(x) }
    }
}

/// `(x · weights + bias) · factor`, split into heads.
pub(super) struct Projection {
    pub heads: Heads,
    pub matmul: Layer,
    /// All of the matmul's weights, and this projection's columns. Some models have one for all three.
    weights: Matrix,
    columns: Range<usize>,
    /// One element for each of `columns`.
    pub bias: Option<Value>,
    pub factor: f32,
    pub result: Value,
}

impl Projection {
    /// Its own columns of its matmul's weights, before its factor.
    pub fn weights(&self) -> Matrix {
        self.weights.columns(&self.columns)
    }

    pub fn has_all_columns(&self) -> bool {
        self.weights.width() == self.columns.len()
    }

    fn is_like(&self, other: &Self) -> bool {
        let key = |Self { heads, weights, .. }: &Self| {
            (weights.format(), heads.batch.clone(), heads.tokens.clone(), heads.width)
        };
        key(self) == key(other)
    }
}

/// The projections that a matmul's result goes into, and whether anything else needs it.
fn projections_of(graph: &Graph, matmul: &Layer) -> Result<(Vec<Projection>, bool)> {
    let is_plain = matches!(matmul.kind, LayerKind::MatrixMultiply(_, MatrixOperation::None));
    let Some(weights) = is_plain.then(|| Matrix::of(graph, &graph.input(matmul, 1))).flatten()
    else {
        return Ok((Vec::new(), true));
    };
    let (b, mut found, mut has_other_use) = (&graph.b, Vec::<Projection>::new(), false);
    let mut pending = std::collections::VecDeque::from([(graph.output(matmul), 0, None::<Value>)]);
    while let Some((x, first, bias)) = pending.pop_front() {
        has_other_use |= graph.is_output(&x);
        for layer in graph.readers(&x) {
            let Some(y) = layer.outputs.first().map(|&id| b.value(id)) else { continue };
            if let Some(heads) = Heads::of(graph, &layer) {
                let columns = first..first + heads.count * heads.width;
                has_other_use |= !weights.can_take(&columns)
                    || found.iter().any(|other| {
                        columns.start < other.columns.end && other.columns.start < columns.end
                    });
                let scale =
                    graph.sole_reader(&y).filter(|next| next.kind == LayerKind::ElementWise(Prod));
                let scale = scale
                    .and_then(|next| Some((graph.with_constant(&next)?.1, graph.output(&next))));
                let (factor, result) = scale
                    .filter(|(number, _)| number.len() == 1 && !number.is_variable())
                    .map_or((1.0, y), |(number, scaled)| (number.to_f32()[0], scaled));
                let (matmul, weights, bias) = (matmul.clone(), weights.clone(), bias.clone());
                found.push(Projection { heads, matmul, weights, columns, bias, factor, result });
            } else if let Some(taken) = columns_taken(&layer, &x, &y) {
                let bias =
                    bias.as_ref().map(|bias| b.slice(bias, 0, Span::new(taken.start, taken.len())));
                pending.push_back((y, first + taken.start, bias.transpose()?));
            } else if let Some((_, row)) = graph.with_constant(&layer)
                && layer.kind == LayerKind::ElementWise(Sum)
                && bias.is_none()
                && is_row(&row)
                && x.shape().last() == Some(&row.len().into())
            {
                pending.push_back((y, first, Some(b.flatten(&row.into())?)));
            } else {
                has_other_use = true;
            }
        }
    }
    Ok((found, has_other_use))
}

/// The columns of `x` that `y` has, if the layer only takes columns or reshapes the other axes.
fn columns_taken(layer: &Layer, x: &Value, y: &Value) -> Option<Range<usize>> {
    let (width, rows) = y.shape().split_last()?;
    let first = match &layer.kind {
        LayerKind::Shuffle(Shuffle { first: None, second: None, .. })
            if x.shape().last() == Some(width) =>
        {
            0
        }
        LayerKind::Slice(slice)
            if slice.outside == SampleMode::StrictBounds && x.shape().starts_with(rows) =>
        {
            let (&first, leading) = slice.start.as_ref()?.split_last()?;
            let is_dense = leading.iter().all(|&start| start == 0)
                && slice.stride.as_ref()?.iter().all(|&stride| stride == 1);
            usize::try_from(first).ok().filter(|_| is_dense)?
        }
        _ => return None,
    };
    Some(first..first + fixed(width)?)
}

/// The projections of a matmul, with those of the same input that have heads of the same width. Empty if
/// there are no two to merge.
pub(super) fn group_of(graph: &Graph, matmul: &Layer) -> Result<Vec<Projection>> {
    let (own, has_other_use) = projections_of(graph, matmul)?;
    let Some(first) = own.first() else { return Ok(own) };
    let is_sibling = |other: &Layer| {
        other.kind == matmul.kind
            && other.inputs[0] == matmul.inputs[0]
            && other.outputs != matmul.outputs
    };
    let siblings = graph.readers(&graph.input(matmul, 0)).into_iter().filter(is_sibling);
    let mut others =
        siblings.map(|other| projections_of(graph, &other)).collect::<Result<Vec<_>>>()?;
    if own.len() + others.iter().map(|(found, _)| found.len()).sum::<usize>() < 2 {
        return Ok(Vec::new());
    }
    require!(!has_other_use, "another layer reads a projection before it is split into heads");
    others.retain(|(found, has_other_use)| {
        !has_other_use && found.iter().all(|other| other.is_like(first))
    });
    let is_uniform = own.iter().all(|other| other.is_like(first));
    let group: Vec<_> =
        own.into_iter().chain(others.into_iter().flat_map(|(found, _)| found)).collect();
    require!(
        is_uniform && group.len() > 1,
        "no other projection has heads of this width, and no other reader"
    );
    Ok(group)
}
