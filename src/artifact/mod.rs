//! What a build makes, and what users store.

mod opened;
mod origin;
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
use crate::{Compiled, FileClaims, Observer, OutputFile, Result};
pub use opened::Opened;
pub(crate) use origin::Origin;

/// A TensorRT engine or, with fallback, a tokenizer or stripped weights, an ONNX model that holds engines.
#[derive(Clone)]
pub struct Artifact {
    /// The ONNX model, with a node for each engine. `None` for a plain engine.
    pub(crate) model: Option<Arc<Model>>,
    /// The serialized engines, in the order in which they run.
    pub(crate) plans: Vec<Bytes>,
    /// Where a stripped engine has its weights from.
    pub(crate) origin: Option<Arc<Origin>>,
    pub(crate) report: BuildReport,
    /// What came with a decoder. With a tokenizer, it is stored in `model`, which has no other node.
    pub(crate) text: Arc<TextFiles>,
    pub(crate) sources: Vec<SourceFile>,
    /// Whether it was loaded from its sources. One that was built no longer needs them.
    pub(crate) is_mapped: bool,
    /// The other files that it was made from: samples, and a tokenizer's.
    pub(crate) samples: Vec<PathBuf>,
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
        let text = Arc::new(model.as_deref().map(TextFiles::embedded_in).unwrap_or_default());
        let origin = model.as_deref().map(|model| Origin::read(model, path)).transpose()?;
        Ok(Opened::Artifact(Self {
            origin: origin.flatten().map(Arc::new),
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

    /// For a stripped engine, the model whose weights it takes. It runs on the CPU too. The first call reads the
    /// model's files, and checks their hashes.
    pub fn compiled(&self) -> Result<Option<&Compiled>> {
        Ok(self.converted()?.map(|(compiled, _)| compiled))
    }

    /// The same, and whether the plan is for that model's network.
    pub(crate) fn converted(&self) -> Result<Option<(&Compiled, bool)>> {
        self.origin.as_ref().map(|origin| origin.compiled(&self.observer)).transpose()
    }

    /// The same plan for this model's weights.
    pub(crate) fn with_origin(&self, compiled: Compiled) -> Self {
        let earlier =
            self.compiled().ok().flatten().into_iter().flat_map(|earlier| &earlier.model.files);
        let protected = earlier.map(|file| file.absolute().to_owned());
        let samples = self.samples.iter().cloned().chain(protected).collect();
        Self { origin: Some(Origin::Built(compiled).into()), samples, ..self.clone() }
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
        claims.protect(
            self.compiled()?
                .iter()
                .flat_map(|origin| &origin.model.files)
                .map(SourceFile::absolute),
        );
        claims.write(path)?;
        self.write(OutputFile::create(path)?, path)
    }

    pub(crate) fn write(&self, mut output: OutputFile, path: &Path) -> Result<BuildReport> {
        let mut report = self.report.clone();
        let contents = match &self.model {
            None => self.plans[0].clone(),
            Some(model) => {
                let name = path.file_name().unwrap_or_default().to_string_lossy();
                let (mut model, mut weights) = (Model::clone(model), Vec::new());
                if let Some(origin) = self.converted()? {
                    weights = Origin::write_into(origin, &mut model, path)?;
                }
                let files = stored::encode(&model, &self.plans, &name, LARGEST_FILE)?;
                report.files_beside =
                    output.write_beside(weights.into_iter().chain(files.beside))?;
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
