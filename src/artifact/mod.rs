//! What a build makes, and what users store.

mod opened;
#[doc(hidden)]
pub mod stored;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use trtforge_formats::onnx::LARGEST_FILE;
use trtforge_formats::{ReadError, Selection, check_unchanged, read_model_part, read_plan};
use trtforge_graph::{Model, SourceFile};

use crate::partition::segment_nodes;
use crate::reports::BuildReport;
use crate::tokenizer::{TextFiles, Tokenizer, model_file};
use crate::{FileClaims, Observer, OutputFile, Result};
pub use opened::Opened;

/// A TensorRT engine or, with fallback or a tokenizer, an ONNX model that holds engines.
pub struct Artifact {
    /// The ONNX model, with a node for each engine. `None` for a plain engine.
    pub(crate) model: Option<Arc<Model>>,
    /// The serialized engines, in the order in which they run.
    pub(crate) plans: Vec<Bytes>,
    pub(crate) report: BuildReport,
    /// What came with a decoder. With a tokenizer, it is stored in `model`, which has no other node.
    pub(crate) text: Arc<TextFiles>,
    pub(crate) sources: Vec<SourceFile>,
    /// Whether it was loaded from its sources. One that was built no longer needs them.
    pub(crate) is_mapped: bool,
    /// The other files that it was made from: samples, and a tokenizer's.
    pub(crate) samples: Vec<PathBuf>,
    #[cfg_attr(not(gpu), expect(dead_code))]
    pub(crate) observer: Arc<dyn Observer>,
}

impl Artifact {
    /// Maps what [`Artifact::save`] wrote, or any other plan. That needs no library and no GPU.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        match Self::or_model(path, &Selection::default(), Arc::new(()))? {
            Opened::Artifact(artifact) => Ok(artifact),
            Opened::Model(_) => {
                let problem = "this is a model that is not built yet, not a TensorRT engine".into();
                Err(ReadError { path: path.to_owned(), problem }.into())
            }
        }
    }

    pub(crate) fn or_model(
        path: &Path,
        selection: &Selection,
        observer: Arc<dyn Observer>,
    ) -> Result<Opened> {
        let path = &model_file(path)?;
        let source = SourceFile::at(path);
        // What cannot be read at all gets the model reader's error, which knows more kinds of file.
        let (model, plans, sources) = match read_plan(path).ok().flatten() {
            Some(plan) => (None, vec![plan], vec![source]),
            None => {
                let mut model = read_model_part(path, selection)?;
                if segment_nodes(&model).next().is_none() {
                    return Ok(Opened::Model(model));
                }
                let plans = stored::read_engines(&mut model, path)?;
                (Some(Arc::new(model.clone())), plans, model.files)
            }
        };
        let engine_bytes = plans.iter().map(|plan| plan.len() as u64).sum();
        let report = BuildReport { engine_bytes, ..BuildReport::default() };
        let (is_mapped, samples) = (true, Vec::new());
        let text = Arc::new(model.as_deref().map(stored::text_files).unwrap_or_default());
        Ok(Opened::Artifact(Self {
            model,
            plans,
            report,
            text,
            sources,
            is_mapped,
            samples,
            observer,
        }))
    }

    /// Tells this observer of the work of its sessions.
    pub fn observer(self, observer: Arc<dyn Observer>) -> Self {
        Self { observer, ..self }
    }

    /// How it was built. For one that was loaded, only the size is known.
    pub fn report(&self) -> &BuildReport {
        &self.report
    }

    /// The serialized engines, in the order in which they run.
    pub fn plans(&self) -> &[Bytes] {
        &self.plans
    }

    /// The tokenizer and the chat template that a decoder was built with.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::new(&self.text)
    }

    /// The files that it was built or loaded from.
    pub fn sources(&self) -> &[SourceFile] {
        &self.sources
    }

    /// The files whose change would change it.
    pub(crate) fn mapped_files(&self) -> &[SourceFile] {
        if self.is_mapped { &self.sources } else { &[] }
    }

    /// Writes a file that appears whole or not at all, and never over a sample or one of [`Artifact::sources`].
    /// A file that has these contents already is left alone. An ONNX model beyond 2 GB gets files
    /// beside it, which the report lists.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<BuildReport> {
        let path = path.as_ref();
        let mut claims = FileClaims::reading(self.mapped_files());
        claims.protect(self.sources.iter().map(SourceFile::absolute));
        claims.protect(&self.samples);
        claims.write(path)?;
        self.write(OutputFile::create(path)?, path)
    }

    pub(crate) fn write(&self, mut output: OutputFile, path: &Path) -> Result<BuildReport> {
        let mut report = self.report.clone();
        let contents = match &self.model {
            None => self.plans[0].clone(),
            Some(model) => {
                let name = path.file_name().unwrap_or_default().to_string_lossy();
                let files = stored::encode(model, &self.plans, &name, LARGEST_FILE)?;
                report.files_beside = output.write_beside(files.beside)?;
                files.model.into()
            }
        };
        let is_there = output.already_holds(&contents);
        let written = if is_there { Ok(()) } else { output.append(&contents) };
        check_unchanged(self.mapped_files())?;
        written.and_then(|()| if is_there { Ok(()) } else { output.commit() })?;
        Ok(BuildReport { engine_bytes: contents.len() as u64, ..report })
    }
}
