//! The files that come with a decoder, in the folders of Optimum and of ONNX Runtime GenAI.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::Value;
use trtforge_formats::ReadError;
use trtforge_graph::Model;

use crate::Result;

pub(super) const TOKENIZER: &str = "tokenizer.json";
pub(super) const TEMPLATE: &str = "chat_template.jinja";
pub(super) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(super) const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const GENERATION: &str = "generation_config.json";
const GENAI: &str = "genai_config.json";
const CONFIG: &str = "config.json";
const NAMES: [&str; 7] =
    [TOKENIZER, TEMPLATE, TOKENIZER_CONFIG, SPECIAL_TOKENS, GENERATION, GENAI, CONFIG];

/// By name, the text of each that is there.
#[derive(Clone, Debug, Default)]
pub(crate) struct TextFiles(pub BTreeMap<String, String>);

/// In a model's metadata, this and a file's name hold its text.
const TEXT_KEY: &str = "trtforge.text/";

fn unreadable(path: &Path, problem: impl ToString) -> ReadError {
    ReadError { path: path.to_owned(), problem: problem.to_string() }
}

/// A text in UTF-8, however an editor has marked it and its lines.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let text = std::fs::read_to_string(path).map_err(|error| unreadable(path, error))?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

/// The ONNX file of a decoder's folder. Any other path stays as it is.
pub(crate) fn model_file(path: &Path) -> Result<PathBuf> {
    if !path.is_dir() || path.join("saved_model.pb").exists() {
        return Ok(path.to_owned());
    }
    let named = TextFiles::read(path, &[GENAI])?.json(GENAI)["model"]["decoder"]["filename"].take();
    // A configuration names no file outside its folder.
    let named = named.as_str().filter(|name| !name.contains('/'));
    let names = named.into_iter().chain(["model.onnx", "decoder_model_merged.onnx"]);
    Ok(names.map(|name| path.join(name)).find(|file| file.is_file()).unwrap_or(path.to_owned()))
}

impl TextFiles {
    fn read(folder: &Path, names: &[&str]) -> Result<Self> {
        let file = |name: &&str| {
            let text = read_text(&folder.join(name))?;
            if name.ends_with(".json") {
                let parsed = serde_json::from_str::<serde::de::IgnoredAny>(&text);
                parsed.map_err(|error| unreadable(&folder.join(name), error))?;
            }
            Ok((name.to_string(), text))
        };
        let present = names.iter().filter(|name| folder.join(name).is_file());
        Ok(Self(present.map(file).collect::<Result<_>>()?))
    }

    /// Hubs keep ONNX files in a folder `onnx` below the tokenizer.
    fn folder_of(model: &Model) -> Option<PathBuf> {
        let folder = model.files.first()?.absolute().parent()?.to_owned();
        let is_below = folder.ends_with("onnx") && !folder.join(TOKENIZER).exists();
        Some(folder.parent().filter(|_| is_below).unwrap_or(&folder).to_owned())
    }

    pub fn embed_in(&self, model: &mut Model) {
        let entries = self.0.iter().map(|(name, text)| (format!("{TEXT_KEY}{name}"), text.clone()));
        model.header.metadata.extend(entries);
    }

    pub fn embedded_in(model: &Model) -> Self {
        let file = |(key, text): (&String, &String)| {
            Some((key.strip_prefix(TEXT_KEY)?.into(), text.clone()))
        };
        Self(model.header.metadata.iter().filter_map(file).collect())
    }

    /// A stripped engine's model has the engine's own, wherever its file lies.
    pub fn beside(model: &Model) -> Result<Self> {
        let embedded = Self::embedded_in(model);
        if !embedded.0.is_empty() {
            return Ok(embedded);
        }
        Self::folder_of(model).map_or(Ok(Self::default()), |folder| Self::read(&folder, &NAMES))
    }

    pub fn paths_beside(model: &Model) -> Vec<PathBuf> {
        let paths = Self::folder_of(model)
            .into_iter()
            .flat_map(|folder| NAMES.map(|name| folder.join(name)));
        paths.filter(|path| path.is_file()).collect()
    }

    pub fn has_tokenizer(&self) -> bool {
        self.0.contains_key(TOKENIZER)
    }

    /// Null if there is no such file.
    pub(super) fn json(&self, name: &str) -> Value {
        self.0.get(name).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    /// A setting for generation, from the first file that has it.
    pub fn setting(&self, name: &str) -> Value {
        let mut genai = self.json(GENAI);
        let places = [
            self.json(GENERATION),
            genai["search"].take(),
            genai["model"].take(),
            self.json(CONFIG),
        ];
        places
            .iter()
            .map(|place| place[name].clone())
            .find(|value| !value.is_null())
            .unwrap_or_default()
    }

    pub fn head_width(&self) -> Option<usize> {
        Some(self.json(GENAI)["model"]["decoder"]["head_size"].as_u64()? as usize)
    }

    /// The most tokens that the model was made for.
    pub fn longest_context(&self) -> Option<usize> {
        let names = ["context_length", "max_position_embeddings", "n_positions"];
        names.into_iter().find_map(|name| Some(self.setting(name).as_u64()? as usize))
    }
}
