//! Runs of elements to and from float32, in which all floats are computed.

use std::sync::OnceLock;

use half::{bf16, f16};
use rten_simd::ops::{BitOps, Extend, NarrowSaturate};
use rten_simd::{Isa, Simd, SimdOp};

use crate::{DType, Minifloat, Tensor};

/// Float32 has no fractions near this number, so adding it rounds to even, into the lowest bits.
pub const WHOLE_NUMBERS: f32 = 12_582_912.0;

/// Runs `work` with the widest vector instructions of this CPU, in all code that is inlined into it.
#[inline(always)]
pub fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    struct Work<F>(F);
    impl<T, F: FnOnce() -> T> SimdOp for Work<F> {
        type Output = T;

        #[inline(always)]
        fn eval<I: Isa>(self, _: I) -> T {
            self.0()
        }
    }
    Work(work).dispatch()
}

/// The bytes need no alignment. These methods panic on types that are not real numbers.
impl DType {
    /// Reads as many elements from the start of `bytes` as `values` has.
    pub fn widen(self, bytes: &[u8], values: &mut [f32]) {
        let bytes = &bytes[..(values.len() * self.bits()).div_ceil(8)];
        match self {
            Self::Float32 => bytemuck::cast_slice_mut(values).copy_from_slice(bytes),
            Self::Float16 => FromHalves(bytes, values).dispatch(),
            Self::BFloat16 => map(bytes.as_chunks().0, values, |&x| {
                f32::from_bits(u32::from(u16::from_le_bytes(x)) << 16)
            }),
            Self::Int8 => map(bytes, values, |&x| f32::from(x as i8)),
            Self::UInt8 => map(bytes, values, |&x| f32::from(x)),
            Self::Int4 => {
                // Unpacking and converting in one loop vectorizes badly.
                let mut pairs = [[0i8; 2]; 256];
                for (bytes, values) in bytes.chunks(256).zip(values.chunks_mut(512)) {
                    map(bytes, &mut pairs, |&x| [(x << 4) as i8 >> 4, x as i8 >> 4]);
                    map(pairs.as_flattened(), values, |&x| f32::from(x));
                }
            }
            Self::Int32 => map(bytes.as_chunks().0, values, |&x| i32::from_le_bytes(x) as f32),
            // Going through float64 would round these twice.
            Self::Int64 => map(bytes.as_chunks().0, values, |&x| i64::from_le_bytes(x) as f32),
            Self::UInt64 => map(bytes.as_chunks().0, values, |&x| u64::from_le_bytes(x) as f32),
            _ if self.bits() <= 8 => {
                let numbers = self.numbers();
                let number = |code: u8| numbers[usize::from(code)];
                match self.bits() {
                    8 => map(bytes, values, |&code| number(code)),
                    4 if values.len().is_multiple_of(2) => {
                        map(bytes, values.as_chunks_mut().0, |&x| [number(x & 0xf), number(x >> 4)])
                    }
                    _ => self
                        .codes(bytes, values.len())
                        .zip(values)
                        .for_each(|(code, to)| *to = number(code)),
                }
            }
            _ => {
                let run = Tensor::from_storage(self, &[values.len()], bytes.to_vec());
                map(&run.to_f64(), values, |&x| x as f32)
            }
        }
    }

    /// Writes `values` as [`Tensor::cast`] converts them, and fills `bytes`.
    pub fn narrow(self, values: &[f32], bytes: &mut [u8]) {
        match (self, Minifloat::of(self)) {
            (Self::Float32, _) => bytes.copy_from_slice(bytemuck::cast_slice(values)),
            (Self::Float16, _) => ToHalves(values, bytes).dispatch(),
            (Self::BFloat16, _) => {
                map(values, bytes.as_chunks_mut().0, |&x| bf16::from_f32(x).to_le_bytes())
            }
            (Self::Bool, _) => map(values, bytes, |&x| u8::from(x != 0.0)),
            (Self::Int8 | Self::UInt8 | Self::Int4, _) if self.holds_all(values) => {
                self.pack(values, bytes, |x| (x.trunc() + WHOLE_NUMBERS).to_bits() as u8)
            }
            (Self::Int32, _) => {
                map(values, bytes.as_chunks_mut().0, |&x| (x as i64 as i32).to_le_bytes())
            }
            (Self::Int64, _) => map(values, bytes.as_chunks_mut().0, |&x| (x as i64).to_le_bytes()),
            (_, Some(format)) if 8 % self.bits() == 0 => {
                let encode = format.encoder();
                self.pack(values, bytes, |x| encode(x.into()))
            }
            _ => {
                let run = Tensor::vector(values.iter().map(|&x| f64::from(x)).collect());
                bytes.copy_from_slice(run.cast(self).bytes())
            }
        }
    }

    fn holds_all(self, values: &[f32]) -> bool {
        let (low, high) = self.integer_range().unwrap_or_default();
        let holds = |x: f32| (x >= low as f32) & (x <= high as f32);
        vectorized(|| values.iter().fold(true, |all, &x| all & holds(x)))
    }

