//! From a model and settings to a compiled model.

mod check;
mod compiled;
mod half;
pub(crate) mod measure;
pub(crate) mod quantize;
mod refit;
mod state;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use trtforge_formats::{Direction, sample_files};
use trtforge_graph::Model;
use trtforge_registry::Registry;
use trtforge_tensor::Tensor;

pub use check::CheckReport;
pub use compiled::Compiled;
pub(crate) use compiled::{Conversion, Retry};
pub(crate) use refit::{Kept, Layout};

use crate::compile::measure::Measurement;
use crate::error::bad_setting;
use crate::files::{pin, read_assigned};
use crate::settings::check_selector;
use crate::shapes::Unbounded;
use crate::tokenizer::TextFiles;
use crate::{Error, FileClaims, Observer, Profile, Profiles, Result, Settings};

/// Checks and compiles models with one set of settings. Clones are cheap.
#[derive(Clone)]
pub struct Compiler {
    pub(crate) settings: Arc<Settings>,
    pub(crate) observer: Arc<dyn Observer>,
    registry: Option<Arc<Registry>>,
    /// Set in the compiler of a model in a reduced precision. Later conversions share its quantization.
    pub(crate) measurement: Option<Arc<Measurement>>,
    /// Whether a whole model, too, gets a report of each node.
    pub(crate) lists_nodes: bool,
}

impl Default for Compiler {
    fn default() -> Self {
        Self::new(Settings::default())
    }
}

impl Compiler {
    /// With the process's [`converters`](crate::converters), and an observer that logs to `tracing`.
    /// The settings' relative paths stay those of the present working directory.
    pub fn new(mut settings: Settings) -> Self {
        let Settings { calibration, cache, builder, .. } = &mut settings;
        [calibration, &mut cache.folder, &mut builder.timing_cache]
            .into_iter()
            .flatten()
            .for_each(pin);
        Self {
            settings: Arc::new(settings),
            observer: Arc::new(()),
            registry: None,
            measurement: None,
            lists_nodes: false,
        }
    }

    /// Tells this observer of the compiler's work, and of that of everything it makes.
    pub fn observer(self, observer: Arc<dyn Observer>) -> Self {
        Self { observer, ..self }
    }

    /// Uses these converters in place of the process's.
    pub fn converters(self, registry: Arc<Registry>) -> Self {
        Self { registry: Some(registry), ..self }
    }

    /// The settings that it was made with.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The files that work on this model reads, which no output may replace.
    pub fn claims(&self, model: &Model) -> FileClaims {
        let mut claims = FileClaims::reading(&model.files);
        claims.protect(self.sample_files());
        claims.protect(TextFiles::paths_beside(model));
        claims
    }

    pub(crate) fn sample_files(&self) -> Vec<PathBuf> {
        self.settings.calibration.iter().flat_map(|place| sample_files(place)).collect()
    }

    pub(crate) fn with_settings(&self, change: impl FnOnce(&mut Settings)) -> Self {
        let mut changed = self.clone();
        change(Arc::make_mut(&mut changed.settings));
        changed
    }

    pub(crate) fn registry(&self) -> Result<&Registry> {
        self.registry.as_deref().map_or_else(|| Ok(crate::converters()?), Ok)
    }

    /// Reads one tensor for each of the model's inputs, as [`read_inputs`](crate::read_inputs) does.
    /// An input with a default becomes an ordinary one if the place has a tensor for it.
    pub fn read_inputs(&self, model: &mut Model, place: &Path) -> Result<Vec<Tensor>> {
        self.override_defaults(model);
        let (mut names, mut optional) = (self.given_inputs(model), model.names(&model.defaults));
        let required = names.len();
        optional.retain(|name| self.settings.state.values().all(|input| input != name));
        names.extend(optional);
        let tensors = read_assigned(place, Direction::Input, &names, required, &*self.observer)?;
        let overriding =
            names.iter().zip(&tensors).skip(required).filter(|(_, tensor)| tensor.is_some());
        let given: std::collections::HashSet<_> =
            overriding.map(|(name, _)| name.to_string()).collect();
        model.override_defaults(|name| given.contains(name));
        Ok(tensors.into_iter().flatten().collect())
    }

