//! Convolutions and transposed convolutions.

use trtforge_layers::{PaddingMode, Window};

use super::window::{kernel_window, padding_of, unpadded, with_padding};
use crate::prelude::*;

/// Reads a convolution's attributes and applies it.
pub(crate) fn convolve(
    op: &Op,
    b: &Builder,
    x: &Value,
    kernel: &Value,
    bias: Option<&Value>,
) -> Result<Value> {
    let window = kernel_window(op, x, kernel)?;
    let window = with_padding(&window, &padding_of(&window, x)).unwrap_or(window);
    b.convolve(x, kernel, bias, window, op.attribute_or("group", 1)?)
}

/// How much to trim from the start and end of each spatial axis of an unpadded transposed
/// convolution's output. A negative amount pads with zeros.
fn trimming(op: &Op, x: &Value, window: &Window) -> Result<Vec<(Dim, Dim)>> {
    let rank = window.size.len();
    let extra = op.attribute_or("output_padding", vec![0usize; rank])?;
    let wanted = op.optional_attribute::<Vec<usize>>("output_shape")?;
    // Some exporters include the batch and channel dimensions in `output_shape`.
    let wanted = wanted.as_ref().map(|shape| &shape[shape.len().saturating_sub(rank)..]);
    require!(
        extra.len() == rank && wanted.is_none_or(|shape| shape.len() == rank),
        "`output_padding` and `output_shape` must have one entry for each spatial axis of {x}"
    );
    let amounts = |axis: usize| {
        let (length, stride) = (&x.shape()[axis + 2], window.stride[axis]);
        let target = match (wanted, window.padding.mode) {
            (Some(shape), _) => Dim::from(shape[axis]),
            (None, PaddingMode::SameUpper | PaddingMode::SameLower) => length * stride,
            (None, _) => {
                return (
                    window.padding.before[axis].into(),
                    Dim::from(window.padding.after[axis]) - extra[axis],
                );
            }
        };
        let excess = (length - 1) * stride + window.extent(axis) - target;
        let total = (&excess + extra[axis]).max(0);
        let before = if window.padding.mode == PaddingMode::SameUpper {
            total.floor_div(2)
        } else {
            total.ceil_div(2)
        };
        (before.clone(), excess - before)
    };
    Ok((0..rank).map(amounts).collect())
}

/// Inserts zeros between the kernel's elements, and updates `window` to a dilation of 1.
fn dilate_kernel(b: &Builder, mut kernel: Value, window: &mut Window) -> Result<Value> {
    for axis in 0..window.size.len() {
        let (extent, gap) = (window.extent(axis), Dim::from(window.dilation[axis] - 1));
        let last = b.move_axis(&kernel, axis + 2, kernel.rank() - 1)?;
        let padded = b.pad(&b.unsqueeze(&last, &[last.rank()])?, &[(0.into(), gap)], 0)?;
        let merged = b.merge_axes(&padded, last.rank() - 1..padded.rank())?;
        kernel = b.move_axis(
            &b.slice(&merged, last.rank() - 1, Span::new(0, &extent))?,
            last.rank() - 1,
            axis + 2,
        )?;
        (window.size[axis], window.dilation[axis]) = (extent.bounds().max as usize, 1);
    }
    Ok(kernel)
}

fn conv_transpose(op: &Op, b: &Builder) -> Result<Value> {
    let ([x, mut kernel], bias) = (op.inputs()?, op.optional_input(2));
    let (mut window, groups) = (kernel_window(op, &x, &kernel)?, op.attribute_or("group", 1)?);
    if !b.builds_deconvolution(&window) {
        kernel = dilate_kernel(b, kernel, &mut window)?;
    }
    let amounts = trimming(op, &x, &window)?;
    if let Some(window) = with_padding(&window, &amounts) {
        return b.deconvolve(&x, &kernel, bias.as_ref(), window, groups);
    }
    let whole = b.deconvolve(&x, &kernel, None, unpadded(&window), groups)?;
    let y = b.pad(
        &whole,
        &amounts.iter().map(|(before, after)| (-before, -after)).collect::<Vec<_>>(),
        0,
    )?;
    bias.map_or(Ok(y.clone()), |bias| b.add(&y, b.along(&bias, 1, y.rank())?))
}

pub fn table() -> Vec<Converter> {
    vec![
        row("Conv", 1.., |op, b| {
            convolve(op, b, &op.input(0)?, &op.input(1)?, op.optional_input(2).as_ref())
        }),
        row("ConvTranspose", 1.., conv_transpose),
    ]
}
