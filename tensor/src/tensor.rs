use std::borrow::Cow;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, OnceLock};

use bytemuck::Pod;
use bytes::Bytes;

use crate::recipe::{MOST_STEPS, PLACEHOLDER, Recipe, SMALL_BYTES, VARIABLE};
use crate::{DType, Element, ShapeText};

#[derive(Debug, thiserror::Error)]
pub enum TensorError {
    #[error("{dtype}{} takes {expected} bytes, but the data has {found}", ShapeText(.shape))]
    Length { dtype: DType, shape: Vec<usize>, expected: usize, found: usize },
    #[error("the shape {} has too many elements", ShapeText(.0))]
    TooLarge(Vec<usize>),
}

/// Immutable row-major data. Clones share the bytes, which may lie unaligned in a mapped file.
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    data: Data,
}

#[derive(Clone)]
enum Data {
    Plain(Bytes),
    Recipe(Arc<Recipe>),
}

struct Elements<T>(Vec<T>);

impl<T: Pod> AsRef<[u8]> for Elements<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl Tensor {
    /// Wraps little-endian bytes without copying them.
    pub fn from_bytes(dtype: DType, shape: Vec<usize>, data: Bytes) -> Result<Self, TensorError> {
        let expected = Self::size_in_bytes(dtype, &shape)?;
        if expected != data.len() {
            return Err(TensorError::Length { dtype, shape, expected, found: data.len() });
        }
        Ok(Self { dtype, shape, data: Data::Plain(data) })
    }

    /// The storage that a tensor of this type and shape needs.
    pub fn size_in_bytes(dtype: DType, shape: &[usize]) -> Result<usize, TensorError> {
        // Count 0 as 1 at first, so that the strides of an empty tensor cannot overflow either.
        let nonzero = shape.iter().try_fold(1usize, |count, &dim| count.checked_mul(dim.max(1)));
        nonzero
            .filter(|&count| isize::try_from(count).is_ok())
            .and_then(|count| dtype.bytes_for(if shape.contains(&0) { 0 } else { count }))
            .ok_or_else(|| TensorError::TooLarge(shape.to_vec()))
    }

    /// Uses `storage` as the bytes of a tensor of any type.
    ///
    /// # Panics
    /// If the storage does not fill the shape exactly.
    pub fn from_storage<T: Pod + Send>(dtype: DType, shape: &[usize], storage: Vec<T>) -> Self {
        Self::from_bytes(dtype, shape.to_vec(), Bytes::from_owner(Elements(storage)))
            .expect("the elements fill the shape")
    }

    /// # Panics
    /// If the values do not fill the shape exactly.
    pub fn new<T: Element>(shape: &[usize], values: Vec<T>) -> Self {
        Self::from_storage(T::DTYPE, shape, values)
    }

    pub fn scalar<T: Element>(value: T) -> Self {
        Self::new(&[], vec![value])
    }

    pub fn vector<T: Element>(values: Vec<T>) -> Self {
        Self::new(&[values.len()], values)
    }

    /// # Panics
    /// If the values do not fill the shape exactly.
    pub fn from_bools(shape: &[usize], values: impl IntoIterator<Item = bool>) -> Self {
        Self::from_storage(DType::Bool, shape, values.into_iter().map(u8::from).collect())
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// The number of bytes. It reads none.
    pub fn size(&self) -> usize {
        self.dtype.bytes_for(self.len()).expect("the shape was checked")
    }

    /// A recipe makes its bytes at the first call, and keeps them for all clones.
    #[inline]
    pub fn bytes(&self) -> &Bytes {
        match &self.data {
            Data::Plain(bytes) => bytes,
            Data::Recipe(recipe) => recipe.keep(),
        }
    }

    /// The storage read as `T`. It is copied only if it is not aligned for `T`, or a recipe makes it.
    pub fn storage<T: Pod>(&self) -> Cow<'_, [T]> {
        match self.recipe().filter(|recipe| recipe.kept.get().is_none()) {
            Some(recipe) => Cow::Owned(bytemuck::pod_collect_to_vec(&recipe.make())),
            None => bytemuck::try_cast_slice(self.bytes()).map_or_else(
                |_| Cow::Owned(bytemuck::pod_collect_to_vec(self.bytes())),
                Cow::Borrowed,
            ),
        }
    }

