//! Gives a session's engine its weights, and other ones later.

use std::borrow::Cow;

use trtforge_eval::Evaluator;

use super::{Segments, Session};
use crate::{Artifact, Compiled, Error, Refit, Result, WeightStorage};

impl Artifact {
    /// The same engine with other weights, as for [`Compiled::refit`]. This one stays as it is. That needs no GPU.
    pub fn refit(&self, refit: &Refit) -> Result<Self> {
        let fitting = self.fitting()?;
        let compiled = fitting.compiled()?.ok_or(Error::NotRefittable)?.refit(refit)?;
        Ok(fitting.with_origin(compiled))
    }

    /// With a plan for the network that this release makes of a stripped engine's model.
    pub(crate) fn fitting(&self) -> Result<Cow<'_, Self>> {
        match self.converted()? {
            Some((compiled, false)) => {
                self.observer.notice(&crate::Notice::Rebuilding);
                Ok(Cow::Owned(Self { text: self.text.clone(), ..compiled.build()? }))
            }
            _ => Ok(Cow::Borrowed(self)),
        }
    }
}

impl Session {
    /// Takes the weights of `refitted`, which [`Compiled::refit`] or [`Artifact::refit`] made of this session's
    /// model. Returns the model whose weights it had. Its state stays and, after an error, so do those weights.
    pub fn refit(&mut self, refitted: &Compiled) -> Result<Compiled> {
        let own = self
            .origin
            .as_ref()
            .filter(|own| own.compiler.settings.weights == WeightStorage::Refittable);
        let own = own.ok_or(Error::NotRefittable)?;
        // A GPU's engine may be for another TensorRT or lowering than the evaluator's network.
        let new = if own.shares_engine_with(refitted) {
            refitted.clone()
        } else {
            own.with_weights_of(&refitted.given)?
        };
        match &mut self.segments {
            Segments::Evaluated(partition, evaluators) => {
                *evaluators = vec![Evaluator::new(Cow::Owned(new.segments()[0].network.clone()))];
                (*partition, self.sources) = (new.partition.clone(), new.model.files.clone());
            }
            #[cfg(gpu)]
            Segments::Loaded(engines) => {
                let engine = engines.engines().next().expect("there is one");
                let outcome = new.give_weights_to(engine);
                // After a failure, TensorRT may have taken some of the weights.
                engines.is_spoiled = outcome.is_err() && own.give_weights_to(engine).is_err();
                outcome?;
            }
        }
        Ok(self.origin.replace(new).expect("it is refittable"))
    }
}

#[cfg(gpu)]
impl Compiled {
    /// TensorRT takes all weights in one call, so each that a recipe makes goes to a file first.
    pub(super) fn give_weights_to(&self, engine: &trtforge_tensorrt::Engine) -> Result<()> {
        let (names, weights): (Vec<_>, Vec<_>) =
            self.for_builder(&self.segments()[0].network).1.into_iter().unzip();
        let folder = self.model.files.first().and_then(|file| file.absolute().parent());
        let mapped = crate::build::mapped_weights(&weights, folder, &*self.compiler.observer);
        let mapped = mapped.map_err(|error| {
            trtforge_tensorrt::Error::OutOfMemory(format!(
                "there is no room for the weights: {error}"
            ))
        })?;
        if self.compiler.observer.is_cancelled() {
            return Err(Error::Cancelled);
        }
        engine.refit(&Vec::from_iter(names.into_iter().zip(mapped)))?;
        Ok(trtforge_formats::check_unchanged(&self.model.files)?)
    }
}
