//! Where a stripped engine finds its weights: the model's files, and how they are converted.
//!
//! Another release may convert them to another network. The plan is then built anew.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use trtforge_formats::{ReadError, map_file, onnx};
use trtforge_graph::Model;
use trtforge_tensor::with_threads;

use super::stored::name_for;
use crate::compile::{Kept, Layout};
use crate::shapes::Unbounded;
use crate::tokenizer::TextFiles;
use crate::weights::Weighted;
use crate::{
    CacheSettings, Compiled, Compiler, Error, Observer, Result, ScratchFolder, Settings,
    ShapeOptions,
};

/// In the metadata of format 3.
const KEY: &str = "trtforge.origin";

#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    /// From the engine's folder, if it lies within that.
    model: PathBuf,
    /// The BLAKE3 hash of each of its files.
    hashes: Vec<String>,
    settings: Settings,
    /// The ranges of all inputs, since some may have come from examples.
    ranges: Vec<ShapeOptions>,
    /// A [`Layout`]. It is no stored format: one that does not fit is only a reason to build.
    layout: serde_json::Value,
    /// The engine's file has them apart.
    #[serde(skip)]
    text: TextFiles,
}

pub(crate) enum Origin {
    Built(Compiled),
    /// With the engine's folder. It is converted when it is first needed, and the flag tells whether the plan fits.
    Stored(Box<Record>, PathBuf, OnceLock<(Compiled, bool)>),
}

/// The name and the parts of each file that goes beside the engine.
type FilesBeside = Vec<(String, Vec<Bytes>)>;

fn hash(parts: &[Bytes]) -> String {
    let mut hasher = blake3::Hasher::new();
    with_threads(|| parts.iter().for_each(|part| _ = hasher.update_rayon(part)));
    hasher.finalize().to_string()
}

/// The folder that holds a path, even if that is a link to another.
fn folder_of(path: &Path) -> Option<PathBuf> {
    std::path::absolute(path).ok()?.parent()?.canonicalize().ok()
}

impl Origin {
    /// `None` for a model whose engines hold their weights.
    pub fn read(stored: &Model, path: &Path) -> Result<Option<Self>> {
        let Some(text) = stored.header.metadata.get(KEY) else { return Ok(None) };
        let mut record: Box<Record> = serde_json::from_str(text).map_err(|error| ReadError {
            path: path.to_owned(),
            problem: format!("the record of its weights is damaged: {error}"),
        })?;
        record.text = TextFiles::embedded_in(stored);
        let folder = path.canonicalize().ok().and_then(|path| Some(path.parent()?.to_owned()));
        Ok(Some(Self::Stored(record, folder.unwrap_or_default(), OnceLock::new())))
    }

    /// The converted model, and whether the stored plan is for its network.
    pub fn compiled(&self, observer: &Arc<dyn Observer>) -> Result<(&Compiled, bool)> {
        let (record, folder, known) = match self {
            Self::Built(compiled) => return Ok((compiled, true)),
            Self::Stored(record, folder, known) => (record, folder, known),
        };
        if known.get().is_none() {
            _ = known.set(record.convert(&record.model_file(folder), observer)?);
        }
        Ok(known.get().map(|(compiled, fits)| (compiled, *fits)).expect("it is set"))
    }

