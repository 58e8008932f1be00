//! Kernels, copies and memsets from CUPTI's activity API, with the calls that launched them.

#![expect(unsafe_code)]

mod library;
mod record;
mod subscription;

use std::collections::HashSet;
use std::time::Duration;

use serde_json::json;

pub use library::{Cupti, CuptiError};
pub use record::{Activity, Record};
pub use subscription::{Recorded, Subscription};

use crate::{Declined, Event, Flow, Options, Outcome, Profiler, Timeline, Track};

impl Recorded {
    /// Leaves out the API calls that launched nothing, which are most.
    pub fn to_timeline(&self) -> Timeline {
        let launched: HashSet<u32> = self
            .records
            .iter()
            .filter(|r| !matches!(r.activity, Activity::Call { .. }))
            .map(|r| r.correlation)
            .collect();
        let mut timeline = Timeline::default();
        for record in self.records.iter().filter(|record| launched.contains(&record.correlation)) {
            let on_gpu = |(device, stream)| (format!("GPU {device}"), format!("stream {stream}"));
            let ((group, row), name, details) = match &record.activity {
                Activity::Call { name, thread } => {
                    (("CUDA calls".to_owned(), format!("thread {thread}")), name.clone(), json!({}))
                }
                Activity::Kernel { name, place, grid, block } => {
                    (on_gpu(*place), name.clone(), json!({ "grid": grid, "block": block }))
                }
                Activity::Copy { direction, place, bytes } => {
                    (on_gpu(*place), format!("copy {direction}"), json!({ "bytes": bytes }))
                }
                Activity::Memset { place, bytes } => {
                    (on_gpu(*place), "memset".to_owned(), json!({ "bytes": bytes }))
                }
            };
            let start = Duration::from_nanos(record.start.saturating_sub(self.clock_offset));
            let mut event = Event::new(
                Track { group, row },
                &name,
                start,
                Duration::from_nanos(record.end.saturating_sub(record.start)),
            );
            event.details = details.as_object().cloned().unwrap_or_default();
            event.details.insert("correlation".into(), record.correlation.into());
            let end = if matches!(record.activity, Activity::Call { .. }) {
                Flow::From
            } else {
                Flow::To
            };
            event.flow = Some(end(record.correlation.into()));
            timeline.events.push(event);
        }
        if self.dropped > 0 {
            timeline.notes.push(format!("CUPTI dropped {} records", self.dropped));
        }
        timeline
    }
}

#[derive(Default)]
struct ActivityProfiler {
    subscription: Option<Subscription>,
    recorded: Recorded,
}

impl Profiler for ActivityProfiler {
    fn start(&mut self) -> Outcome<()> {
        self.subscription = Some(Subscription::start()?);
        Ok(())
    }

    fn stop(&mut self) -> Outcome<()> {
        self.recorded = self.subscription.take().ok_or("it was not started")?.finish()?;
        Ok(())
    }

    fn collect(&mut self) -> Outcome<Timeline> {
        Ok(self.recorded.to_timeline())
    }
}

pub(crate) fn factory(options: &Options) -> Result<Box<dyn Profiler>, Declined> {
    options.require_gpu()?;
    Cupti::load().map_err(Declined::because)?;
    Ok(Box::new(ActivityProfiler::default()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_is_linked_to_its_launch_on_our_clock() {
        let record =
            |activity, correlation, start| Record { activity, correlation, start, end: start + 5 };
        let call = |name: &str| Activity::Call { name: name.into(), thread: 1 };
        let records = vec![
            record(call("cuCtxGetCurrent"), 1, 1010),
            record(call("cuMemsetD8Async"), 2, 1020),
            record(Activity::Memset { place: (0, 7), bytes: 64 }, 2, 1030),
        ];
        let timeline = Recorded { records, dropped: 3, clock_offset: 1000 }.to_timeline();
        let seen: Vec<_> = timeline
            .events
            .iter()
            .map(|event| (&*event.name, event.start.as_nanos(), event.flow))
            .collect();
        assert_eq!(
            seen,
            [("cuMemsetD8Async", 20, Some(Flow::From(2))), ("memset", 30, Some(Flow::To(2)))]
        );
        assert_eq!(timeline.notes, ["CUPTI dropped 3 records"]);
    }
}