    /// The same tensor, as the start of recipes: the model's weight of this name. A recipe stays.
    pub fn named(&self, name: &str) -> Self {
        if self.recipe().is_some() {
            return self.clone();
        }
        let (label, kept) = (name.into(), self.bytes().clone().into());
        let recipe =
            Recipe { label, inputs: Vec::new(), steps: 0, is_variable: false, apply: None, kept };
        Self { data: Data::Recipe(recipe.into()), ..self.clone() }
    }

    /// What `apply` will make of `inputs`. Two steps with one `label` must compute the same.
    pub fn from_step(
        dtype: DType,
        shape: &[usize],
        label: String,
        inputs: Vec<Self>,
        apply: impl Fn(&[Self]) -> Self + Send + Sync + 'static,
    ) -> Self {
        let steps =
            1 + inputs.iter().flat_map(Self::recipe).map(|input| input.steps).sum::<usize>();
        let is_variable = label.starts_with(VARIABLE) || inputs.iter().any(Self::is_variable);
        let (apply, kept) = (Some(Box::new(apply) as _), OnceLock::new());
        let recipe = Recipe { label, inputs, steps, is_variable, apply, kept };
        let tensor = Self { dtype, shape: shape.to_vec(), data: Data::Recipe(recipe.into()) };
        if tensor.size() <= SMALL_BYTES {
            tensor.bytes();
        }
        match steps > MOST_STEPS {
            true if is_variable => tensor.made().variable(""),
            true => tensor.made(),
            false => tensor,
        }
    }

    /// The same tensor, as the model's weight of this name that a refit may replace. It equals no other weight, and
    /// nor does what is made of it.
    pub fn variable(&self, name: &str) -> Self {
        if self.is_variable() {
            return self.clone();
        }
        let (label, inputs) = (format!("{VARIABLE} {name}"), vec![self.named(name)]);
        Self::from_step(self.dtype, &self.shape, label, inputs, |x| x[0].clone())
    }

    /// Whether it is made of a [`Tensor::variable`]. No rewrite may then go by its values.
    pub fn is_variable(&self) -> bool {
        self.recipe().is_some_and(|recipe| recipe.is_variable)
    }

    /// Stands for a weight that TensorRT gets after the build. It reads as zeros.
    pub fn placeholder(dtype: DType, shape: &[usize]) -> Self {
        let zeros = Self::deferred_zeros(dtype, shape);
        Self::from_step(dtype, shape, PLACEHOLDER.into(), vec![zeros], |x| x[0].clone())
    }

    pub fn is_placeholder(&self) -> bool {
        self.recipe().is_some_and(|recipe| recipe.steps > 0 && recipe.label == PLACEHOLDER)
    }

    /// The bytes, if no step has to make them.
    pub fn stored_bytes(&self) -> Option<&Bytes> {
        match self.deferred() {
            Some(recipe) if recipe.label.starts_with(VARIABLE) => recipe.inputs[0].stored_bytes(),
            Some(_) => None,
            None => Some(self.bytes()),
        }
    }

    /// Zeros that take no memory until they are read.
    ///
    /// # Panics
    /// If they are then too many.
    pub fn deferred_zeros(dtype: DType, shape: &[usize]) -> Self {
        let dims = shape.to_vec();
        Self::from_step(dtype, shape, "Zeros".into(), Vec::new(), move |_| {
            let size = Self::size_in_bytes(dtype, &dims).expect("the caller has checked the shape");
            Self::from_storage(dtype, &dims, vec![0u8; size])
        })
    }

    pub fn recipe(&self) -> Option<&Recipe> {
        if let Data::Recipe(recipe) = &self.data { Some(recipe) } else { None }
    }

    /// The recipe that stands for the values in comparisons and hashes, which thus make no weight.
    pub fn deferred(&self) -> Option<&Recipe> {
        self.recipe()
            .filter(|recipe| recipe.is_variable || (recipe.steps > 0 && self.size() > SMALL_BYTES))
    }

    /// A plain tensor with these values. Bytes that a recipe makes for it are freed with it.
    pub fn made(&self) -> Self {
        let bytes = self.recipe().map_or_else(|| self.bytes().clone(), Recipe::make);
        Self { dtype: self.dtype, shape: self.shape.clone(), data: Data::Plain(bytes) }
    }

