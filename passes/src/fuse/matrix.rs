//! The constant right operand of a matmul, in floats or quantized, as far as rules move its columns.

use std::ops::Range;

use trtforge_layers::Shuffle;

use super::scales::scaled_weights;
use crate::rewrite::Graph;
use crate::rewrite::prelude::*;

#[derive(Clone)]
pub(super) struct Matrix {
    /// The weights or, with `codes`, their scales: one row, or a row for each block.
    floats: Tensor,
    codes: Option<Tensor>,
}

/// Takes these columns of each matrix, and puts them side by side. No layer moves quantized columns, so
/// this is a step of its own. Int4 columns come in pairs.
fn side_by_side(matrices: Vec<Tensor>, columns: Vec<Range<usize>>) -> Tensor {
    let dtype = matrices[0].dtype();
    let shape = [matrices[0].shape()[0], columns.iter().map(Range::len).sum()];
    Tensor::from_step(dtype, &shape, format!("Columns {columns:?}"), matrices, move |matrices| {
        let mut bytes = Vec::with_capacity(shape[0] * shape[1] * dtype.bits() / 8);
        for row in 0..shape[0] {
            for (matrix, columns) in matrices.iter().zip(&columns) {
                let at = |column: usize| (row * matrix.shape()[1] + column) * dtype.bits() / 8;
                bytes.extend_from_slice(&matrix.bytes()[at(columns.start)..at(columns.end)]);
            }
        }
        Tensor::from_storage(dtype, &shape, bytes)
    })
}

/// The Dequantize layer that a tensor comes from, but for a reshape.
pub(super) fn dequantizer(graph: &Graph, x: &Value) -> Option<Layer> {
    let mut layer = graph.producer(x)?;
    if let LayerKind::Shuffle(Shuffle { first: None, second: None, .. }) = layer.kind {
        layer = graph.producer(&graph.input(&layer, 0))?;
    }
    matches!(layer.kind, LayerKind::Dequantize { .. }).then_some(layer)
}

impl Matrix {
    /// The matrix that a tensor holds, if its other axes have the dimension 1.
    pub fn of(graph: &Graph, x: &Value) -> Option<Self> {
        let shape = x.ty().fixed_shape()?;
        let is_whole = |[rows, columns]: &&[usize; 2]| {
            rows * columns == shape.iter().product::<usize>().max(1)
        };
        let matrix = shape.last_chunk::<2>().filter(is_whole)?;
        if let Some(weights) = x.constant() {
            return Some(Self { floats: weights.reshaped(matrix), codes: None });
        }
        let layer = dequantizer(graph, x)?;
        let [codes, scales] = [0, 1].map(|index| graph.input(&layer, index).constant().cloned());
        let (codes, scales) = codes.zip(scales)?;
        let blocks = match (layer.kind, scales.shape()) {
            (LayerKind::Dequantize { axis: Some(1), .. }, &[_]) if codes.dtype().bits() == 8 => 1,
            (LayerKind::Dequantize { axis: Some(0), .. }, &[blocks, _])
                if codes.dtype() == DType::Int4 =>
            {
                blocks
            }
            _ => return None,
        };
        (codes.shape() == matrix
            && scales.len() == blocks * matrix[1]
            && scales.dtype() == x.dtype())
        .then(|| Self { floats: scales.reshaped(&[blocks, matrix[1]]), codes: Some(codes) })
    }

    /// The matrix as a tensor of this rank.
    pub fn emit(self, b: &Builder, rank: usize) -> Result<Value> {
        let Some(codes) = self.codes else { return b.with_rank(&self.floats.into(), rank) };
        let (axis, scales) = match codes.dtype() {
            DType::Int4 => (0, self.floats.into()),
            _ => (1, b.flatten(&self.floats.into())?),
        };
        let kind = LayerKind::Dequantize { axis: Some(axis), to: Value::dtype(&scales) };
        b.with_rank(&b.emit(kind, &[&codes.into(), &scales])?, rank)
    }

    /// `None` if it is quantized.
    pub fn into_floats(self) -> Option<Tensor> {
        self.codes.is_none().then_some(self.floats)
    }

    /// Equal for the matrices that can be joined.
    pub fn format(&self) -> (Option<DType>, usize) {
        (self.codes.as_ref().map(Tensor::dtype), self.floats.shape()[0])
    }

    pub fn width(&self) -> usize {
        self.floats.shape()[1]
    }

    /// Whether these columns are whole bytes.
    pub fn can_take(&self, columns: &Range<usize>) -> bool {
        let bits = self.codes.as_ref().map_or(8, |codes| codes.dtype().bits());
        [columns.start, columns.end, self.width()]
            .into_iter()
            .all(|count| (count * bits).is_multiple_of(8))
    }

    pub fn columns(&self, columns: &Range<usize>) -> Self {
        if columns.len() == self.width() {
            return self.clone();
        }
        let take = |matrix: &Tensor| side_by_side(vec![matrix.clone()], vec![columns.clone()]);
        Self { floats: take(&self.floats), codes: self.codes.as_ref().map(take) }
    }

    /// Multiplies the columns by `factors`, of which there may be just one.
    pub fn scaled(self, b: &Builder, factors: &Tensor) -> Result<Self> {
        let is_positive = || factors.to_f32().iter().all(|&factor| factor > 0.0);
        require!(
            self.codes.is_none() || is_positive(),
            "the scales of quantized weights must stay positive"
        );
        Ok(Self { floats: scaled_weights(b, &self.floats, factors, 1)?, ..self })
    }

    pub fn joined(parts: &[Self]) -> Self {
        let join = |matrices: Vec<Tensor>| {
            let columns = matrices.iter().map(|matrix| 0..matrix.shape()[1]).collect();
            side_by_side(matrices, columns)
        };
        Self {
            floats: join(parts.iter().map(|part| part.floats.clone()).collect()),
            codes: parts.iter().map(|part| part.codes.clone()).collect::<Option<_>>().map(join),
        }
    }
}
