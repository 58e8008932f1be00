//! The TensorRT and the GPUs that a network is for.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use trtforge_tensor::DType;

use crate::{Layer, LayerKind, Network, ParserVersion};

/// A TensorRT product and version.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Release {
    /// TensorRT-RTX 1.7.
    #[default]
    Rtx1_7,
    /// TensorRT 11.
    Enterprise11,
    /// Any TensorRT from this one on, through its ONNX parser.
    Parser(ParserVersion),
}

/// A GPU generation that TensorRT-RTX builds for, with the number that it has there.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::VariantArray,
    strum::VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[repr(i32)]
pub enum Architecture {
    /// The GPU of this machine, which must be the only one in a target.
    Current = 1,
    Sm75 = 75,
    Sm80 = 80,
    Sm86 = 86,
    Sm89 = 89,
    Sm120 = 120,
    Sm121 = 121,
}

/// A family of kernels that TensorRT's builder chooses among, with its number there.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::EnumString,
    strum::VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
pub enum TacticSource {
    EdgeMaskConvolutions = 0,
    JitConvolutions = 1,
}

/// What a network is converted for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Target {
    /// A build converts the model again if the installed TensorRT is another release.
    pub release: Release,
    /// An empty list leaves the choice to TensorRT. With `None`, so does an engine that is saved,
    /// and one that is run at once is for the current GPU.
    pub gpus: Option<Vec<Architecture>>,
    /// The number of the GPU that counts as the current one.
    pub current_gpu: usize,
}

/// A layer whose type one of the target's GPUs lacks.
#[derive(Debug, thiserror::Error)]
#[error("the target {gpu} has no {dtype}, which node `{node}` uses; that needs {oldest} or newer")]
pub struct UnsupportedType {
    pub node: Arc<str>,
    pub dtype: DType,
    pub gpu: Architecture,
    pub oldest: Architecture,
}

fn oldest_with(dtype: DType) -> Architecture {
    match dtype {
        DType::BFloat16 | DType::Int4 => Architecture::Sm80,
        DType::Float8E4M3Fn => Architecture::Sm89,
        DType::Float4E2M1 => Architecture::Sm120,
        _ => Architecture::Sm75,
    }
}

impl Architecture {
    /// The oldest GPU that has all of the network's types.
    pub fn oldest_for(network: &Network) -> Self {
        let results = network.layers.iter().flat_map(|layer| &layer.outputs);
        results.map(|&id| oldest_with(network[id].dtype)).max().unwrap_or(Self::Sm75)
    }
}

impl Target {
    /// The GPUs that the network's engine runs on. TensorRT-RTX's own choice is Ampere and newer,
    /// less those that lack one of the network's types.
    pub fn gpus_for(&self, network: &Network) -> Vec<Architecture> {
        match &self.gpus {
            _ if self.release != Release::Rtx1_7 => vec![Architecture::Current],
            Some(gpus) if !gpus.is_empty() => gpus.clone(),
            _ => {
                let oldest = Architecture::oldest_for(network).max(Architecture::Sm80);
                let all = <Architecture as strum::VariantArray>::VARIANTS.iter();
                all.copied().filter(|&gpu| gpu >= oldest).collect()
            }
        }
    }

    /// The oldest of the GPUs that are named, if it lacks this type, and the oldest that has it.
    pub fn lacks(&self, dtype: DType) -> Option<[Architecture; 2]> {
        let named = self.gpus.iter().flatten().copied().filter(|&gpu| gpu != Architecture::Current);
        let (gpu, oldest) = (named.min()?, oldest_with(dtype));
        (gpu < oldest).then_some([gpu, oldest])
    }

    /// The node of a float32 matmul, if the target has Turing, for which TensorRT-RTX builds none.
    pub fn float32_matmul_on_turing<'n>(&self, network: &'n Network) -> Option<&'n str> {
        let has_turing = self.release == Release::Rtx1_7
            && self.gpus.iter().flatten().any(|&gpu| gpu == Architecture::Sm75);
        let is_float32_matmul = |layer: &&Layer| {
            matches!(layer.kind, LayerKind::MatrixMultiply(..))
                && network[layer.outputs[0]].dtype == DType::Float32
        };
        network
            .layers
            .iter()
            .filter(|_| has_turing)
            .find(is_float32_matmul)
            .map(|layer| &*layer.source)
    }

    /// TensorRT would report such a type as the failure of whichever node comes first.
    pub fn check_types(&self, network: &Network) -> Result<(), UnsupportedType> {
        for layer in &network.layers {
            for dtype in layer.outputs.iter().map(|&id| network[id].dtype) {
                if let Some([gpu, oldest]) = self.lacks(dtype) {
                    return Err(UnsupportedType { node: layer.source.clone(), dtype, gpu, oldest });
                }
            }
        }
        Ok(())
    }
}
