//! Reading attributes and operands that many operators have.

use crate::prelude::*;

/// An attribute that holds one of ONNX's element type numbers, where 0 is none.
pub fn dtype_attribute(op: &Op, name: &str) -> Result<Option<DType>> {
    let Some(code) = op.optional_attribute(name)?.filter(|&code| code != 0) else {
        return Ok(None);
    };
    match trtforge_formats::onnx::dtype_from_code(code) {
        Some(dtype) => Ok(Some(dtype)),
        None => invalid!("attribute `{name}` is {code}, which is no element type"),
    }
}

/// Computes in float32 what 16 bits would overflow or round away, or integers cannot compute.
pub fn in_float32(
    b: &Builder,
    x: &Value,
    compute: impl FnOnce(&Value) -> Result<Value>,
) -> Result<Value> {
    b.cast(&compute(&to_float32(b, x)?)?, x.dtype())
}

/// Unlike a plain cast, this does not lose the digits of a float64 unasked.
pub fn to_float32(b: &Builder, x: &Value) -> Result<Value> {
    b.carrier(x.dtype())?;
    b.cast(x, DType::Float32)
}

/// Integers that older opsets give as the attribute `name`, and newer ones as an input that may
/// be computed from shapes.
pub fn lengths(op: &Op, b: &Builder, name: &str, index: usize) -> Result<Option<Vec<Dim>>> {
    match op.optional_input(index) {
        Some(input) => b.elements(&input).map(Some),
        None => Ok(op
            .optional_attribute::<Vec<i64>>(name)?
            .map(|numbers| numbers.into_iter().map(Dim::from).collect())),
    }
}

/// The elements of a tensor that is used as a shape.
pub fn shape_input(b: &Builder, shape: &Value) -> Result<Vec<Dim>> {
    let dims = b.elements(shape)?;
    require!(
        !dims.iter().any(|dim| dim.is_at_most(-1)),
        "the shape {dims:?} has a negative length"
    );
    Ok(dims.iter().map(|dim| dim.max(0)).collect())
}

/// Takes a value into a subgraph that needs no layer for that.
pub fn as_is(value: &Value) -> Result<Value> {
    Ok(value.clone())
}

pub fn data_dependent<T>() -> Result<T> {
    decline!("its result's shape depends on its input's values, and an engine's shapes cannot")
}
