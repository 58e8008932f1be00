//! From text to a decoder's inputs, and from its tokens to text.

mod chat;
mod files;
mod inputs;

use chat::ChatTemplate;
pub(crate) use files::{TextFiles, model_file, read_text};
pub(crate) use inputs::{step_shape, text_input};

use crate::{Error, Result};

/// Stands for a special token's spelling in a message, while the template is applied. Unicode never assigns it.
const PLACEHOLDER: char = '\u{fdd0}';

/// A model's tokenizer and chat template.
pub struct Tokenizer {
    tokenizer: tokenizers::Tokenizer,
    template: Option<ChatTemplate>,
}

fn failed(error: tokenizers::Error) -> Error {
    Error::Text(format!("the model's tokenizer fails: {error}"))
}

impl Tokenizer {
    pub(crate) fn new(files: &TextFiles) -> Result<Self> {
        let json = files.0.get(files::TOKENIZER).ok_or_else(|| {
            Error::Text(format!(
                "text needs a tokenizer, and no {} came with the model",
                files::TOKENIZER
            ))
        })?;
        let mut tokenizer = tokenizers::Tokenizer::from_bytes(json).map_err(failed)?;
        tokenizer.with_padding(None).with_truncation(None).map_err(failed)?;
        Ok(Self { tokenizer, template: ChatTemplate::of(files) })
    }

    /// Whether the model was tuned to follow a conversation.
    pub fn has_chat_template(&self) -> bool {
        self.template.is_some()
    }

    /// A text to continue, with the marks that the tokenizer puts around it. It may spell special tokens.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.tokenizer.encode_fast(text, true).map_err(failed)?.get_ids().into())
    }

    /// A conversation to answer, as roles and texts. A text that spells a special token stays text.
    pub fn encode_chat(&self, messages: &[(&str, &str)]) -> Result<Vec<u32>> {
        let template = self
            .template
            .as_ref()
            .ok_or_else(|| Error::Text("the model has no chat template".into()))?;
        let added = self.tokenizer.get_added_tokens_decoder().into_values();
        let mut specials: Vec<_> =
            added.filter(|token| token.special).map(|token| token.content).collect();
        specials.sort_by_key(|special| std::cmp::Reverse(special.len()));
        // A special token's first character is taken out, and its number says which.
        let hide = |text: &str| {
            let hidden = |text: String, special: &String| {
                let mut rest = special.chars();
                let first = rest.next().map_or(0, u32::from);
                text.replace(
                    special,
                    &format!("{PLACEHOLDER}{first}{PLACEHOLDER}{}", rest.as_str()),
                )
            };
            specials
                .iter()
                .filter(|special| !special.is_empty())
                .fold(text.replace(PLACEHOLDER, ""), hidden)
        };
        let rendered = template
            .render(&Vec::from_iter(messages.iter().map(|(role, text)| (*role, hide(text)))))?;
        let mut tokens = Vec::new();
        for (index, piece) in rendered.split(PLACEHOLDER).enumerate() {
            let first = piece.parse().ok().and_then(char::from_u32).filter(|_| index % 2 == 1);
            let piece = first.map_or(piece.to_owned(), String::from);
            tokens.extend(self.tokenizer.encode_fast(piece, false).map_err(failed)?.get_ids());
        }
        Ok(tokens)
    }

    /// The text of some tokens, without the special ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.tokenizer.decode(tokens, true).map_err(failed)
    }

    /// Gives the text that each token in turn adds after these. A character may take several tokens.
    pub fn stream(&self, before: &[u32]) -> impl FnMut(u32) -> Result<String> {
        let mut stream = self.tokenizer.decode_stream(true);
        // Whether a token begins with a space depends on the one before it.
        before.last().inspect(|&&token| _ = stream.step(token));
        move |token| Ok(stream.step(token).map_err(failed)?.unwrap_or_default())
    }
}