    /// Records the origin in the model that is saved at `path`. Weights that no lasting file holds go beside it.
    pub fn write_into(
        (compiled, fits): (&Compiled, bool),
        stored: &mut Model,
        path: &Path,
    ) -> Result<FilesBeside> {
        let Weighted { model, is_as_stored } = compiled.given.clone();
        let settings =
            Settings { cache: CacheSettings::off(), ..compiled.compiler.settings().clone() };
        if settings.scheme().is_some()
            && settings.calibration.as_deref().is_some_and(ScratchFolder::holds)
        {
            let problem =
                "loading quantizes the weights again, so it needs the samples as files that stay"
                    .into();
            return Err(Error::Write { path: path.to_owned(), problem });
        }
        let lasting = model
            .files
            .first()
            .filter(|file| is_as_stored && !ScratchFolder::holds(file.absolute()));
        let (file, hashes, beside) = match lasting {
            Some(file) => {
                // A link in a Hugging Face cache has the other files beside it, and its target has not.
                let own = Some(&file.path).filter(|path| {
                    path.canonicalize().is_ok_and(|target| target == file.absolute())
                });
                let own = own.and_then(|path| Some(folder_of(path)?.join(path.file_name()?)));
                let own = own.unwrap_or(file.absolute().into());
                let within = folder_of(path)
                    .and_then(|folder| Some(own.strip_prefix(folder).ok()?.to_owned()));
                let hashes = model.files.iter().map(|file| Ok(hash(&[map_file(file.absolute())?])));
                let hashes = hashes.collect::<Result<_>>()?;
                // The hashes are of what the paths hold now, so a file that was replaced counts as changed too.
                if let Some(file) = model.files.iter().find(|file| !file.is_unchanged()) {
                    let problem = "it has changed since it was read".into();
                    return Err(ReadError { path: file.path.clone(), problem }.into());
                }
                (within.unwrap_or(own), hashes, Vec::new())
            }
            None => {
                let name = path.file_name().unwrap_or_default().to_string_lossy();
                let mut exported = onnx::export(&model).map_err(Error::Partition)?;
                let data = exported.move_weights_out(|parts| name_for(&name, parts, "data"));
                let graph = vec![Bytes::from(exported.bytes())];
                let beside = vec![(name_for(&name, &graph, "onnx"), graph), data];
                (
                    beside[0].0.clone().into(),
                    beside.iter().map(|(_, parts)| hash(parts)).collect(),
                    beside,
                )
            }
        };
        let ranges = compiled.profiles.each().iter().map(crate::Profile::options).collect();
        let layout =
            serde_json::to_value(fits.then(|| compiled.layout())).expect("it is plain data");
        let text = serde_json::to_string(&Record {
            model: file,
            hashes,
            settings,
            ranges,
            layout,
            text: TextFiles::default(),
        });
        let text = text
            .map_err(|error| Error::Write { path: path.to_owned(), problem: error.to_string() })?;
        stored.header.metadata.insert(KEY.into(), text);
        compiled.text.embed_in(stored);
        super::stored::mark_stripped(stored);
        Ok(beside)
    }
}

impl Record {
    /// The file that it names or, once that is gone, the one of that name in the engine's folder.
    fn model_file(&self, folder: &Path) -> PathBuf {
        let named = folder.join(&self.model);
        let beside = self.model.file_name().map(|name| folder.join(name));
        beside.filter(|beside| !named.exists() && beside.exists()).unwrap_or(named)
    }

    fn convert(&self, path: &Path, observer: &Arc<dyn Observer>) -> Result<(Compiled, bool)> {
        let unusable = |path: &Path, problem: &str| {
            Error::Read(ReadError { path: path.to_owned(), problem: problem.into() })
        };
        if !path.exists() {
            return Err(unusable(
                path,
                "a stripped engine takes its weights from this model; put it there, or beside the engine",
            ));
        }
        let samples =
            self.settings.calibration.as_ref().filter(|_| self.settings.scheme().is_some());
        if let Some(missing) = samples.filter(|samples| !samples.exists()) {
            return Err(unusable(
                missing,
                "a stripped engine is quantized by these samples as it loads; put them there",
            ));
        }
        let mut settings = Settings { cache: CacheSettings::default(), ..self.settings.clone() };
        if !settings.has_state() {
            settings.shapes.clone_from(&self.ranges);
        }
        let compiler = Compiler::new(settings).observer(observer.clone());
        let mut model = compiler.open(path)?.into_model()?;
        self.text.embed_in(&mut model);
        for file in &model.files {
            if !self.hashes.contains(&hash(&[map_file(file.absolute())?])) {
                return Err(unusable(
                    &file.path,
                    "its hash is not that of the file that the stripped engine was built from; refit the engine, or build anew",
                ));
            }
        }
        let profiles = compiler.profiles(&*compiler.prepare(&model)?, Unbounded::Refuse)?;
        let weighted = Weighted { model: model.into(), is_as_stored: true };
        let layout = Layout::deserialize(&self.layout).ok();
        match layout.map(|layout| {
            compiler.compile_kept(&weighted, profiles, Kept { layout: &layout, is_checked: true })
        }) {
            None | Some(Err(Error::Refit(_))) => Ok((compiler.compile(&weighted.model)?, false)),
            Some(compiled) => Ok((compiled?, true)),
        }
    }
}
