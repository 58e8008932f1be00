//! The phases of builds and calibrations as bars on a terminal, and Ctrl-C as the way to cancel a build.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use signal_hook::consts::SIGINT;
use signal_hook::flag;

use super::terminal::printable;
use crate::Progress;

/// Draws only if stderr is a terminal.
pub struct Bars {
    all: MultiProgress,
    phases: Mutex<HashMap<String, ProgressBar>>,
    style: ProgressStyle,
    /// While this is set, Ctrl-C ends the process. A build clears it, so that its first Ctrl-C only
    /// cancels the build, and the unfinished output is removed.
    ends_at_once: Arc<AtomicBool>,
    is_interrupted: Arc<AtomicBool>,
}

impl Bars {
    pub fn new() -> Result<Self> {
        let (ends_at_once, is_interrupted) = (Arc::new(AtomicBool::new(true)), Arc::default());
        flag::register_conditional_default(SIGINT, ends_at_once.clone())?;
        flag::register(SIGINT, ends_at_once.clone())?;
        flag::register(SIGINT, Arc::clone(&is_interrupted))?;
        let style = ProgressStyle::with_template(
            "{spinner} {elapsed:>4} [{bar:24}] {pos}/{len} {wide_msg}",
        )?;
        let (all, style) = (MultiProgress::new(), style.progress_chars("=> "));
        Ok(Self { all, phases: Mutex::default(), style, ends_at_once, is_interrupted })
    }

    pub fn is_interrupted(&self) -> bool {
        self.is_interrupted.load(Ordering::SeqCst)
    }

    pub fn show(&self, progress: Progress) {
        let mut phases = self.phases.lock().unwrap_or_else(PoisonError::into_inner);
        match progress {
            Progress::Started => self.ends_at_once.store(false, Ordering::SeqCst),
            Progress::PhaseStarted(phase, steps) if !self.all.is_hidden() => {
                let bar = ProgressBar::new(steps)
                    .with_style(self.style.clone())
                    .with_message(printable(phase));
                let bar = self.all.add(bar.with_finish(ProgressFinish::AndClear));
                bar.enable_steady_tick(Duration::from_millis(200));
                phases.insert(phase.to_owned(), bar);
            }
            Progress::PhaseStarted(..) => {}
            Progress::PhaseAdvanced(phase, completed) => {
                _ = phases.get(phase).inspect(|bar| bar.set_position(completed))
            }
            Progress::PhaseFinished(phase) => _ = phases.remove(phase),
            Progress::Finished => {
                phases.clear();
                self.ends_at_once.store(true, Ordering::SeqCst);
            }
        }
    }
}
