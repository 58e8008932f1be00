//! Gives a compiled model other weights. It is converted again with the types that it has, and the result must
//! be the same network but for its placeholders. So whatever a rewrite made of a value, a refit is right or refused.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use trtforge_layers::{Assumptions, Network};
use trtforge_passes::precision::{KeptTypes, Policy, TypePlan};
use trtforge_passes::quantization::Form;

use super::{Compiled, Compiler, Conversion, Retry};
use crate::partition::Partition;
use crate::weights::Weighted;
use crate::{Error, Profiles, Refit, Result, WeightStorage};

/// What a stripped engine was built for, apart from its weights.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Layout {
    /// Hashes of the network after the stage `recognise`, and of the one that TensorRT got.
    recognised: String,
    finished: String,
    is_plain: bool,
    types: Option<KeptTypes>,
    /// The nodes that the check of 16 bits has widened.
    pub(crate) widened: BTreeSet<String>,
    /// How each group of layers is quantized.
    pub(super) forms: Vec<Form>,
    assumptions: Assumptions,
}

/// A layout that a conversion must keep.
#[derive(Clone, Copy)]
pub(crate) struct Kept<'k> {
    pub layout: &'k Layout,
    /// Whether these very weights have passed its checks before.
    pub is_checked: bool,
}

/// Of the layers, and of each weight that is no placeholder if `with_values`. Nodes' names do not count.
fn hash(network: &Network, with_values: bool) -> String {
    let mut network = Network { assumptions: Assumptions::default(), ..network.clone() };
    network.layers.iter_mut().for_each(|layer| layer.source = "".into());
    let mut hasher = blake3::Hasher::new();
    hasher.update(&postcard::to_stdvec(&network.outline()).expect("it is plain data"));
    for weight in network.weights().filter(|weight| with_values && !weight.is_placeholder()) {
        hasher.update(weight.made().bytes());
    }
    hasher.finalize().to_string()
}

pub(super) fn build_anew<T>(problem: impl std::fmt::Display) -> Result<T> {
    Err(Error::Refit(format!("{problem}, so the engine cannot take them; build anew")))
}

impl Kept<'_> {
    pub(super) fn check_graph(self, recognised: &Partition) -> Result<()> {
        if hash(&recognised.segments[0].network, false) != self.layout.recognised {
            return build_anew("the new weights come with another graph, or change its layers");
        }
        Ok(())
    }

    /// The engine's types, if the bounds and the check of the new weights allow them.
    pub(super) fn types(self, recognised: &Partition, policy: &Policy) -> Result<Vec<TypePlan>> {
        let Some(types) = &self.layout.types else { return Ok(Vec::new()) };
        match TypePlan::keeping(&recognised.segments[0].network, policy.clone().into(), types) {
            (_, Some((node, reason))) if !self.is_checked => build_anew(format!(
                "with the new weights node `{node}` needs float32 or another scale, since {reason}"
            )),
            (plan, _) => Ok(vec![plan]),
        }
    }
}

impl Compiled {
    pub(crate) fn layout(&self) -> Layout {
        let network = &self.segments()[0].network;
        let widened =
            self.compiler.measurement.iter().flat_map(|measurement| measurement.widened.clone());
        let quantization =
            self.compiler.measurement.as_ref().and_then(|own| own.quantization.as_ref());
        Layout {
            recognised: hash(&self.recognised()[0].network, false),
            finished: hash(&self.for_builder(network).0, true),
            is_plain: self.is_plain,
            types: self.types.as_deref().cloned(),
            widened: widened.collect(),
            forms: quantization.map_or(Vec::new(), |own| own.forms.clone()),
            assumptions: network.assumptions.clone(),
        }
    }

    /// Whether one engine serves both, each with its own weights.
    pub(crate) fn shares_engine_with(&self, other: &Self) -> bool {
        let [own, other] = [self, other].map(Self::layout);
        (own.finished, own.assumptions) == (other.finished, other.assumptions)
    }

    /// A segment's network as TensorRT gets it, and the weights that it gets later, by name.
    pub(crate) fn for_builder(&self, network: &Network) -> (Network, Vec<(String, crate::Tensor)>) {
        let settings = &self.compiler.settings;
        match (settings.weights.is_in_plan(), settings.half.fast_sums) {
            (true, _) => (settings.with_sums(network), Vec::new()),
            (false, true) => network.stripped(),
            // With a placeholder for its kernel, a convolution between casts needs a GPU to build ("graph_jit.cpp").
            (false, false) => network.with_float32_sums(false).stripped(),
        }
    }

    /// The same model with other weights, for the same engine. This one stays as it is.
    ///
    /// It needs [`WeightStorage::Refittable`]. The bounds and the check of a reduced precision are redone, and
    /// weights are quantized again. If the engine's types or layers no longer hold, the error says to build anew.
    pub fn refit(&self, refit: &Refit) -> Result<Self> {
        if self.compiler.settings.weights != WeightStorage::Refittable {
            return Err(Error::NotRefittable);
        }
        let [base, merged] = refit.applied_to(&self.base)?;
        let mut refitted = self.with_weights_of(&merged)?;
        refitted.base = base;
        Ok(refitted)
    }

    pub(crate) fn with_weights_of(&self, weighted: &Weighted) -> Result<Self> {
        let kept = Kept { layout: &self.layout(), is_checked: false };
        let mut model = crate::Model::clone(&weighted.model);
        self.text.embed_in(&mut model);
        let weighted = Weighted { model: model.into(), ..*weighted };
        self.compiler.compile_kept(&weighted, self.profiles.clone(), kept)
    }
}

impl Compiler {
    pub(crate) fn compile_kept(
        &self,
        weighted: &Weighted,
        profiles: Profiles,
        kept: Kept,
    ) -> Result<Compiled> {
        let (compiler, layout) = (Self { measurement: None, ..self.clone() }, kept.layout);
        let model = compiler.prepare(&weighted.model)?;
        if model.names(&model.graph.inputs) != profiles.span.names() {
            return build_anew("the new weights come with other inputs");
        }
        let retry = &Retry { is_plain: layout.is_plain, rejected: Vec::new() };
        let conversion =
            Conversion { retry, kept: Some(kept), ..Conversion::first(&compiler, &model) };
        let mut compiled = conversion.compile(profiles, None)?;
        (compiled.given, compiled.base) = (weighted.clone(), weighted.clone());
        if compiled.layout().finished != layout.finished {
            return build_anew(
                "the new weights change the network's layers, or a number that is built into it",
            );
        }
        // A session on a GPU checks what the engine's own name says.
        let assumed =
            &mut std::sync::Arc::make_mut(&mut compiled.partition).segments[0].network.assumptions;
        let is_covered = assumed
            .inputs
            .iter()
            .all(|(name, range)| layout.assumptions.inputs.get(name) == Some(range))
            && assumed.finite_outputs.is_subset(&layout.assumptions.finite_outputs);
        if !is_covered && !kept.is_checked {
            return build_anew(
                "with the new weights, 16 bits assume more of a run than the engine checks",
            );
        }
        *assumed = layout.assumptions.clone();
        Ok(compiled)
    }
}
