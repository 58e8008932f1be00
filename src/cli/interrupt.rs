//! Ctrl-C as the way to cancel a build.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use signal_hook::consts::SIGINT;
use signal_hook::flag;

use crate::Progress;

pub struct Interrupt {
    /// While this is set, Ctrl-C ends the process. A build clears it, so that its first Ctrl-C only
    /// cancels the build, and the unfinished output is removed.
    ends_at_once: Arc<AtomicBool>,
    has_come: Arc<AtomicBool>,
}

impl Interrupt {
    pub fn new() -> Result<Self> {
        let (ends_at_once, has_come) = (Arc::new(AtomicBool::new(true)), Arc::default());
        flag::register_conditional_default(SIGINT, ends_at_once.clone())?;
        flag::register(SIGINT, ends_at_once.clone())?;
        flag::register(SIGINT, Arc::clone(&has_come))?;
        Ok(Self { ends_at_once, has_come })
    }

    pub fn has_come(&self) -> bool {
        self.has_come.load(Ordering::SeqCst)
    }

    pub fn follow(&self, progress: Progress) {
        if let Progress::Started | Progress::Finished = progress {
            self.ends_at_once.store(matches!(progress, Progress::Finished), Ordering::SeqCst);
        }
    }
}
