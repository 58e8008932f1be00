//! The float formats of eight bits and fewer.

use crate::DType;

#[derive(Clone, Copy, PartialEq)]
enum Specials {
    None,
    /// The top exponent holds infinity and NaN, as in IEEE 754.
    Ieee,
    /// All exponent and mantissa bits set is NaN. There is no infinity.
    NanOnTop,
    /// The code of negative zero is NaN. There is no infinity.
    NanAsNegativeZero,
}

/// A float format of eight bits or fewer.
#[derive(Clone, Copy)]
pub struct Minifloat {
    exponent_bits: u32,
    pub mantissa_bits: u32,
    bias: i32,
    specials: Specials,
}

impl Minifloat {
    pub fn of(dtype: DType) -> Option<Self> {
        let (exponent_bits, mantissa_bits, bias, specials) = match dtype {
            DType::Float4E2M1 => (2, 1, 1, Specials::None),
            DType::Float6E2M3 => (2, 3, 1, Specials::None),
            DType::Float6E3M2 => (3, 2, 3, Specials::None),
            DType::Float8E4M3Fn => (4, 3, 7, Specials::NanOnTop),
            DType::Float8E4M3Fnuz => (4, 3, 8, Specials::NanAsNegativeZero),
            DType::Float8E5M2 => (5, 2, 15, Specials::Ieee),
            DType::Float8E5M2Fnuz => (5, 2, 16, Specials::NanAsNegativeZero),
            DType::Float8E8M0 => (8, 0, 127, Specials::NanOnTop),
            _ => return None,
        };
        Some(Self { exponent_bits, mantissa_bits, bias, specials })
    }

    pub fn largest(self) -> f64 {
        self.magnitude(self.largest_finite_code())
    }

    /// The exponent of the smallest normal number.
    pub fn least_exponent(self) -> i32 {
        i32::from(self.mantissa_bits > 0) - self.bias
    }

    /// What a number beyond the largest becomes, without saturation.
    pub fn overflow(self) -> f64 {
        match self.specials {
            Specials::None => self.largest(),
            Specials::Ieee => f64::INFINITY,
            Specials::NanOnTop | Specials::NanAsNegativeZero => f64::NAN,
        }
    }

    /// The mask of the sign bit. Zero for E8M0, which has no sign.
    fn sign_bit(self) -> u32 {
        (1 << (self.exponent_bits + self.mantissa_bits)) & 0xff
    }

    fn all_ones(self) -> u32 {
        (1 << (self.exponent_bits + self.mantissa_bits)) - 1
    }

    fn largest_finite_code(self) -> u32 {
        match self.specials {
            Specials::None | Specials::NanAsNegativeZero => self.all_ones(),
            Specials::NanOnTop => self.all_ones() - 1,
            Specials::Ieee => self.all_ones() - (1 << self.mantissa_bits),
        }
    }

    fn magnitude(self, code: u32) -> f64 {
        let steps = f64::from(1 << self.mantissa_bits);
        let exponent = (code >> self.mantissa_bits) as i32;
        let fraction = f64::from(code & ((1 << self.mantissa_bits) - 1)) / steps;
        if exponent == 0 && self.mantissa_bits > 0 {
            fraction * 2f64.powi(1 - self.bias)
        } else {
            (1.0 + fraction) * 2f64.powi(exponent - self.bias)
        }
    }

    pub(crate) fn decode(self, code: u8) -> f64 {
        let negative = u32::from(code) & self.sign_bit() != 0;
        let code = u32::from(code) & self.all_ones();
        let past_finite = code.saturating_sub(self.largest_finite_code());
        let magnitude = match (self.specials, past_finite) {
            (Specials::NanAsNegativeZero, _) if negative && code == 0 => f64::NAN,
            (_, 0) => self.magnitude(code),
            (Specials::Ieee, 1) => f64::INFINITY,
            _ => f64::NAN,
        };
        if negative { -magnitude } else { magnitude }
    }

    /// An encoder that rounds to nearest, ties to even. Values out of range saturate, except that
    /// an infinity is kept if the format has one.
    pub(crate) fn encoder(self) -> impl Fn(f64) -> u8 {
        let (smallest, largest) = (self.magnitude(0), self.largest());
        move |value| {
            if value.is_nan() {
                let unsigned_zero = self.specials == Specials::NanAsNegativeZero;
                return if unsigned_zero { self.sign_bit() } else { self.all_ones() } as u8;
            }
            let magnitude = value.abs().clamp(smallest, largest);
            let exponent = ((magnitude.to_bits() >> 52) as i32 - 1023).max(self.least_exponent());
            let per_unit =
                f64::from_bits(((1023 + self.mantissa_bits as i32 - exponent) as u64) << 52);
            let steps = magnitude * per_unit;
            let below = ((exponent + self.bias - 1) << self.mantissa_bits) + steps as i32;
            let rest = steps - f64::from(steps as i32);
            let up = (rest > 0.5) | ((rest == 0.5) & (below % 2 == 1));
            let is_infinite = value.is_infinite() && self.specials == Specials::Ieee;
            let code = below as u32 + u32::from(up) + u32::from(is_infinite);
            let keeps_sign = code != 0 || self.specials != Specials::NanAsNegativeZero;
            (if value.is_sign_negative() && keeps_sign { code | self.sign_bit() } else { code })
                as u8
        }
    }
}

#[cfg(test)]
mod tests {
    use strum::VariantArray;

    use super::*;

    #[test]
    fn the_largest_values_are_those_of_the_specifications() {
        for (dtype, largest) in [
            (DType::Float4E2M1, 6.0),
            (DType::Float6E2M3, 7.5),
            (DType::Float6E3M2, 28.0),
            (DType::Float8E4M3Fn, 448.0),
            (DType::Float8E4M3Fnuz, 240.0),
            (DType::Float8E5M2, 57344.0),
            (DType::Float8E5M2Fnuz, 57344.0),
            (DType::Float8E8M0, 2f64.powi(127)),
        ] {
            let format = Minifloat::of(dtype).unwrap();
            assert_eq!(format.decode(format.encoder()(1e300)), largest, "{dtype}");
        }
    }

    #[test]
    fn every_finite_code_survives_a_round_trip() {
        for &dtype in DType::VARIANTS {
            let Some(format) = Minifloat::of(dtype) else { continue };
            let encode = format.encoder();
            for code in (0..1u32 << dtype.bits()).map(|code| code as u8) {
                if format.decode(code).is_finite() {
                    assert_eq!(encode(format.decode(code)), code, "{dtype}");
                }
            }
        }
    }
}
