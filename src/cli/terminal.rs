//! All text for the user goes through here, since a model's names can hold control characters.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result};

/// The text with control characters, apart from line breaks, spelled out.
pub fn printable(text: impl Display) -> String {
    let spell = |c: char| {
        if c.is_control() && c != '\n' { c.escape_unicode().to_string() } else { c.to_string() }
    };
    text.to_string().chars().map(spell).collect()
}

fn write_result(line: &str) -> Result<()> {
    match writeln!(io::stdout(), "{line}") {
        // The reader has all that it wants, as `head` does.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

/// Prints a result on stdout.
pub fn say(line: impl Display) -> Result<()> {
    write_result(&printable(line))
}

pub fn say_json(value: &serde_json::Value) -> Result<()> {
    write_result(&format!("{value:#}"))
}

/// Prints on stderr. If that is closed, there is nowhere left to complain.
pub fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{}", printable(line));
}
