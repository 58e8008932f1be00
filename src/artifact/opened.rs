//! Opens a file that may be a model, or what a build saved.

use std::path::Path;

use super::Artifact;
use crate::{Compiler, Error, Model, Result, Stage};

/// What a file holds.
#[expect(clippy::large_enum_variant, reason = "there is one for each file")]
pub enum Opened {
    /// A model to convert.
    Model(Model),
    /// An engine, or an ONNX model with engines.
    Artifact(Artifact),
}

impl Opened {
    /// The files that were read.
    pub fn files(&self) -> &[crate::SourceFile] {
        match self {
            Self::Model(model) => &model.files,
            Self::Artifact(artifact) => artifact.sources(),
        }
    }

    /// Fails if the file is built already.
    pub fn into_model(self) -> Result<Model> {
        match self {
            Self::Model(model) => Ok(model),
            Self::Artifact(artifact) => Err(Error::AlreadyBuilt(artifact.sources[0].path.clone())),
        }
    }
}

impl Compiler {
    /// Reads a model, or the part of it that the settings select, or what an earlier build saved.
    pub fn open(&self, path: &Path) -> Result<Opened> {
        self.observer.measure(Stage::Convert, || {
            Artifact::or_model(path, &self.settings.selection, self.observer.clone())
        })
    }
}
