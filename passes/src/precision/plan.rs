//! The type of each layer of one network. The bounds behind it read all weights, so it is made once, and
//! then varied.

use std::collections::HashSet;
use std::sync::Arc;

use trtforge_layers::{LayerKind, Network};
use trtforge_tensor::DType;

use super::bounds::{self, Sizes};
use super::choose::{Choice, choose};
use super::scaling::{Evidence, Exponents};
use super::{Policy, Reason};

#[derive(Clone)]
pub struct TypePlan {
    pub(crate) policy: Arc<Policy>,
    pub(super) sizes: Arc<Sizes>,
    /// One for each layer.
    pub(super) choices: Vec<Choice>,
}

/// The scaling of each layer that is in 16 bits, which an engine keeps when its weights change.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct KeptTypes(Vec<Option<Exponents>>);

impl TypePlan {
    pub fn kept(&self) -> KeptTypes {
        let exponents = |choice: &Choice| {
            if let Choice::Narrow(exponents, _) = choice { Some(*exponents) } else { None }
        };
        KeptTypes(self.choices.iter().map(exponents).collect())
    }

    /// Exactly these types, for the same layers with other weights. Also the first node that they do not suit.
    pub fn keeping(
        network: &Network,
        policy: Arc<Policy>,
        KeptTypes(kept): &KeptTypes,
    ) -> (Self, Option<(Arc<str>, Reason)>) {
        let sizes = Arc::new(bounds::sizes(network, &policy));
        let (mut choices, mut misfit) = (choose(network, &policy, &sizes, kept), None);
        for ((layer, choice), kept) in network.layers.iter().zip(&mut choices).zip(kept) {
            let reason = match (*choice, kept) {
                (Choice::Narrow(..), None) => {
                    *choice = Choice::Leave;
                    None
                }
                (Choice::Narrow(..), Some(_)) => {
                    policy.widened.contains(&*layer.source).then_some(Reason::Measured)
                }
                (other, Some(exponents)) => {
                    *choice = Choice::Narrow(*exponents, Evidence::Samples);
                    Some(if let Choice::Keep(reason) = other { reason } else { Reason::OutOfRange })
                }
                _ => None,
            };
            misfit = misfit.or(reason.map(|reason| (layer.source.clone(), reason)));
        }
        (Self { policy, sizes, choices }, misfit)
    }

    pub fn new(network: &Network, policy: Arc<Policy>) -> Self {
        let _span = tracing::debug_span!("choose types").entered();
        let sizes = Arc::new(bounds::sizes(network, &policy));
        let choices = choose(network, &policy, &sizes, &[]);
        Self { policy: policy.clone(), sizes, choices }.widened(network, &policy.widened)
    }

    /// False if no layer of the network can go into 16 bits, whatever its bounds.
    pub fn may_narrow(network: &Network) -> bool {
        network.layers.iter().any(|layer| {
            (layer.kind.is_product() || matches!(layer.kind, LayerKind::Gather { .. }))
                && network[layer.outputs[0]].dtype == DType::Float32
        })
    }

    /// The node of each layer that is in 16 bits, in order.
    pub fn narrow_nodes<'n>(&self, network: &'n Network) -> impl Iterator<Item = &'n str> {
        let layers = network.layers.iter().zip(&self.choices);
        layers.filter(|(_, choice)| choice.is_narrow()).map(|(layer, _)| &*layer.source)
    }

    /// With these nodes in float32, and the layers that were in 16 bits only because they follow them.
    pub fn widened(&self, network: &Network, nodes: &HashSet<String>) -> Self {
        let mut plan = self.clone();
        // `None` for a tensor that never was in 16 bits.
        let mut is_still_narrow = vec![None; network.tensors.len()];
        for (layer, choice) in network.layers.iter().zip(&mut plan.choices) {
            if !choice.is_narrow() {
                continue;
            }
            let follows = layer.operands().filter_map(|id| is_still_narrow[id.index()]).max();
            if nodes.contains(&*layer.source) {
                *choice = Choice::Keep(Reason::Measured);
            } else if follows == Some(false) && !layer.kind.is_product() {
                *choice = Choice::Leave;
            }
            let is_narrow = Some(choice.is_narrow());
            layer.outputs.iter().for_each(|id| is_still_narrow[id.index()] = is_narrow);
        }
        plan
    }

    /// With only these nodes in 16 bits, to measure what they cost.
    pub fn only(&self, network: &Network, nodes: &HashSet<&str>) -> Self {
        let mut plan = self.clone();
        for (layer, choice) in network.layers.iter().zip(&mut plan.choices) {
            if choice.is_narrow() && !nodes.contains(&*layer.source) {
                *choice = Choice::Leave;
            }
        }
        plan
    }
}
