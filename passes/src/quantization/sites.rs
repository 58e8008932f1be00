//! Finds the layers whose weights can be quantized.

use std::collections::HashSet;
use std::sync::Arc;

use ndarray::{Array2, ArrayView2};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use trtforge_layers::{GatherMode, Layer, LayerKind, MatrixOperation, Network, Origins, TensorId};
use trtforge_tensor::{Tensor, vectorized};

use super::{Format, Scheme};

/// Tensor cores gain nothing on fewer channels, and float8 kernels need a multiple of it.
const FEWEST_CHANNELS: usize = 16;
/// A smaller table, such as one of positions, saves too little to be worth an error.
const SMALLEST_TABLE: usize = 1 << 16;

/// A hash of a layer's weights that does not depend on whether they are stored transposed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Fingerprint(u64);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Role {
    Matmul,
    Convolution {
        taps: usize,
        groups: usize,
    },
    /// A Gather of rows. Each row counts as an output channel.
    Table,
}

/// A layer that reads constant float weights, which form a matrix of `[depth, width]`.
#[derive(Clone)]
pub struct Site {
    pub node: Arc<str>,
    /// The layer's index when it was found.
    pub layer: usize,
    /// The activation, or a table's indices.
    pub input: TensorId,
    pub result: TensorId,
    pub(super) role: Role,
    /// How many weights an output channel has.
    pub(super) depth: usize,
    /// The number of output channels.
    pub(super) width: usize,
    pub(super) fingerprint: Fingerprint,
    input_rank: usize,
    weights: Tensor,
    is_width_first: bool,
}

/// The sites of one network, in the order of its layers.
#[derive(Clone, Default)]
pub struct Sites(pub Vec<Site>);

impl Sites {
    pub fn of(network: &Network, pinned: &HashSet<String>) -> Self {
        let origins = Origins::of(network);
        let layers = network.layers.par_iter().enumerate();
        let layers = layers.filter(|(_, layer)| !pinned.contains(&*layer.source));
        let sites = layers.filter_map(|(index, layer)| Site::of(network, index, layer, &origins));
        Self(trtforge_tensor::with_threads(|| sites.collect()))
    }
}

impl Site {
    /// Numbers that a refit of its weights changes, as a variable. Only those with one `owner` may be shared.
    pub(super) fn calibrated(&self, numbers: Tensor, owner: impl std::fmt::Debug) -> Tensor {
        if self.weights.is_variable() {
            numbers.variable(&format!("calibration of {owner:?}"))
        } else {
            numbers
        }
    }

    fn of(network: &Network, index: usize, layer: &Layer, origins: &Origins) -> Option<Self> {
        let value = |id: Option<TensorId>| origins.constant(id?);
        let (role, input, weights, width, is_width_first) = match &layer.kind {
            LayerKind::MatrixMultiply(MatrixOperation::None, right) => {
                let weights =
                    value(layer.inputs[1]).filter(|_| *right != MatrixOperation::Vector)?;
                let &[rows, columns] = weights.shape().last_chunk()?;
                let is_transposed = *right == MatrixOperation::Transpose;
                let width = if is_transposed { rows } else { columns };
                let weights = Some(weights).filter(|weights| weights.len() == rows * columns)?;
                (Role::Matmul, layer.inputs[0]?, weights, width, is_transposed)
            }
            LayerKind::Convolution(convolution) if layer.inputs.len() == 1 => {
                let (taps, groups) = (convolution.window.size.iter().product(), convolution.groups);
                let (kernel, width) = (convolution.kernel.as_ref()?, convolution.output_channels);
                (Role::Convolution { taps, groups }, layer.inputs[0]?, kernel, width, true)
            }
            LayerKind::Gather { mode: GatherMode::Default, axis: 0, .. } => {
                let table = value(layer.inputs[0])
                    .filter(|table| table.rank() == 2 && table.len() >= SMALLEST_TABLE)?;
                (Role::Table, layer.inputs[1]?, table, table.shape()[0], true)
            }
            _ => return None,
        };
        let mut site = Self {
            node: layer.source.clone(),
            layer: index,
            input,
            result: layer.outputs[0],
            role,
            depth: weights.len().checked_div(width)?,
            width,
            fingerprint: Fingerprint(0),
            input_rank: network[input].shape.len(),
            weights: weights.clone(),
            is_width_first,
        };
        let is_worthwhile = weights.dtype().is_float()
            && site.channels().min(width) >= FEWEST_CHANNELS
            && value(Some(input)).is_none();
        site.fingerprint = is_worthwhile.then(|| site.hash_weights())??;
        Some(site)
    }

