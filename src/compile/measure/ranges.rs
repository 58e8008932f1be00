//! The largest values that samples give each input and node.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};
use trtforge_layers::ElementWiseOperation::{Min, Sub, Sum};
use trtforge_layers::{Layer, LayerKind, Network, TensorId};
use trtforge_passes::precision::{MASK_FILL, Samples, is_bounded, largest_finite};
use trtforge_tensor::{DType, Tensor};

use crate::difference::median;
use crate::partition::Partition;

/// A median is taken over about this many elements.
const FOR_MEDIAN: usize = 1024;

/// The ranges that samples had on one recognised model.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Ranges {
    samples: Samples,
    /// See [`arithmetic_layers`].
    layer_counts: HashMap<String, usize>,
}

/// For each of [`Samples::key`], how many layers compute float32 values.
fn arithmetic_layers(partition: &Partition) -> HashMap<String, usize> {
    let mut counts = HashMap::new();
    for network in partition.segments.iter().map(|segment| &segment.network) {
        let computes = |kind: &LayerKind| {
            !matches!(kind, LayerKind::Constant(_) | LayerKind::Shuffle(_) | LayerKind::Slice(_))
        };
        for layer in network.layers.iter().filter(|layer| computes(&layer.kind)) {
            let is_float = layer.outputs.iter().any(|&id| network[id].dtype == DType::Float32);
            *counts.entry(Samples::key(layer)).or_default() += usize::from(is_float);
        }
    }
    counts
}

impl Ranges {
    pub fn new(samples: Samples, measured: &Partition) -> Self {
        Self { samples, layer_counts: arithmetic_layers(measured) }
    }

    /// Those that hold for the model at other shapes. A node that has more layers there has values that
    /// were not seen.
    pub fn on(&self, recognised: &Partition) -> Samples {
        let (mut samples, counts) = (self.samples.clone(), arithmetic_layers(recognised));
        samples.layers.retain(|key, _| counts.get(key) <= self.layer_counts.get(key));
        samples
    }
}

/// Watches one run of a float32 network.
pub(super) struct Meter<'n> {
    network: &'n Network,
    /// Constants are judged by their own values.
    constants: HashSet<TensorId>,
    /// `None` in a branch that is not taken.
    largest: Vec<Option<f32>>,
    /// For the queries and keys of attention layers, the largest length of one.
    lengths: HashMap<TensorId, f32>,
    /// For what softmaxes read, the largest [`top_score`] along each of their axes.
    top_scores: HashMap<TensorId, HashMap<usize, f32>>,
    /// For what [`saturates`], the largest [`median_size`].
    medians: HashMap<TensorId, f32>,
    /// For each tensor, whether a mask may have entered it since the last matmul or convolution.
    may_be_masked: Vec<bool>,
}

/// The largest size of a row's greatest element. Rows that are wholly masked do not count.
fn top_score(scores: &Tensor, axis: usize, may_be_masked: bool) -> f32 {
    let step = scores.shape()[axis + 1..].iter().product::<usize>();
    let values = scores.to_f32();
    let tops = values.chunks((scores.shape()[axis] * step).max(1)).flat_map(|block| {
        (0..step).map(move |at| block[at..].iter().step_by(step).fold(f32::MIN, |a, &b| a.max(b)))
    });
    let is_masked = |top: f32| may_be_masked && f64::from(top) <= -MASK_FILL / 2.0;
    tops.filter(|&top| top > f32::MIN && !is_masked(top)).map(f32::abs).fold(0.0, f32::max)
}

/// The input of an activation that levels off on both sides.
fn saturates(layer: &Layer) -> Option<TensorId> {
    match layer.kind {
        LayerKind::Activation { .. } if is_bounded(&layer.kind) => layer.inputs[0],
        _ => None,
    }
}

