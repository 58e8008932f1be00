//! Sequences and optionals. A sequence whose length is not known while converting is a stack of
//! items of one shape. An optional is represented by its tensor, or by an empty sequence.

use super::slice::split_into;
use crate::prelude::*;

fn items(op: &Op, index: usize) -> Result<(DType, Vec<Value>)> {
    let sequence = op.input(index)?;
    match sequence.items() {
        Some(items) => Ok((sequence.dtype(), items.to_vec())),
        None if sequence.is_sequence() => decline!(unless Remedy::InputShapes,
            "the length of its sequence is not known while converting, so the sequence can only be appended to, \
             indexed and concatenated"
        ),
        None => invalid!("input {index} is {sequence}, not a sequence"),
    }
}

/// A sequence's items, stacked along a new first axis.
pub(super) fn as_stack(b: &Builder, sequence: &Value) -> Result<Value> {
    let (earlier, items) = match (sequence.stacked_items(), sequence.items()) {
        (Some((earlier, items)), _) => (Some(earlier.clone()), items),
        (_, Some(items)) => (None, items),
        _ => invalid!("{sequence} is not a sequence"),
    };
    let later = items.iter().map(|item| b.unsqueeze(item, &[0]));
    let parts = earlier.map(Ok).into_iter().chain(later).collect::<Result<Vec<_>>>()?;
    if parts.is_empty() || parts.iter().any(|part| part.shape()[1..] != parts[0].shape()[1..]) {
        decline!(
            "a sequence that a loop carries or that is indexed at run time needs items, all of one shape"
        );
    }
    b.concat(&parts, 0)
}

/// Reads the constant input `index` as a position in `0..count`, by default the last. A negative
/// position counts back from `length`, the number of items in the sequence.
fn position(op: &Op, index: usize, length: usize, count: usize) -> Result<usize> {
    let given =
        op.constant_input(index, "position")?.and_then(|tensor| tensor.to_i64().first().copied());
    let at = given.map_or(count as i64 - 1, |at| if at < 0 { at + length as i64 } else { at });
    require!((0..count as i64).contains(&at), "a sequence of {length} items has no position {at}");
    Ok(at as usize)
}

fn insert(op: &Op, _: &Builder) -> Result<Value> {
    if let (Some((earlier, items)), None) = (op.input(0)?.stacked_items(), op.optional_input(2)) {
        return Ok(Value::sequence_after(earlier.clone(), [items, &[op.input(1)?]].concat()));
    }
    let (dtype, mut items) = items(op, 0)?;
    items.insert(position(op, 2, items.len(), items.len() + 1)?, op.input(1)?);
    Ok(Value::sequence(dtype, items))
}

fn erase(op: &Op, _: &Builder) -> Result<Value> {
    let (dtype, mut items) = items(op, 0)?;
    items.remove(position(op, 1, items.len(), items.len())?);
    Ok(Value::sequence(dtype, items))
}

fn at(op: &Op, b: &Builder) -> Result<Value> {
    let [sequence, index] = op.inputs()?;
    if sequence.items().is_none() || index.constant().is_none() {
        let stack = as_stack(b, &sequence)?;
        return b.gather(&stack, &b.from_start(&b.reshape(&index, &[])?, &stack.shape()[..1])?, 0);
    }
    let (_, mut items) = items(op, 0)?;
    Ok(items.swap_remove(position(op, 1, items.len(), items.len())?))
}

fn concat(op: &Op, b: &Builder) -> Result<Value> {
    let (sequence, stacks) = (op.input(0)?, op.attribute_or("new_axis", false)?);
    if sequence.stacked_items().is_some() {
        let stack = as_stack(b, &sequence)?;
        let axis = resolve_axis(op.attribute("axis")?, stack.rank() - usize::from(!stacks))?;
        let moved = b.move_axis(&stack, 0, axis)?;
        return if stacks { Ok(moved) } else { b.merge_axes(&moved, axis..axis + 2) };
    }
    let (_, items) = items(op, 0)?;
    let axis = resolve_axis(
        op.attribute("axis")?,
        items.first().map_or(0, Value::rank) + usize::from(stacks),
    )?;
    if stacks { b.stack(&items, axis) } else { b.concat(&items, axis) }
}

fn length(op: &Op, _: &Builder) -> Result<Value> {
    Ok(Value::from_dim(match op.input(0)?.stacked_items() {
        Some((earlier, items)) => &earlier.shape()[0] + items.len(),
        None => items(op, 0)?.1.len().into(),
    }))
}

