//! What quantization has decided for a model.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use trtforge_tensor::{DType, Tensor};

use super::rounding::storable;
use super::sites::Fingerprint;
use super::{Candidate, Scheme, Site};

/// The quantized weights of a model. It is no stored format.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Plan {
    weights: BTreeMap<Fingerprint, Arc<Quantized>>,
    /// Whether its error is measured. If not, it leaves the layers that need float32's digits.
    pub(super) is_measured: bool,
}

/// How the input of some matmuls or convolutions is quantized.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Activations {
    /// Each channel first loses its offset, which the bias makes up for.
    pub offsets: Option<Vec<f32>>,
    /// Each channel is multiplied by its factor, and the weights are divided by it.
    pub factors: Option<Vec<f32>>,
    /// For NVFP4, the scale of the blocks' scales.
    pub scale: f32,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Quantized {
    pub scheme: Scheme,
    /// Whether `codes` and `scales` have a row for each output channel, and not a column.
    pub is_width_first: bool,
    #[serde(with = "whole_tensor")]
    pub codes: Tensor,
    /// Float32, for each output channel and block.
    #[serde(with = "whole_tensor")]
    pub scales: Tensor,
    /// What NVFP4's scales are float8 multiples of.
    pub unit: Option<f32>,
    pub activations: Option<Activations>,
    /// The nodes that the samples ran, each with the share of `activations`' scale that its input needs.
    /// `None` without samples.
    pub nodes: Option<BTreeMap<String, f32>>,
    /// What rounding and offsets take from each output channel on average. Empty without samples.
    pub bias_correction: Vec<f32>,
}

impl Quantized {
    /// The scale of one site's input, if that is quantized.
    pub fn scale_for(&self, site: &Site) -> Option<f32> {
        let share = self.nodes.as_ref()?.get(&*site.node)?;
        Some(storable(self.activations.as_ref()?.scale * share))
    }
}

impl Plan {
    pub fn of<'c>(candidates: impl IntoIterator<Item = &'c Candidate>, is_measured: bool) -> Self {
        let weights = candidates.into_iter().flat_map(|candidate| candidate.weights.clone());
        Self { weights: weights.collect(), is_measured }
    }

    pub(super) fn get(&self, site: &Site) -> Option<&Quantized> {
        let quantized = self.weights.get(&site.fingerprint)?;
        let has_run = quantized.nodes.as_ref().is_none_or(|nodes| nodes.contains_key(&*site.node));
        (has_run && site.takes(quantized.scheme)).then_some(quantized)
    }
}

mod whole_tensor {
    use super::*;

    pub fn serialize<S: serde::Serializer>(tensor: &Tensor, to: S) -> Result<S::Ok, S::Error> {
        (tensor.dtype(), tensor.shape(), tensor.bytes()).serialize(to)
    }

    pub fn deserialize<'d, D: serde::Deserializer<'d>>(from: D) -> Result<Tensor, D::Error> {
        let (dtype, shape, bytes): (DType, _, _) = Deserialize::deserialize(from)?;
        Tensor::from_bytes(dtype, shape, bytes).map_err(serde::de::Error::custom)
    }
}
