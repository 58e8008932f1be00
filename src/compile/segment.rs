//! From a model to the layer network of one engine.

use std::collections::HashMap;

use trtforge_eval::{EvalError, Failure};
use trtforge_formats::Direction;
use trtforge_graph::Model;
use trtforge_layers::Network;
use trtforge_lower::{Builder, Lowering, fails_beside_regions};
use trtforge_registry::{Registry, Start, convert};
use trtforge_tensor::{DType, Tensor};

use crate::{Error, Input, Observer, PortRefusal, Profiles, Refused, Result};

/// One of a model's outputs. The engine's may have a wider type.
#[derive(Clone, Debug)]
pub struct Output {
    /// The model's name for it.
    pub name: String,
    /// The model's type for it.
    pub dtype: DType,
}

/// The part of a model that becomes one engine.
#[derive(Clone, Debug)]
pub struct Segment {
    /// What TensorRT and the CPU evaluator both take.
    pub network: Network,
    /// The network's inputs, in order, with the model's types.
    pub profiles: Profiles,
    /// The network's outputs, in order, with the model's types.
    pub outputs: Vec<Output>,
}

impl Segment {
    /// Converts every node, or reports each one that does not convert. No pass has run on the result.
    pub(crate) fn convert(
        model: &Model,
        profiles: Profiles,
        lowering: Lowering,
        registry: &Registry,
    ) -> Result<Self> {
        let _span = tracing::debug_span!("convert model").entered();
        let segment = Self::convert_with(Builder::new(lowering), model, profiles, registry)?;
        if !fails_beside_regions(&segment.network) {
            return Ok(segment);
        }
        Self::convert_with(Builder::beside_regions(lowering), model, segment.profiles, registry)
    }

    fn convert_with(
        builder: Builder,
        model: &Model,
        profiles: Profiles,
        registry: &Registry,
    ) -> Result<Self> {
        let (mut refused, mut symbols) = (Refused::default(), HashMap::new());
        let add_input = |input: &Input| {
            let refuse =
                |error| refused.ports.push(PortRefusal::new(Direction::Input, &input.name, error));
            input.add_to(&builder, &mut symbols).map_err(refuse).ok()
        };
        let inputs = profiles.span.inputs.iter().map(add_input).collect();
        let start = Start {
            inputs,
            lengths: symbols,
            is_kept_out: &|_| false,
            known_dims: &|_, _| Vec::new(),
        };
        let conversion = convert(model, start, registry, &builder)?;
        (refused.nodes, refused.unchecked) = (conversion.refusals, conversion.unchecked);

        let is_complete = refused.nodes.is_empty() && refused.ports.is_empty();
        let mut outputs = Vec::new();
        for (&id, value) in model.graph.outputs.iter().zip(conversion.outputs) {
            let (name, Some(value)) = (&model[id].name, value) else { continue };
            let (declared, dtype) = (model[id].declared.as_ref().map(|ty| ty.dtype), value.dtype());
            if let Some(declared) = declared.filter(|&declared| is_complete && declared != dtype) {
                let problem =
                    format!("output `{name}` is declared {declared}, and its nodes give {dtype}");
                return Err(Error::InvalidModel(problem));
            }
            builder.set_source(name.as_str().into());
            if let Err(error) = builder.output(name, &value) {
                refused.ports.push(PortRefusal::new(Direction::Output, name, error));
            }
            outputs.push(Output { name: name.clone(), dtype });
        }
        if !refused.nodes.is_empty() || !refused.ports.is_empty() {
            return Err(refused.into());
        }
        if outputs.is_empty() {
            return Err(Error::InvalidModel("it has no outputs".into()));
        }
        Ok(Self { network: builder.finish(), profiles, outputs })
    }

    /// Each input and output whose type in the engine is not the model's: its name, the model's
    /// type and the engine's.
    pub fn retyped_ports(&self) -> Vec<(&str, DType, DType)> {
        let input_types = self.profiles.span.inputs.iter().map(|input| input.dtype);
        let types = input_types.chain(self.outputs.iter().map(|output| output.dtype));
        let ports = self.network.inputs.iter().chain(&self.network.outputs).zip(types);
        ports
            .map(|(port, dtype)| (port.name.as_str(), dtype, self.network[port.tensor].dtype))
            .filter(|(_, in_model, in_engine)| in_model != in_engine)
            .collect()
    }

    /// Checks the model's inputs, and gives them the engine's types.
    pub fn engine_inputs(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let pairs = self.profiles.fit(inputs)?.into_iter().zip(&self.network.inputs);
        Ok(pairs.map(|(tensor, port)| tensor.cast(self.network[port.tensor].dtype)).collect())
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
        self.run_for(inputs, &())
    }

    /// [`Segment::run_on_cpu`], which the observer can cancel.
    pub(crate) fn run_for(
        &self,
        inputs: &[Tensor],
        observer: &dyn Observer,
    ) -> Result<Vec<Tensor>> {
        let _span = tracing::debug_span!("evaluate").entered();
        match trtforge_eval::run_until(&self.network, &self.engine_inputs(inputs)?, &|| {
            observer.is_cancelled()
        }) {
            Err(Failure { error: EvalError::Stopped, .. }) => Err(Error::Cancelled),
            outputs => Ok(self.model_outputs(&outputs?)),
        }
    }
}
