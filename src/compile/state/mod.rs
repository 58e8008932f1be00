//! Compiles a model whose session keeps state: a decoder's caches, or outputs that are the next run's inputs.

mod caches;
pub(super) mod carried;
mod prompt;
mod ranges;

use std::sync::Arc;

use trtforge_graph::Model;
use trtforge_layers::{Port, State};
use trtforge_passes::state::{Lengths, add_sampler, keep_caches};
use trtforge_tensor::{Dim, Tensor};

use super::{Compiler, Conversion};
use crate::error::bad_setting;
use crate::partition::{Partition, one_segment_model};
use crate::shapes::state::{PAST, TOKENS};
use crate::{Notice, Output, Profile, Result, Segment};

/// The input with which Optimum's merged decoders choose the branch that takes a past.
const USES_CACHE: &str = "use_cache_branch";
/// Larger caches would not fit TensorRT's dimensions, nor any GPU.
const LARGEST_CONTEXT: usize = 1 << 22;

/// Makes an input a constant, if the model has it.
fn fix_input(model: &mut Model, name: &str, value: impl FnOnce(&[usize]) -> Tensor) {
    let Some(at) = model.graph.inputs.iter().position(|&id| model[id].name == name) else { return };
    let id = model.graph.inputs.remove(at);
    let rank = model[id].declared.take().and_then(|ty| ty.shape).map_or(0, |shape| shape.len());
    model.graph.constants.push((id, value(&vec![1; rank])));
}

impl Compiler {
    /// Each output that is the next run's input, with that input. A decoder may have recurrent layers
    /// too, whose `past` input is named like its `present` output.
    fn carried_pairs(&self, model: &Model) -> Vec<(String, String)> {
        let mut pairs = Vec::from_iter(self.settings.state.clone());
        let caches = self.settings.context.map(|_| caches::find(model));
        let outputs = model.names(&model.graph.outputs);
        for &id in model.graph.inputs.iter().filter(|_| caches.is_some()) {
            let name = &model[id].name;
            let rest = name.strip_prefix("past_key_values").or(name.strip_prefix("past"));
            let output = rest
                .map(|rest| format!("present{rest}"))
                .filter(|output| outputs.contains(&&**output));
            let is_taken = caches.iter().flatten().any(|cache| cache.input == id)
                || pairs.iter().any(|(_, input)| input == name)
                || name.contains("encoder");
            pairs.extend(output.filter(|_| !is_taken).map(|output| (output, name.clone())));
        }
        pairs
    }

    /// The names of the inputs that a session's caller gives.
    pub fn given_inputs<'m>(&self, model: &'m Model) -> Vec<&'m str> {
        let mut names = model.names(&model.graph.inputs);
        if self.settings.has_state() {
            let (pairs, tied) = (self.carried_pairs(model), carried::inputs(model));
            let caches = self.settings.context.map(|_| caches::find(model)).unwrap_or_default();
            names.retain(|name| {
                let is_state = pairs.iter().any(|(_, input)| input == name)
                    || caches.iter().any(|cache| model[cache.input].name == *name);
                let is_fixed =
                    *name == State::IS_FIRST || (*name == USES_CACHE && !caches.is_empty());
                !(is_state || is_fixed || tied.contains(name))
            });
        }
        names
    }

    pub(super) fn prepare_state(&self, model: &mut Model) -> Result<()> {
        if self.settings.fallback.is_some() {
            self.settings.refuse_state("a model with nodes on ONNX Runtime")?;
        }
        if let Some(context) = self.settings.context {
            if !(2..=LARGEST_CONTEXT).contains(&context) {
                bad_setting!(
                    Context,
                    "the context must be from 2 to {LARGEST_CONTEXT} tokens, and is {context}"
                );
            }
            fix_input(model, USES_CACHE, |shape| Tensor::from_bools(shape, [true]));
        }
        let pairs = self.carried_pairs(model);
        carried::tie(model, &pairs)
    }
}

impl Conversion<'_> {
    /// The stage `state`, on a whole model after the stage `recognise`.
    pub(super) fn keep_state(&self, partition: &mut Partition) -> Result<()> {
        let segment = &mut partition.segments[0];
        if let Some(capacity) = self.compiler.settings.context {
            let (network, model) = (&segment.network, segment.profiles.span.clone());
            let places = |name: &'static str| {
                let inputs = model.inputs.iter().zip(&network.inputs);
                inputs.flat_map(move |(input, port)| {
                    let axes = (0..input.dims.len())
                        .filter(move |&axis| input.dims[axis].name.as_deref() == Some(name));
                    axes.map(move |axis| (port, axis))
                })
            };
            let [past, tokens] = [PAST, TOKENS].map(|name| {
                places(name)
                    .next()
                    .map_or(Dim::from(0), |(port, axis)| network[port.tensor].shape[axis].clone())
            });
            let caches: Vec<_> = caches::find(self.model)
                .iter()
                .map(|cache| &*self.model[cache.input].name)
                .collect();
            let mut step = keep_caches(network, &caches, &Lengths { past, tokens, capacity })?;
            if let Some(context) = &mut step.state.context {
                context.token_axes =
                    places(TOKENS).map(|(port, axis)| (port.name.clone(), axis)).collect();
            }
            segment.network = step;
        }
        carried::declare(&mut segment.network)
    }

    /// Adds the choice of a token to a finished step, and gives its segment the step's inputs and outputs.
    pub(super) fn finish_step(&self, partition: &mut Partition, model: &Profile) -> Result<()> {
        let Segment { network, profiles, outputs, .. } = &mut partition.segments[0];
        add_sampler(network)?;
        *profiles = ranges::step_profiles(network, model)?;
        if profiles.each().len() == 1
            && ranges::token_range(model).is_some_and(|tokens| tokens.min == 1 && tokens.max > 1)
        {
            self.compiler.observer.notice(&Notice::OneProfile);
        }
        let output = |port: &Port| {
            let own = outputs
                .iter()
                .find(|output| output.name == port.name && !network.state.hides(&port.name));
            own.cloned()
                .unwrap_or(Output { name: port.name.clone(), dtype: network[port.tensor].dtype })
        };
        *outputs = network.outputs.iter().map(output).collect();
        let names: Vec<_> = outputs.iter().map(|output| &*output.name).collect();
        partition.outer = Arc::new(one_segment_model(&profiles.span.names(), &names));
        Ok(())
    }
}
