//! The phases of builds and calibrations as bars on a terminal.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

use crate::Progress;
use crate::text::printable;

/// What an [`Observer`](crate::Observer) can pass its progress to. It draws only if stderr is a terminal.
#[derive(Default)]
pub struct ProgressBars {
    all: MultiProgress,
    phases: Mutex<HashMap<String, ProgressBar>>,
}

impl ProgressBars {
    /// Adds, moves or removes a phase's bar.
    pub fn show(&self, progress: Progress) {
        let mut phases = self.phases.lock().unwrap_or_else(PoisonError::into_inner);
        match progress {
            Progress::PhaseStarted(phase, steps) if !self.all.is_hidden() => {
                let style = ProgressStyle::with_template(
                    "{spinner} {elapsed:>4} [{bar:24}] {pos}/{len} {wide_msg}",
                );
                let style = style.expect("the template is valid").progress_chars("=> ");
                let bar = ProgressBar::new(steps).with_style(style).with_message(printable(phase));
                let bar = self.all.add(bar.with_finish(ProgressFinish::AndClear));
                bar.enable_steady_tick(Duration::from_millis(200));
                phases.insert(phase.to_owned(), bar);
            }
            Progress::Started | Progress::PhaseStarted(..) => {}
            Progress::PhaseAdvanced(phase, completed) => {
                _ = phases.get(phase).inspect(|bar| bar.set_position(completed))
            }
            Progress::PhaseFinished(phase) => _ = phases.remove(phase),
            Progress::Finished => phases.clear(),
        }
    }
}
