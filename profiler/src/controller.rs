use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::{Outcome, Timeline};

/// A source of events. Its [`Controller`] calls each method at most once, in this order.
pub trait Profiler: Send {
    fn start(&mut self) -> Outcome<()>;
    fn stop(&mut self) -> Outcome<()>;
    fn collect(&mut self) -> Outcome<Timeline>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    New,
    Started,
    Stopped,
    Collected,
    Failed,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ControlError {
    #[error("`{0}` is out of order: a profiler is started, stopped and collected, once each")]
    OutOfOrder(&'static str),
    #[error("it failed earlier")]
    FailedEarlier,
    #[error("`{step}` failed: {reason}")]
    Failed { step: &'static str, reason: String },
}

/// Enforces a profiler's order of calls, and stops it if it is dropped while started.
pub struct Controller {
    profiler: Box<dyn Profiler>,
    state: State,
}

impl Controller {
    pub fn new(profiler: Box<dyn Profiler>) -> Self {
        Self { profiler, state: State::New }
    }

    pub fn start(&mut self) -> Result<(), ControlError> {
        self.step("start", State::New, State::Started, |profiler| profiler.start())
    }

    pub fn stop(&mut self) -> Result<(), ControlError> {
        self.step("stop", State::Started, State::Stopped, |profiler| profiler.stop())
    }

    pub fn collect(&mut self) -> Result<Timeline, ControlError> {
        self.step("collect", State::Stopped, State::Collected, |profiler| profiler.collect())
    }

    fn step<T>(
        &mut self,
        step: &'static str,
        from: State,
        to: State,
        call: fn(&mut dyn Profiler) -> Outcome<T>,
    ) -> Result<T, ControlError> {
        match self.state {
            State::Failed => return Err(ControlError::FailedEarlier),
            state if state != from => return Err(ControlError::OutOfOrder(step)),
            _ => {}
        }
        // A panic is a failure too, and must not cost the other profilers their data.
        let outcome = catch_unwind(AssertUnwindSafe(|| call(&mut *self.profiler)))
            .unwrap_or_else(|_| Err("it panicked".into()));
        self.state = if outcome.is_ok() { to } else { State::Failed };
        outcome.map_err(|error| ControlError::Failed { step, reason: error.to_string() })
    }
}

impl Drop for Controller {
    fn drop(&mut self) {
        if self.state == State::Started
            && let Err(error) = self.stop()
        {
            tracing::warn!("a profiler was dropped, and {error}");
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use std::sync::{Arc, Mutex};
    use std::time::Duration;

    use super::*;
    use crate::{Event, Track};

    /// Logs its calls, and fails or panics at one of them.
    #[derive(Clone, Default)]
    pub struct Scripted {
        pub calls: Arc<Mutex<Vec<&'static str>>>,
        pub fails_at: &'static str,
        pub panics: bool,
    }

    impl Scripted {
        fn call(&self, step: &'static str) -> Outcome<()> {
            self.calls.lock().unwrap().push(step);
            assert!(!(self.panics && step == self.fails_at));
            if step == self.fails_at { Err("broken".into()) } else { Ok(()) }
        }

        pub fn calls(&self) -> Vec<&'static str> {
            self.calls.lock().unwrap().clone()
        }
    }

    impl Profiler for Scripted {
        fn start(&mut self) -> Outcome<()> {
            self.call("start")
        }

        fn stop(&mut self) -> Outcome<()> {
            self.call("stop")
        }

        fn collect(&mut self) -> Outcome<Timeline> {
            let event =
                Event::new(Track::of_this_thread("test"), "event", Duration::ZERO, Duration::ZERO);
            self.call("collect").map(|()| Timeline { events: vec![event], ..Timeline::default() })
        }
    }

    const STEPS: [&str; 3] = ["start", "stop", "collect"];

    fn take(controller: &mut Controller, step: usize) -> Result<(), ControlError> {
        match step {
            0 => controller.start(),
            1 => controller.stop(),
            _ => controller.collect().map(drop),
        }
    }

    #[test]
    fn in_every_sequence_of_calls_only_the_next_step_gets_through() {
        for sequence in 0..3usize.pow(5) {
            let (profiler, mut done) = (Scripted::default(), 0);
            let mut controller = Controller::new(Box::new(profiler.clone()));
            for step in (0..5).map(|position| sequence / 3usize.pow(position) % 3) {
                let expected =
                    if step == done { Ok(()) } else { Err(ControlError::OutOfOrder(STEPS[step])) };
                done += usize::from(step == done);
                assert_eq!(take(&mut controller, step), expected);
                assert_eq!(profiler.calls(), STEPS[..done]);
            }
            drop(controller);
            assert_eq!(profiler.calls(), STEPS[..if done == 1 { 2 } else { done }]);
        }
    }

    #[test]
    fn a_profiler_that_failed_is_not_called_again() {
        for (failing, panics) in (0..3).flat_map(|step| [(step, false), (step, true)]) {
            let profiler = Scripted { fails_at: STEPS[failing], panics, ..Scripted::default() };
            let mut controller = Controller::new(Box::new(profiler.clone()));
            (0..failing).for_each(|step| take(&mut controller, step).unwrap());
            assert!(matches!(take(&mut controller, failing), Err(ControlError::Failed { .. })));
            (0..3).for_each(|step| {
                assert_eq!(take(&mut controller, step), Err(ControlError::FailedEarlier))
            });
            drop(controller);
            assert_eq!(profiler.calls(), STEPS[..=failing]);
        }
    }
}
