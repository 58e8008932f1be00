use std::borrow::Cow;
use std::fmt;
use std::hash::{Hash, Hasher};

use bytemuck::Pod;
use bytes::Bytes;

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
    data: Bytes,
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
        Ok(Self { dtype, shape, data })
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

    pub fn bytes(&self) -> &Bytes {
        &self.data
    }

    /// The storage read as `T`, copied only if it is not aligned for `T`.
    pub fn storage<T: Pod>(&self) -> Cow<'_, [T]> {
        match bytemuck::try_cast_slice(&self.data) {
            Ok(aligned) => Cow::Borrowed(aligned),
            Err(_) => Cow::Owned(bytemuck::pod_collect_to_vec(&self.data)),
        }
    }

    /// The same data in another shape.
    ///
    /// # Panics
    /// If the number of elements differs.
    pub fn reshaped(&self, shape: &[usize]) -> Self {
        assert_eq!(self.len(), shape.iter().product::<usize>(), "a reshape keeps the volume");
        Self { dtype: self.dtype, shape: shape.to_vec(), data: self.data.clone() }
    }

    /// The same elements in memory of their own. A clone shares them, and may keep a whole file mapped.
    pub fn copied(&self) -> Self {
        Self { data: self.data.to_vec().into(), ..self.clone() }
    }
}

/// Bit-for-bit equality, so a NaN equals itself and 0.0 differs from -0.0.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        self.dtype == other.dtype
            && self.shape == other.shape
            && (self.data.as_ptr() == other.data.as_ptr() || self.data == other.data)
    }
}

impl Eq for Tensor {}

impl Hash for Tensor {
    /// Hashes only the first bytes, so that mapped weights stay on disk.
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.dtype, &self.shape, &self.data[..self.data.len().min(256)]).hash(state);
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
    fn data_must_fill_the_shape() {
        let error = Tensor::from_bytes(DType::Int64, vec![2], Bytes::from(vec![0; 8])).unwrap_err();
        assert_eq!(error.to_string(), "int64[2] takes 16 bytes, but the data has 8");
        for huge in [vec![1 << 40, 1 << 40], vec![0, 1 << 40, 1 << 40]] {
            let error = Tensor::from_bytes(DType::Int8, huge, Bytes::new()).unwrap_err();
            assert!(matches!(error, TensorError::TooLarge(_)));
        }
    }
}