    /// Converts a model. Every dynamic dimension of its inputs needs a range in the settings.
    pub fn compile(&self, model: &Model) -> Result<Compiled> {
        self.compile_with(model, Unbounded::Refuse)
    }

    /// Converts a model, and fixes each dimension that has no range at its size in these inputs.
    pub fn compile_for(&self, model: &Model, inputs: &[Tensor]) -> Result<Compiled> {
        self.compile_with(model, Unbounded::From(inputs))
    }

    pub(crate) fn compile_with(&self, model: &Model, unbounded: Unbounded) -> Result<Compiled> {
        let prepared = self.prepare(model)?;
        let profiles = self.profiles(&prepared, unbounded)?;
        let mut compiled = self.compile_within(prepared, profiles)?;
        if !self.settings.weights.is_in_plan() {
            compiled.given.model = model.clone().into();
            compiled.base = compiled.given.clone();
        }
        if compiled.partition.has_nodes_outside() {
            crate::onnx_runtime::OnnxRuntime::load()?;
        }
        Ok(compiled)
    }

    /// An input with a default is a constant, unless a shape option names it.
    fn override_defaults(&self, model: &mut Model) {
        let options = &self.settings.shapes;
        model.override_defaults(|name| {
            options.iter().any(|options| {
                options.shapes.iter().any(|shape| shape.name == name)
                    || options.values.iter().any(|values| values.name == name)
            })
        });
    }

    /// Checks the settings against the model, and returns the model that is converted.
    pub(crate) fn prepare(&self, model: &Model) -> Result<Arc<Model>> {
        let Settings { half, fallback, shapes, port_types, .. } = &*self.settings;
        if crate::partition::segment_nodes(model).next().is_some() {
            let path = model.files.first().map_or("the model".into(), |file| file.path.clone());
            return Err(Error::AlreadyBuilt(path));
        }
        self.settings.check_precision()?;
        if fallback.is_some() && shapes.len() > 1 {
            bad_setting!(
                Fallback,
                "a partitioned model takes one optimization profile, as ONNX Runtime uses no more"
            );
        }
        if fallback.is_some() && half.inputs_and_outputs {
            bad_setting!(
                HalfInputsAndOutputs,
                "a partitioned model keeps the types of its inputs and outputs"
            );
        }
        if fallback.is_some() && !port_types.is_empty() {
            bad_setting!(
                PortTypes,
                "a partitioned model keeps the types of its inputs and outputs"
            );
        }
        if fallback.is_some() {
            self.settings.refuse_stripping("a model with nodes on ONNX Runtime")?;
        }
        // Registering the converters declares the families.
        self.registry()?;
        check_selector(&half.float32, model, "keep in float32")?;
        let mut model = model.clone();
        self.override_defaults(&mut model);
        self.prepare_state(&mut model)?;
        if self.settings.weights == crate::WeightStorage::Refittable {
            crate::weights::mark_variables(&mut model);
        }
        let is_port = |name: &&String| {
            model
                .graph
                .inputs
                .iter()
                .chain(&model.graph.outputs)
                .any(|&id| model[id].name == **name)
        };
        if let Some(name) = port_types.keys().find(|name| !is_port(name)) {
            bad_setting!(PortTypes, "the model has no input or output `{name}`");
        }
        for (name, &[low, high]) in &half.input_ranges {
            if !model.graph.inputs.iter().any(|&id| model[id].name == *name) {
                bad_setting!(InputRanges, "the model has no input `{name}`");
            }
            if !(low <= high && high - low <= f64::MAX) {
                bad_setting!(
                    InputRanges,
                    "the range of `{name}` must be two finite numbers, the lower first, and is {low} to {high}"
                );
            }
        }
        Ok(Arc::new(model))
    }

    /// With fallback, a dimension's range may be for a tensor inside the model. The partition takes those.
    pub(crate) fn profiles(&self, model: &Model, unbounded: Unbounded) -> Result<Profiles> {
        if self.settings.has_state() {
            return self.profiles_with_state(model, unbounded);
        }
        let mut options = self.settings.shapes.clone();
        if self.settings.fallback.is_some() {
            let of_inputs = Profile::dim_names(model);
            options
                .iter_mut()
                .for_each(|options| options.dims.retain(|dim| of_inputs.contains(&*dim.name)));
        }
        Profiles::resolve(model, &options, unbounded)
    }
}