    /// `None` if a weight is not finite.
    fn hash_weights(&self) -> Option<Fingerprint> {
        let mix = |x: u64| (x ^ (x >> 29)).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(31);
        let (length, [row_step, step]) = match self.is_width_first {
            true => (self.depth, [1, self.width]),
            false => (self.width, [self.width, 1]),
        };
        let kernel = match self.role {
            Role::Convolution { taps, groups } => [taps, groups],
            Role::Matmul | Role::Table => [0, 0],
        };
        let layout = [[self.depth, self.width], kernel].concat();
        let mut sum = layout.into_iter().fold(1, |hash, length| mix(hash ^ length as u64));
        let mut is_finite = true;
        for (row, weights) in self.weights.to_f32().chunks(length).enumerate() {
            let (hash, are_finite) = vectorized(
                #[inline(always)]
                || {
                    let (mut sum, mut is_finite) = (0u64, true);
                    for (at, weight) in weights.iter().enumerate() {
                        let place = (row * row_step + at * step) as u64;
                        sum =
                            sum.wrapping_add(mix(mix((place << 32) | u64::from(weight.to_bits()))));
                        is_finite &= weight.is_finite();
                    }
                    (sum, is_finite)
                },
            );
            (sum, is_finite) = (sum.wrapping_add(hash), is_finite && are_finite);
        }
        is_finite.then_some(Fingerprint(sum))
    }

    /// The weights as `[depth, width]`.
    pub(super) fn matrix(&self) -> Array2<f32> {
        let shape = ndarray::ShapeBuilder::set_f((self.depth, self.width), self.is_width_first);
        let weights = self.weights.to_f32();
        let stored = ArrayView2::from_shape(shape, &weights).expect("they have that size");
        stored.as_standard_layout().into_owned()
    }

    /// The number of the input's channels.
    pub(super) fn channels(&self) -> usize {
        match self.role {
            Role::Convolution { taps, groups } => self.depth / taps * groups,
            Role::Matmul | Role::Table => self.depth,
        }
    }

    pub(super) fn channel_axis(&self) -> usize {
        if self.role == Role::Matmul { self.input_rank - 1 } else { 1 }
    }

    /// Visits each run of weights in `matrix` that one input channel is multiplied by, with that
    /// channel and the run's first column.
    pub(super) fn for_each_run(
        &self,
        matrix: &Array2<f32>,
        mut visit: impl FnMut(usize, [usize; 2], &[f32]),
    ) {
        let (taps, groups) = match self.role {
            Role::Convolution { taps, groups } => (taps, groups),
            Role::Matmul | Role::Table => (1, 1),
        };
        let length = self.width / groups;
        for (index, run) in matrix.as_slice().expect("it is row-major").chunks(length).enumerate() {
            let (row, group) = (index / groups, index % groups);
            visit(group * (self.depth / taps) + row / taps, [row, group * length], run);
        }
    }

    /// The multiplications and additions that a result of this size took.
    pub fn flops(&self, result: &Tensor) -> f64 {
        if self.role == Role::Table { 0.0 } else { 2.0 * result.len() as f64 * self.depth as f64 }
    }

    /// Whether TensorRT has kernels for the layer in this scheme.
    pub(super) fn takes(&self, scheme: Scheme) -> bool {
        let is_aligned = [self.channels(), self.width]
            .into_iter()
            .all(|count| count.is_multiple_of(FEWEST_CHANNELS));
        match (self.role, scheme.format) {
            (Role::Table, _) => scheme == Scheme::INT8_WEIGHTS,
            (_, Format::Int8) => true,
            (Role::Matmul, Format::Fp8) => is_aligned || !scheme.has_activations,
            (Role::Convolution { groups, .. }, Format::Fp8) => is_aligned && groups == 1,
            (Role::Convolution { .. }, Format::Int4 | Format::Nvfp4) => false,
            (Role::Matmul, _) => {
                scheme.block().is_some_and(|block| self.depth.is_multiple_of(block))
                    && self.width.is_multiple_of(2)
            }
        }
    }
}
