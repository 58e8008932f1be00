//! From the shim's parameters to a layer.

use bytes::Bytes;
use trtforge_layers::*;
use trtforge_tensor::Tensor;
use trtforge_trt_sys::{TrtDims, TrtLayerParams, TrtWeights};

use crate::codes::{LayerType, dtype_of, lengths};

fn sizes(dims: &TrtDims) -> Option<Vec<usize>> {
    lengths(dims)?.iter().map(|&length| length.try_into().ok()).collect()
}

fn vector(dims: &TrtDims) -> Option<Vec<i64>> {
    lengths(dims).map(<[i64]>::to_vec)
}

fn axes(mask: u32) -> Vec<usize> {
    (0..32).filter(|axis| mask >> axis & 1 == 1).collect()
}

/// # Safety
/// The weights point to as many elements as they count.
unsafe fn copy(weights: &TrtWeights, shape: Vec<usize>) -> Option<Tensor> {
    let dtype = dtype_of(weights.data_type)?;
    let bytes = match dtype.bytes_for(weights.count.try_into().ok()?)? {
        size if size == 0 || weights.values.is_null() => Bytes::new(),
        // SAFETY: the caller promises this many bytes.
        size => Bytes::copy_from_slice(unsafe {
            std::slice::from_raw_parts(weights.values.cast(), size)
        }),
    };
    Tensor::from_bytes(dtype, shape, bytes).ok()
}

fn window(p: &TrtLayerParams) -> Option<Window> {
    let size = sizes(&p.size)?;
    let or_all = |dims: &TrtDims, default: usize| {
        sizes(dims).filter(|sizes| !sizes.is_empty()).unwrap_or(vec![default; size.len()])
    };
    let padding = Padding {
        mode: PaddingMode::from_repr(p.mode)?,
        before: or_all(&p.before, 0),
        after: or_all(&p.after, 0),
    };
    Some(Window { stride: or_all(&p.stride, 1), dilation: or_all(&p.dilation, 1), padding, size })
}

/// TensorRT always gives eight axes, of which a tensor uses its first.
fn order(dims: &TrtDims, rank: usize) -> Option<Vec<usize>> {
    // Beyond the rank, a permutation may hold anything.
    let order: Option<Vec<usize>> =
        lengths(dims)?.get(..rank)?.iter().map(|&axis| axis.try_into().ok()).collect();
    order.filter(|order| !order.is_sorted())
}

/// What a layer's parameters leave to its tensors.
pub struct Wiring {
    pub has_second_input: bool,
    pub input_rank: usize,
    pub output_rank: usize,
}

