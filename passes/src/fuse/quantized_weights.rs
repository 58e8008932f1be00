//! Gives a decoder's matmuls of quantized weights the forms that TensorRT's builder has its best kernels for.

use trtforge_layers::SampleMode;

use super::matrix::dequantizer;
use crate::rewrite::prelude::*;

/// The same int4 matrix, stored by columns.
fn transposed(codes: &Tensor) -> Tensor {
    let (rows, columns) = (codes.shape()[0], codes.shape()[1]);
    Tensor::from_step(
        DType::Int4,
        &[columns, rows],
        "Transpose".into(),
        vec![codes.clone()],
        move |codes| {
            let bytes = codes[0].bytes();
            let code = |row: usize, column: usize| {
                bytes[(row * columns + column) / 2] >> (column % 2 * 4) & 0xf
            };
            let pairs =
                (0..columns).flat_map(|column| (0..rows / 2).map(move |pair| (2 * pair, column)));
            let packed = pairs.map(|(row, column)| code(row, column) | code(row + 1, column) << 4);
            Tensor::from_storage(DType::Int4, &[columns, rows], packed.collect())
        },
    )
}

/// ONNX Runtime stores int4 weights transposed. The builder joins matmuls of one input only if they are not.
pub(super) fn untranspose_int4() -> Rule<'static> {
    vars!(x, weights);
    let pattern =
        layer!(MatrixMultiply(MatrixOperation::None, MatrixOperation::Transpose), x, weights);
    rule("transpose int4 weights", pattern, move |m, b| {
        let has_siblings =
            m.graph.readers(&m[x]).iter().filter(|layer| layer.kind.is_product()).count() > 1;
        let layer = dequantizer(m.graph, &m[weights]).filter(|_| has_siblings);
        let Some(Layer { kind: LayerKind::Dequantize { axis: Some(1), to }, inputs, .. }) = layer
        else {
            return Ok(m.result.clone());
        };
        let [codes, scales] = [0, 1].map(|at| b.value(inputs[at].expect("the rules require it")));
        let is_even =
            |codes: &&Tensor| matches!(codes.shape(), [rows, columns] if (rows | columns) % 2 == 0);
        let Some(matrix) = codes.constant().filter(is_even).filter(|codes| {
            codes.dtype() == DType::Int4
                && scales.rank() == 2
                && m[weights].shape().ends_with(Value::from((*codes).clone()).shape())
        }) else {
            return Ok(m.result.clone());
        };
        let operands = [&transposed(matrix).into(), &b.transpose(&scales, &[1, 0])?];
        let matrix = b.emit(LayerKind::Dequantize { axis: Some(0), to }, &operands)?;
        let kind = LayerKind::MatrixMultiply(MatrixOperation::None, MatrixOperation::None);
        b.emit(kind, &[&m[x], &b.with_rank(&matrix, m[x].rank())?])
    })
}

/// For a single row, the builder expands int8 weights in a kernel of their own. For two, it does not.
pub(super) fn second_row_for_int8() -> Rule<'static> {
    vars!(x, weights);
    let pattern = layer!(MatrixMultiply(MatrixOperation::None, _), x, weights);
    rule("multiply int8 weights by two rows", pattern, move |m, b| {
        let has_int8_weights = dequantizer(m.graph, &m[weights]).is_some_and(|layer| {
            m.graph.input(&layer, 0).constant().is_some_and(|codes| codes.dtype() == DType::Int8)
        });
        let (axis, rows) = (m[x].rank() - 2, &m[x].shape()[m[x].rank() - 2]);
        if !has_int8_weights || dequantizer(m.graph, &m[x]).is_some() || rows.is_at_least(2) {
            return Ok(m.result.clone());
        }
        let mut spans = Span::whole(&m[x]);
        spans[axis] = Span::new(0, rows.max(2)).by((rows - 1).min(1));
        let doubled = b.sample(&m[x], &spans, SampleMode::StrictBounds, None)?;
        b.slice(&b.emit(m.layer.kind.clone(), &[&doubled, &m[weights]])?, axis, Span::new(0, rows))
    })
}
