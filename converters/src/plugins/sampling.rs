//! The plugins that sample or write feature maps at computed places.

use trtforge_registry::Call;

use super::{OPENMMLAB, TENSORRT, plugin};
use crate::common::standard::Standard;
use crate::onnx::regions::{Pooling, RoiAlign};
use crate::prelude::*;

/// Each query sums a few weighted samples of each level's feature map. The result is
/// `[batch, queries, heads, width]`.
fn deformable_attention(op: &Op, s: &Standard) -> Result<Value> {
    op.ignore(&["im2col_step"]);
    let (b, [values, sizes, starts, places, weights]) = (s.b, op.inputs()?);
    let ([batch, _, heads, width], [_, queries, _, levels, points, _]) =
        (values.dims()?, places.dims()?);
    let (sizes, starts, maps) =
        (shape_input(b, &sizes)?, shape_input(b, &starts)?, &batch * &heads);
    require!(
        !starts.is_empty()
            && sizes.len() == 2 * starts.len()
            && !levels.differs_from(starts.len())
            && weights.rank() == 5,
        "the levels' shapes, their starts, the locations {places} and the weights {weights} do not fit together"
    );
    let level = |level: usize| {
        let (rows, columns) = (&sizes[2 * level], &sizes[2 * level + 1]);
        let pixels = b.transpose(
            &b.slice(&values, 1, Span::new(&starts[level], rows * columns))?,
            &[0, 2, 3, 1],
        )?;
        let image =
            b.reshape(&pixels, &[maps.clone(), width.clone(), rows.clone(), columns.clone()])?;
        let by_head = |x: &Value, shape: &[Dim]| {
            b.reshape(&b.move_axis(&b.index(x, 3, level)?, 2, 1)?, shape)
        };
        let grid = by_head(&places, &[maps.clone(), queries.clone(), points.clone(), 2.into()])?;
        let samples = s.call("GridSample", [&image, &b.sub(b.mul(grid, 2)?, 1)?])?;
        let weighted = b.mul(
            samples,
            by_head(&weights, &[maps.clone(), 1.into(), queries.clone(), points.clone()])?,
        )?;
        b.reduce(ReduceOperation::Sum, &weighted, &[3], false)
    };
    let total =
        (1..starts.len()).try_fold(level(0)?, |total, index| b.add(total, level(index)?))?;
    b.move_axis(&b.reshape(&total, &[batch, heads, width, queries])?, 3, 1)
}

/// Which axis comes first in the stride, the padding and the dilation.
#[derive(Clone, Copy, PartialEq)]
enum First {
    /// As in PyTorch, which OpenMMLab's nodes are exported from.
    Height,
    /// As NVIDIA's plugin reads them.
    Width,
}

/// The inputs are the data, the offsets, the mask if `is_modulated`, the kernel and the bias.
fn deformable_convolution(
    is_modulated: bool,
    first: First,
) -> impl Fn(&Op, &Standard) -> Result<Value> {
    move |op, s| {
        op.ignore(&["im2col_step", "bias"]);
        let pair = |name: &str, default: usize| match op.attribute_or(name, vec![default])?[..] {
            [both] => Ok(vec![both; 2]),
            [columns, rows] if first == First::Width => Ok(vec![rows, columns]),
            [rows, columns] => Ok(vec![rows, columns]),
            // mmdeploy repeats each amount of padding.
            [rows, after, columns, beside]
                if first == First::Height && (rows, columns) == (after, beside) =>
            {
                Ok(vec![rows, columns])
            }
            _ => invalid!(
                "attribute `{name}` does not give one number for the rows and one for the columns"
            ),
        };
        let count =
            |name: &str, synonym: &str| op.attribute_or(name, op.attribute_or(synonym, 1i64)?);
        let kernel = 2 + usize::from(is_modulated);
        let mut call = Call::new("DeformConv", &[op.input(0)?, op.input(kernel)?, op.input(1)?])
            .with("strides", &pair("stride", 1)?[..])
            .with("dilations", &pair("dilation", 1)?[..])
            .with("pads", &pair("padding", 0)?.repeat(2)[..])
            .with("group", count("groups", "group")?)
            .with("offset_group", count("deform_groups", "deformable_group")?);
        call.inputs.extend([
            op.optional_input(kernel + 1),
            is_modulated.then(|| op.input(2)).transpose()?,
        ]);
        s.one(call)
    }
}