    /// For the types of eight or four bits.
    fn pack(self, values: &[f32], bytes: &mut [u8], code: impl Fn(f32) -> u8) {
        if self.bits() == 8 {
            return map(values, bytes, |&x| code(x));
        }
        let (pairs, odd) = values.as_chunks();
        map(pairs, bytes, |&[low, high]| code(low) & 0xf | code(high) << 4);
        odd.iter().for_each(|&low| bytes[pairs.len()] = code(low) & 0xf);
    }

    /// What each code stands for, for the types of eight bits and fewer.
    fn numbers(self) -> &'static [f32; 256] {
        static TABLES: [OnceLock<[f32; 256]>; 64] = [const { OnceLock::new() }; 64];
        TABLES[self as usize].get_or_init(|| {
            let codes = Tensor::from_codes(self, &[256], 0..=u8::MAX);
            let numbers = codes.to_f64();
            std::array::from_fn(|code| numbers[code] as f32)
        })
    }

    /// Each element's bits in a byte of its own, for the types of eight bits and fewer.
    pub(crate) fn codes(self, packed: &[u8], count: usize) -> impl Iterator<Item = u8> {
        let bits = self.bits();
        (0..count).map(move |index| {
            let (byte, shift) = (index * bits / 8, index * bits % 8);
            let pair = u16::from_le_bytes([packed[byte], *packed.get(byte + 1).unwrap_or(&0)]);
            ((pair >> shift) & ((1 << bits) - 1)) as u8
        })
    }
}

fn map<T, U>(from: &[T], to: &mut [U], convert: impl Fn(&T) -> U) {
    vectorized(
        #[inline(always)]
        || to.iter_mut().zip(from).for_each(|(to, from)| *to = convert(from)),
    )
}

/// `half` converts slices only if they are aligned, and weights in a mapped file need not be.
struct FromHalves<'a>(&'a [u8], &'a mut [f32]);

impl SimdOp for FromHalves<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let lanes = isa.f32().len();
        let (mut from, mut to) =
            (self.0.chunks_exact(4 * lanes), self.1.chunks_exact_mut(2 * lanes));
        for (from, to) in from.by_ref().zip(to.by_ref()) {
            let halves = isa.u8().load(from).reinterpret_cast();
            isa.f32().store(isa.f16().extend_low(halves), to);
            isa.f32().store(isa.f16().extend_high(halves), &mut to[lanes..]);
        }
        for (&from, to) in from.remainder().as_chunks().0.iter().zip(to.into_remainder()) {
            *to = f16::from_le_bytes(from).to_f32();
        }
    }
}

struct ToHalves<'a>(&'a [f32], &'a mut [u8]);

impl SimdOp for ToHalves<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let lanes = isa.f32().len();
        let (mut from, mut to) =
            (self.0.chunks_exact(2 * lanes), self.1.chunks_exact_mut(4 * lanes));
        for (from, to) in from.by_ref().zip(to.by_ref()) {
            let [low, high] = isa.f32().load_many(from);
            // Despite its name, this overflows to infinity.
            isa.u8().store(isa.f32().narrow_saturate(low, high).reinterpret_cast(), to);
        }
        for (&from, to) in from.remainder().iter().zip(to.into_remainder().as_chunks_mut().0) {
            *to = f16::from_f32(from).to_le_bytes();
        }
    }
}

#[cfg(test)]
mod tests {
    use strum::VariantArray;

    use super::*;

    /// Float64 takes no path of this file.
    #[test]
    fn runs_convert_as_single_float64_numbers_do() {
        let halves = (0..=u16::MAX).map(|bits| f16::from_bits(bits).to_f32());
        let around = |x: f32| {
            [0, 0xfff, 0x1000, 0x1001, 0x7fff, 0x8000]
                .map(|up| f32::from_bits(x.to_bits().wrapping_add(up)))
        };
        // `half` drops the lowest bits of a float64, so it is no judge of numbers just past a tie.
        let is_judged = |x: &f32| x.to_bits().is_multiple_of(8) || x.to_bits() % 8 == 7;
        let all: Vec<f32> = halves.flat_map(around).filter(is_judged).collect();
        let small: Vec<f32> = (-32..=28).map(|quarters| quarters as f32 / 4.0).collect();
        let bits = |x: &f32| if x.is_nan() { 1 } else { x.to_bits() };
        for &dtype in DType::VARIANTS.iter().filter(|dtype| dtype.is_real()) {
            for values in [&all[..], &small, &small[1..]] {
                let wide = Tensor::vector(values.iter().map(|&x| f64::from(x)).collect());
                let expected: Vec<_> =
                    wide.cast(dtype).to_f64().iter().map(|&x| x as f32).collect();
                let mut bytes = vec![0; 1 + dtype.bytes_for(values.len()).unwrap()];
                let mut read = vec![0.0; values.len()];
                dtype.narrow(values, &mut bytes[1..]);
                dtype.widen(&bytes[1..], &mut read);
                let wrong = read.iter().zip(&expected).position(|(a, b)| bits(a) != bits(b));
                assert_eq!(wrong.map(|at| (values[at], read[at], expected[at])), None, "{dtype}");
            }
        }
    }
}
