//! Measures a model with state in a reduced precision, by its first run. What that finds is known by the
//! names of nodes and the hashes of weights, so it holds for every step.

use std::path::Path;
use std::sync::Arc;

use trtforge_formats::Direction;
use trtforge_graph::{DeclaredDim, DeclaredType, Model};
use trtforge_layers::State;
use trtforge_tensor::Tensor;

use super::{caches, fix_input};
use crate::compile::Conversion;
use crate::compile::measure::Measurement;
use crate::shapes::state::{TOKENS, TOTAL};
use crate::tokenizer::{TextFiles, Tokenizer, read_text, text_input};
use crate::{Error, Profile, Range, Result, ScratchFolder, TensorFiles, TensorFormat};

/// A text is cut into samples of this many tokens, of which at most so many are taken, evenly.
const SAMPLE_TOKENS: usize = 128;
const MOST_SAMPLES: usize = 64;
/// A shorter text is cut into this many, so that some can be set aside.
const FEWEST_SAMPLES: usize = 4;

impl Conversion<'_> {
    /// The model for one sequence with empty caches, and its ranges.
    fn first_run(&self, profile: &Profile) -> (Model, Profile) {
        let (mut model, mut profile) = (Model::clone(self.model), profile.clone());
        fix_input(&mut model, State::IS_FIRST, |shape| Tensor::from_bools(shape, [false]));
        let caches =
            self.compiler.settings.context.map(|_| caches::find(&model)).unwrap_or_default();
        let mut fixed = Vec::new();
        for cache in caches {
            let input = profile.inputs.iter().find(|input| input.name == model[cache.input].name);
            let input = input.expect("it is one of the model's");
            fix_input(&mut model, &input.name, |_| {
                Tensor::deferred_zeros(input.dtype, &input.range().min.0)
            });
            model.graph.outputs.retain(|id| !cache.outputs.contains(id));
            fixed.extend(input.dims.iter().flat_map(|dim| dim.name.clone()));
        }
        profile.inputs.retain(|input| model.names(&model.graph.inputs).contains(&&*input.name));
        let all = profile.inputs.iter().flat_map(|input| &input.dims);
        let tokens = all.into_iter().find(|dim| dim.name.as_deref() == Some(TOKENS)).cloned();
        for (input, id) in profile.inputs.iter_mut().zip(model.graph.inputs.clone()) {
            for dim in &mut input.dims {
                match (&dim.name, &tokens) {
                    (Some(name), Some(tokens)) if name == TOTAL => *dim = tokens.clone(),
                    (Some(name), _) if fixed.contains(name) => {
                        dim.range = Range::exactly(dim.range.min)
                    }
                    _ => {}
                }
            }
            let declared = input.dims.iter().map(|dim| match &dim.name {
                Some(name) if dim.range.min != dim.range.max => DeclaredDim::Named(name.clone()),
                _ => DeclaredDim::Fixed(dim.range.min),
            });
            model[id].declared =
                Some(DeclaredType { dtype: input.dtype, shape: Some(declared.collect()) });
        }
        (model, profile)
    }

    /// `profile` has the ranges of all the model's inputs.
    pub(in crate::compile) fn measure_first_run(&self, profile: &Profile) -> Result<Measurement> {
        let (model, profile) = self.first_run(profile);
        let is_text = |place: &&Path| {
            place.is_file()
                && !place.extension().is_some_and(|end| {
                    ["npy", "npz", "pb"].iter().any(|known| end.eq_ignore_ascii_case(known))
                })
        };
        let text = self.compiler.settings.calibration.as_deref().filter(is_text);
        let samples = text.map(|text| self.samples_of(text, &profile)).transpose()?;
        let compiler = self.compiler.with_settings(|settings| {
            settings.calibration =
                samples.as_ref().map(ScratchFolder::path).or(settings.calibration.take());
            (settings.context, settings.state) = Default::default();
        });
        let (conversion, profiles) =
            (Conversion { compiler: &compiler, model: &Arc::new(model), ..*self }, profile.into());
        let policy = conversion.policy(&profiles).expect("the precision is reduced");
        Ok(conversion
            .measure((&profiles, &conversion.recognise(&profiles, None)?), None, &policy)?
            .0)
    }

    fn samples_of(&self, text: &Path, profile: &Profile) -> Result<ScratchFolder> {
        let tokens = Tokenizer::new(&TextFiles::beside(self.model)?)?.encode(&read_text(text)?)?;
        let ids = profile.inputs.iter().find(|input| input.name == State::INPUT_IDS);
        let most = ids.and_then(|ids| ids.dims.last()).map_or(1, |dim| dim.range.max);
        let length = (tokens.len() / FEWEST_SAMPLES).min(SAMPLE_TOKENS).min(most);
        if length == 0 {
            return Err(Error::Text(format!(
                "{} has only {} tokens",
                text.display(),
                tokens.len()
            )));
        }
        let (folder, chunks) =
            (ScratchFolder::new(&std::env::temp_dir())?, tokens.chunks_exact(length));
        let stride = chunks.len().div_ceil(MOST_SAMPLES);
        for (number, chunk) in chunks.step_by(stride).enumerate() {
            let inputs = profile.inputs.iter().map(|input| text_input(input, None, 0, chunk));
            let place = folder.path().join(format!("{number:03}"));
            let files =
                TensorFiles::new(&place, TensorFormat::Onnx, Direction::Input, &profile.names())?;
            files.write(&inputs.collect::<Result<Vec<_>>>()?, &())?;
        }
        Ok(folder)
    }
}
