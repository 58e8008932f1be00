//! Operators that write elements by index.

use std::collections::HashSet;

use trtforge_layers::ElementWiseOperation::{self, Max, Min, Prod, Sum};
use trtforge_layers::ScatterMode;

use super::gather::indexed_dims;
use super::window::read_window;
use crate::prelude::*;

#[derive(Clone, Copy)]
enum Reduction {
    With(ElementWiseOperation),
    Mean,
}

fn reduction(op: &Op) -> Result<Option<Reduction>> {
    let with = |operation| Some(Reduction::With(operation));
    op.choice(
        "reduction",
        &[
            ("none", None),
            ("add", with(Sum)),
            ("mul", with(Prod)),
            ("max", with(Max)),
            ("min", with(Min)),
            ("mean", Some(Reduction::Mean)),
        ],
    )
}

/// Like [`accumulate`], but also supports the mean.
fn reduce_into(
    b: &Builder,
    data: &Value,
    targets: &Value,
    updates: &Value,
    reduction: Reduction,
) -> Result<Value> {
    if let Reduction::With(operation) = reduction {
        return accumulate(b, data, targets, updates, operation);
    }
    let wide = if data.dtype().is_float() { DType::Float32 } else { DType::Int64 };
    let sum = |data: &Value, updates: &Value| accumulate(b, data, targets, updates, Sum);
    let ones = |x: &Value| b.full(&[x.shape()[0].clone(), 1.into()], wide, 1);
    let (totals, counts) =
        (sum(&b.cast(data, wide)?, &b.cast(updates, wide)?)?, sum(&ones(data)?, &ones(updates)?)?);
    // An integer mean rounds down.
    let totals =
        if wide.is_float() { totals } else { b.sub(&totals, b.modulo(&totals, &counts)?)? };
    b.cast(&b.div(totals, counts)?, data.dtype())
}

/// Combines each row of `updates` into the row of the matrix `data` that `targets` names.
///
/// TensorRT's scatter only overwrites, and is undefined for a repeated index. Unless the targets
/// follow from shapes, the updates are sorted by target, each run with the same target is accumulated, and only the last row of each
/// run is written to `data`.
fn accumulate(
    b: &Builder,
    data: &Value,
    targets: &Value,
    updates: &Value,
    operation: ElementWiseOperation,
) -> Result<Value> {
    let ([rows, _], [count]) = (data.dims()?, targets.dims()?);
    if count == 0 {
        return Ok(data.clone());
    }
    let strided = b.strided_indices(targets);
    if let Some(strided) = strided.as_ref().filter(|_| operation == Sum && data.dtype().is_float())
        && let Some(sum) = b.add_windows(data, strided, updates)?
    {
        return Ok(sum);
    }
    let has_no_repeats =
        |known: &Tensor| known.to_i64().iter().collect::<HashSet<_>>().len() == known.len();
    if strided.is_some_and(|strided| strided.is_distinct())
        || targets.constant().is_some_and(has_no_repeats)
    {
        let results = b.binary(operation, b.gather(data, targets, 0)?.into(), updates.into())?;
        return b.layer(
            LayerKind::Scatter { mode: ScatterMode::Nd, axis: 0 },
            &[data, &b.unsqueeze(targets, &[1])?, &results],
        );
    }
    let order = b.radix_order(targets, rows.bounds().max.max(1).ilog2() as usize + 1)?;
    let targets = b.unsqueeze(&b.gather(targets, &order, 0)?, &[1])?;
    let combined =
        b.prefix_scan(&b.gather(updates, &order, 0)?, 0, 0.0, |current, earlier, distance| {
            let is_same_run = b.equal(b.shift(&targets, 0, distance, -1)?, &targets)?;
            b.select(&is_same_run, b.binary(operation, current.into(), earlier.into())?, current)
        })?;
    let results =
        b.binary(operation, b.gather(data, &b.flatten(&targets)?, 0)?.into(), combined.into())?;
    // Every row but the last of its run is written to a spare row of its own, and sliced off.
    let spare = b.add(b.positions(targets.shape(), 0, DType::Int64)?, &rows)?;
    let places = b.select(&b.equal(b.shift(&targets, 0, -1, -1)?, &targets)?, spare, &targets)?;
    let roomy = b.pad_axis(data, 0, (0.into(), count), 0)?;
    b.slice(
        &b.layer(
            LayerKind::Scatter { mode: ScatterMode::Nd, axis: 0 },
            &[&roomy, &places, &results],
        )?,
        0,
        Span::new(0, rows),
    )
}

fn strides(shape: &[Dim]) -> Vec<Dim> {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product()).collect()
}

