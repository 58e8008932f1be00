//! The quantized formats, and the numbers that each can hold.

use std::fmt;

use serde::{Deserialize, Serialize};
use trtforge_layers::NVFP4_BLOCK;
use trtforge_tensor::{DType, WHOLE_NUMBERS};

/// TensorRT 10.3 takes int4 in blocks of 64 and 128 only. TensorRT-RTX takes smaller ones, which lose less.
const INT4_BLOCK: usize = 64;
const SMALL_INT4_BLOCK: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Format {
    /// With a scale for each output channel.
    Int8,
    /// E4M3, with a scale for each output channel.
    Fp8,
    /// With a 16-bit scale for each block of inputs.
    Int4,
    /// E2M1, with a float8 scale for each block of inputs, and one scale for those.
    Nvfp4,
}

/// A format, and whether activations get it too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scheme {
    pub format: Format,
    pub has_activations: bool,
    /// For int4.
    pub has_small_blocks: bool,
}

impl Format {
    pub fn dtype(self) -> DType {
        match self {
            Self::Int8 => DType::Int8,
            Self::Fp8 => DType::Float8E4M3Fn,
            Self::Int4 => DType::Int4,
            Self::Nvfp4 => DType::Float4E2M1,
        }
    }

    pub fn of(dtype: DType) -> Option<Self> {
        [Self::Int8, Self::Fp8, Self::Int4, Self::Nvfp4]
            .into_iter()
            .find(|format| format.dtype() == dtype)
    }

    /// Integers reach one step further below 0 than above it.
    pub(super) fn lowest(self) -> f32 {
        -self.largest() - f32::from(matches!(self, Self::Int8 | Self::Int4))
    }

    pub(super) fn largest(self) -> f32 {
        match self {
            Self::Int8 => 127.0,
            Self::Fp8 => 448.0,
            Self::Int4 => 7.0,
            Self::Nvfp4 => 6.0,
        }
    }

    /// Gives the nearest number of the format, as a Quantize layer does. This form vectorizes: adding
    /// 1.5 · 2²³ steps to a float32 rounds it to whole steps.
    pub(super) fn rounder(self) -> impl Fn(f32) -> f32 + Copy {
        let (lowest, highest) = (self.lowest(), self.largest());
        let (step_in_binades, least_step) = match self {
            Self::Int8 | Self::Int4 => (0.0, 1.0),
            Self::Fp8 => (1.0 / 8.0, 1.0 / 512.0),
            Self::Nvfp4 => (0.5, 0.5),
        };
        let at_least = |x: f32, least: f32| if x > least { x } else { least };
        move |x| {
            let x = -at_least(-at_least(x, lowest), -highest);
            let binade = f32::from_bits(x.to_bits() & f32::INFINITY.to_bits());
            let shift = at_least(binade * step_in_binades, least_step) * WHOLE_NUMBERS;
            (x + shift) - shift
        }
    }
}

impl Scheme {
    pub(crate) const INT8_WEIGHTS: Self =
        Self { format: Format::Int8, has_activations: false, has_small_blocks: false };

    /// How many of an output channel's weights share a scale. `None` for all.
    pub(super) fn block(self) -> Option<usize> {
        match self.format {
            Format::Int8 | Format::Fp8 => None,
            Format::Int4 => Some(if self.has_small_blocks { SMALL_INT4_BLOCK } else { INT4_BLOCK }),
            Format::Nvfp4 => Some(NVFP4_BLOCK),
        }
    }

    /// The scheme for a layer that this one harms too much. After the last comes float16.
    pub(super) fn wider(self) -> Option<Self> {
        match self.format {
            Format::Int4 => Some(Self::INT8_WEIGHTS),
            Format::Nvfp4 => Some(Self { format: Format::Fp8, ..self }),
            Format::Int8 | Format::Fp8 => None,
        }
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let suffix = if self.has_activations { "" } else { " weights" };
        write!(f, "{}{suffix}", format!("{:?}", self.format).to_lowercase())
    }
}

#[cfg(test)]
mod tests {
    use trtforge_layers::LayerKind;
    use trtforge_tensor::Tensor;

    use super::*;

    #[test]
    fn rounding_agrees_with_the_quantize_layer() {
        let ties_and_more = (-9000..9000).flat_map(|at| [16.0, 1024.0].map(|per| at as f32 / per));
        let numbers = Tensor::vector(ties_and_more.collect());
        for format in [Format::Int8, Format::Fp8, Format::Int4, Format::Nvfp4] {
            let kind = LayerKind::Quantize { axis: None, to: format.dtype() };
            let inputs = [Some(&numbers), Some(&Tensor::scalar(1f32))];
            let rounded: Vec<_> = numbers.to_f32().iter().map(|&x| format.rounder()(x)).collect();
            assert!(*trtforge_eval::evaluate(&kind, &inputs).unwrap()[0].to_f32() == rounded);
        }
    }
}
