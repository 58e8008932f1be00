use std::fmt;
use std::sync::Arc;

use trtforge_layers::{TensorId, TensorType};
use trtforge_tensor::{DType, Dim, ShapeText, Tensor};

use crate::float64::Table;
use crate::regions::Either;
use crate::{Result, invalid, require};

/// TensorRT's shape tensors have at most this many elements.
pub(crate) const MAX_SHAPE_ELEMENTS: usize = 64;

/// A tensor of the model. A known value becomes a layer only when another layer reads it.
#[derive(Clone, Debug, PartialEq)]
pub struct Value {
    /// The model's type. The network may hold the value in a wider one.
    pub(crate) dtype: DType,
    pub(crate) shape: Arc<[Dim]>,
    pub(crate) content: Content,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Content {
    Constant(Tensor),
    /// A few integers or booleans, each an expression over dimensions.
    Symbolic(Arc<[Dim]>),
    Computed(TensorId),
    /// The buffer of a tensor whose shape data decides; see [`crate::data_shapes`].
    Padded(Arc<Value>),
    /// The elements of a tensor that has too many axes, as a vector; see [`crate::high_rank`].
    Flat(Arc<Value>),
    /// A float64 function of integers.
    Table(Arc<Table>),
    /// One of two tensors that differ in rank.
    Either(Arc<Either>),
    /// A list of tensors, which cannot be a layer's input. The count of `items` is known while
    /// converting. `earlier` holds any number of tensors before those, stacked along its first axis.
    Sequence {
        earlier: Option<Arc<Value>>,
        items: Arc<[Value]>,
    },
}

impl From<Tensor> for Value {
    fn from(tensor: Tensor) -> Self {
        let TensorType { dtype, shape } = TensorType::of(&tensor);
        Self { dtype, shape: shape.into(), content: Content::Constant(tensor) }
    }
}

impl Value {
    /// A scalar constant, rounded or truncated to `dtype`.
    pub fn number(dtype: DType, value: f64) -> Self {
        Tensor::scalar(value).cast(dtype).into()
    }

    /// An int64 vector, such as a shape.
    pub fn from_dims(dims: &[Dim]) -> Self {
        Self::from_elements(DType::Int64, &[dims.len()], dims.to_vec())
    }

    /// An int64 scalar.
    pub fn from_dim(dim: impl Into<Dim>) -> Self {
        Self::from_elements(DType::Int64, &[], vec![dim.into()])
    }

    pub(crate) fn from_elements(dtype: DType, shape: &[usize], elements: Vec<Dim>) -> Self {
        match Dim::all_fixed(&elements) {
            Some(numbers) => Tensor::from_i64(dtype, shape, numbers).into(),
            None => Self {
                dtype,
                shape: shape.iter().map(|&length| length.into()).collect(),
                content: Content::Symbolic(elements.into()),
            },
        }
    }

    /// A list of tensors of this type.
    pub fn sequence(dtype: DType, items: Vec<Value>) -> Self {
        Self {
            dtype,
            shape: Arc::new([]),
            content: Content::Sequence { earlier: None, items: items.into() },
        }
    }

    /// The list of the slices along the first axis of `earlier`, and then of `items`.
    pub fn sequence_after(earlier: Value, items: Vec<Value>) -> Self {
        let dtype = earlier.dtype;
        let content = Content::Sequence { earlier: Some(Arc::new(earlier)), items: items.into() };
        Self { dtype, shape: Arc::new([]), content }
    }

    /// Whether the value is one tensor of one rank.
    pub fn is_tensor(&self) -> bool {
        !matches!(self.content, Content::Either(_) | Content::Sequence { .. })
    }

    pub fn is_sequence(&self) -> bool {
        matches!(self.content, Content::Sequence { .. })
    }

    /// The arguments of [`Value::sequence_after`], for a sequence that it made.
    pub fn stacked_items(&self) -> Option<(&Value, &[Value])> {
        match &self.content {
            Content::Sequence { earlier: Some(earlier), items } => Some((earlier, items)),
            _ => None,
        }
    }

    pub(crate) fn is_padded(&self) -> bool {
        matches!(self.content, Content::Padded(_))
    }

