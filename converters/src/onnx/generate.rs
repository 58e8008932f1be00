//! Operators that make a tensor from a few numbers.

use crate::prelude::*;

fn constant(op: &Op, _: &Builder) -> Result<Value> {
    if op.optional_attribute::<&str>("value_string")?.is_some()
        || op.optional_attribute::<&[String]>("value_strings")?.is_some()
    {
        decline!("TensorRT has no string tensors");
    }
    let forms = [
        op.optional_attribute("value")?,
        op.optional_attribute("sparse_value")?,
        op.optional_attribute::<f32>("value_float")?.map(Tensor::scalar),
        op.optional_attribute::<Vec<f32>>("value_floats")?.map(Tensor::vector),
        op.optional_attribute::<i64>("value_int")?.map(Tensor::scalar),
        op.optional_attribute::<Vec<i64>>("value_ints")?.map(Tensor::vector),
    ];
    match forms.into_iter().flatten().collect::<Vec<_>>().as_slice() {
        [tensor] => Ok(tensor.clone().into()),
        _ => invalid!("it needs exactly one value attribute"),
    }
}

fn constant_of_shape(op: &Op, b: &Builder) -> Result<Value> {
    let element = Value::from(op.attribute_or("value", Tensor::scalar(0f32))?);
    b.full(&shape_input(b, &op.input(0)?)?, element.dtype(), element)
}

fn range(op: &Op, b: &Builder) -> Result<Value> {
    if dtype_attribute(op, "stash_type")?.is_some_and(|stash| stash != DType::Float32) {
        decline!("attribute `stash_type` must be float32");
    }
    let dtype = op.input(0)?.dtype();
    let scalar = |index: usize| match b.reshape(&op.input(index)?, &[])? {
        number if dtype.is_float() => to_float32(b, &number),
        number => Ok(number),
    };
    let (start, limit, delta) = (scalar(0)?, scalar(1)?, scalar(2)?);
    require!(!delta.is_all(0.0), "the step is zero");
    let count = match dtype.is_float() {
        true => {
            b.element(&b.cast(&b.ceil(&b.div(b.sub(&limit, &start)?, &delta)?)?, DType::Int64)?)?
        }
        false => (b.element(&limit)? - b.element(&start)?).ceil_div(b.element(&delta)?),
    };
    let shape = Value::from_dims(&[count.max(0)]);
    b.cast(
        &b.layer(
            LayerKind::Fill(b.carrier(start.dtype())?),
            &[&shape, &start, &b.flatten(&delta)?],
        )?,
        dtype,
    )
}

fn eye_like(op: &Op, b: &Builder) -> Result<Value> {
    let x = op.input(0)?;
    let is_on_diagonal =
        b.equal(super::rearrange::diagonal_offsets(b, x.shape())?, op.attribute_or("k", 0i64)?)?;
    b.cast(&is_on_diagonal, dtype_attribute(op, "dtype")?.unwrap_or(x.dtype()))
}

pub fn table() -> Vec<Converter> {
    vec![
        row("Constant", 1.., constant),
        row("ConstantOfShape", 9.., constant_of_shape),
        row("EyeLike", 9.., eye_like),
        row("Range", 11.., range),
    ]
}