fn median_size(tensor: &Tensor) -> f32 {
    let values = tensor.to_f32();
    let some = values.iter().step_by((values.len() / FOR_MEDIAN) | 1);
    median(some.map(|x| x.abs().into()).filter(|size: &f64| size.is_finite())) as f32
}

impl<'n> Meter<'n> {
    pub fn new(network: &'n Network) -> Self {
        let layers = || network.layers.iter();
        let constants = layers()
            .filter(|layer| layer.inputs.is_empty())
            .flat_map(|layer| layer.outputs.clone());
        let attentions = layers().filter(|layer| matches!(layer.kind, LayerKind::Attention { .. }));
        let lengths = attentions.flat_map(|layer| layer.operands().take(2)).map(|id| (id, 0.0));
        let mut top_scores = HashMap::<_, HashMap<_, _>>::new();
        for layer in layers() {
            if let (LayerKind::SoftMax { axis }, &[Some(id)]) = (&layer.kind, &layer.inputs[..]) {
                top_scores.entry(id).or_default().insert(*axis, 0.0);
            }
        }
        let may_be_masked = network.downstream(|layer, follows| match &layer.kind {
            LayerKind::Select | LayerKind::ElementWise(Min | Sub | Sum) => true,
            kind => follows && !kind.is_product(),
        });
        Self {
            network,
            may_be_masked,
            top_scores,
            medians: layers().filter_map(saturates).map(|id| (id, 0.0)).collect(),
            constants: constants.collect(),
            largest: vec![None; network.tensors.len()],
            lengths: lengths.collect(),
        }
    }

    pub fn see(&mut self, id: TensorId, tensor: &Tensor) {
        if !self.constants.contains(&id) {
            let largest = self.largest[id.index()].get_or_insert(0.0);
            *largest = largest.max(largest_finite(tensor));
        }
        for (axis, top) in self.top_scores.get_mut(&id).into_iter().flatten() {
            *top = top.max(top_score(tensor, *axis, self.may_be_masked[id.index()]));
        }
        if let Some(median) = self.medians.get_mut(&id) {
            *median = median.max(median_size(tensor));
        }
        if let Some(longest) = self.lengths.get_mut(&id) {
            let length = |row: &[f32]| row.iter().map(|x| x * x).sum::<f32>().sqrt();
            *longest = tensor
                .to_f32()
                .chunks(tensor.shape()[3].max(1))
                .map(length)
                .fold(*longest, f32::max);
        }
    }

    /// `is_usual` is false for generated inputs that are far larger or smaller than 1.
    pub fn add_to(self, samples: &mut Samples, is_usual: bool) {
        let record = |sizes: &mut HashMap<String, f32>, name: &str, value: Option<f32>| {
            if let Some(value) = value {
                sizes
                    .entry(name.into())
                    .and_modify(|size| *size = size.max(value))
                    .or_insert(value);
            }
        };
        for port in self.network.inputs.iter().filter(|_| is_usual) {
            record(&mut samples.inputs, &port.name, self.largest[port.tensor.index()]);
        }
        for layer in self.network.layers.iter().filter(|layer| !layer.inputs.is_empty()) {
            let key = Samples::key(layer);
            for id in &layer.outputs {
                record(&mut samples.layers, &key, self.largest[id.index()].filter(|_| is_usual));
            }
            if let (LayerKind::SoftMax { axis }, Some(id)) = (&layer.kind, layer.inputs[0]) {
                record(&mut samples.saturations, &key, Some(self.top_scores[&id][axis]));
            }
            let median = saturates(layer).filter(|_| is_usual).map(|id| self.medians[&id]);
            record(&mut samples.saturations, &key, median);
            if is_usual && matches!(layer.kind, LayerKind::Attention { .. }) {
                let bound = layer.operands().take(2).map(|id| self.lengths[&id]).product();
                record(
                    &mut samples.scores,
                    &key,
                    self.largest[layer.outputs[0].index()].map(|_| bound),
                );
            }
        }
    }
}
