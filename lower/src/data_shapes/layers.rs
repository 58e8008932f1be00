//! Applies a layer to padded tensors, so that the padding reaches no element of the result.

use trtforge_layers::{
    ElementWiseOperation, LayerKind, MatrixOperation, Operand, ReduceOperation, TensorType,
    TopKOperation,
};
use trtforge_tensor::{DType, Dim};

use super::{Buffers, largest};
use crate::{Arg, Builder, Result, Value};

/// A wait costs about as much time as this many multiplications, or as writing this many elements.
/// A larger layer gets exact dimensions, since most of its work could be on padding.
const MAX_PADDED_PRODUCTS: f64 = (1u64 << 31) as f64;
const MAX_PADDED_ELEMENTS: f64 = (1u64 << 26) as f64;

/// Whether the layer computes each position along this axis of an operand by itself, or has a rule
/// below that masks the axis.
fn allows_padding(
    kind: &LayerKind,
    operands: &[Option<&Value>],
    index: usize,
    axis: usize,
) -> bool {
    use LayerKind::*;
    let shape = |index: usize| operands[index].map_or(&[][..], Value::shape);
    match kind {
        Convolution(_) | Deconvolution(_) | Lrn { .. } | Pooling(_) => index == 0 && axis == 0,
        GridSample { .. } if axis == 0 => shape(0)[0] == shape(1)[0],
        GridSample { .. } => index == 1,
        Normalization { axes, .. } => {
            index == 0 && !axes.contains(&axis) && shape(1)[axis] == 1 && shape(2)[axis] == 1
        }
        Dequantize { axis: along, .. } | Quantize { axis: along, .. } => {
            index == 0 && Some(axis) != *along && shape(1).len() <= 1
        }
        Scale { axis: along, .. } => axis != *along,
        Attention { .. }
        | KvCacheUpdate
        | OneHot { .. }
        | Resize(_)
        | ReverseSequence { .. }
        | RotaryEmbedding { .. } => false,
        _ => true,
    }
}

/// The axis that a matmul sums over in its left or right operand.
fn summed_axis(x: &Value, operation: MatrixOperation, is_left: bool) -> usize {
    let is_last =
        operation == MatrixOperation::Vector || (operation == MatrixOperation::None) == is_left;
    x.rank() - if is_last { 1 } else { 2 }
}

/// The number that never wins a maximum, or a minimum.
fn loser(dtype: DType, of_maximum: bool) -> Arg {
    match (dtype.integer_range(), of_maximum) {
        (Some((low, _)), true) => low.into(),
        (Some((_, high)), false) => high.into(),
        (None, true) => f64::NEG_INFINITY.into(),
        (None, false) => f64::INFINITY.into(),
    }
}

impl Builder {
    /// Whether data decides the shape of an operand or of a result.
    pub(crate) fn has_data_shape(&self, operands: &[Option<Operand>]) -> bool {
        let mut dims = operands
            .iter()
            .flatten()
            .flat_map(|operand| operand.ty.shape.iter().chain(operand.elements.iter().flatten()));
        dims.any(|dim| self.is_from_data(dim))
    }

    /// `types` are those of the results, in the model's dimensions.
    pub(crate) fn apply_padded(
        &self,
        kind: LayerKind,
        inputs: &[Option<&Value>],
        types: &[TensorType],
    ) -> Result<Vec<Value>> {
        let mut buffers = Buffers::of(self, inputs.iter().flatten().copied());
        let context = self.lengths.borrow().context.clone();
        let attends_to_context = matches!(kind, LayerKind::Attention { .. })
            && inputs[1].is_some_and(|key| Some(&key.shape[2]) == context.as_ref());
        for (index, x) in inputs.iter().enumerate().filter(|_| !attends_to_context) {
            let dims = x.iter().flat_map(|x| x.shape.iter().enumerate());
            for (_, dim) in dims.filter(|(axis, _)| !allows_padding(&kind, inputs, index, *axis)) {
                buffers.make_exact(dim)?;
            }
        }
        let dims = types.first().map_or(&[][..], |ty| &ty.shape);
        let shape = dims.iter().map(|dim| buffers.length(dim)).collect::<Result<Vec<_>>>()?;
        let is_wasteful = context.is_none() && buffers.is_wasteful(&kind, inputs, &shape);
        for dim in shape.iter().chain(inputs.iter().flatten().flat_map(|x| x.shape.iter())) {
            if matches!(kind, LayerKind::Resize(_)) || (is_wasteful && self.can_wait_for(dim)) {
                buffers.make_exact(dim)?;
            }
        }
        let results = match attends_to_context {
            true => vec![buffers.attention(kind, inputs)?],
            false => buffers.layer(kind, inputs, &shape)?,
        };
        results.into_iter().map(|result| buffers.tensor(result, &shape)).collect()
    }
}

