//! From a model to the layer network that TensorRT and the evaluator both take.

use std::collections::HashMap;
use std::fmt;

use trtforge_graph::Model;
use trtforge_layers::Network;
use trtforge_lower::{Builder, Options, Value, fails_beside_regions};
use trtforge_registry::{Refusal, Registry, Start, convert};
use trtforge_tensor::{DType, Tensor};

use crate::{Error, Input, Profile, Result};

/// One of the model's outputs. The engine's may have a wider type; see [`Compiled::widened_ports`].
#[derive(Clone, Debug)]
pub struct Output {
    pub name: String,
    pub dtype: DType,
}

#[derive(Clone, Debug)]
pub struct Compiled {
    /// Its inputs and outputs are the model's, in order.
    pub network: Network,
    pub profile: Profile,
    pub outputs: Vec<Output>,
}

/// Everything that keeps a model from becoming an engine.
#[derive(Debug, Default, thiserror::Error)]
pub struct Refused {
    /// The inputs and outputs that an engine cannot have, each with the reason.
    pub ports: Vec<String>,
    pub nodes: Vec<Refusal>,
    /// Nodes that have a converter, but read something refused whose type the model does not give.
    pub unchecked: Vec<String>,
}

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the model does not convert:")?;
        for reason in self.ports.iter().cloned().chain(self.nodes.iter().map(Refusal::to_string)) {
            // A name must not be able to start a line.
            write!(f, "\n  {}", reason.replace('\n', "\\n"))?;
        }
        match self.unchecked.len() {
            0 => Ok(()),
            count => write!(
                f,
                "\n  not checked, as the types of their inputs are unknown: {count} nodes after these"
            ),
        }
    }
}

/// Converts every node, or reports each one that does not convert.
pub fn compile(
    model: &Model,
    profile: Profile,
    options: Options,
    registry: &Registry,
) -> Result<Compiled> {
    let _span = tracing::debug_span!("convert model").entered();
    let compiled = compile_with(Builder::new(options), model, profile, registry)?;
    if !fails_beside_regions(&compiled.network) {
        return Ok(compiled);
    }
    compile_with(Builder::beside_regions(options), model, compiled.profile, registry)
}

fn compile_with(
    builder: Builder,
    model: &Model,
    profile: Profile,
    registry: &Registry,
) -> Result<Compiled> {
    let (mut refused, mut symbols) = (Refused::default(), HashMap::new());
    let mut add_input = |input: &Input| {
        let value = input.add_to(&builder, &mut symbols);
        value.map_err(|reason| refused.ports.push(format!("input `{}`: {reason}", input.name))).ok()
    };
    let inputs = profile.inputs.iter().map(&mut add_input).collect();
    let start = Start { inputs, lengths: symbols, is_kept_out: &|_| false };
    let conversion = convert(model, start, registry, &builder)?;
    (refused.nodes, refused.unchecked) = (conversion.refusals, conversion.unchecked);

    let is_complete = refused.nodes.is_empty() && refused.ports.is_empty();
    let mut outputs = Vec::new();
    for (&id, value) in model.graph.outputs.iter().zip(conversion.outputs) {
        let (name, Some(value)) = (&model[id].name, value) else { continue };
        if let Some(declared) = model[id]
            .declared
            .as_ref()
            .filter(|declared| is_complete && declared.dtype != value.dtype())
        {
            return Err(Error::InvalidModel(format!(
                "output `{name}` is declared {}, and its nodes give {}",
                declared.dtype,
                value.dtype()
            )));
        }
        add_output(&builder, name, &value)
            .unwrap_or_else(|reason| refused.ports.push(format!("output `{name}`: {reason}")));
        outputs.push(Output { name: name.clone(), dtype: value.dtype() });
    }
    if !refused.nodes.is_empty() || !refused.ports.is_empty() {
        return Err(refused.into());
    }
    if outputs.is_empty() {
        return Err(Error::InvalidModel("it has no outputs".into()));
    }
    Ok(Compiled { network: builder.finish(), profile, outputs })
}

fn add_output(builder: &Builder, name: &str, value: &Value) -> trtforge_lower::Result<()> {
    builder.set_source(name.into());
    builder.output(name, value)
}

impl Compiled {
    /// Each input and output whose type in the engine is not the model's: its name, the model's
    /// type and the engine's.
    pub fn widened_ports(&self) -> Vec<(&str, DType, DType)> {
        let own = self
            .profile
            .inputs
            .iter()
            .map(|input| input.dtype)
            .chain(self.outputs.iter().map(|output| output.dtype));
        let ports = self.network.inputs.iter().chain(&self.network.outputs).zip(own);
        ports
            .map(|(port, own)| (port.name.as_str(), own, self.network[port.tensor].dtype))
            .filter(|port| port.1 != port.2)
            .collect()
    }

    /// Checks the model's inputs, and gives them the engine's types.
    pub fn engine_inputs(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.profile.check(inputs)?;
        Ok(inputs
            .iter()
            .zip(&self.network.inputs)
            .map(|(tensor, port)| tensor.cast(self.network[port.tensor].dtype))
            .collect())
    }

    /// Gives the engine's outputs the model's types.
    pub fn model_outputs(&self, outputs: &[Tensor]) -> Vec<Tensor> {
        outputs
            .iter()
            .zip(&self.outputs)
            .map(|(tensor, output)| tensor.cast(output.dtype))
            .collect()
    }

    /// Evaluates the network on the CPU. Inputs and outputs have the model's order and types.
    pub fn run_on_cpu(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let _span = tracing::debug_span!("evaluate").entered();
        let outputs = trtforge_eval::run(&self.network, &self.engine_inputs(inputs)?)
            .map_err(Error::Evaluation)?;
        Ok(self.model_outputs(&outputs))
    }
}
