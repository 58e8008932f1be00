//! All text for the user goes through here, since a model's names can hold control characters.

use std::fmt::Display;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};

pub use crate::text::printable;

static IS_STDOUT_TAKEN: AtomicBool = AtomicBool::new(false);

/// If this output is stdout, results go to stderr from now on, so that they do not end up in that file.
pub fn give_way_to(output: &Path) {
    let inode = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    if inode(output).is_some_and(|output| {
        Some(output) == inode(Path::new("/dev/stdout"))
            && Some(output) != inode(Path::new("/dev/null"))
    }) {
        IS_STDOUT_TAKEN.store(true, Ordering::Relaxed);
    }
}

fn write_result(text: &str) -> Result<()> {
    if IS_STDOUT_TAKEN.load(Ordering::Relaxed) {
        let _ = io::stderr().write_all(text.as_bytes());
        return Ok(());
    }
    match io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush()) {
        // The reader has all that it wants, as `head` does.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

/// Prints a result on stdout.
pub fn say(line: impl Display) -> Result<()> {
    write_result(&(printable(line) + "\n"))
}

/// The columns of stdout, if it is a terminal.
pub fn width() -> Option<usize> {
    let size = ::console::Term::stdout().size_checked().filter(|_| io::stdout().is_terminal());
    size.map(|(_, columns)| columns.into())
}

/// Prints a line that is cut off at the terminal's edge.
pub fn say_fitted(line: impl Display) -> Result<()> {
    say(::console::truncate_str(&printable(line), width().unwrap_or(usize::MAX).max(8), "..."))
}

/// Prints a piece of generated text at once. Its line breaks and tabs stay.
pub fn stream(text: &str) -> Result<()> {
    let shown = |c: char| if matches!(c, '\n' | '\t') { c.into() } else { printable(c) };
    write_result(&text.chars().map(shown).collect::<String>())
}

/// For text of several lines, in which no name has a line break.
pub fn say_lines(text: impl Display) -> Result<()> {
    text.to_string().lines().try_for_each(say)
}

pub fn say_json(value: &impl serde::Serialize) -> Result<()> {
    say_lines(serde_json::to_string_pretty(value)?)
}

/// Prints on stderr. If that is closed, there is nowhere left to complain.
pub fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{}", printable(line));
}
