//! Other weights for a model, by the model's own names.

mod lora;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use trtforge_formats::{read_model, read_safetensors};
use trtforge_graph::{Model, SourceFile};
use trtforge_tensor::{ShapeText, Tensor};

use crate::{Error, Result};
pub use lora::Lora;

/// In a model that was exported from a module: as JSON, the initializer for each name of its state dict, or null
/// if the model does not use that.
const NAMES_KEY: &str = "trtforge.names";

/// What a refit gives a model.
#[derive(Clone, Default)]
pub struct Refit {
    /// With none, the model keeps the weights that it was last given.
    pub weights: Option<Weights>,
    /// They are merged into those weights, in the place of any earlier ones.
    pub loras: Vec<Lora>,
}

/// The weights of another checkpoint.
#[derive(Clone)]
pub enum Weights {
    /// Some or all of them by name, and the files that they are mapped from.
    Named(BTreeMap<String, Tensor>, Vec<SourceFile>),
    /// Another model of the same graph.
    Model(Box<Model>),
}

impl Weights {
    /// Reads a `.safetensors` file, or else a model.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let (path, source) = (path.as_ref(), SourceFile::at(path.as_ref()));
        match path.extension().is_some_and(|end| end.eq_ignore_ascii_case("safetensors")) {
            true => Ok(Self::Named(read_safetensors(path)?.0, vec![source])),
            false => Ok(Self::Model(read_model(path)?.into())),
        }
    }
}

/// A model, and whether its files still hold just that.
#[derive(Clone)]
pub(crate) struct Weighted {
    pub model: std::sync::Arc<Model>,
    pub is_as_stored: bool,
}

impl Refit {
    /// The model with the new weights, and the same with the LoRAs too.
    pub(crate) fn applied_to(&self, base: &Weighted) -> Result<[Weighted; 2]> {
        let base = match &self.weights {
            None => base.clone(),
            Some(Weights::Model(model)) => {
                Weighted { model: model.clone().into(), is_as_stored: true }
            }
            Some(Weights::Named(tensors, files)) => {
                let mut slots = Slots::of(&base.model);
                tensors.iter().try_for_each(|(name, tensor)| slots.replace(name, tensor))?;
                slots.finish(files)
            }
        };
        if self.loras.is_empty() {
            return Ok([base.clone(), base]);
        }
        let mut slots = Slots::of(&base.model);
        self.loras.iter().try_for_each(|lora| lora.merge_into(&mut slots))?;
        let merged = slots.finish(self.loras.iter().flat_map(|lora| &lora.files));
        Ok([base, merged])
    }
}

/// A model's weights while they are replaced.
struct Slots {
    model: Model,
    /// For each name, its place among the constants. `None` for a weight that the model does not use.
    places: HashMap<String, Option<usize>>,
    /// The name under which each place was replaced.
    replaced: HashMap<usize, String>,
}

impl Slots {
    fn of(model: &Model) -> Self {
        let constants = model.graph.constants.iter().enumerate();
        let mut places: HashMap<_, _> =
            constants.map(|(at, (id, _))| (model[*id].name.clone(), Some(at))).collect();
        let names = model.header.metadata.get(NAMES_KEY);
        let names = names
            .and_then(|text| serde_json::from_str::<HashMap<String, Option<String>>>(text).ok());
        let place = |(own, name): (String, Option<String>)| {
            (own, name.and_then(|name| *places.get(&name)?))
        };
        let aliases = Vec::from_iter(names.into_iter().flatten().map(place));
        places.extend(aliases);
        Self { model: model.clone(), places, replaced: HashMap::new() }
    }

    fn weight(&mut self, name: &str) -> Option<&mut Tensor> {
        Some(&mut self.model.graph.constants[(*self.places.get(name)?)?].1)
    }

    fn replace(&mut self, name: &str, tensor: &Tensor) -> Result<()> {
        let refused = |problem: String| Err(Error::Refit(problem));
        let at = match self.places.get(name) {
            Some(&Some(at)) => at,
            // Checkpoints also hold counters and tables of positions, which exporters drop.
            None if tensor.dtype().is_float() => {
                let known = self
                    .places
                    .keys()
                    .filter(|known| known.ends_with(name) || name.ends_with(*known));
                let hint = known.min().map_or(String::new(), |known| format!("; it has `{known}`"));
                return refused(format!("the model has no weight `{name}`{hint}"));
            }
            _ => return Ok(()),
        };
        let old = &mut self.model.graph.constants[at].1;
        let is_same_kind =
            old.dtype() == tensor.dtype() || (old.dtype().is_float() && tensor.dtype().is_float());
        if old.shape() != tensor.shape() || !is_same_kind {
            let [ours, theirs] =
                [old, tensor].map(|x| format!("{}{}", x.dtype(), ShapeText(x.shape())));
            return refused(format!("`{name}` is {theirs}, and the model's is {ours}"));
        }
        let new = trtforge_eval::fold_cast(&tensor.named(name), old.dtype());
        let count = |x: &Tensor| x.to_f32().iter().filter(|x| x.is_finite()).count();
        if new.dtype() != tensor.dtype() && count(&new) != count(tensor) {
            return refused(format!("`{name}` has values beyond the model's {}", old.dtype()));
        }
        match self.replaced.insert(at, name.into()) {
            Some(tied) if old.made() != new.made() => refused(format!(
                "the model has one weight for `{tied}` and `{name}`, which now differ; build anew"
            )),
            _ => {
                *old = new;
                Ok(())
            }
        }
    }

    fn finish<'f>(mut self, files: impl IntoIterator<Item = &'f SourceFile>) -> Weighted {
        self.model.files.extend(files.into_iter().cloned());
        Weighted { model: self.model.into(), is_as_stored: false }
    }
}

/// Marks the weights that a refit may replace, so that no rewrite goes by their values.
pub(crate) fn mark_variables(model: &mut Model) {
    for (id, tensor) in &mut model.graph.constants {
        let name = &model.values[id.index()].name;
        // Exporters store an operator's own numbers as initializers too, and patterns need those.
        let is_parameter = name.contains('.') && !name.contains(['/', ':']);
        if tensor.dtype().is_float() && (tensor.len() > 1 || is_parameter) {
            *tensor = tensor.variable(name);
        }
    }
}
