//! Writes a conversation as a model's chat template asks.

use minijinja::{Environment, ErrorKind};
use serde_json::{Value, json};

use super::files::{SPECIAL_TOKENS, TEMPLATE, TOKENIZER_CONFIG, TextFiles};
use crate::{Error, Result};

/// A template is a downloaded program, so it gets this many steps.
const FUEL: u64 = 10_000_000;

pub(super) struct ChatTemplate {
    source: String,
    /// The special tokens, by names such as `eos_token`.
    variables: serde_json::Map<String, Value>,
}

impl ChatTemplate {
    pub fn of(files: &TextFiles) -> Option<Self> {
        let config = files.json(TOKENIZER_CONFIG);
        let listed = config["chat_template"].as_array().into_iter().flatten();
        let default =
            listed.into_iter().find(|one| one["name"] == "default").map(|one| &one["template"]);
        let in_config = default.unwrap_or(&config["chat_template"]).as_str();
        let source = files.0.get(TEMPLATE).map(String::as_str).or(in_config)?;
        let maps = [files.json(SPECIAL_TOKENS), config.clone()];
        let tokens =
            maps.iter().filter_map(Value::as_object).flatten().filter_map(|(name, token)| {
                let text = token
                    .as_str()
                    .or(token["content"].as_str())
                    .filter(|_| name.ends_with("_token"))?;
                Some((name.clone(), text.into()))
            });
        // These tags only mark what a model is trained on.
        let source = ["{% ", "{%- "].iter().fold(source.to_owned(), |source, open| {
            let source = source.replace(&format!("{open}generation "), &format!("{open}if true "));
            source.replace(&format!("{open}endgeneration "), &format!("{open}endif "))
        });
        Some(Self { source, variables: tokens.collect() })
    }

    /// Each message is a role and a text. The result ends where the assistant's answer begins.
    pub fn render(&self, messages: &[(&str, String)]) -> Result<String> {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_fuel(Some(FUEL));
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| {
            Err::<String, _>(minijinja::Error::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_function("strftime_now", |format: &str| {
            let now = jiff::fmt::strtime::format(format, &jiff::Zoned::now());
            now.map_err(|error| {
                minijinja::Error::new(ErrorKind::InvalidOperation, error.to_string())
            })
        });
        let messages =
            messages.iter().map(|(role, content)| json!({ "role": role, "content": content }));
        let mut variables = self.variables.clone();
        variables.insert("messages".into(), messages.collect());
        variables.insert("add_generation_prompt".into(), true.into());
        variables.insert("tools".into(), Value::Null);
        let text = environment.render_str(&self.source, variables);
        text.map_err(|error| Error::Text(format!("the model's chat template fails: {error}")))
    }
}
