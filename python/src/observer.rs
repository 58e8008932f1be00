//! Lets the driver work without the GIL, while it logs to Python and heeds Ctrl-C.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::{Duration, Instant};

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use trtforge::logger::{Logger, Severity};
use trtforge::{Notice, Observer, Progress, ProgressBars, StageCosts};

/// Taking the GIL at every layer would slow other Python threads, and this one.
pub const BETWEEN_SIGNAL_CHECKS: Duration = Duration::from_millis(50);

/// The levels of Python's `logging`.
const DEBUG: u8 = 10;
const INFO: u8 = 20;
const WARNING: u8 = 30;
const ERROR: u8 = 40;

thread_local! {
    /// What Python code raised while the driver worked on this thread.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
    static LAST_CHECK: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Keeps an exception for the end of the driver's call, which it cancels.
pub fn keep(error: PyErr) {
    RAISED.with_borrow_mut(|raised| _ = raised.get_or_insert(error));
}

/// Whether Ctrl-C has come, or Python code has raised, during the driver's call on this thread.
pub fn is_interrupted() -> bool {
    if LAST_CHECK.get().is_none_or(|last| last.elapsed() > BETWEEN_SIGNAL_CHECKS) {
        Python::try_attach(|py| py.check_signals().map_err(keep));
        LAST_CHECK.set(Some(Instant::now()));
    }
    RAISED.with_borrow(Option::is_some)
}

/// Calls the driver without the GIL.
pub fn released<T: Send>(
    py: Python,
    work: impl FnOnce() -> trtforge::Result<T> + Send,
) -> PyResult<T> {
    LAST_CHECK.set(Some(Instant::now()));
    let result = py.detach(work);
    match (RAISED.take(), result) {
        (None, result) => result.map_err(crate::errors::to_python),
        // The driver's error names the node whose converter raised.
        (Some(raised), Err(error @ trtforge::Error::Fault(_)))
            if raised.is_instance_of::<PyException>(py) =>
        {
            let error = crate::errors::to_python(error);
            error.set_cause(py, Some(raised));
            Err(error)
        }
        (Some(raised), _) => Err(raised),
    }
}

/// The message is an argument, so that a `%` in a model's names stays text.
fn log(logger: &str, level: u8, message: &str) {
    Python::try_attach(|py| {
        let call = || {
            py.import("logging")?
                .call_method1("getLogger", (logger,))?
                .call_method1("log", (level, "%s", message))
        };
        call().map_err(keep).ok();
    });
}

#[derive(Default)]
pub struct Logging {
    pub costs: Option<StageCosts>,
    pub bars: ProgressBars,
}

impl Observer for Logging {
    fn notice(&self, notice: &Notice) {
        log(
            "trtforge",
            if matches!(notice, Notice::Calibrating(..)) { INFO } else { WARNING },
            &notice.to_string(),
        );
    }

    fn logger(&self) -> Arc<dyn Logger> {
        static LOGGER: std::sync::LazyLock<Arc<dyn Logger>> = std::sync::LazyLock::new(|| {
            Arc::new(|severity, message: &str| {
                let level = match severity {
                    Severity::InternalError | Severity::Error => ERROR,
                    Severity::Warning => WARNING,
                    Severity::Info => INFO,
                    Severity::Verbose => DEBUG,
                };
                log("trtforge.tensorrt", level, message.trim_end());
            })
        });
        LOGGER.clone()
    }

    fn costs(&self) -> Option<&StageCosts> {
        self.costs.as_ref()
    }

    fn progress(&self, progress: Progress) {
        self.bars.show(progress);
        if let Progress::PhaseStarted(phase, _) = progress {
            log("trtforge.progress", INFO, phase);
        }
    }

    fn is_cancelled(&self) -> bool {
        is_interrupted()
    }
}
