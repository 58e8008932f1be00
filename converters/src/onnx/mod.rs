//! ONNX's standard operators.
//!
//! A row's opsets start at the first version whose meaning the converter implements. Later
//! versions that only add types need no row, and an attribute that one adds is refused unread.

mod activation;
mod binary;
mod cast;
mod control;
mod convolution;
mod gather;
mod generate;
mod linear;
mod normalization;
mod pooling;
mod reduce;
mod resize;
mod scan;
mod shape;
mod slice;
mod unary;
mod window;

pub(crate) use reduce::REDUCTIONS;

use crate::Family;
use crate::prelude::*;

pub(crate) const FAMILIES: &[Family] = &[
    Family { path: &["Elementwise", "Unary"], table: unary::table },
    Family { path: &["Elementwise", "Unary"], table: activation::table },
    Family { path: &["Elementwise", "Binary"], table: binary::table },
    Family { path: &["Elementwise"], table: binary::other_table },
    Family { path: &["Elementwise"], table: cast::table },
    Family { path: &["Generator"], table: generate::table },
    Family { path: &["Layout"], table: shape::table },
    Family { path: &["Layout"], table: slice::table },
    Family { path: &["Indexing"], table: gather::table },
    Family { path: &["Reduction", "Reduce"], table: reduce::table },
    Family { path: &["Reduction"], table: scan::table },
    Family { path: &["Normalization"], table: normalization::table },
    Family { path: &["Linear"], table: linear::table },
    Family { path: &["Spatial", "Convolution"], table: convolution::table },
    Family { path: &["Spatial", "Pooling"], table: pooling::table },
    Family { path: &["Spatial", "Sampling"], table: resize::table },
    Family { path: &["ControlFlow"], table: control::table },
];

/// An attribute that holds one of ONNX's element type numbers.
pub(crate) fn dtype_attribute(op: &Op, name: &str) -> Result<Option<DType>> {
    let Some(code) = op.optional_attribute(name)? else { return Ok(None) };
    match trtforge_formats::onnx::dtype_from_code(code) {
        Some(dtype) => Ok(Some(dtype)),
        None => invalid!("attribute `{name}` is {code}, which is no element type"),
    }
}

/// Computes in float32 what 16 bits would overflow or round away, or integers cannot compute.
pub(crate) fn in_float32(
    b: &Builder,
    x: &Value,
    compute: impl FnOnce(&Value) -> Result<Value>,
) -> Result<Value> {
    b.cast(&compute(&to_float32(b, x)?)?, x.dtype())
}

/// Unlike a plain cast, this does not lose the digits of a float64 unasked.
pub(crate) fn to_float32(b: &Builder, x: &Value) -> Result<Value> {
    b.carrier(x.dtype())?;
    b.cast(x, DType::Float32)
}

/// Integers that older opsets give as the attribute `name`, and newer ones as an input that may
/// be computed from shapes.
pub(crate) fn lengths(op: &Op, b: &Builder, name: &str, index: usize) -> Result<Option<Vec<Dim>>> {
    match op.optional_input(index) {
        Some(input) => b.elements(&input).map(Some),
        None => Ok(op
            .optional_attribute::<Vec<i64>>(name)?
            .map(|numbers| numbers.into_iter().map(Dim::from).collect())),
    }
}

/// The elements of a tensor that is used as a shape.
pub(crate) fn shape_input(b: &Builder, shape: &Value) -> Result<Vec<Dim>> {
    let dims = b.elements(shape)?;
    require!(
        !dims.iter().any(|dim| dim.is_at_most(-1)),
        "the shape {dims:?} has a negative length"
    );
    Ok(dims.iter().map(|dim| dim.max(0)).collect())
}
