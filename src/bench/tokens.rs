//! Times a text decoder: its first token, and each later one.

use std::time::Instant;

use trtforge_profiler::Schedule;

use super::BenchResults;
use crate::{GenerationSettings, Result, Session};

/// A generation reads this many tokens and makes this many, as far as the context allows.
const PROMPT_TOKENS: usize = 128;
const NEW_TOKENS: usize = 32;

/// `schedule` counts the later tokens.
pub(super) fn time_tokens(
    session: &mut Session,
    schedule: &Schedule,
    results: &mut BenchResults,
) -> Result<()> {
    let (_, capacity) = session.context().expect("it generates text");
    let prompt = vec![0; PROMPT_TOKENS.min(capacity / 2)];
    let count = NEW_TOKENS.min(capacity - prompt.len() + 1);
    let settings =
        GenerationSettings { max_new_tokens: Some(count), ..GenerationSettings::default() };
    session.prepare_for_timing();
    let mut generate = || -> Result<Vec<_>> {
        let (tokens, mut last) = (session.generate(&prompt, &settings)?, Instant::now());
        tokens
            .map(|token| {
                token.map(|_| Instant::now()).map(|now| now - std::mem::replace(&mut last, now))
            })
            .collect()
    };
    // The first compiles the kernels.
    generate()?;
    let each = Schedule { iterations: schedule.iterations.div_ceil(count - 1), ..*schedule }
        .repeat(generate)?;
    results.add_timing("latency_first_token", &Vec::from_iter(each.iter().map(|times| times[0])));
    results.add_timing(
        "latency_next_token",
        &Vec::from_iter(each.iter().flat_map(|times| times[1..].to_vec())),
    );
    results.inferences_per_second =
        results.timings.get("latency_next_token").map(|time| time.mean.recip());
    results.setup.insert("prompt_tokens".into(), prompt.len().to_string());
    Ok(())
}
