//! The constant right operand of a matmul, in floats or quantized, as far as rewrites move its columns.

use std::ops::Range;

use trtforge_layers::{Layer, LayerKind, Shuffle, TensorId};
use trtforge_tensor::{DType, Dim, Tensor};

use super::scales::scaled_columns;
use crate::edit::Editor;

#[derive(Clone)]
pub(super) struct Matrix {
    /// The weights or, with `codes`, their scales: one row, or a row for each block.
    floats: Tensor,
    codes: Option<Tensor>,
}

/// Takes these columns of each matrix, and puts them side by side. Int4 columns come in pairs.
fn side_by_side(parts: &[(&Tensor, Range<usize>)]) -> Tensor {
    let (dtype, rows) = (parts[0].0.dtype(), parts[0].0.shape()[0]);
    let mut bytes = Vec::new();
    for row in 0..rows {
        for (matrix, columns) in parts {
            let at = |column: usize| (row * matrix.shape()[1] + column) * dtype.bits() / 8;
            bytes.extend_from_slice(&matrix.bytes()[at(columns.start)..at(columns.end)]);
        }
    }
    Tensor::from_storage(
        dtype,
        &[rows, parts.iter().map(|(_, columns)| columns.len()).sum()],
        bytes,
    )
}

impl Matrix {
    /// `None` if it is quantized.
    pub fn into_floats(self) -> Option<Tensor> {
        self.codes.is_none().then_some(self.floats)
    }

    /// Equal for the matrices that can be joined.
    pub fn format(&self) -> (Option<DType>, usize) {
        (self.codes.as_ref().map(Tensor::dtype), self.floats.shape()[0])
    }

    /// Whether these columns are whole bytes.
    pub fn can_take(&self, columns: &Range<usize>) -> bool {
        let bits = self.codes.as_ref().map_or(8, |codes| codes.dtype().bits());
        [columns.start, columns.end, self.floats.shape()[1]]
            .into_iter()
            .all(|count| (count * bits).is_multiple_of(8))
    }

    pub fn columns(self, columns: &Range<usize>) -> Self {
        if columns.len() == self.floats.shape()[1] {
            return self;
        }
        let take = |matrix: &Tensor| side_by_side(&[(matrix, columns.clone())]);
        Self { floats: take(&self.floats), codes: self.codes.as_ref().map(take) }
    }

    /// Multiplies the columns by `factors`, of which there may be just one. A scale must stay positive.
    pub fn scaled(self, factors: &[f32]) -> Option<Self> {
        if factors == [1.0] {
            return Some(self);
        }
        let floats = scaled_columns(&self.floats, factors)?;
        (self.codes.is_none() || floats.to_f32().iter().all(|&scale| scale > 0.0))
            .then_some(Self { floats, ..self })
    }

    pub fn joined(parts: &[Self]) -> Self {
        let join = |matrices: Vec<&Tensor>| {
            let whole: Vec<_> =
                matrices.into_iter().map(|matrix| (matrix, 0..matrix.shape()[1])).collect();
            side_by_side(&whole)
        };
        Self {
            floats: join(parts.iter().map(|part| &part.floats).collect()),
            codes: parts.iter().map(|part| part.codes.as_ref()).collect::<Option<_>>().map(join),
        }
    }
}

impl Editor<'_> {
    /// The Dequantize layer that a tensor comes from, but for a reshape.
    pub(super) fn dequantized(&self, id: TensorId) -> Option<&Layer> {
        let mut layer = self.producer(id)?;
        if let LayerKind::Shuffle(Shuffle { first: None, second: None, .. }) = layer.kind {
            layer = self.sole_producer(layer.inputs[0]?)?;
        }
        matches!(layer.kind, LayerKind::Dequantize { .. }).then_some(layer)
    }

    /// The matrix that a tensor holds, if its other axes have the dimension 1.
    pub(super) fn matrix(&self, id: TensorId) -> Option<Matrix> {
        let shape = self.network[id].fixed_shape()?;
        let matrix = shape
            .last_chunk::<2>()
            .filter(|[rows, columns]| rows * columns == shape.iter().product::<usize>().max(1))?;
        let layer = self.dequantized(id).or(self.producer(id))?;
        match &layer.kind {
            LayerKind::Constant(weights) => {
                Some(Matrix { floats: weights.reshaped(matrix), codes: None })
            }
            &LayerKind::Dequantize { axis: Some(axis), to } => {
                let (codes, scales) =
                    (self.value(layer.inputs[0]?)?, self.value(layer.inputs[1]?)?);
                let blocks = match (axis, scales.shape()) {
                    (1, &[width]) if width == matrix[1] && codes.dtype().bits() == 8 => 1,
                    (0, &[blocks, width]) if width == matrix[1] && codes.dtype() == DType::Int4 => {
                        blocks
                    }
                    _ => return None,
                };
                (codes.shape() == matrix && scales.dtype() == to).then(|| Matrix {
                    floats: scales.reshaped(&[blocks, matrix[1]]),
                    codes: Some(codes.clone()),
                })
            }
            _ => None,
        }
    }

    /// Adds a matrix as a tensor of this rank.
    pub(super) fn add_matrix(&mut self, Matrix { floats, codes }: Matrix, rank: usize) -> TensorId {
        let shape = [&vec![1; rank - 2], codes.as_ref().unwrap_or(&floats).shape()].concat();
        let Some(codes) = codes else { return self.constant(floats.reshaped(&shape)) };
        let (axis, scales) = match codes.dtype() {
            DType::Int4 => (0, floats),
            _ => (1, floats.reshaped(&[floats.len()])),
        };
        let kind = LayerKind::Dequantize { axis: Some(axis), to: scales.dtype() };
        let inputs = [codes, scales].map(|tensor| self.constant(tensor));
        let weights = self.add(kind, &inputs);
        if rank == 2 {
            weights
        } else {
            self.reshape(weights, &shape.into_iter().map(Dim::from).collect::<Vec<_>>(), None)
        }
    }
}