impl Buffers<'_> {
    fn is_wasteful(&self, kind: &LayerKind, inputs: &[Option<&Value>], shape: &[Dim]) -> bool {
        let count = |shape: &[Dim]| {
            shape.iter().map(|dim| largest(&self.size(dim)) as f64).product::<f64>()
        };
        let terms = match (kind, inputs[0]) {
            (LayerKind::MatrixMultiply(left, _), Some(a)) => {
                count(&a.shape[summed_axis(a, *left, true)..][..1])
            }
            (LayerKind::Convolution(layer) | LayerKind::Deconvolution(layer), Some(x)) => {
                count(&x.shape[1..2]) * layer.window.size.iter().product::<usize>() as f64
                    / layer.groups as f64
            }
            _ => 0.0,
        };
        let grows = inputs.iter().flatten().all(|x| count(&x.shape) < count(shape));
        count(shape) * terms > MAX_PADDED_PRODUCTS || (grows && count(shape) > MAX_PADDED_ELEMENTS)
    }

    /// The buffers of the layer's results, which have this shape.
    fn layer(
        &self,
        kind: LayerKind,
        inputs: &[Option<&Value>],
        shape: &[Dim],
    ) -> Result<Vec<Value>> {
        use LayerKind::*;
        let (b, x) = (self.b, |index: usize| inputs[index].expect("the rules require it"));
        let result = match &kind {
            ElementWise(_) | ParametricRelu | Select => self.pointwise(kind, inputs, shape)?,
            MatrixMultiply(left, right) => self.matmul([x(0), x(1)], [*left, *right], shape)?,
            Reduce { operation, axes, keep_dims } => {
                self.reduce(*operation, x(0), axes, *keep_dims)?
            }
            SoftMax { axis } => {
                b.softmax(&self.masked(x(0), [*axis], f64::NEG_INFINITY)?, *axis)?
            }
            Cumulative { reverse: true, .. } => {
                b.layer(kind, &[&self.masked(x(0), 0..x(0).rank(), 0)?, x(1)])?
            }
            TopK { operation, axis, .. } => {
                let fill = loser(x(0).dtype, *operation == TopKOperation::Max);
                let values = self.masked(x(0), [*axis], fill)?;
                let k = self.size(&shape[*axis]).min(&values.shape[*axis]);
                return Ok(b.top_k(*operation, &values, &k, *axis)?.into());
            }
            // A coordinate that is NaN could make the kernel read anywhere.
            GridSample { .. } => {
                b.layer(kind, &[&self.buffer(x(0))?, &self.masked(x(1), 0..x(1).rank(), 0)?])?
            }
            Concatenation { axis } => self.concat(inputs, *axis, shape)?,
            Gather { .. } => self.gather(kind, x(0), x(1))?,
            Scatter { mode, axis } => self.scatter(*mode, *axis, [x(0), x(1), x(2)])?,
            Shuffle(layer) => self.shuffle(layer, x(0), shape)?,
            Slice(layer) => self.slice(layer, inputs, shape)?,
            Shape => Value::from_dims(&x(0).shape),
            _ => return self.unmasked(kind, inputs),
        };
        Ok(vec![result])
    }

    /// Applies the layer to the buffers as they are, with their sizes as its shape inputs.
    fn unmasked(&self, kind: LayerKind, inputs: &[Option<&Value>]) -> Result<Vec<Value>> {
        let operand = |index: usize, x: &Value| {
            if !kind.is_shape_input(index) {
                return self.buffer(x);
            }
            let size = |dim: &Dim| Ok(self.size(&self.length(dim)?));
            let sizes = self.b.elements(x)?.iter().map(size).collect::<Result<_>>()?;
            Ok(Value::from_elements(DType::Int64, &x.ty().fixed_shape().unwrap_or_default(), sizes))
        };
        let operands =
            inputs.iter().enumerate().map(|(index, x)| x.map(|x| operand(index, x)).transpose());
        let operands = operands.collect::<Result<Vec<_>>>()?;
        self.b.layer_outputs(kind.clone(), &operands.iter().map(Option::as_ref).collect::<Vec<_>>())
    }

    fn pointwise(
        &self,
        kind: LayerKind,
        inputs: &[Option<&Value>],
        shape: &[Dim],
    ) -> Result<Value> {
        use ElementWiseOperation::{Div, FloorDiv};
        let divides = matches!(kind, LayerKind::ElementWise(Div | FloorDiv));
        let operand = |(index, &x): (usize, &&Value)| {
            let buffer = self.broadcast(self.buffer(x)?, x, shape)?;
            if !(divides && index == 1 && x.dtype.is_integer() && x.is_padded()) {
                return Ok(buffer);
            }
            self.b.select(&self.b.equal(&buffer, 0)?, 1, &buffer)
        };
        let operands =
            inputs.iter().flatten().enumerate().map(operand).collect::<Result<Vec<_>>>()?;
        self.b.layer(kind, &operands.iter().collect::<Vec<_>>())
    }

    fn matmul(
        &self,
        pair: [&Value; 2],
        operations: [MatrixOperation; 2],
        shape: &[Dim],
    ) -> Result<Value> {
        let axes = [0, 1].map(|side| summed_axis(pair[side], operations[side], side == 0));
        let kept =
            operations.iter().filter(|&&operation| operation != MatrixOperation::Vector).count();
        let summed = [0, 1].map(|side| &pair[side].shape[axes[side]]);
        let size = self.size(summed[usize::from(self.is_padded(summed[0]))]);
        let operand = |side: usize| {
            let x = pair[side];
            let buffer =
                self.broadcast(self.zeroed(x, axes[side])?, x, &shape[..shape.len() - kept])?;
            self.resized_along(&buffer, axes[side], &size)
        };
        let kind = LayerKind::MatrixMultiply(operations[0], operations[1]);
        self.b.layer(kind, &[&operand(0)?, &operand(1)?])
    }

    pub(super) fn resized_along(&self, buffer: &Value, axis: usize, size: &Dim) -> Result<Value> {
        let mut sizes = buffer.shape.to_vec();
        sizes[axis] = size.clone();
        self.b.resized(buffer, &sizes)
    }

    fn reduce(
        &self,
        operation: ReduceOperation,
        x: &Value,
        axes: &[usize],
        keep_dims: bool,
    ) -> Result<Value> {
        let b = self.b;
        let neutral = match operation {
            ReduceOperation::Sum | ReduceOperation::Avg => 0.into(),
            ReduceOperation::Prod => 1.into(),
            ReduceOperation::Max | ReduceOperation::Min => {
                loser(x.dtype, operation == ReduceOperation::Max)
            }
        };
        let masked = self.masked(x, axes.iter().copied(), neutral)?;
        let count: Dim = axes.iter().map(|&axis| &x.shape[axis]).product();
        if operation != ReduceOperation::Avg || !self.is_padded(&count) {
            return b.reduce(operation, &masked, axes, keep_dims);
        }
        let (wide, count) =
            if x.dtype.is_float() { (DType::Float32, count) } else { (DType::Int64, count.max(1)) };
        let total = b.reduce(ReduceOperation::Sum, &b.cast(&masked, wide)?, axes, keep_dims)?;
        b.cast(&b.div(total, count)?, x.dtype)
    }
}