/// `None` if the layer network cannot hold the layer.
///
/// # Safety
/// The parameters' weights point to as many elements as they count.
pub unsafe fn decode(p: &TrtLayerParams, wiring: &Wiring) -> Option<LayerKind> {
    let flat = |weights: &TrtWeights| {
        // SAFETY: the caller's promise is passed on.
        unsafe { copy(weights, vec![weights.count as usize]) }.filter(|flat| !flat.is_empty())
    };
    let convolution = || {
        let (output_channels, groups) = (p.count.try_into().ok()?, p.groups.try_into().ok()?);
        Some(Convolution {
            window: window(p)?,
            output_channels,
            groups,
            kernel: flat(&p.weights),
            bias: flat(&p.bias),
        })
    };
    let (region, dtype) = (Region(p.region), dtype_of(p.data_type));
    let (axis, masked_axis) = (usize::try_from(p.axis).ok(), axes(p.axes).first().copied());
    Some(match LayerType::from_repr(p.kind)? {
        LayerType::Activation => {
            let function = ActivationType::from_repr(p.operation)?;
            let [alpha, beta] = [(1, p.alpha), (2, p.beta)]
                .map(|(nth, value)| if nth <= function.parameter_count() { value } else { 0.0 });
            LayerKind::Activation { function, alpha: alpha.into(), beta: beta.into() }
        }
        LayerType::AttentionInput => LayerKind::Attention {
            causal: CausalMaskKind::from_repr(p.operation)?,
            zeroes_nan: false,
        },
        LayerType::Lrn => LayerKind::Lrn {
            window: p.count.try_into().ok()?,
            alpha: p.alpha.into(),
            beta: p.beta.into(),
            k: p.gamma.into(),
        },
        LayerType::KvCacheUpdate => LayerKind::KvCacheUpdate,
        LayerType::OneHot => {
            LayerKind::OneHot { axis: p.axis.rem_euclid(wiring.output_rank as i32) as usize }
        }
        LayerType::ReverseSequence => LayerKind::ReverseSequence {
            batch_axis: p.batch_axis.try_into().ok()?,
            sequence_axis: axis?,
        },
        LayerType::RotaryEmbedding => LayerKind::RotaryEmbedding {
            interleaved: p.interleaved,
            width: p.count.try_into().ok()?,
        },
        LayerType::Scale => {
            LayerKind::Scale { axis: axis?, scale: flat(&p.weights), shift: flat(&p.bias) }
        }
        LayerType::Assertion => LayerKind::Assertion,
        // The reader turns these into other layers.
        LayerType::AttentionOutput | LayerType::Squeeze | LayerType::Unsqueeze => {
            LayerKind::Identity
        }
        LayerType::Cast => LayerKind::Cast(dtype?),
        LayerType::Concatenation => LayerKind::Concatenation { axis: axis? },
        // SAFETY: the caller's promise is passed on.
        LayerType::Constant => LayerKind::Constant(unsafe { copy(&p.weights, sizes(&p.size)?) }?),
        LayerType::Convolution => LayerKind::Convolution(convolution()?),
        LayerType::Cumulative => {
            LayerKind::Cumulative { exclusive: p.exclusive, reverse: p.reverse }
        }
        LayerType::Deconvolution => LayerKind::Deconvolution(convolution()?),
        LayerType::Dequantize => LayerKind::Dequantize { axis, to: dtype? },
        LayerType::DynamicQuantize if p.count == trtforge_layers::NVFP4_BLOCK as i64 => {
            LayerKind::DynamicQuantize { axis: axis? }
        }
        LayerType::DynamicQuantize => return None,
        LayerType::ElementWise => {
            LayerKind::ElementWise(ElementWiseOperation::from_repr(p.operation)?)
        }
        // The other operations draw random numbers.
        LayerType::Fill if p.operation == 0 => LayerKind::Fill(dtype?),
        LayerType::Fill => LayerKind::Random(Distribution::from_repr(p.operation - 1)?),
        LayerType::Gather => LayerKind::Gather {
            mode: GatherMode::from_repr(p.operation)?,
            axis: axis?,
            batch_dims: p.count.try_into().ok()?,
        },
        LayerType::GridSample => LayerKind::GridSample {
            interpolation: InterpolationMode::from_repr(p.operation)?,
            align_corners: p.align_corners,
            outside: SampleMode::from_repr(p.mode)?,
        },
        LayerType::Identity => LayerKind::Identity,
        LayerType::MatrixMultiply => LayerKind::MatrixMultiply(
            MatrixOperation::from_repr(p.operation)?,
            MatrixOperation::from_repr(p.mode)?,
        ),
        LayerType::Normalization => LayerKind::Normalization {
            axes: axes(p.axes),
            epsilon: p.alpha.into(),
            groups: p.groups.try_into().ok()?,
        },
        LayerType::ParametricRelu => LayerKind::ParametricRelu,
        LayerType::Pooling => LayerKind::Pooling(Pooling {
            function: PoolingType::from_repr(p.operation)?,
            window: window(p)?,
            average_excludes_padding: p.exclusive,
        }),
        LayerType::Quantize => LayerKind::Quantize { axis, to: dtype? },
        LayerType::Reduce => LayerKind::Reduce {
            operation: ReduceOperation::from_repr(p.operation)?,
            axes: axes(p.axes),
            keep_dims: p.keep_dims,
        },
        LayerType::Resize => LayerKind::Resize(Resize {
            target: match p.scales.get(..p.scale_count as usize)? {
                _ if wiring.has_second_input => ResizeTarget::Input,
                [] => ResizeTarget::Shape(vector(&p.size)?),
                scales => ResizeTarget::Scales(scales.iter().map(|&scale| scale.into()).collect()),
            },
            interpolation: InterpolationMode::from_repr(p.operation)?,
            coordinates: ResizeCoordinateTransformation::from_repr(p.mode)?,
            single_pixel: ResizeSelector::from_repr(p.selector)?,
            rounding: ResizeRoundMode::from_repr(p.rounding)?,
            cubic_coefficient: p.alpha.into(),
            exclude_outside: p.exclusive,
        }),
        LayerType::Scatter => {
            LayerKind::Scatter { mode: ScatterMode::from_repr(p.operation)?, axis: axis? }
        }
        LayerType::Select => LayerKind::Select,
        LayerType::Shape => LayerKind::Shape,
        LayerType::Shuffle => LayerKind::Shuffle(Shuffle {
            first: order(&p.before, wiring.input_rank),
            reshape: if wiring.has_second_input {
                Reshape::Input
            } else {
                vector(&p.size).map_or(Reshape::Keep, Reshape::To)
            },
            zero_is_placeholder: p.zero_is_placeholder,
            second: order(&p.after, wiring.output_rank),
        }),
        LayerType::Slice => LayerKind::Slice(Slice {
            start: vector(&p.start),
            size: vector(&p.size),
            stride: vector(&p.stride),
            outside: SampleMode::from_repr(p.mode)?,
        }),
        LayerType::SoftMax => LayerKind::SoftMax { axis: masked_axis? },
        LayerType::TopK => LayerKind::TopK {
            operation: TopKOperation::from_repr(p.operation)?,
            k: usize::try_from(p.count).ok().filter(|_| !wiring.has_second_input),
            axis: masked_axis?,
            indices: dtype?,
        },
        LayerType::Unary => LayerKind::Unary(UnaryOperation::from_repr(p.operation)?),
        LayerType::Condition => LayerKind::Condition(region),
        LayerType::ConditionalInput => LayerKind::ConditionalInput(region),
        LayerType::ConditionalOutput => LayerKind::ConditionalOutput(region),
        LayerType::Iterator => LayerKind::Iterator { region, axis: axis?, reverse: p.reverse },
        LayerType::LoopOutput => {
            LayerKind::LoopOutput { region, kind: LoopOutput::from_repr(p.operation)?, axis: axis? }
        }
        LayerType::Recurrence => LayerKind::Recurrence(region),
        LayerType::TripLimit => LayerKind::TripLimit(region, TripLimit::from_repr(p.operation)?),
    })
}