    /// The tensor that holds the value, with its padding if it has any.
    pub(crate) fn buffer(&self) -> &Value {
        if let Content::Padded(buffer) = &self.content { buffer } else { self }
    }

    /// The same padded tensor, in another buffer of the same shape.
    pub(crate) fn in_buffer(&self, buffer: Value) -> Value {
        match self.is_padded() {
            true => Self {
                dtype: buffer.dtype,
                shape: self.shape.clone(),
                content: Content::Padded(Arc::new(buffer)),
            },
            false => buffer,
        }
    }

    /// The tensors of a sequence whose length is known while converting.
    pub fn items(&self) -> Option<&[Value]> {
        match &self.content {
            Content::Sequence { earlier: None, items } => Some(items),
            _ => None,
        }
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[Dim] {
        &self.shape
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    pub fn volume(&self) -> Dim {
        self.shape.iter().product()
    }

    /// The shape as an array. The model is invalid unless the rank is `N`.
    pub fn dims<const N: usize>(&self) -> Result<[Dim; N]> {
        match <&[Dim; N]>::try_from(self.shape()) {
            Ok(dims) => Ok(dims.clone()),
            Err(_) => invalid!("an input is {self}, but needs {N} axes"),
        }
    }

    /// The permutation that moves axis `from` to position `to`.
    pub fn order_moving(&self, from: usize, to: usize) -> Result<Vec<usize>> {
        require!(from.max(to) < self.rank(), "{self} has no axis {}", from.max(to));
        let mut order: Vec<usize> = (0..self.rank()).filter(|&axis| axis != from).collect();
        order.insert(to, from);
        Ok(order)
    }

    /// The data, if it is known while converting.
    pub fn constant(&self) -> Option<&Tensor> {
        match &self.content {
            Content::Constant(tensor) => Some(tensor),
            _ => None,
        }
    }

    /// Whether the value is a constant or an expression over shapes, and so needs no layer.
    pub fn is_known(&self) -> bool {
        matches!(self.content, Content::Constant(_) | Content::Symbolic(_))
    }

    /// The network's tensor, if a layer computes it.
    pub fn tensor_id(&self) -> Option<TensorId> {
        if let Content::Computed(id) = self.content { Some(id) } else { None }
    }

    /// A constant that stays as it is after any refit, so that rewrites may go by its values.
    pub fn invariable(&self) -> Option<&Tensor> {
        self.constant().filter(|tensor| !tensor.is_variable())
    }

    /// The one element of a constant.
    pub fn as_number(&self) -> Option<f64> {
        let single =
            self.invariable().filter(|tensor| tensor.len() == 1 && tensor.dtype().is_real());
        single.map(|tensor| tensor.to_f64()[0])
    }

    /// Whether the value is a constant whose elements all equal `number`.
    pub fn is_all(&self, number: f64) -> bool {
        self.dtype.is_real()
            && self.invariable().is_some_and(|tensor| tensor.to_f64().iter().all(|&x| x == number))
    }

    /// The elements of a small tensor of integers or booleans, if they need no layer to compute.
    pub fn known_elements(&self) -> Option<Vec<Dim>> {
        match &self.content {
            Content::Symbolic(elements) => Some(elements.to_vec()),
            Content::Constant(tensor) if tensor.len() <= MAX_SHAPE_ELEMENTS => {
                (self.dtype.is_integer() || self.dtype == DType::Bool)
                    .then(|| tensor.to_i64().iter().map(|&number| number.into()).collect())
            }
            _ => None,
        }
    }

    pub fn ty(&self) -> TensorType {
        TensorType { dtype: self.dtype, shape: self.shape.to_vec() }
    }

    /// The same elements, labelled as `dtype`. Every element must fit `dtype`.
    pub(crate) fn relabelled(&self, dtype: DType) -> Self {
        match &self.content {
            Content::Constant(tensor) => trtforge_eval::fold_cast(tensor, dtype).into(),
            Content::Flat(flat) => Self {
                dtype,
                content: Content::Flat(Arc::new(flat.relabelled(dtype))),
                ..self.clone()
            },
            Content::Padded(buffer) => self.in_buffer(buffer.relabelled(dtype)),
            _ => Self { dtype, ..self.clone() },
        }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.dtype, ShapeText(&self.shape))
    }
}
