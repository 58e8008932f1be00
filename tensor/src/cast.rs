//! Reading and writing the numbers of any real element type.

use std::borrow::Cow;

use bytemuck::Pod;
use half::{bf16, f16};

use crate::minifloat::Minifloat;
use crate::{DType, Tensor};

/// These methods panic on string and complex tensors; see [`DType::is_real`].
impl Tensor {
    /// Floats are truncated, and `uint64` keeps its bits.
    pub fn to_i64(&self) -> Cow<'_, [i64]> {
        Cow::Owned(match self.dtype() {
            DType::Int64 | DType::UInt64 => return self.storage(),
            DType::Bool => self.mapped(|x: u8| i64::from(x != 0)),
            DType::Int8 => self.mapped::<i8, _>(i64::from),
            DType::Int16 => self.mapped::<i16, _>(i64::from),
            DType::Int32 => self.mapped::<i32, _>(i64::from),
            DType::UInt8 => self.mapped::<u8, _>(i64::from),
            DType::UInt16 => self.mapped::<u16, _>(i64::from),
            DType::UInt32 => self.mapped::<u32, _>(i64::from),
            DType::UInt2 | DType::UInt4 => self.codes().map(i64::from).collect(),
            DType::Int2 | DType::Int4 => {
                let unused = 64 - self.dtype().bits();
                self.codes().map(|code| i64::from(code) << unused >> unused).collect()
            }
            _ => self.to_f64().iter().map(|&x| x as i64).collect(),
        })
    }

    pub fn to_f32(&self) -> Cow<'_, [f32]> {
        if self.dtype() == DType::Float32 {
            return self.storage();
        }
        let mut values = vec![0.0; self.len()];
        self.dtype().widen(&self.storage(), &mut values);
        values.into()
    }

    pub fn to_f64(&self) -> Cow<'_, [f64]> {
        Cow::Owned(match self.dtype() {
            DType::Float64 => return self.storage(),
            DType::Float32 => self.mapped::<f32, _>(f64::from),
            DType::Float16 => self.mapped(f16::to_f64),
            DType::BFloat16 => self.mapped(bf16::to_f64),
            DType::UInt64 => self.mapped(|x: u64| x as f64),
            dtype if dtype.is_integer() || dtype == DType::Bool => {
                self.to_i64().iter().map(|&x| x as f64).collect()
            }
            dtype => {
                let format = Minifloat::of(dtype).expect("the elements are real numbers");
                self.codes().map(|code| format.decode(code)).collect()
            }
        })
    }

    /// Integers that do not fit `dtype` wrap around.
    pub fn from_i64(dtype: DType, shape: &[usize], values: Vec<i64>) -> Self {
        let each = values.iter().copied();
        match (dtype, dtype.bits()) {
            (DType::Bool, _) => Self::from_bools(shape, each.map(|x| x != 0)),
            _ if !dtype.is_integer() => Self::new(shape, values).cast(dtype),
            (_, 64) => Self::from_storage(dtype, shape, values),
            (_, 32) => Self::from_storage(dtype, shape, each.map(|x| x as i32).collect()),
            (_, 16) => Self::from_storage(dtype, shape, each.map(|x| x as i16).collect()),
            _ => Self::from_codes(dtype, shape, each.map(|x| x as u8)),
        }
    }

    pub fn from_f32(dtype: DType, shape: &[usize], values: Vec<f32>) -> Self {
        Self::new(shape, values).cast(dtype)
    }

    /// Converts as C does: to floats by rounding to nearest even, and to integers by truncating
    /// and wrapping. Floats of eight bits and fewer saturate.
    pub fn cast(&self, to: DType) -> Self {
        let (from, shape) = (self.dtype(), self.shape());
        match to {
            _ if to == from => self.clone(),
            DType::Float64 => Self::new(shape, self.to_f64().into_owned()),
            DType::Float32 => Self::new(shape, self.to_f32().into_owned()),
            _ if from == DType::Float32 => {
                let mut bytes = vec![0u8; to.bytes_for(self.len()).expect("the shape was checked")];
                to.narrow(&self.storage(), &mut bytes);
                Self::from_storage(to, shape, bytes)
            }
            DType::Float16 => Self::new(shape, self.rounded(f16::from_f64)),
            DType::BFloat16 => Self::new(shape, self.rounded(bf16::from_f64)),
            DType::Bool => Self::from_bools(shape, self.to_f64().iter().map(|&x| x != 0.0)),
            DType::UInt64 if from.is_float() => {
                Self::new(shape, self.to_f64().iter().map(|&x| x as i128 as u64).collect())
            }
            // ONNX leaves a float outside the range undefined, and its tests expect zero here.
            _ if to.is_integer() && to.bits() < 8 && from.is_float() => {
                let (low, high) = to.integer_range().unwrap_or_default();
                Self::from_i64(
                    to,
                    shape,
                    self.to_i64()
                        .iter()
                        .map(|&x| if (low..=high).contains(&x) { x } else { 0 })
                        .collect(),
                )
            }
            _ if to.is_integer() => Self::from_i64(to, shape, self.to_i64().into_owned()),
            _ => {
                let encode = Minifloat::of(to).expect("the elements are real numbers").encoder();
                Self::from_codes(to, shape, self.rounded(encode).into_iter())
            }
        }
    }

    /// Packs the low bits of each code, for the types of eight bits and fewer.
    pub fn from_codes(dtype: DType, shape: &[usize], codes: impl Iterator<Item = u8>) -> Self {
        let bits = dtype.bits();
        if bits == 8 {
            return Self::from_storage(dtype, shape, codes.collect());
        }
        let mut packed: Vec<u8> = Vec::new();
        for (index, code) in codes.enumerate() {
            let (byte, shift) = (index * bits / 8, index * bits % 8);
            packed.resize(((index + 1) * bits).div_ceil(8), 0);
            let field = ((u16::from(code) & ((1 << bits) - 1)) << shift).to_le_bytes();
            packed[byte..].iter_mut().zip(field).for_each(|(to, from)| *to |= from);
        }
        Self::from_storage(dtype, shape, packed)
    }

    /// Each element's bits in a byte of its own, for the types of eight bits and fewer.
    pub fn codes(&self) -> impl Iterator<Item = u8> {
        self.dtype().codes(self.bytes(), self.len())
    }

    fn mapped<T: Pod, U>(&self, convert: impl Fn(T) -> U) -> Vec<U> {
        self.storage().iter().map(|&x| convert(x)).collect()
    }

    fn rounded<T>(&self, round: impl Fn(f64) -> T) -> Vec<T> {
        self.to_f64().iter().map(|&x| round(x)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_wrap_and_floats_truncate() {
        let integers = Tensor::vector(vec![200i64, -129, 1 << 40]);
        assert_eq!(*integers.cast(DType::Int8).to_i64(), [-56, 127, 0]);
        assert_eq!(*Tensor::vector(vec![2.9f32, -2.9]).cast(DType::Int32).to_i64(), [2, -2]);
        assert_eq!(*Tensor::vector(vec![0.1f32, -0.0]).cast(DType::Bool).to_i64(), [1, 0]);
    }

    #[test]
    fn large_integers_stay_exact() {
        let odd = (1i64 << 53) + 1;
        assert_eq!(*Tensor::scalar(odd).cast(DType::UInt64).cast(DType::Int64).to_i64(), [odd]);
    }

    #[test]
    fn four_bit_elements_are_packed_low_bits_first() {
        let packed = Tensor::from_i64(DType::Int4, &[3], vec![1, -2, 7]);
        assert_eq!(**packed.bytes(), [0xe1, 0x07]);
        assert_eq!(*packed.to_i64(), [1, -2, 7]);
    }
}
