//! The whole `trtforge` command line, with one more profiler and one more cost measurement.
//!
//! `cargo run --example custom_profiler -- check model.onnx --trace trace.json --cost scheduled`

use std::process::ExitCode;
use std::time::Duration;

use trtforge::profiler::cost::Costs;
use trtforge::profiler::{Declined, Event, Factories, Outcome, Profiler, Timeline, Track, now};

/// One event for the whole run, which tells how busy the machine was.
#[derive(Default)]
struct Load {
    start: Duration,
    end: Duration,
}

impl Profiler for Load {
    fn start(&mut self) -> Outcome<()> {
        self.start = now();
        Ok(())
    }

    fn stop(&mut self) -> Outcome<()> {
        self.end = now();
        Ok(())
    }

    fn collect(&mut self) -> Outcome<Timeline> {
        let track = Track { group: "Machine".into(), row: "load".into() };
        let mut event = Event::new(track, "load average", self.start, self.end - self.start);
        event.details.insert("loadavg".into(), std::fs::read_to_string("/proc/loadavg")?.into());
        Ok(Timeline { events: vec![event], ..Timeline::default() })
    }
}

/// How long the process has been on a core, by the kernel's ticks of 10 ms.
fn scheduled() -> Outcome<Duration> {
    let statistics = std::fs::read_to_string("/proc/self/stat")?;
    let ticks = statistics.rsplit(") ").next().unwrap_or_default().split(' ').skip(11).take(2);
    Ok(Duration::from_millis(10 * ticks.map(str::parse::<u64>).sum::<Result<u64, _>>()?))
}

fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    Factories::global().register("load", |_options| Ok(Box::new(Load::default())))?;
    Costs::global().register("scheduled", |_context| {
        let before = scheduled().map_err(Declined::because)?;
        Ok(Box::new(move || Ok(scheduled()? - before)))
    })?;
    Ok(trtforge::cli::main())
}
