//! The rewrites between conversion and TensorRT. [`run`] lists them in order.

mod attention;
mod edit;
mod fusion;
mod ports;
pub mod precision;
pub mod quantization;
mod workarounds;

use std::collections::BTreeMap;

use trtforge_layers::{Malformed, Network, Release, Target, UnsupportedType};

use trtforge_tensor::DType;

use precision::{Policy, Report};
use quantization::{Plan, Sites};

#[derive(Debug, thiserror::Error)]
pub enum PassError {
    /// A bug in a converter or in a pass.
    #[error("the network is malformed after {step}: {problem}")]
    Malformed { step: &'static str, problem: Malformed },
    #[error(transparent)]
    Target(#[from] UnsupportedType),
    #[error("`{name}` is {from}, and cannot be {to} in the engine")]
    PortType { name: String, from: DType, to: DType },
}

/// What the passes make a network for.
#[derive(Clone, Default)]
pub struct Options<'o> {
    pub target: Target,
    /// With none, types stay.
    pub precision: Option<&'o Policy>,
    /// It needs `precision` too.
    pub quantization: Option<&'o Plan>,
    pub port_types: BTreeMap<String, DType>,
    /// Leaves out the rewrites that only make the engine faster.
    pub is_plain: bool,
}

/// Makes a converted network into the one that TensorRT gets.
pub fn run(network: &mut Network, options: &Options) -> Result<Report, PassError> {
    let (Options { target, precision, quantization, port_types, is_plain }, mut report) =
        (options, Report::default());
    verify(network, "conversion")?;
    if !is_plain {
        pass(network, "compacting masks", fusion::compact_masks)?;
        pass(network, "dropping key biases", fusion::drop_key_biases)?;
    }
    pass(network, "combining convolution constants", workarounds::combine_convolution_constants)?;
    pass(network, "copying shared weights", workarounds::copy_shared_weights)?;
    pass(network, "copying repeated branch results", workarounds::copy_repeated_branch_results)?;
    pass(network, "separating region outputs", workarounds::separate_region_outputs)?;
    if let Some(policy) = precision {
        // Bounds need the float weights, so layers are quantized after they have got their types.
        let quantized = quantization.map(|plan| (Sites::of(network, &policy.pinned), plan));
        let mut holdings = Default::default();
        pass(network, "choosing precisions", |network| {
            (report, holdings) = policy.apply(network);
            true
        })?;
        if let Some((sites, plan)) = &quantized {
            pass(network, "quantizing", |network| sites.insert(network, plan, &holdings, options))?;
        }
    }
    pass(network, "writing attention in pieces", |network| {
        attention::write_in_pieces(network, target.release)
    })?;
    // These follow the choice of precisions, which thus judges each of the model's own tensors.
    if !is_plain {
        pass(network, "folding scales", fusion::fold_scales)?;
        pass(network, "merging projections", fusion::merge_projections)?;
    }
    if *is_plain || target.release != Release::Enterprise11 {
        pass(network, "widening deconvolutions", workarounds::widen_bfloat16_deconvolutions)?;
        pass(network, "separating shared inputs", workarounds::separate_shared_inputs)?;
    }
    pass(network, "writing Elu as Selu", workarounds::write_elu_as_selu)?;
    ports::check(network, port_types)?;
    pass(network, "casting inputs and outputs", |network| ports::retype(network, port_types))?;
    target.check_types(network)?;
    Ok(report)
}

/// Applies one rewrite, and verifies the network if the rewrite says that it changed it.
fn pass(
    network: &mut Network,
    name: &'static str,
    rewrite: impl FnOnce(&mut Network) -> bool,
) -> Result<(), PassError> {
    let _span = tracing::debug_span!("pass", name).entered();
    if rewrite(network) { verify(network, name) } else { Ok(()) }
}

fn verify(network: &Network, step: &'static str) -> Result<(), PassError> {
    network.verify().map_err(|problem| PassError::Malformed { step, problem })
}
