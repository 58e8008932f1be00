use serde::{Deserialize, Serialize};
use trtforge_tensor::{DType, Dim, Tensor};

use crate::Real;
use crate::modes::*;

/// One loop or conditional. As in TensorRT, its body is whatever depends on its boundary layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Region(pub u32);

/// A TensorRT layer with its parameters. A variant lists its inputs if it has more than the data.
#[derive(
    Clone,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    strum::IntoStaticStr,
    strum::VariantNames,
)]
pub enum LayerKind {
    /// A parameter that the function does not use is zero.
    Activation {
        function: ActivationType,
        alpha: Real,
        beta: Real,
    },
    /// Fails the run unless all input booleans, which are computed from shapes, are true. No
    /// output.
    Assertion,
    /// `softmax(query · keyᵀ + mask) · value` on `[batch, heads, tokens, width]`, with no scaling.
    /// Key and value may have fewer heads. A boolean mask is true where attending is allowed.
    Attention {
        causal: CausalMaskKind,
        /// Whether weights that are NaN become 0. TensorRT's layer cannot do that, so a rule writes
        /// such an attention in other layers.
        zeroes_nan: bool,
    },
    Cast(DType),
    Concatenation {
        axis: usize,
    },
    Constant(#[serde(with = "crate::outline::weight")] Tensor),
    /// Inputs: data, then the kernel and the bias unless they are parameters.
    Convolution(Convolution),
    /// A cumulative sum. Inputs: data, and the axis as a constant scalar.
    Cumulative {
        exclusive: bool,
        reverse: bool,
    },
    /// Inputs as for a convolution. The padding trims the output.
    Deconvolution(Convolution),
    /// Inputs: the quantized data and its scale, which is one number, lies along `axis`, or has
    /// a number for each block.
    Dequantize {
        axis: Option<usize>,
        to: DType,
    },
    /// NVFP4, in blocks of [`NVFP4_BLOCK`](crate::NVFP4_BLOCK) along `axis`. Inputs: data, and the
    /// scale of the blocks' scales. Outputs: the float4 data, and a float8 scale for each block.
    DynamicQuantize {
        axis: usize,
    },
    /// Inputs: two tensors of the same rank.
    ElementWise(ElementWiseOperation),
    /// `start + delta · index`. Inputs: the shape, the scalar start and a delta for each axis.
    Fill(DType),
    /// Inputs: data and indices. An index out of range reads zero, and is an error in the evaluator.
    Gather {
        mode: GatherMode,
        axis: usize,
        batch_dims: usize,
    },
    /// Inputs: data and grid.
    GridSample {
        interpolation: InterpolationMode,
        align_corners: bool,
        outside: SampleMode,
    },
    Identity,
    /// Writes new tokens into a cache, in place. Inputs: the cache, `[batch, heads, capacity, width]`, which is
    /// an input of the network; the new tokens; and where each sequence's go. The result is an output.
    KvCacheUpdate,
    /// `x / (k + alpha · mean(x²))^beta`, with the mean over a window of channels.
    Lrn {
        window: usize,
        alpha: Real,
        beta: Real,
        k: Real,
    },
    /// Inputs: two tensors with the same number of batch axes.
    MatrixMultiply(MatrixOperation, MatrixOperation),
    /// Inputs: data, scale and bias. With groups, each group of channels is normalised together.
    Normalization {
        axes: Vec<usize>,
        epsilon: Real,
        groups: usize,
    },
    /// Inputs: indices, the off and on values, and the depth as a constant scalar.
    OneHot {
        axis: usize,
    },
    /// Inputs: data and slopes.
    ParametricRelu,
    Pooling(Pooling),
    /// Inputs: data and scale, as for `Dequantize`.
    Quantize {
        axis: Option<usize>,
        to: DType,
    },
    /// A Fill layer that draws float32 numbers. Inputs: the shape, then two scalars: the ends of a
    /// uniform distribution, or the mean and the standard deviation of a normal one.
    Random(Distribution),
    Reduce {
        operation: ReduceOperation,
        axes: Vec<usize>,
        keep_dims: bool,
    },
    /// Inputs: data, then the output shape unless it is a parameter.
    Resize(Resize),
    /// Inputs: data, and how many elements of each sequence to reverse.
    ReverseSequence {
        batch_axis: usize,
        sequence_axis: usize,
    },
    /// Inputs: data as for `Attention`, then cosines and sines for each token, or tables of them
    /// and positions. Only the first `width` elements of each head are rotated, or all if it is 0.
    RotaryEmbedding {
        interleaved: bool,
        width: usize,
    },
    /// `x · scale + shift`. Each is one number, or one number for each channel along `axis`.
    Scale {
        axis: usize,
        #[serde(with = "crate::outline::optional_weight")]
        scale: Option<Tensor>,
        #[serde(with = "crate::outline::optional_weight")]
        shift: Option<Tensor>,
    },
    /// Inputs: data, indices and updates. Two updates of one element are undefined.
    Scatter {
        mode: ScatterMode,
        axis: usize,
    },
    /// Inputs: condition, then and else, all of the same rank.
    Select,
    Shape,
    /// Inputs: data, then the new shape unless it is a parameter.
    Shuffle(Shuffle),
    /// Inputs: data; start, size and stride unless they are parameters; the fill value.
    Slice(Slice),
    SoftMax {
        axis: usize,
    },
    /// Inputs: data, then `k` unless it is a parameter. Outputs: values and indices.
    TopK {
        operation: TopKOperation,
        k: Option<usize>,
        axis: usize,
        indices: DType,
    },
    Unary(UnaryOperation),

    /// The boolean scalar that picks a conditional's branch. No output.
    Condition(Region),
    /// Passes a tensor into a branch, so that the layers that depend on it run only in that branch.
    ConditionalInput(Region),
    /// Inputs: the results of the true branch and of the false branch.
    ConditionalOutput(Region),
    /// Outputs the slice of its input that belongs to the current iteration.
    Iterator {
        region: Region,
        axis: usize,
        reverse: bool,
    },
    /// Inputs: a recurrence, for its last value; or a value to stack across iterations, and the
    /// dimension of the stacked axis.
    LoopOutput {
        region: Region,
        kind: LoopOutput,
        axis: usize,
    },
    /// Inputs: the initial value and the next value. The latter is a network's only backward edge.
    Recurrence(Region),
    /// Input: the trip count, or the condition to continue. No output.
    TripLimit(Region, TripLimit),
}

impl LayerKind {
    pub fn name(&self) -> &'static str {
        self.into()
    }

