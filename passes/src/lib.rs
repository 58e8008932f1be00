//! The stages between conversion and TensorRT. Each is a list of rules, which `rewrite` applies.
//!
//! ```text
//! convert ─► recognise ─► state ─► precision ─► fuse ─► legalize
//! ```

mod fuse;
mod legalize;
pub mod precision;
pub mod quantization;
mod recognise;
mod rewrite;
pub mod state;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use trtforge_layers::{LayerKind, Malformed, Network, Target, UnsupportedType};
use trtforge_tensor::DType;

use precision::{Report, TypePlan};
use quantization::{Plan, Quantizer, Sites};
pub use rewrite::Declined;
use rewrite::Graph;

#[derive(Debug, thiserror::Error)]
pub enum PassError {
    /// A bug in a converter or in a rule.
    #[error("the network is malformed after the stage `{stage}`: {problem}")]
    Malformed { stage: &'static str, problem: Malformed },
    /// A bug in a rule.
    #[error("the rule `{rule}` fails at node `{node}`: {problem}")]
    Rule { rule: &'static str, node: Arc<str>, problem: String },
    #[error("the model's caches cannot be updated in place: {0}")]
    State(String),
    #[error(transparent)]
    Target(#[from] UnsupportedType),
    #[error("`{name}` is {from}, and cannot be {to} in the engine")]
    PortType { name: String, from: DType, to: DType },
}

/// What the stages after [`recognise`] make a network for.
#[derive(Clone, Default)]
pub struct Options<'o> {
    pub target: Target,
    /// With none, types stay.
    pub precision: Option<&'o TypePlan>,
    /// It needs `precision` too.
    pub quantization: Option<&'o Plan>,
    pub port_types: BTreeMap<String, DType>,
    /// Leaves out the rules that only make the engine faster.
    pub is_plain: bool,
}

/// Makes a converted network into the one that ranges are measured on, in the model's own types.
pub fn recognise(network: &mut Network, is_plain: bool) -> Result<Vec<Declined>, PassError> {
    verify(network, "convert")?;
    Graph::rewrite(network, "recognise", recognise::rules(is_plain))
}

/// Folds the factors and terms that follow a convolution while all are in float32. After the stage `precision`,
/// each would be rounded on its own, and a batch normalization's mean would no longer cancel.
pub fn fold_before_rounding(network: &mut Network) -> Result<(), PassError> {
    if network.layers.iter().any(|layer| matches!(layer.kind, LayerKind::Convolution(_))) {
        Graph::rewrite(network, "recognise", [fuse::into_convolution(true)])?;
    }
    Ok(())
}

/// Makes a recognised network into the one that TensorRT gets.
pub fn finish(
    network: &mut Network,
    options: &Options,
) -> Result<(Report, Vec<Declined>), PassError> {
    let (mut report, mut declined) = (Report::default(), Vec::new());
    if let Some(types) = options.precision {
        let quantizer = |plan| {
            Quantizer::new(&Sites::of(network, &types.policy.pinned), plan, options.target.release)
        };
        let rule = precision::narrow(network, types, options.quantization.map(quantizer));
        let assumptions = types.assumptions(network);
        report = Report::of(network, types, &assumptions);
        declined = Graph::rewrite(network, "precision", [rule])?;
        network.assumptions = assumptions;
    }
    state::store_as_read(network);
    declined.extend(Graph::rewrite(network, "fuse", fuse::rules(network, options))?);
    legalize::ports::retype(network, options)?;
    declined.extend(Graph::rewrite(network, "legalize", legalize::rules(network, options))?);
    options.target.check_types(network)?;
    Ok((report, declined))
}

fn verify(network: &Network, stage: &'static str) -> Result<(), PassError> {
    network.verify().map_err(|problem| PassError::Malformed { stage, problem })
}
