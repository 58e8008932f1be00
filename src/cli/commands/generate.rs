//! `trtforge generate`.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::json;

use crate::cli::options::{DeviceArg, ModelArgs, SessionArgs};
use crate::cli::terminal::{note, say_json, stream};
use crate::cli::{Environment, Status, print};
use crate::reports::units::seconds;
use crate::tokenizer::TextFiles;
use crate::{Compiler, Device, GenerationSettings, Opened, SessionSettings, Tokenizer};

const NEW_TOKENS: usize = 256;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("start").required(true))]
pub struct Args {
    #[command(flatten)]
    pub model: ModelArgs,
    /// A message to answer or, for a model with no chat template, a text to continue
    #[arg(long, value_name = "TEXT", group = "start", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Token ids to continue
    #[arg(long, value_name = "ID", value_delimiter = ',', group = "start")]
    tokens: Vec<u32>,
    /// Instructions that come before the message
    #[arg(long, value_name = "TEXT", conflicts_with_all = ["raw", "tokens"], allow_hyphen_values = true)]
    system: Option<String>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long, conflicts_with = "tokens")]
    raw: bool,
    /// The most tokens to generate [default: until the context is full, or 256 without --context]
    #[arg(long, value_name = "N")]
    max_new_tokens: Option<usize>,
    /// 0 chooses the likeliest token [default: the model's, or 0]
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Draw from this many of the likeliest tokens, up to 256, or with 0 from all [default: the model's, or 0]
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Draw from the fewest tokens that have this probability [default: the model's, or 1]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f32>,
    /// For the draws
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Where to run [default: the GPU if there is one]
    #[arg(long, value_enum)]
    device: Option<DeviceArg>,
    /// Print the new tokens, their text and the times as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    session: SessionArgs,
}

impl Args {
    fn prompt(&self, files: &TextFiles) -> Result<(Vec<u32>, Option<Tokenizer>)> {
        let Some(text) = &self.prompt else {
            let tokenizer = files.has_tokenizer().then(|| Tokenizer::new(files));
            return Ok((self.tokens.clone(), tokenizer.transpose()?));
        };
        let tokenizer = Tokenizer::new(files)?;
        let system = self.system.iter().map(|text| ("system", &**text));
        let tokens = match self.system.is_some() || (tokenizer.has_chat_template() && !self.raw) {
            true => tokenizer.encode_chat(&Vec::from_iter(system.chain([("user", &**text)])))?,
            false => tokenizer.encode(text)?,
        };
        Ok((tokens, Some(tokenizer)))
    }

    fn generation(&self, files: &TextFiles) -> Result<GenerationSettings> {
        let own = GenerationSettings::of(files);
        let settings = GenerationSettings {
            max_new_tokens: self.max_new_tokens,
            temperature: self.temperature.unwrap_or(own.temperature),
            top_k: self.top_k.unwrap_or(own.top_k),
            top_p: self.top_p.unwrap_or(own.top_p),
            seed: self.seed,
            ..own
        };
        settings.check()?;
        if files.setting("repetition_penalty").as_f64().is_some_and(|penalty| penalty != 1.0) {
            note(
                "note: the model asks for a repetition penalty, which only Python's `generate` applies",
            );
        }
        let asks_for_draws = self.top_k.is_some() || self.top_p.is_some();
        ensure!(
            settings.temperature > 0.0 || self.temperature.is_some() || !asks_for_draws,
            "--top-k and --top-p choose among drawn tokens, so they need a --temperature"
        );
        Ok(settings)
    }
}

pub fn run(args: &Args, environment: &Environment) -> Result<Status> {
    let mut settings = args.model.settings()?;
    let opened = environment.open(&Compiler::new(settings.clone()), &args.model.path)?;
    let needs_gpu = matches!(&opened, Opened::Artifact(artifact) if artifact.origin.is_none());
    let has_gpu = || needs_gpu || Device::Gpu(0).check().is_ok();
    let device =
        args.device.unwrap_or_else(|| if has_gpu() { DeviceArg::Gpu } else { DeviceArg::Cpu });
    let on_device =
        SessionSettings { cuda_graph: true, ..args.session.settings(device, environment)? };
    on_device.device.check()?;
    let files = match &opened {
        Opened::Model(model) => TextFiles::beside(model)?,
        Opened::Artifact(artifact) => TextFiles::clone(&artifact.text),
    };
    let ((prompt, tokenizer), mut generation) = (args.prompt(&files)?, args.generation(&files)?);
    let mut session = match opened {
        Opened::Model(model) => {
            if settings.context.is_none() {
                let longest = files.longest_context().unwrap_or(usize::MAX);
                let room = longest.saturating_sub(prompt.len()).saturating_add(1).min(NEW_TOKENS);
                let needed = prompt
                    .len()
                    .saturating_add(*generation.max_new_tokens.get_or_insert(room).max(&mut 1) - 1);
                // An engine is then found in the cache for other prompts too.
                let is_rounded = device == DeviceArg::Gpu && longest < usize::MAX;
                let rounded =
                    needed.checked_next_power_of_two().filter(|_| is_rounded).unwrap_or(0);
                settings.context = Some(rounded.min(longest).max(needed).max(2));
            }
            let compiled = environment.compiler_for(on_device.device, settings).compile(&model)?;
            print::note_conversion(compiled.precision(), None);
            compiled.session(on_device)?
        }
        Opened::Artifact(artifact) => {
            artifact.observer(environment.console.clone()).session(on_device)?
        }
    };

    let mut decoder = tokenizer.as_ref().map(|tokenizer| tokenizer.stream(&prompt));
    let (mut tokens, mut text, mut first) = (Vec::new(), String::new(), Duration::ZERO);
    let start = Instant::now();
    for token in session.generate(&prompt, &generation)? {
        let token = *tokens.push_mut(token?);
        first = if tokens.len() == 1 { start.elapsed() } else { first };
        let piece = match &mut decoder {
            Some(_) if generation.stop_tokens.contains(&token) => String::new(),
            Some(decoder) => decoder(token)?,
            None => format!("{}{token}", if tokens.len() > 1 { "," } else { "" }),
        };
        text += &piece;
        stream(if args.json { "" } else { &piece })?;
    }
    let rate = (tokens.len() > 1)
        .then(|| (tokens.len() - 1) as f64 / (start.elapsed() - first).as_secs_f64());
    session.save_runtime_cache()?;
    if args.json {
        let text = decoder.map(|_| text);
        let times = json!({ "tokens": tokens, "text": text, "first_token_s": first.as_secs_f64(), "tokens_per_second": rate });
        return say_json(&times).map(|()| Status::Done);
    }
    stream("\n")?;
    let has_stopped = tokens.last().is_some_and(|token| generation.stop_tokens.contains(token));
    note(format_args!(
        "{} tokens on the {}, after a prompt of {}: the first in {}{}.{}",
        tokens.len(),
        if device == DeviceArg::Gpu { "GPU" } else { "CPU" },
        prompt.len(),
        seconds(first.as_secs_f64()),
        rate.map_or(String::new(), |rate| format!(", then {rate:.1} a second")),
        match generation.max_new_tokens {
            _ if has_stopped || args.max_new_tokens.is_some() => "",
            Some(_) => " --max-new-tokens allows more.",
            None => " The context is full.",
        }
    ));
    Ok(Status::Done)
}