    /// Whether the layer is a matmul, a convolution or an attention.
    pub fn is_product(&self) -> bool {
        use LayerKind::*;
        matches!(self, Attention { .. } | Convolution(_) | Deconvolution(_) | MatrixMultiply(..))
    }

    /// The tensors that the layer itself holds.
    pub fn weights(&self) -> Vec<&Tensor> {
        match self {
            Self::Constant(tensor) => vec![tensor],
            Self::Convolution(layer) | Self::Deconvolution(layer) => {
                layer.kernel.iter().chain(&layer.bias).collect()
            }
            Self::Scale { scale, shift, .. } => scale.iter().chain(shift).collect(),
            _ => Vec::new(),
        }
    }

    /// The layer's weights, in the order of [`LayerKind::weights`].
    pub fn weights_mut(&mut self) -> Vec<&mut Tensor> {
        match self {
            Self::Constant(tensor) => vec![tensor],
            Self::Convolution(layer) | Self::Deconvolution(layer) => {
                layer.kernel.iter_mut().chain(&mut layer.bias).collect()
            }
            Self::Scale { scale, shift, .. } => scale.iter_mut().chain(shift).collect(),
            _ => Vec::new(),
        }
    }

    /// The loop or conditional that this layer is a boundary of.
    pub fn region(&self) -> Option<Region> {
        use LayerKind::*;
        match *self {
            Condition(region) | ConditionalInput(region) | ConditionalOutput(region) => {
                Some(region)
            }
            Iterator { region, .. } | LoopOutput { region, .. } => Some(region),
            Recurrence(region) | TripLimit(region, _) => Some(region),
            _ => None,
        }
    }
}

/// A window that slides over the trailing two or three axes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Window {
    pub size: Vec<usize>,
    pub stride: Vec<usize>,
    /// All ones for pooling.
    pub dilation: Vec<usize>,
    pub padding: Padding,
}

