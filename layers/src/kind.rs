use trtforge_tensor::{DType, Dim, Tensor};

use crate::Real;
use crate::modes::*;

/// One loop or conditional. As in TensorRT, its body is whatever depends on its boundary layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Region(pub u32);

/// A TensorRT layer with its parameters. Inputs are listed where there is more than the data.
#[derive(Clone, Debug, PartialEq, Eq, Hash, strum::IntoStaticStr, strum::VariantNames)]
pub enum LayerKind {
    /// A parameter that the function does not use is zero.
    Activation {
        function: ActivationType,
        alpha: Real,
        beta: Real,
    },
    /// Fails the run unless all of its booleans, which follow from shapes, are true. No output.
    Assertion,
    /// `softmax(query · keyᵀ + mask) · value` on `[batch, heads, tokens, width]`, with no scaling.
    /// Key and value may have fewer heads. A boolean mask is true where attending is allowed.
    Attention(CausalMaskKind),
    Cast(DType),
    Concatenation {
        axis: usize,
    },
    Constant(Tensor),
    /// Data, then the kernel and the bias where they are not parameters.
    Convolution(Convolution),
    /// Sums. Data, and the axis as a constant scalar.
    Cumulative {
        exclusive: bool,
        reverse: bool,
    },
    /// Inputs as for a convolution. The padding trims the output.
    Deconvolution(Convolution),
    /// Integers and their scale, which is one number or lies along `axis`.
    Dequantize {
        axis: Option<usize>,
        to: DType,
    },
    /// Two operands of one rank.
    ElementWise(ElementWiseOperation),
    /// `start + delta · index`. The shape, the scalar start and a delta for each axis.
    Fill(DType),
    /// Data and indices. An index out of range reads zero.
    Gather {
        mode: GatherMode,
        axis: usize,
        batch_dims: usize,
    },
    /// Data and grid.
    GridSample {
        interpolation: InterpolationMode,
        align_corners: bool,
        outside: SampleMode,
    },
    Identity,
    /// `x / (k + alpha · mean(x²))^beta`, with the mean over a window of channels.
    Lrn {
        window: usize,
        alpha: Real,
        beta: Real,
        k: Real,
    },
    /// Two operands with equally many batch axes.
    MatrixMultiply(MatrixOperation, MatrixOperation),
    /// Data, scale and bias. With groups, each group of channels is normalised together.
    Normalization {
        axes: Vec<usize>,
        epsilon: Real,
        groups: usize,
    },
    /// Indices, the off and on values, and the depth as a constant scalar.
    OneHot {
        axis: usize,
    },
    /// Data and slopes.
    ParametricRelu,
    Pooling(Pooling),
    /// Data and scale, as for `Dequantize`.
    Quantize {
        axis: Option<usize>,
        to: DType,
    },
    Reduce {
        operation: ReduceOperation,
        axes: Vec<usize>,
        keep_dims: bool,
    },
    /// Data, then the shape where it is not a parameter.
    Resize(Resize),
    /// Data, and how much of each sequence to reverse.
    ReverseSequence {
        batch_axis: usize,
        sequence_axis: usize,
    },
    /// Data as for `Attention`; cosines and sines for each token, or tables of them and positions.
    /// Only the first `width` of each head turn, or all of it for 0.
    RotaryEmbedding {
        interleaved: bool,
        width: usize,
    },
    /// `x · scale + shift`, with one number or one for each channel along `axis`.
    Scale {
        axis: usize,
        scale: Option<Tensor>,
        shift: Option<Tensor>,
    },
    /// Data, indices and updates. Two updates of one element are undefined.
    Scatter {
        mode: ScatterMode,
        axis: usize,
    },
    /// Condition, then and else, of one rank.
    Select,
    Shape,
    /// Data, then the shape where it is not a parameter.
    Shuffle(Shuffle),
    /// Data; start, size and stride where they are not parameters; the fill value.
    Slice(Slice),
    SoftMax {
        axis: usize,
    },
    /// Data, then `k` where it is not a parameter. Gives values and indices.
    TopK {
        operation: TopKOperation,
        k: Option<usize>,
        axis: usize,
        indices: DType,
    },
    Unary(UnaryOperation),

    /// The boolean scalar that picks a conditional's branch. No output.
    Condition(Region),
    /// Takes a tensor into a branch, so that what depends on it runs only there.
    ConditionalInput(Region),
    /// The results of the true and of the false branch.
    ConditionalOutput(Region),
    /// The slice of its input that belongs to the current iteration.
    Iterator {
        region: Region,
        axis: usize,
        reverse: bool,
    },
    /// A recurrence; or a value of each iteration, and the length that they are stacked to.
    LoopOutput {
        region: Region,
        kind: LoopOutput,
        axis: usize,
    },
    /// The first value, and the next one, which is the network's only backward edge.
    Recurrence(Region),
    /// The count, or the condition. No output.
    TripLimit(Region, TripLimit),
}

impl LayerKind {
    pub fn name(&self) -> &'static str {
        self.into()
    }

    /// Whether it is a matmul, a convolution or an attention.
    pub fn is_product(&self) -> bool {
        use LayerKind::*;
        matches!(self, Attention(_) | Convolution(_) | Deconvolution(_) | MatrixMultiply(..))
    }

    /// The tensors that the layer itself holds.
    pub fn weights(&self) -> Vec<&Tensor> {
        match self {
            Self::Constant(tensor) => vec![tensor],
            Self::Convolution(own) | Self::Deconvolution(own) => {
                own.kernel.iter().chain(&own.bias).collect()
            }
            Self::Scale { scale, shift, .. } => scale.iter().chain(shift).collect(),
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
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    pub size: Vec<usize>,
    pub stride: Vec<usize>,
    /// All ones for pooling.
    pub dilation: Vec<usize>,
    pub padding: Padding,
}

/// The `Same` modes ignore `before` and `after`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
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

/// Weights are flat. A kernel is in output, input, window order; a deconvolution's swaps the
/// first two.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Convolution {
    pub window: Window,
    pub output_channels: usize,
    pub groups: usize,
    pub kernel: Option<Tensor>,
    pub bias: Option<Tensor>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Pooling {
    pub function: PoolingType,
    pub window: Window,
    pub average_excludes_padding: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ResizeTarget {
    Shape(Vec<i64>),
    /// Each length is multiplied and rounded down.
    Scales(Vec<Real>),
    Input,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Resize {
    pub target: ResizeTarget,
    pub interpolation: InterpolationMode,
    pub coordinates: ResizeCoordinateTransformation,
    pub single_pixel: ResizeSelector,
    pub rounding: ResizeRoundMode,
    pub cubic_coefficient: Real,
    pub exclude_outside: bool,
}

/// In a new shape, one -1 stands for the length that keeps the volume.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum Reshape {
    #[default]
    Keep,
    To(Vec<i64>),
    Input,
}

/// A transpose, a reshape and a transpose. `None` leaves the order of the axes as it is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Shuffle {
    pub first: Option<Vec<usize>>,
    pub reshape: Reshape,
    /// Whether 0 in the new shape copies the length at that position.
    pub zero_is_placeholder: bool,
    pub second: Option<Vec<usize>>,
}

/// Element `i` of an axis is the input's element `start + i * stride`, so stride 0 broadcasts.
/// A vector that is `None` comes from the layer's input 1, 2 or 3.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Slice {
    pub start: Option<Vec<i64>>,
    pub size: Option<Vec<i64>>,
    pub stride: Option<Vec<i64>>,
    pub outside: SampleMode,
}
