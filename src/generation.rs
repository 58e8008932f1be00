//! Generates tokens: a short loop on a session.

use serde::{Deserialize, Serialize};
use trtforge_layers::State;
use trtforge_passes::state::{MOST_CANDIDATES, sampling};

use crate::error::{bad_inputs, bad_setting};
use crate::tokenizer::{TextFiles, text_input};
use crate::{Artifact, Compiled, Error, Result, Session};

/// How tokens are chosen. By default, the likeliest ones are.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GenerationSettings {
    /// `None` goes on until a stop token, or until the context is full.
    pub max_new_tokens: Option<usize>,
    /// What the logits are divided by. 0 chooses the likeliest token.
    pub temperature: f32,
    /// Draws from this many of the likeliest tokens, which is at most 256. 0 draws from all.
    pub top_k: usize,
    /// Draws from the fewest of those that have this share of their probability. Below 1, it makes a `top_k`
    /// of 0 count as 256.
    pub top_p: f32,
    /// For the draws.
    pub seed: u64,
    /// Each ends the generation, as its last token.
    pub stop_tokens: Vec<u32>,
}

impl Default for GenerationSettings {
    fn default() -> Self {
        Self {
            max_new_tokens: None,
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            seed: 0,
            stop_tokens: Vec::new(),
        }
    }
}

impl GenerationSettings {
    /// What a model's own configuration asks for, with the defaults of transformers.
    pub(crate) fn of(files: &TextFiles) -> Self {
        let (number, ends) = (|name| files.setting(name).as_f64(), files.setting("eos_token_id"));
        let ends = ends.as_array().map_or(std::slice::from_ref(&ends), Vec::as_slice);
        let samples = files.setting("do_sample") == true;
        Self {
            temperature: if samples { number("temperature").unwrap_or(1.0) as f32 } else { 0.0 },
            top_k: number("top_k").map_or(if samples { 50 } else { 0 }, |count| {
                (count as usize).min(MOST_CANDIDATES)
            }),
            top_p: number("top_p").unwrap_or(1.0) as f32,
            stop_tokens: ends.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect(),
            ..Self::default()
        }
    }

    /// Fails if a number is out of its range.
    pub fn check(&self) -> Result<()> {
        let Self { temperature, top_k, top_p, .. } = *self;
        match () {
            _ if !(0.0..f32::INFINITY).contains(&temperature) => {
                bad_setting!(Generation, "the temperature must be 0 or more, and is {temperature}")
            }
            _ if top_k > MOST_CANDIDATES => {
                bad_setting!(
                    Generation,
                    "top-k must be at most {MOST_CANDIDATES}, or 0 for all tokens, and is {top_k}"
                )
            }
            _ if !(top_p > 0.0 && top_p <= 1.0) => {
                bad_setting!(Generation, "top-p must be above 0 and at most 1, and is {top_p}")
            }
            _ => Ok(()),
        }
    }
}

impl Compiled {
    /// The stop tokens and the sampling that the files beside a decoder ask for.
    pub fn generation_settings(&self) -> GenerationSettings {
        GenerationSettings::of(&self.text)
    }
}

impl Artifact {
    /// As for [`Compiled::generation_settings`]. A build keeps those files if they have a tokenizer.
    pub fn generation_settings(&self) -> GenerationSettings {
        GenerationSettings::of(&self.text)
    }
}

impl Session {
    /// Resets a text decoder, and gives the tokens that follow a prompt. Each is computed when it is asked for.
    pub fn generate(
        &mut self,
        prompt: &[u32],
        settings: &GenerationSettings,
    ) -> Result<impl Iterator<Item = Result<u32>> + use<'_>> {
        settings.check()?;
        let Some((_, capacity)) = self.context().filter(|_| self.generates_text()) else {
            let (ids, logits) = (State::INPUT_IDS, State::LOGITS);
            return Err(Error::Text(format!(
                "generating text takes a decoder with an input `{ids}` and an output `{logits}`, compiled with a context"
            )));
        };
        if prompt.is_empty() {
            bad_inputs!("the prompt has no tokens");
        }
        // The last token is never read.
        let length = prompt.len().saturating_add(settings.max_new_tokens.unwrap_or(1).max(1) - 1);
        if length > capacity {
            return Err(Error::ContextFull { length, capacity });
        }
        self.reset()?;
        let count = settings.max_new_tokens.unwrap_or(capacity + 1 - prompt.len());
        let (settings, mut rng) = (settings.clone(), fastrand::Rng::with_seed(settings.seed));
        let mut unread = Some(prompt.to_vec());
        let next = move |_| {
            let (tokens, (start, _)) = (unread.take()?, self.context()?);
            let sampling =
                sampling(settings.temperature, settings.top_k, settings.top_p, rng.f32());
            let inputs = self
                .profiles()
                .span
                .inputs
                .iter()
                .map(|input| text_input(input, None, start, &tokens));
            let token = inputs
                .collect::<Result<Vec<_>>>()
                .and_then(|inputs| self.next_token(&inputs, &sampling));
            unread = token
                .as_ref()
                .ok()
                .filter(|token| !settings.stop_tokens.contains(token))
                .map(|&token| vec![token]);
            Some(token)
        };
        Ok((0..count).map_while(next))
    }
}