/// The `Same` modes ignore `before` and `after`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Padding {
    pub mode: PaddingMode,
    pub before: Vec<usize>,
    pub after: Vec<usize>,
}

impl Padding {
    pub fn none(rank: usize) -> Self {
        Self { mode: PaddingMode::ExplicitRoundDown, before: vec![0; rank], after: vec![0; rank] }
    }
}

impl Window {
    /// The distance from the first to the last input that a window covers, plus one.
    pub fn extent(&self, axis: usize) -> Dim {
        (Dim::from(self.size[axis]) - 1) * self.dilation[axis] + 1
    }

    /// The padding before and after a spatial axis of a convolution's or pooling's input.
    pub fn padding_of(&self, axis: usize, length: &Dim) -> (Dim, Dim) {
        let stride = self.stride[axis];
        self.split_padding(axis, || {
            (length.ceil_div(stride) - 1) * stride + self.extent(axis) - length
        })
    }

    /// What a deconvolution trims from the start and the end of a spatial axis.
    pub fn trimming_of(&self, axis: usize) -> (Dim, Dim) {
        self.split_padding(axis, || self.extent(axis) - self.stride[axis])
    }

    /// The number of windows along a spatial axis.
    pub fn count(&self, axis: usize, length: &Dim) -> Dim {
        let (before, after) = (self.padding.before[axis], self.padding.after[axis]);
        let travel = length + before + after - self.extent(axis);
        match self.padding.mode {
            PaddingMode::ExplicitRoundDown => travel.floor_div(self.stride[axis]) + 1,
            PaddingMode::ExplicitRoundUp => travel.ceil_div(self.stride[axis]) + 1,
            PaddingMode::SameUpper | PaddingMode::SameLower => length.ceil_div(self.stride[axis]),
        }
    }

    fn split_padding(&self, axis: usize, total: impl Fn() -> Dim) -> (Dim, Dim) {
        match self.padding.mode {
            PaddingMode::SameUpper => (total().max(0).floor_div(2), total().max(0).ceil_div(2)),
            PaddingMode::SameLower => (total().max(0).ceil_div(2), total().max(0).floor_div(2)),
            _ => (self.padding.before[axis].into(), self.padding.after[axis].into()),
        }
    }
}

/// The parameters of a convolution or deconvolution. Weights are flat. A convolution's kernel is in
/// the order `[outputs, inputs, window..]`, and a deconvolution's `[inputs, outputs, window..]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Convolution {
    pub window: Window,
    pub output_channels: usize,
    pub groups: usize,
    #[serde(with = "crate::outline::optional_weight")]
    pub kernel: Option<Tensor>,
    #[serde(with = "crate::outline::optional_weight")]
    pub bias: Option<Tensor>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Pooling {
    pub function: PoolingType,
    pub window: Window,
    pub average_excludes_padding: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ResizeTarget {
    Shape(Vec<i64>),
    /// Each dimension is multiplied by its scale and rounded down.
    Scales(Vec<Real>),
    Input,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Resize {
    pub target: ResizeTarget,
    pub interpolation: InterpolationMode,
    pub coordinates: ResizeCoordinateTransformation,
    pub single_pixel: ResizeSelector,
    pub rounding: ResizeRoundMode,
    pub cubic_coefficient: Real,
    pub exclude_outside: bool,
}

/// The reshape step of a shuffle. In the new shape, one -1 stands for the dimension that keeps the
/// volume.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Reshape {
    #[default]
    Keep,
    To(Vec<i64>),
    Input,
}

/// A transpose, a reshape and a transpose. `None` leaves the order of the axes as it is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Shuffle {
    pub first: Option<Vec<usize>>,
    pub reshape: Reshape,
    /// Whether 0 in the new shape copies the input's dimension at that position.
    pub zero_is_placeholder: bool,
    pub second: Option<Vec<usize>>,
}

/// Element `i` of an axis is the input's element `start + i * stride`, so stride 0 broadcasts.
/// A vector that is `None` comes from the layer's input 1, 2 or 3.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Slice {
    pub start: Option<Vec<i64>>,
    pub size: Option<Vec<i64>>,
    pub stride: Option<Vec<i64>>,
    pub outside: SampleMode,
}
