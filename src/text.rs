//! Names from a model, as messages show them.

use std::fmt::Display;

const NAMES_SHOWN: usize = 5;

/// The first few names, quoted, and how many more there are.
pub fn some_of(names: &[impl std::borrow::Borrow<str>]) -> String {
    let (shown, more) = names.split_at(names.len().min(NAMES_SHOWN));
    let more = if more.is_empty() { String::new() } else { format!(" and {} more", more.len()) };
    format!("`{}`{more}", shown.join("`, `"))
}

/// Control characters, and those that change the direction of text.
fn is_unsafe(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// The text on one line, with those spelled out as JSON spells them.
pub fn printable(text: impl Display) -> String {
    let spell =
        |c: char| if is_unsafe(c) { format!("\\u{:04x}", u32::from(c)) } else { c.to_string() };
    text.to_string().chars().map(spell).collect()
}