fn scatter_elements(op: &Op, b: &Builder) -> Result<Value> {
    let [data, indices, updates] = op.inputs()?;
    let axis = op.axis_or("axis", 0, data.rank())?;
    let indices = b.from_start(&indices, &data.shape()[axis..=axis])?;
    let Some(reduction) = reduction(op)? else {
        return b.scatter_elements(&data, &indices, &updates, axis);
    };
    require!(
        indices.rank() == data.rank(),
        "the indices {indices} must have the same rank as {data}"
    );
    let mut targets = Value::from_dim(0);
    for (other, stride) in strides(data.shape()).into_iter().enumerate() {
        let coordinate = if other == axis {
            b.cast(&indices, DType::Int64)?
        } else {
            b.positions(indices.shape(), other, DType::Int64)?
        };
        targets = b.add(targets, b.mul(coordinate, stride)?)?;
    }
    let column = |x: &Value| b.reshape(x, &[x.volume(), 1.into()]);
    b.reshape(
        &reduce_into(b, &column(&data)?, &b.flatten(&targets)?, &column(&updates)?, reduction)?,
        data.shape(),
    )
}

fn scatter_nd(op: &Op, b: &Builder) -> Result<Value> {
    let ([data, indices, updates], reduction) = (op.inputs()?, reduction(op)?);
    if let Some(selected) =
        reduction.is_none().then(|| b.put_back(&data, &indices, &updates)).flatten()
    {
        return selected;
    }
    let lengths = indexed_dims(&data, &indices, 0)?;
    let indices = b.from_start(&indices, lengths)?;
    let Some(reduction) = reduction.filter(|_| indices.volume() != 0) else {
        let kind = LayerKind::Scatter { mode: ScatterMode::Nd, axis: 0 };
        return if indices.volume() == 0 {
            Ok(data)
        } else {
            b.layer(kind, &[&data, &indices, &updates])
        };
    };
    let offsets = b.mul(b.cast(&indices, DType::Int64)?, Value::from_dims(&strides(lengths)))?;
    let targets = b.flatten(&b.sum(&offsets, &[indices.rank() - 1])?)?;
    let width: Dim = data.shape()[lengths.len()..].iter().product();
    let (matrix, updates) = (
        b.reshape(&data, &[lengths.iter().product(), width.clone()])?,
        b.reshape(&updates, &[targets.volume(), width])?,
    );
    b.reshape(&reduce_into(b, &matrix, &targets, &updates, reduction)?, data.shape())
}

/// Overlapping windows can repeat an index, but always with the same value, so a plain scatter is
/// safe.
fn max_unpool(op: &Op, b: &Builder) -> Result<Value> {
    let [x, indices] = op.inputs()?;
    let window = read_window(op, &x, op.attribute("kernel_shape")?)?;
    let spread = |axis: usize| {
        (&x.shape()[axis + 2] - 1) * window.stride[axis] + window.size[axis]
            - window.padding.before[axis]
            - window.padding.after[axis]
    };
    let shape = match op.optional_input(2) {
        Some(shape) => shape_input(b, &shape)?,
        None => x.shape()[..2].iter().cloned().chain((0..window.size.len()).map(spread)).collect(),
    };
    let zeros = b.full(&[shape.iter().product()], x.dtype(), 0)?;
    b.reshape(&b.scatter_elements(&zeros, &b.flatten(&indices)?, &b.flatten(&x)?, 0)?, &shape)
}

fn one_hot(op: &Op, b: &Builder) -> Result<Value> {
    let [indices, depth, values] = op.inputs()?;
    let (axis, depth) =
        (op.axis_or("axis", -1, indices.rank() + 1)?, b.element(&b.cast(&depth, DType::Int64)?)?);
    let indices = b.cast(&indices, DType::Int64)?;
    let classes = b.unsqueeze(
        &b.select(&b.less(&indices, 0)?, b.add(&indices, &depth)?, &indices)?,
        &[axis],
    )?;
    // Unlike TensorRT's one-hot layer, a comparison supports a dynamic depth and is defined for
    // indices out of range.
    let is_on =
        b.equal(b.along(&b.iota(depth.max(0), DType::Int64)?, axis, classes.rank())?, classes)?;
    b.select(&is_on, b.index(&values, 0, 1)?, b.index(&values, 0, 0)?)
}

pub fn table() -> Vec<Converter> {
    vec![
        row("MaxUnpool", 9.., max_unpool),
        row("OneHot", 9.., one_hot),
        row("Scatter", 9..=10, scatter_elements),
        row("ScatterElements", 11.., scatter_elements),
        row("ScatterND", 11.., scatter_nd),
    ]
}
