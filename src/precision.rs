//! The precisions that users choose among.

use serde::{Deserialize, Serialize};
use trtforge_tensor::DType;

/// The arithmetic that an engine may use.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Precision {
    /// The model's own types, with exact float32 matmuls.
    #[default]
    Fp32,
    /// The same, but the GPU may round the operands of float32 matmuls to 10 bits.
    Tf32,
    /// Float16, except where that could overflow, underflow or lose integers.
    Fp16,
    /// The same in bfloat16.
    Bf16,
    /// Weights and activations in 8-bit integers, and the rest as for `Fp16`.
    Int8,
    /// The same in float8 E4M3.
    Fp8,
    /// Matmuls' weights in 4-bit integers, and the rest as for `Fp16`.
    Int4,
    /// Matmuls' weights and activations in 4-bit floats, and the rest as for `Fp16`.
    Nvfp4,
}

impl Precision {
    pub(crate) fn half_type(self) -> Option<DType> {
        match self {
            Self::Fp16 | Self::Int8 | Self::Fp8 | Self::Int4 | Self::Nvfp4 => Some(DType::Float16),
            Self::Bf16 => Some(DType::BFloat16),
            Self::Fp32 | Self::Tf32 => None,
        }
    }

    /// The 16-bit type that a model loses, if it is saved in it.
    pub(crate) fn other_half_type(self) -> Option<DType> {
        match self {
            Self::Fp16 => Some(DType::BFloat16),
            Self::Bf16 => Some(DType::Float16),
            _ => None,
        }
    }

    /// The budget if [`max_error`](crate::QuantizationSettings::max_error) is not set. `None` unless this quantizes.
    pub fn default_max_error(self) -> Option<f64> {
        match self {
            Self::Fp32 | Self::Tf32 | Self::Fp16 | Self::Bf16 => None,
            Self::Int8 | Self::Fp8 => Some(0.15),
            Self::Int4 | Self::Nvfp4 => Some(0.2),
        }
    }
}