fn grid_sampler(op: &Op, s: &Standard) -> Result<Value> {
    let mode =
        |name: &str, modes: [&'static str; 3]| match modes.get(op.attribute_or(name, 0usize)?) {
            Some(&mode) => Ok(mode),
            None => invalid!("attribute `{name}` is not 0, 1 or 2"),
        };
    s.one(
        Call::new("GridSample", &op.inputs::<2>()?)
            .with("mode", mode("interpolation_mode", ["linear", "nearest", "cubic"])?)
            .with("padding_mode", mode("padding_mode", ["zeros", "border", "reflection"])?)
            .with("align_corners", op.attribute_or("align_corners", false)?),
    )
}

/// Each region is a row of an image's index and four coordinates.
fn roi_align(op: &Op, s: &Standard) -> Result<Value> {
    let [x, regions] = op.inputs()?;
    require!(!regions.dims::<2>()?[1].differs_from(5), "the regions {regions} must have 5 columns");
    let layer = RoiAlign {
        is_half_pixel: op.attribute_or("aligned", true)?,
        pooling: op
            .choice("mode", &[("avg", Pooling::Average), ("max", Pooling::LargestSample)])?,
        first_corner: 1,
    };
    layer.apply(op, s.b, &x, &s.b.index(&regions, 1, 0)?)
}

/// ONNX's operator, with numbers for its modes.
fn tensorrt_roi_align(op: &Op, s: &Standard) -> Result<Value> {
    let origin = if op.attribute_or("coordinate_transformation_mode", true)? {
        "half_pixel"
    } else {
        "output_half_pixel"
    };
    let [x, regions, images] = op.inputs()?;
    let call = Call::new("RoiAlign", [&x, &regions, &s.cast(&images, DType::Int64)?])
        .with("coordinate_transformation_mode", origin)
        .with("mode", if op.attribute_or("mode", true)? { "avg" } else { "max" })
        .with("output_height", op.attribute_or("output_height", 1usize)?)
        .with("output_width", op.attribute_or("output_width", 1usize)?)
        .with("sampling_ratio", op.attribute_or("sampling_ratio", 0usize)?)
        .with("spatial_scale", op.attribute_or("spatial_scale", 1f32)?);
    s.one(call)
}

/// Writes the first pillars of each frame into an image. The last two of a pillar's coordinates are its row and column.
fn pillar_scatter(op: &Op, s: &Standard) -> Result<Value> {
    let ([pillars, places, counts], size) =
        (op.inputs()?, op.attribute::<Vec<usize>>("dense_shape")?);
    let ([frames, most, channels], &[height, width]) = (pillars.dims()?, &size[..]) else {
        invalid!("attribute `dense_shape` must have two elements")
    };
    let (places, pixels) = (s.cast(&places, DType::Int64)?, Dim::from(height) * width);
    let (numbers, own) = (
        s.iota(&most, DType::Int64)?,
        s.add(s.mul(s.index(&places, 2, 2)?, width)?, s.index(&places, 2, 3)?)?,
    );
    // Each unused pillar gets a spare pixel.
    let is_used = s.less(&numbers, s.along(&s.cast(&counts, DType::Int64)?, 0, 2)?)?;
    let targets = s.select(&is_used, own, s.add(numbers, &pixels)?)?;
    let canvas = s.full(&[frames, channels, &pixels + most], pillars.dtype(), 0.0)?;
    let updates = s.transpose(&pillars, &[0, 2, 1])?;
    let targets = s.expand(&s.unsqueeze(&targets, 1)?, updates.shape())?;
    let filled =
        s.one(Call::new("ScatterElements", [&canvas, &targets, &updates]).with("axis", 2usize))?;
    s.reshape_axes(&s.slice(&filled, 2, 0, pixels)?, 2..3, &[height.into(), width.into()])
}

pub fn table() -> Vec<Converter> {
    vec![
        plugin(TENSORRT, "PillarScatterPlugin", pillar_scatter),
        plugin(TENSORRT, "ROIAlign_TRT", tensorrt_roi_align),
        plugin(OPENMMLAB, "grid_sampler", grid_sampler),
        plugin(OPENMMLAB, "MMCVDeformConv2d", deformable_convolution(false, First::Height)),
        plugin(OPENMMLAB, "MMCVModulatedDeformConv2d", deformable_convolution(true, First::Height)),
        plugin(OPENMMLAB, "MMCVMultiScaleDeformableAttention", |op, s| {
            s.b.merge_axes(&deformable_attention(op, s)?, 2..4)
        }),
        plugin(OPENMMLAB, "MMCVRoiAlign", roi_align),
        plugin(TENSORRT, "ModulatedDeformConv2d", deformable_convolution(true, First::Width)),
        plugin(TENSORRT, "MultiscaleDeformableAttnPlugin_TRT", deformable_attention),
    ]
}
