//! From a layer to the shim's parameters.

use trtforge_layers::{LayerKind, Reshape, ResizeTarget, Window};
use trtforge_tensor::Tensor;
use trtforge_trt_sys::{TrtDims, TrtLayerParams, TrtWeights};

use crate::codes::{LayerType, NO_DIMS, dims, dtype_code};

/// Parameters with nothing set.
pub fn blank() -> TrtLayerParams {
    let (start, size, before, after) = (NO_DIMS, NO_DIMS, NO_DIMS, NO_DIMS);
    TrtLayerParams {
        start,
        size,
        stride: NO_DIMS,
        dilation: NO_DIMS,
        before,
        after,
        ..TrtLayerParams::default()
    }
}

/// Borrows the tensor's bytes, aligned or not. A placeholder has a count, and no bytes.
pub(crate) fn weights(tensor: Option<&Tensor>) -> TrtWeights {
    tensor.map_or_else(TrtWeights::default, |tensor| TrtWeights {
        data_type: dtype_code(tensor.dtype()),
        values: if tensor.is_empty() || tensor.is_placeholder() {
            std::ptr::null()
        } else {
            tensor.bytes().as_ptr().cast()
        },
        count: tensor.len() as i64,
    })
}

fn optional<T: Copy + TryInto<i64>>(vector: &Option<Vec<T>>) -> TrtDims {
    vector.as_deref().map_or(NO_DIMS, dims)
}

fn mask(axes: &[usize]) -> u32 {
    axes.iter().fold(0, |mask, &axis| mask | 1u32.checked_shl(axis as u32).unwrap_or(0))
}

fn set_window(p: &mut TrtLayerParams, window: &Window) {
    (p.size, p.stride, p.dilation) =
        (dims(&window.size), dims(&window.stride), dims(&window.dilation));
    (p.mode, p.before, p.after) =
        (window.padding.mode as i32, dims(&window.padding.before), dims(&window.padding.after));
}

/// The result points into the layer's weights.
pub fn encode(kind: &LayerKind) -> TrtLayerParams {
    use LayerKind::*;
    let mut p = blank();
    let name = if matches!(kind, Random(_)) { "Fill" } else { kind.name() };
    p.kind = name.parse::<LayerType>().expect("each kind is a layer type") as i32;
    p.region = kind.region().map_or(0, |region| region.0);
    match kind {
        Activation { function, alpha, beta } => {
            (p.operation, p.alpha, p.beta) = (*function as i32, alpha.0, beta.0)
        }
        Attention { causal, zeroes_nan } => {
            assert!(!zeroes_nan, "the stages leave no such attention");
            p.operation = *causal as i32
        }
        Cast(dtype) | Fill(dtype) => p.data_type = dtype_code(*dtype),
        Random(distribution) => {
            (p.operation, p.data_type) =
                (*distribution as i32 + 1, dtype_code(trtforge_tensor::DType::Float32))
        }
        Concatenation { axis } | OneHot { axis } => p.axis = *axis as i32,
        Constant(tensor) => (p.size, p.weights) = (dims(tensor.shape()), weights(Some(tensor))),
        Convolution(layer) | Deconvolution(layer) => {
            set_window(&mut p, &layer.window);
            (p.count, p.groups) = (layer.output_channels as i64, layer.groups as i64);
            (p.weights, p.bias) = (weights(layer.kernel.as_ref()), weights(layer.bias.as_ref()));
        }
        Cumulative { exclusive, reverse } => (p.exclusive, p.reverse) = (*exclusive, *reverse),
        Dequantize { axis, to } | Quantize { axis, to } => {
            (p.axis, p.data_type) = (axis.map_or(-1, |axis| axis as i32), dtype_code(*to));
        }
        DynamicQuantize { axis } => {
            (p.axis, p.count) = (*axis as i32, trtforge_layers::NVFP4_BLOCK as i64)
        }
        ElementWise(operation) => p.operation = *operation as i32,
        Gather { mode, axis, batch_dims } => {
            (p.operation, p.axis, p.count) = (*mode as i32, *axis as i32, *batch_dims as i64)
        }
        GridSample { interpolation, align_corners, outside } => {
            (p.operation, p.align_corners, p.mode) =
                (*interpolation as i32, *align_corners, *outside as i32);
        }
        Lrn { window, alpha, beta, k } => {
            (p.count, p.alpha, p.beta, p.gamma) = (*window as i64, alpha.0, beta.0, k.0)
        }
        MatrixMultiply(left, right) => (p.operation, p.mode) = (*left as i32, *right as i32),
        Normalization { axes, epsilon, groups } => {
            (p.axes, p.alpha, p.groups) = (mask(axes), epsilon.0, *groups as i64)
        }
        Pooling(layer) => {
            set_window(&mut p, &layer.window);
            (p.operation, p.exclusive) = (layer.function as i32, layer.average_excludes_padding);
        }
        Reduce { operation, axes, keep_dims } => {
            (p.operation, p.axes, p.keep_dims) = (*operation as i32, mask(axes), *keep_dims)
        }
        Resize(layer) => {
            match &layer.target {
                ResizeTarget::Shape(shape) => p.size = dims(shape),
                ResizeTarget::Scales(scales) => {
                    p.scale_count = p
                        .scales
                        .iter_mut()
                        .zip(scales)
                        .map(|(slot, scale)| *slot = scale.0)
                        .count() as i32;
                }
                ResizeTarget::Input => {}
            }
            (p.operation, p.mode) = (layer.interpolation as i32, layer.coordinates as i32);
            (p.selector, p.rounding) = (layer.single_pixel as i32, layer.rounding as i32);
            (p.alpha, p.exclusive) = (layer.cubic_coefficient.0, layer.exclude_outside);
        }
        ReverseSequence { batch_axis, sequence_axis } => {
            (p.batch_axis, p.axis) = (*batch_axis as i32, *sequence_axis as i32)
        }
        RotaryEmbedding { interleaved, width } => {
            (p.interleaved, p.count) = (*interleaved, *width as i64)
        }
        Scale { axis, scale, shift } => {
            (p.axis, p.weights, p.bias) =
                (*axis as i32, weights(scale.as_ref()), weights(shift.as_ref()))
        }
        Scatter { mode, axis } => (p.operation, p.axis) = (*mode as i32, *axis as i32),
        Shuffle(layer) => {
            if let Reshape::To(shape) = &layer.reshape {
                p.size = dims(shape);
            }
            (p.before, p.after, p.zero_is_placeholder) =
                (optional(&layer.first), optional(&layer.second), layer.zero_is_placeholder);
        }
        Slice(layer) => {
            (p.start, p.size, p.stride) =
                (optional(&layer.start), optional(&layer.size), optional(&layer.stride));
            p.mode = layer.outside as i32;
        }
        SoftMax { axis } => p.axes = mask(&[*axis]),
        TopK { operation, k, axis, indices } => {
            (p.operation, p.count) = (*operation as i32, k.unwrap_or(1) as i64);
            (p.axes, p.data_type) = (mask(&[*axis]), dtype_code(*indices));
        }
        Unary(operation) => p.operation = *operation as i32,
        Iterator { axis, reverse, .. } => (p.axis, p.reverse) = (*axis as i32, *reverse),
        LoopOutput { kind, axis, .. } => (p.operation, p.axis) = (*kind as i32, *axis as i32),
        TripLimit(_, limit) => p.operation = *limit as i32,
        Assertion | Identity | KvCacheUpdate | ParametricRelu | Select | Shape => {}
        Condition(_) | ConditionalInput(_) | ConditionalOutput(_) | Recurrence(_) => {}
    }
    p
}
