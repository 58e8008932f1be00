//! What a network keeps from one run to the next.

use serde::{Deserialize, Serialize};

/// The inputs and outputs that a session owns, by name. TensorRT sees ordinary ones.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    pub carried: Vec<Carried>,
    /// `None` unless some of them are caches.
    pub context: Option<Context>,
}

/// An output that is the next run's input. It starts as zeros.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Carried {
    pub input: String,
    pub output: String,
    /// Whether it is updated in place, so that both have one address.
    pub is_cache: bool,
}

/// How the other inputs relate to the caches.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Context {
    /// The most tokens that the caches hold.
    pub capacity: usize,
    /// The axes that have an element for each new token.
    pub token_axes: Vec<(String, usize)>,
    /// The axes that have one for each token so far. The engine takes them padded.
    pub padded_axes: Vec<(String, usize)>,
    /// The inputs that say where the new tokens are written.
    pub starts: Vec<String>,
}

impl State {
    /// The input with the number of tokens so far, without and with the new ones: two int32.
    pub const LENGTH: &str = "trtforge.length";
    /// The input that makes the state take its first value: one boolean.
    pub const IS_FIRST: &str = "trtforge.is_first";
    /// The input that says how the next token is chosen: five float32.
    pub const SAMPLING: &str = "trtforge.sampling";
    /// The output with the token that was chosen for the first sequence: one int32. It is `i32::MAX` if a logit
    /// is NaN.
    pub const TOKEN: &str = "trtforge.token";
    /// What exporters call a text decoder's tokens and their scores.
    pub const INPUT_IDS: &str = "input_ids";
    pub const LOGITS: &str = "logits";

    /// Whether an input or an output holds state.
    pub fn holds(&self, name: &str) -> bool {
        self.carried.iter().any(|carried| carried.input == name || carried.output == name)
    }

    /// Whether a session's caller does not see an input or an output.
    pub fn hides(&self, name: &str) -> bool {
        self.holds(name)
            || [Self::LENGTH, Self::IS_FIRST, Self::SAMPLING, Self::TOKEN].contains(&name)
    }
}
