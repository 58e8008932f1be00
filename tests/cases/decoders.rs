//! Generation with the set `decoders`, against the tokens of ONNX Runtime.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use trtforge::{
    CacheSettings, Compiled, Compiler, GenerationSettings, Precision, Session, SessionSettings,
    Settings, ShapeOptions,
};

use crate::{case_names, trial};

/// What the generator's one fixed cache holds.
const CONTEXT: usize = 24;
/// The longer prompt then takes three runs.
const CHUNKS: &str = "tokens=1:1:4";

pub fn trials(root: &Path, prefix: &str, test: fn(&Path) -> Result<()>) -> Vec<Trial> {
    let of_case = |name: String| {
        let folder = root.join("decoders").join(&name);
        trial(format!("{prefix}decoders::{name}"), move || test(&folder))
    };
    case_names(root, "decoders").into_iter().map(of_case).collect()
}

pub fn compile(folder: &Path, settings: Settings) -> Result<Compiled> {
    let shapes = vec![ShapeOptions { dims: vec![CHUNKS.parse().unwrap()], ..Default::default() }];
    let settings =
        Settings { context: Some(CONTEXT), shapes, cache: CacheSettings::off(), ..settings };
    Ok(Compiler::new(settings).compile(&trtforge::read_model(&folder.join("model.onnx"))?)?)
}

/// One session answers each prompt, so none may see the one before.
pub fn gives_the_expected_tokens(folder: &Path, session: &mut Session) -> Result<()> {
    let pairs: Vec<[Vec<u32>; 2]> =
        serde_json::from_slice(&std::fs::read(folder.join("tokens.json"))?)?;
    for [prompt, expected] in pairs.iter().chain(&pairs) {
        let settings =
            GenerationSettings { max_new_tokens: Some(expected.len()), ..Default::default() };
        let tokens: Vec<_> = session.generate(prompt, &settings)?.collect::<Result<_, _>>()?;
        ensure!(tokens == *expected, "{prompt:?} leads to {tokens:?}, not {expected:?}");
    }
    Ok(())
}

pub fn on_the_evaluator(folder: &Path) -> Result<()> {
    let compiled = compile(folder, Settings::default())?;
    gives_the_expected_tokens(folder, &mut compiled.session(SessionSettings::default())?)?;
    crate::build(&compiled.segments()[0], false)?;
    // Compiling compares it with float32.
    let half = compile(folder, Settings { precision: Precision::Fp16, ..Settings::default() })?;
    crate::build(&half.segments()[0], false).context("in float16")
}
