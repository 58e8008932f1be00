//! Signals: Ctrl-C cancels a build, and no death leaves unfinished files behind.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use signal_hook::consts::{SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

use crate::{Progress, ScratchFolder};

#[derive(Default)]
pub struct Interrupt {
    /// While this is set, the first Ctrl-C only cancels the build, which ends the builder's process.
    is_building: AtomicBool,
    has_come: AtomicBool,
}

impl Interrupt {
    pub fn listen() -> Result<Arc<Self>> {
        let (interrupt, mut signals) =
            (Arc::new(Self::default()), Signals::new([SIGINT, SIGTERM, SIGXFSZ])?);
        let shared = interrupt.clone();
        std::thread::Builder::new()
            .spawn(move || signals.forever().for_each(|signal| shared.handle(signal)))?;
        Ok(interrupt)
    }

    fn handle(&self, signal: i32) {
        let goes_on = match signal {
            // The write that exceeds the limit fails, and its error names the file.
            SIGXFSZ => true,
            SIGINT => {
                self.is_building.load(Ordering::SeqCst)
                    && !self.has_come.swap(true, Ordering::SeqCst)
            }
            _ => false,
        };
        if !goes_on {
            ScratchFolder::remove_all();
            _ = emulate_default_handler(signal);
        }
    }

    pub fn has_come(&self) -> bool {
        self.has_come.load(Ordering::SeqCst)
    }

    pub fn follow(&self, progress: Progress) {
        if let Progress::Started | Progress::Finished = progress {
            self.is_building.store(matches!(progress, Progress::Started), Ordering::SeqCst);
        }
    }
}
