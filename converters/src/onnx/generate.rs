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

/// The element count of a float Range: `ceil((limit - start) / delta)`, treating the float32
/// operands as exact. ONNX Runtime computes it in float64, which gives 4 for `Range(0, 0.3, 0.1)`
/// where float32 gives 3.
fn float_steps(b: &Builder, [start, limit, delta]: [&Value; 3]) -> Result<Value> {
    if let [Some(start), Some(limit), Some(delta)] = [start, limit, delta].map(Value::as_number) {
        return Ok(Value::number(DType::Int64, ((limit - start) / delta).ceil()));
    }
    let span = b.sub(limit, start)?;
    let quotient = b.div(&span, delta)?;
    if start.is_all(0.0) && delta.as_number().is_some_and(|step| step.abs().log2().fract() == 0.0) {
        return b.cast(&b.ceil(&quotient)?, DType::Int64);
    }
    // The count is `nearest` or `nearest + 1`, depending on the exact sign of
    // `limit - start - nearest * delta`. Knuth's two-sum recovers the subtraction's rounding error,
    // and splitting each factor into 12-bit halves makes the multiplications exact.
    let nearest = b.floor(&b.add(quotient, 0.5)?)?;
    let rounded_start = b.sub(limit, &span)?;
    let rounded_off =
        b.add(b.sub(limit, b.add(&span, &rounded_start)?)?, b.sub(&rounded_start, start)?)?;
    let halves = |x: &Value| -> Result<_> {
        let spread = b.mul(x, 4097)?;
        let high = b.sub(&spread, b.sub(&spread, x)?)?;
        Ok([high.clone(), b.sub(x, high)?])
    };
    let mut rest = span;
    for steps in halves(&nearest)? {
        for step in halves(delta)? {
            rest = b.sub(rest, b.mul(&steps, step)?)?;
        }
    }
    let falls_short = b.greater(b.div(b.add(rest, rounded_off)?, delta)?, 0)?;
    b.add(b.cast(&nearest, DType::Int64)?, b.cast(&falls_short, DType::Int64)?)
}

fn range(op: &Op, b: &Builder) -> Result<Value> {
    if dtype_attribute(op, "stash_type")?.is_some_and(|stash| stash != DType::Float32) {
        decline!("attribute `stash_type` must be float32");
    }
    let (operands, dtype) = (op.inputs::<3>()?, op.input(0)?.dtype());
    // Whole numbers in float64 are exact, and so is their range in integers.
    let integers = operands.iter().map(|x| b.whole_numbers(x)).collect::<Option<Vec<_>>>();
    let operands = integers.as_deref().unwrap_or(&operands);
    let scalar = |index: usize| match b.reshape(&operands[index], &[])? {
        number if number.dtype().is_float() => to_float32(b, &number),
        number => Ok(number),
    };
    let (start, limit, delta) = (scalar(0)?, scalar(1)?, scalar(2)?);
    require!(!delta.is_all(0.0), "the step is zero");
    let count = match start.dtype().is_float() {
        true => b.element(&float_steps(b, [&start, &limit, &delta])?)?,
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