    /// The same data in another shape.
    ///
    /// # Panics
    /// If the number of elements differs.
    pub fn reshaped(&self, shape: &[usize]) -> Self {
        assert_eq!(self.len(), shape.iter().product::<usize>(), "a reshape keeps the volume");
        Self { dtype: self.dtype, shape: shape.to_vec(), data: self.data.clone() }
    }

    /// A range of the first axis, which must begin and end at a whole byte. It shares the bytes.
    pub fn rows(&self, rows: std::ops::Range<usize>) -> Self {
        let bits = self.shape[1..].iter().product::<usize>() * self.dtype.bits();
        let bytes = self.bytes().slice(rows.start * bits / 8..rows.end * bits / 8);
        Self {
            shape: [&[rows.len()], &self.shape[1..]].concat(),
            data: Data::Plain(bytes),
            ..*self
        }
    }

    /// The same elements in memory of their own. A clone shares them, and may keep a whole file mapped.
    pub fn copied(&self) -> Self {
        Self { data: Data::Plain(self.made().bytes().to_vec().into()), ..self.clone() }
    }
}

/// Bit-for-bit equality, so a NaN equals itself and 0.0 differs from -0.0. A deferred tensor equals
/// only one of the same recipe.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        self.dtype == other.dtype
            && self.shape == other.shape
            && match (self.deferred(), other.deferred()) {
                (None, None) => {
                    self.bytes().as_ptr() == other.bytes().as_ptr() || self.bytes() == other.bytes()
                }
                (Some(a), Some(b)) => {
                    std::ptr::eq(a, b) || (a.label == b.label && a.inputs == b.inputs)
                }
                _ => false,
            }
    }
}

impl Eq for Tensor {}

impl Hash for Tensor {
    /// Hashes only the first bytes, so that mapped weights stay on disk.
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.dtype, &self.shape).hash(state);
        match self.deferred() {
            Some(recipe) => recipe.inputs.hash(state),
            None => self.bytes()[..self.size().min(256)].hash(state),
        }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.dtype, ShapeText(&self.shape))?;
        match self.len() {
            1..=8 if self.dtype.is_float() => write!(f, " {:?}", self.to_f32()),
            1..=8 if self.dtype.is_real() => write!(f, " {:?}", self.to_i64()),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unaligned_data_is_read_correctly() {
        let mut file = vec![0u8];
        file.extend([1.5f32, -2.0].iter().flat_map(|value| value.to_le_bytes()));
        let data = Bytes::from(file).slice(1..);
        let tensor = Tensor::from_bytes(DType::Float32, vec![2], data).unwrap();
        assert_eq!(*tensor.to_f32(), [1.5, -2.0]);
    }

    #[test]
    fn a_recipe_is_made_only_when_read_and_kept_only_on_request() {
        let stored = Tensor::vector(vec![1.5f32; 4096]).named("w");
        let runs = Arc::new(std::sync::Mutex::new(0));
        let halved = || {
            let runs = runs.clone();
            Tensor::from_step(
                DType::Float16,
                &[4096],
                "Cast".into(),
                vec![stored.clone()],
                move |x| {
                    *runs.lock().unwrap() += 1;
                    x[0].cast(DType::Float16)
                },
            )
        };
        let (tensor, count) = (halved(), || *runs.lock().unwrap());
        assert!(std::collections::HashSet::from([halved()]).contains(&tensor));
        assert_eq!((tensor.size(), count()), (8192, 0));
        assert_eq!(tensor.recipe().unwrap().to_string(), "Cast(\"w\")");
        assert_eq!((tensor.to_f32()[7], tensor.made().to_f32()[7], count()), (1.5, 1.5, 2));
        assert_eq!((tensor.bytes().len(), tensor.clone().to_f32()[7], count()), (8192, 1.5, 3));
    }

    #[test]
    fn data_must_fill_the_shape() {
        let error = Tensor::from_bytes(DType::Int64, vec![2], Bytes::from(vec![0; 8])).unwrap_err();
        assert_eq!(error.to_string(), "int64[2] takes 16 bytes, but the data has 8");
        for huge in [vec![1 << 40, 1 << 40], vec![0, 1 << 40, 1 << 40]] {
            let error = Tensor::from_bytes(DType::Int8, huge, Bytes::new()).unwrap_err();
            assert!(matches!(error, TensorError::TooLarge(_)));
        }
    }
}
