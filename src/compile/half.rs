//! Turns the settings for half precision into a policy, and calibrates it.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};
use trtforge_graph::{Model, Node, Selector};
use trtforge_layers::{LayerKind, TensorId};
use trtforge_passes::precision::{Policy, Samples, largest_finite};
use trtforge_tensor::{DType, Tensor};

use super::compiled::Conversion;
use crate::error::bad_setting;
use crate::partition::Executor;
use crate::partition::Partition;
use crate::samples::SampleFiles;
use crate::shapes::Unbounded;
use crate::{Error, Fallback, Profiles, Result, Segment};

/// The ranges that samples had on one recognised model.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Ranges {
    samples: Samples,
    /// See [`arithmetic_layers`].
    layer_counts: HashMap<String, usize>,
}

/// For each node, how many of its layers compute float32 values.
fn arithmetic_layers(partition: &Partition) -> HashMap<String, usize> {
    let mut counts = HashMap::new();
    for network in partition.segments.iter().map(|segment| &segment.network) {
        let computes = |kind: &LayerKind| {
            !matches!(kind, LayerKind::Constant(_) | LayerKind::Shuffle(_) | LayerKind::Slice(_))
        };
        for layer in network.layers.iter().filter(|layer| computes(&layer.kind)) {
            let is_float = layer.outputs.iter().any(|&id| network[id].dtype == DType::Float32);
            *counts.entry(layer.source.to_string()).or_default() += usize::from(is_float);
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
        samples.nodes.retain(|node, _| counts.get(node) <= self.layer_counts.get(node));
        samples
    }
}

impl Conversion<'_> {
    /// `None` unless the precision has 16 bits. It has seen no samples.
    pub fn policy(&self, profiles: &Profiles) -> Option<Policy> {
        let settings = &self.compiler.settings;
        Some(Policy {
            pinned: pinned_nodes(&settings.half.float32, self.model),
            narrows_ports: settings.half.inputs_and_outputs,
            model_inputs: Some(profiles.span.names().into_iter().map(String::from).collect()),
            ..Policy::new(settings.precision.half_type()?)
        })
    }

    /// Gives the policy the ranges on the samples. `partition` is the model as recognised for `profiles`.
    pub fn measure_ranges(
        &self,
        (profiles, partition): (&Profiles, &Partition),
        fallback: Option<&Fallback>,
        policy: &mut Policy,
    ) -> Result<()> {
        let (Some(place), model) = (&self.compiler.settings.calibration, self.model) else {
            return Ok(());
        };
        let (mut samples, mut sampled) = (Vec::new(), Vec::new());
        let observer = &*self.compiler.observer;
        let files =
            SampleFiles::scan(place, (model, &profiles.span), observer, |sample, inputs| {
                if profiles.fit(&inputs).is_err() {
                    sampled.push(
                        sample.blame(self.compiler.profiles(model, Unbounded::From(&inputs)))?.span,
                    );
                }
                samples.push(sample);
                Ok(())
            })?;
        let profiles = Profiles::from(
            Profiles::new([vec![profiles.span.clone()], sampled.clone()].concat())?.span,
        );
        let widened =
            (!sampled.is_empty()).then(|| self.recognise(&profiles, fallback)).transpose()?;
        let float32 = widened.as_ref().unwrap_or(partition);
        let mut executor = Executor::new(float32.outer.clone());
        let measured = samples.iter().try_for_each(|sample| {
            if observer.is_cancelled() {
                return Err(Error::Cancelled);
            }
            let observe = |number: usize, inputs: &[Tensor]| {
                observe(&float32.segments[number], inputs, policy, &mut |_, _| {})
            };
            let inputs = profiles.fit(&sample.read()?);
            sample.blame(inputs.and_then(|inputs| executor.run(&inputs, &(), observe))).map(drop)
        });
        policy.samples = Ranges::new(std::mem::take(&mut policy.samples), float32).on(partition);
        files.check_unchanged().and(measured)
    }
}

pub(crate) fn pinned_nodes(selector: &Selector, model: &Model) -> HashSet<String> {
    if selector.is_empty() {
        return HashSet::new();
    }
    // Partitioning renames the nodes that share a name.
    let mut renamed = model.clone();
    renamed.make_names_unique();
    let nodes = model.graph.nodes.iter().chain(&renamed.graph.nodes);
    let pinned = nodes.flat_map(Node::with_inner_nodes).filter(|node| selector.matches(node));
    pinned.flat_map(Node::with_inner_nodes).map(|node| node.name.clone()).collect()
}

/// Runs a float32 segment, and records the largest value of each of its inputs and nodes.
/// `watch` sees every tensor.
pub(crate) fn observe(
    segment: &Segment,
    inputs: &[Tensor],
    policy: &mut Policy,
    watch: trtforge_eval::Observe,
) -> Result<Vec<Tensor>> {
    let network = &segment.network;
    // Constants are judged by their own values.
    let constants = network
        .layers
        .iter()
        .filter(|layer| layer.inputs.is_empty())
        .flat_map(|layer| &layer.outputs);
    let constants: HashSet<_> =
        constants.filter(|&&id| network.outputs.iter().all(|port| port.tensor != id)).collect();
    let mut largest: Vec<Option<f32>> = vec![None; network.tensors.len()];
    let outputs = trtforge_eval::run_observed(
        network,
        &segment.engine_inputs(inputs)?,
        &mut |id, tensor| {
            watch(id, tensor);
            if !constants.contains(&id) {
                largest[id.index()] =
                    Some(largest[id.index()].unwrap_or(0.0).max(largest_finite(tensor)));
            }
        },
    )?;
    let mut ports = network.inputs.iter().chain(&network.outputs).filter(|_| policy.narrows_ports);
    if let Some(port) = ports.find(|port| largest[port.tensor.index()] > Some(policy.largest())) {
        bad_setting!(
            HalfInputsAndOutputs,
            "on the samples, `{}` is too large for {}",
            port.name,
            policy.dtype
        );
    }
    // A branch that is not taken has no values.
    let record = |sizes: &mut HashMap<String, f32>, name: &str, id: TensorId| {
        if let Some(value) = largest[id.index()] {
            sizes.entry(name.into()).and_modify(|size| *size = size.max(value)).or_insert(value);
        }
    };
    network
        .inputs
        .iter()
        .for_each(|port| record(&mut policy.samples.inputs, &port.name, port.tensor));
    for layer in network.layers.iter().filter(|layer| !layer.inputs.is_empty()) {
        layer.outputs.iter().for_each(|&id| record(&mut policy.samples.nodes, &layer.source, id));
    }
    Ok(segment.model_outputs(&outputs))
}
