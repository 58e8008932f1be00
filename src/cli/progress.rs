//! TensorRT's phases as bars on a terminal, and Ctrl-C as the way to cancel them.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use anyhow::Result;
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use signal_hook::consts::SIGINT;
use signal_hook::flag;
use trtforge_tensorrt::Progress;

use super::Status;
use super::terminal::printable;

/// Draws only if stderr is a terminal.
pub struct Bars {
    all: MultiProgress,
    phases: Mutex<HashMap<String, ProgressBar>>,
    style: ProgressStyle,
    interrupt: &'static Interrupt,
}

/// While this flag is set, Ctrl-C ends the process. A build clears it, so that its first Ctrl-C
/// only sets the flag, which asks TensorRT to stop.
struct Interrupt(Arc<AtomicBool>);

impl Bars {
    pub fn until_interrupted() -> Result<Self> {
        static INTERRUPT: OnceLock<Interrupt> = OnceLock::new();
        if INTERRUPT.get().is_none() {
            let Interrupt(flag) = INTERRUPT.get_or_init(|| Interrupt(Arc::default()));
            flag::register_conditional_shutdown(SIGINT, Status::Interrupted as i32, flag.clone())?;
            flag::register(SIGINT, flag.clone())?;
        }
        let interrupt = INTERRUPT.wait();
        interrupt.0.store(false, Ordering::SeqCst);
        let style = ProgressStyle::with_template(
            "{spinner} {elapsed:>4} [{bar:24}] {pos}/{len} {wide_msg}",
        )?
        .progress_chars("=> ");
        Ok(Self { all: MultiProgress::new(), phases: Mutex::default(), style, interrupt })
    }

    fn phases(&self) -> MutexGuard<'_, HashMap<String, ProgressBar>> {
        self.phases.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Bars {
    fn drop(&mut self) {
        self.interrupt.0.store(true, Ordering::SeqCst);
    }
}

impl Progress for Bars {
    fn start(&self, phase: &str, _parent: Option<&str>, steps: u64) {
        if !self.all.is_hidden() {
            let bar = ProgressBar::new(steps)
                .with_style(self.style.clone())
                .with_message(printable(phase));
            let bar = self.all.add(bar.with_finish(ProgressFinish::AndClear));
            bar.enable_steady_tick(Duration::from_millis(200));
            self.phases().insert(phase.to_owned(), bar);
        }
    }

    fn step(&self, phase: &str, completed: u64) {
        self.phases().get(phase).inspect(|bar| bar.set_position(completed));
    }

    fn finish(&self, phase: &str) {
        self.phases().remove(phase);
    }

    fn is_cancelled(&self) -> bool {
        self.interrupt.0.load(Ordering::SeqCst)
    }
}