/// The most items that SplitToSequence may produce, since each item needs its own layers.
const MAX_ITEMS: i64 = 1 << 14;

fn split(op: &Op, b: &Builder) -> Result<Value> {
    let (x, given) = (op.input(0)?, op.optional_input(1));
    let (axis, squeezes) =
        (op.axis_or("axis", 0, x.rank())?, !op.attribute_or("keepdims", true)? && given.is_none());
    let length = &x.shape()[axis];
    if length.fixed().is_none()
        && given.as_ref().is_none_or(|sizes| b.value_range(sizes) == [1.0; 2])
    {
        let x = match given.filter(|sizes| sizes.rank() > 0) {
            Some(sizes) => b.reshape_axes(&x, axis..axis + 1, &[sizes.volume()])?,
            None => x,
        };
        let stack = b.move_axis(&x, axis, 0)?;
        let stack = if squeezes { stack } else { b.unsqueeze(&stack, &[axis + 1])? };
        return Ok(Value::sequence_after(stack, Vec::new()));
    }
    let sizes = match given.unwrap_or(Value::from_dim(1)) {
        sizes if sizes.rank() > 0 => b.elements(&sizes)?,
        size => {
            let size = b.element(&size)?;
            let Some(count) = length.ceil_div(&size).fixed().filter(|&count| count <= MAX_ITEMS)
            else {
                decline!(unless Remedy::InputShapes,
                    "splitting the dimension {length} must produce a constant number of pieces, at most {MAX_ITEMS}"
                )
            };
            (0..count).map(|piece| (length - &size * piece).min(&size)).collect()
        }
    };
    let pieces = split_into(b, &x, axis, &sizes)?
        .into_iter()
        .map(|piece| if squeezes { b.squeeze(&piece, &[axis]) } else { Ok(piece) });
    Ok(Value::sequence(x.dtype(), pieces.collect::<Result<_>>()?))
}

fn map(op: &Op, _: &Builder) -> Result<Vec<Value>> {
    let ((dtype, first), inputs) = (items(op, 0)?, op.inputs_from(0)?);
    require!(
        inputs.iter().all(|input| input.items().is_none_or(|items| items.len() == first.len())),
        "its sequences differ in length"
    );
    let (body, mut results) = (op.attribute("body")?, vec![Vec::new(); op.output_count()]);
    for index in 0..first.len() {
        let arguments: Vec<Value> = inputs
            .iter()
            .map(|input| input.items().map_or(input, |items| &items[index]).clone())
            .collect();
        results
            .iter_mut()
            .zip(op.convert_graph(body, &arguments, &|captured| Ok(captured.clone()))?)
            .for_each(|(items, item)| items.push(item));
    }
    Ok(results
        .into_iter()
        .map(|items| Value::sequence(items.first().map_or(dtype, Value::dtype), items))
        .collect())
}

fn empty(op: &Op, _: &Builder) -> Result<Value> {
    Ok(Value::sequence(dtype_attribute(op, "dtype")?.unwrap_or(DType::Float32), Vec::new()))
}

fn optional(op: &Op, b: &Builder) -> Result<Value> {
    op.ignore(&["type"]);
    match op.optional_input(0) {
        Some(sequence) if sequence.is_sequence() => {
            decline!("an optional sequence is not supported")
        }
        Some(tensor) => Ok(tensor),
        None => empty(op, b),
    }
}

fn has_element(op: &Op, _: &Builder) -> Result<Value> {
    let is_there = op
        .optional_input(0)
        .is_some_and(|value| value.items().is_none_or(|items| !items.is_empty()));
    Ok(Tensor::from_bools(&[], [is_there]).into())
}

pub fn table() -> Vec<Converter> {
    vec![
        row("ConcatFromSequence", 11.., concat),
        row("Optional", 15.., optional),
        row("OptionalGetElement", 15.., |op, _| op.input(0)),
        row("OptionalHasElement", 15.., has_element),
        row("SequenceAt", 11.., at),
        row("SequenceConstruct", 11.., |op, _| {
            Ok(Value::sequence(op.input(0)?.dtype(), op.inputs_from(0)?))
        }),
        row("SequenceEmpty", 11.., empty),
        row("SequenceErase", 11.., erase),
        row("SequenceInsert", 11.., insert),
        row("SequenceLength", 11.., length),
        row("SequenceMap", 17.., map),
        row("SplitToSequence", 11.., split),
    ]
}
