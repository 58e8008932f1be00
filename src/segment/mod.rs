//! From a model to the layer network of one engine.

pub(crate) mod flops;
mod reports;

use std::borrow::Cow;
use std::collections::HashMap;
use std::mem::take;

use trtforge_eval::{EvalError, Evaluator, Failure};
use trtforge_formats::Direction;
use trtforge_graph::Model;
use trtforge_layers::Network;
use trtforge_lower::{Builder, Lowering};
use trtforge_passes::Declined;
use trtforge_registry::{Conversion, Registry, Start, convert};
use trtforge_tensor::{DType, Dim, Tensor};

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
    /// Where a rewrite rule matched and did not apply.
    pub(crate) declined: Vec<Declined>,
}

impl Segment {
    /// Converts every node and runs the stage `recognise`, or reports each node that does not convert.
    /// `survey` sees each node's values and layers, and the named dimensions, before that stage.
    pub(crate) fn convert(
        model: &Model,
        profiles: Profiles,
        lowering: Lowering,
        registry: &Registry,
        survey: impl FnOnce(&Builder, Conversion, HashMap<String, Dim>),
    ) -> Result<Self> {
        let (_span, builder) =
            (tracing::debug_span!("convert model").entered(), Builder::new(lowering));
        let (mut refused, mut symbols) = (Refused::default(), profiles.span.length_symbols());
        let add_input = |input: &Input| {
            let refuse =
                |error| refused.ports.push(PortRefusal::new(Direction::Input, &input.name, error));
            input.add_to(&builder, &mut symbols).map_err(refuse).ok()
        };
        let inputs = profiles.span.inputs.iter().map(add_input).collect();
        let start = Start {
            inputs,
            lengths: symbols.clone(),
            is_kept_out: &|_| false,
            known_dims: &|_, _| Vec::new(),
        };
        let mut conversion = convert(model, start, registry, &builder)?;
        (refused.nodes, refused.unchecked) =
            (take(&mut conversion.refusals), take(&mut conversion.unchecked));

        let is_complete = refused.nodes.is_empty() && refused.ports.is_empty();
        let mut outputs = Vec::new();
        for (&id, value) in model.graph.outputs.iter().zip(&conversion.outputs) {
            let (name, Some(value)) = (&model[id].name, value) else { continue };
            let (declared, dtype) = (model[id].declared.as_ref().map(|ty| ty.dtype), value.dtype());
            if let Some(declared) = declared.filter(|&declared| is_complete && declared != dtype) {
                let problem =
                    format!("output `{name}` is declared {declared}, and its nodes give {dtype}");
                return Err(Error::InvalidModel(problem));
            }
            builder.set_source(name.as_str().into());
            if let Err(error) = builder.output(name, value) {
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
        survey(&builder, conversion, symbols);
        let mut network = builder.finish();
        if let Some(dtype) = lowering.widened_type {
            trtforge_passes::precision::widen_other_type(&mut network, dtype);
        }
        let declined = trtforge_passes::recognise(&mut network, lowering.is_plain)?;
        if lowering.narrows_any_node && !lowering.is_plain {
            trtforge_passes::fold_before_rounding(&mut network)?;
        }
        Ok(Self { network, profiles, outputs, declined })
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
        Ok(self.in_engine_types(&self.profiles.fit(inputs)?))
    }

    fn in_engine_types(&self, inputs: &[Tensor]) -> Vec<Tensor> {
        let pairs = inputs.iter().zip(&self.network.inputs);
        pairs.map(|(tensor, port)| tensor.cast(self.network[port.tensor].dtype)).collect()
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
        self.run_with(&mut Evaluator::new(Cow::Borrowed(&self.network)), inputs, &())
    }

    /// [`Segment::run_on_cpu`] on an evaluator of this network. The observer can cancel it.
    pub(crate) fn run_with(
        &self,
        evaluator: &mut Evaluator,
        inputs: &[Tensor],
        observer: &dyn Observer,
    ) -> Result<Vec<Tensor>> {
        let _span = tracing::debug_span!("evaluate").entered();
        let Network { assumptions, state, inputs: ports, .. } = &self.network;
        let (names, inputs) = (ports.iter().map(|port| &*port.name), self.profiles.fit(inputs)?);
        let are_finite =
            assumptions.check_inputs(names.zip(&inputs).filter(|(name, _)| !state.hides(name)))?;
        let outputs = self.evaluate(evaluator, &inputs, &mut |_, _| {}, (observer, &|| false))?;
        let names = self.outputs.iter().map(|output| &*output.name);
        assumptions.check_outputs(names.zip(&outputs).filter(|_| are_finite))?;
        Ok(outputs)
    }

    /// For inputs that fit the profiles. It checks no assumption, and fails once `is_overdue`.
    pub(crate) fn evaluate(
        &self,
        evaluator: &mut Evaluator,
        inputs: &[Tensor],
        observe: trtforge_eval::Observe,
        (observer, is_overdue): (&dyn Observer, &dyn Fn() -> bool),
    ) -> Result<Vec<Tensor>> {
        let is_stopped = || observer.is_cancelled() || is_overdue();
        match evaluator.run_observed(&self.in_engine_types(inputs), observe, &is_stopped) {
            Err(Failure { error: EvalError::Stopped, .. }) if observer.is_cancelled() => {
                Err(Error::Cancelled)
            }
            outputs => Ok(self.model_outputs(&outputs?)),
        }
    }
}
