//! Loads an artifact onto a GPU, and learns from its engines which inputs it takes.

use std::sync::Arc;

use trtforge_cuda::on_gpu;
use trtforge_formats::check_unchanged;
use trtforge_graph::Model;
use trtforge_tensorrt::{Engine, EnginePort};

use super::engines::{Engines, names};
use super::{Executor, Memory, Segments, Session, SessionSettings};
use crate::partition::one_segment_model;
use crate::shapes::Unbounded;
use crate::{Artifact, Dimension, Error, Input, Profile, Profiles, Range, Result, requirements};

/// Adds to TensorRT's error what the GPU or its driver lacks.
fn with_cause(error: Error, number: usize) -> Error {
    match requirements::unmet(number) {
        Some(unmet) if matches!(error, Error::TensorRt(_)) => {
            Error::Unavailable(format!("{unmet}. Here, {error}"))
        }
        _ => error,
    }
}

impl Artifact {
    pub(crate) fn load_engines(&self, number: usize) -> Result<Vec<Engine>> {
        let engines = on_gpu(number, |gpu| {
            let load =
                |plan: &bytes::Bytes| Ok(Engine::load(plan, gpu.clone(), self.observer.logger())?);
            self.plans.iter().map(load).collect::<Result<Vec<_>>>()
        })?;
        check_unchanged(self.mapped_files())?;
        engines.map_err(|error| with_cause(error, number))
    }

    /// The names of the inputs whose elements TensorRT reads on the host, to compute shapes.
    pub(crate) fn shape_inputs(&self, number: usize) -> Result<Vec<String>> {
        let engines = self.load_engines(number)?;
        let inputs = engines.iter().flat_map(Engine::inputs);
        Ok(inputs
            .filter(|port| port.ranges[0].values.is_some())
            .map(|port| port.name.clone())
            .collect())
    }

    pub(super) fn session_on_gpu(
        &self,
        number: usize,
        settings: SessionSettings,
    ) -> Result<Session> {
        let (engines, observer) = (self.load_engines(number)?, &*self.observer);
        let origin = self.compiled()?;
        origin.map_or(Ok(()), |origin| origin.give_weights_to(&engines[0]))?;
        let (model, profiles, sources) =
            match self.model.as_ref().filter(|_| !self.text.has_tokenizer() && origin.is_none()) {
                Some(model) => {
                    (model.clone(), profile_around(model, &engines)?, self.mapped_files().into())
                }
                None => {
                    let model = one_segment_model(
                        &names(engines[0].inputs()),
                        &names(engines[0].outputs()),
                    );
                    (Arc::new(model), profiles_of(&engines[0])?, Vec::new())
                }
            };
        let memory =
            Memory::new(engines[0].state(), &profiles).filter(|_| model.graph.nodes.len() == 1);
        let engines = Engines::new(engines, &model, settings, observer)
            .map_err(|error| with_cause(error, number))?;
        let outputs = model.names(&model.graph.outputs).into_iter().map(|name| (name.into(), None));
        Ok(Session {
            outputs: outputs.collect(),
            executor: Executor::new(model),
            segments: Segments::Loaded(engines),
            memory,
            origin: origin.cloned(),
            profiles,
            sources,
            observer: self.observer.clone(),
        })
    }
}

fn input_of(port: &EnginePort, profile: usize) -> Input {
    let range = &port.ranges[profile];
    let dim = |axis: usize| Dimension {
        range: Range::new(range.min[axis], range.opt[axis], range.max[axis]),
        name: port.dimension_names.get(axis).cloned().flatten(),
    };
    let values = range.values.iter().flat_map(|[min, opt, max]| {
        (0..opt.len()).map(|index| Range::new(min[index], opt[index], max[index]))
    });
    let dims = (0..range.opt.len()).map(dim).collect();
    Input { name: port.name.clone(), dtype: port.dtype, dims, values: values.collect() }
}

pub(crate) fn profiles_of(engine: &Engine) -> Result<Profiles> {
    let profile = |number| Profile {
        inputs: engine.inputs().iter().map(|port| input_of(port, number)).collect(),
    };
    let count = engine.inputs().first().map_or(1, |port| port.ranges.len());
    Profiles::new((0..count).map(profile).collect())
}

/// A stored model has no ranges. Its inputs take those of an engine's input, or dimension, of the
/// same name.
fn profile_around(model: &Model, engines: &[Engine]) -> Result<Profiles> {
    let known: Vec<_> =
        engines.iter().flat_map(Engine::inputs).map(|port| input_of(port, 0)).collect();
    let mut profile = Profiles::resolve(model, &[], Unbounded::AllowFrom(0))?.span;
    for input in &mut profile.inputs {
        let same = known
            .iter()
            .find(|other| other.name == input.name && other.dims.len() == input.dims.len());
        input.values = same.map(|same| same.values.clone()).unwrap_or_default();
        for (axis, dim) in input.dims.iter_mut().enumerate() {
            let mut dims = known.iter().flat_map(|other| &other.dims);
            let namesake = dims.find(|other| other.name.is_some() && other.name == dim.name);
            dim.range = same
                .map(|same| &same.dims[axis])
                .or(namesake)
                .map_or(dim.range, |other| other.range);
        }
    }
    Ok(profile.into())
}
