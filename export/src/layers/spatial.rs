//! Layers over images and volumes.

use trtforge_graph::{Attribute, ValueId};
use trtforge_layers::ResizeCoordinateTransformation::{AlignCorners, Asymmetric, HalfPixel};
use trtforge_layers::{
    Convolution, InterpolationMode, Layer, PaddingMode, Pooling, PoolingType, Resize,
    ResizeRoundMode, ResizeSelector, ResizeTarget, SampleMode, Window,
};
use trtforge_tensor::{Dim, Tensor};

use crate::writer::{Writer, optional};

/// `padding_of` gives the padding before and after a spatial axis.
fn window_attributes(
    window: &Window,
    padding_of: impl Fn(usize) -> (Dim, Dim),
) -> Vec<(&'static str, Attribute)> {
    let (before, after): (Vec<_>, Vec<_>) = (0..window.size.len()).map(padding_of).unzip();
    let padding = match Dim::all_fixed(&[before, after].concat()) {
        Some(pads) => ("pads", Attribute::Ints(pads)),
        None if window.padding.mode == PaddingMode::SameLower => ("auto_pad", "SAME_LOWER".into()),
        None => ("auto_pad", "SAME_UPPER".into()),
    };
    vec![("kernel_shape", window.size[..].into()), ("strides", window.stride[..].into()), padding]
}

fn mode_of(interpolation: InterpolationMode) -> (&'static str, Attribute) {
    ("mode", Attribute::String(format!("{interpolation:?}").to_lowercase()))
}

impl Writer<'_> {
    pub(super) fn convolution(
        &mut self,
        layer: &Layer,
        convolution: &Convolution,
        is_transposed: bool,
    ) -> ValueId {
        let (Convolution { window, output_channels: maps, groups, .. }, from) =
            (convolution, &self.input_type(layer, 0).shape);
        let weights = convolution.kernel.as_ref().map_or_else(
            || {
                self.input_type(layer, 1)
                    .fixed_shape()
                    .expect("a kernel has a fixed shape")
                    .iter()
                    .product()
            },
            Tensor::len,
        );
        let channels = weights / window.size.iter().product::<usize>() / maps;
        let leading =
            if is_transposed { [channels * groups, maps / groups] } else { [*maps, channels] };
        let mut inputs = vec![self.input(layer, 0)];
        for (index, parameter, shape) in [
            (1, &convolution.kernel, [&leading, &window.size[..]].concat()),
            (2, &convolution.bias, vec![*maps]),
        ] {
            let weights = parameter.as_ref().map(|weights| self.constant(weights.reshaped(&shape)));
            inputs.extend(
                weights.or_else(|| {
                    optional(layer, index).map(|_| self.input_as(layer, index, &shape))
                }),
            );
        }
        let padding_of = |axis| {
            if is_transposed {
                window.trimming_of(axis)
            } else {
                window.padding_of(axis, &from[2 + axis])
            }
        };
        let mut attributes = window_attributes(window, padding_of);
        attributes.extend([("dilations", window.dilation[..].into()), ("group", (*groups).into())]);
        self.node_with(if is_transposed { "ConvTranspose" } else { "Conv" }, &inputs, attributes)
    }

    pub(super) fn pooling(
        &mut self,
        layer: &Layer,
        Pooling { function, window, average_excludes_padding }: &Pooling,
    ) -> ValueId {
        let (x, from) = (self.input(layer, 0), &self.input_type(layer, 0).shape);
        let mut attributes =
            window_attributes(window, |axis| window.padding_of(axis, &from[2 + axis]));
        attributes
            .push(("ceil_mode", (window.padding.mode == PaddingMode::ExplicitRoundUp).into()));
        attributes.extend(
            (*function == PoolingType::Average)
                .then(|| ("count_include_pad", (!average_excludes_padding).into())),
        );
        self.node_with(&format!("{function:?}Pool"), &[x], attributes)
    }

    pub(super) fn resize(&mut self, layer: &Layer, resize: &Resize) -> ValueId {
        let coordinates = match (resize.coordinates, resize.single_pixel) {
            (AlignCorners, _) => "align_corners",
            (Asymmetric, _) => "asymmetric",
            (HalfPixel, ResizeSelector::Formula) => "half_pixel",
            (HalfPixel, ResizeSelector::Upper) => "pytorch_half_pixel",
        };
        let rounding = match resize.rounding {
            ResizeRoundMode::HalfUp => "round_prefer_ceil",
            ResizeRoundMode::HalfDown => "round_prefer_floor",
            ResizeRoundMode::Floor => "floor",
            ResizeRoundMode::Ceil => "ceil",
        };
        let attributes = vec![
            mode_of(resize.interpolation),
            ("coordinate_transformation_mode", coordinates.into()),
            ("nearest_mode", rounding.into()),
        ];
        // ONNX maps coordinates by the scale and TensorRT by the dimensions, which sizes agree with.
        let target = match (Dim::all_fixed(&self.result_type(layer).shape), &resize.target) {
            (Some(sizes), _) => vec![None, Some(self.integers(sizes))],
            (None, ResizeTarget::Scales(scales)) => vec![Some(
                self.constant(Tensor::vector(scales.iter().map(|scale| scale.0).collect())),
            )],
            (None, _) => vec![None, Some(self.input_as_int64(layer, 1))],
        };
        let inputs = [vec![Some(self.input(layer, 0)), None], target].concat();
        self.node_with_outputs("Resize", &inputs, attributes, 1)[0]
    }

    pub(super) fn grid_sample(
        &mut self,
        layer: &Layer,
        interpolation: InterpolationMode,
        align_corners: bool,
        outside: SampleMode,
    ) -> ValueId {
        let padding = match outside {
            SampleMode::Clamp => "border",
            SampleMode::Reflect => "reflection",
            _ => "zeros",
        };
        let mut attributes =
            vec![("align_corners", align_corners.into()), ("padding_mode", padding.into())];
        // Linear is the default. Older parsers do not know opset 20's name for it, and take the nearest.
        attributes
            .extend((interpolation != InterpolationMode::Linear).then(|| mode_of(interpolation)));
        let inputs = self.inputs(layer);
        self.node_with("GridSample", &inputs, attributes)
    }
}
