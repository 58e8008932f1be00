//! The host profiler, which records `tracing` spans.

use std::fmt::Debug;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde_json::{Map, Value};
use tracing::Subscriber;
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::dynamic_filter_fn;
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::LookupSpan;

use crate::{Declined, Event, Options, Outcome, Profiler, Timeline, Track, lock, now};

static HAS_LAYER: AtomicBool = AtomicBool::new(false);
static IS_RECORDING: AtomicBool = AtomicBool::new(false);
static EVENTS: Mutex<Vec<Event>> = Mutex::new(Vec::new());

/// The part of a `tracing` subscriber that feeds the profiler. It sees spans only during a run.
/// A span's field `name` replaces its name.
pub fn layer<S: Subscriber + for<'s> LookupSpan<'s>>() -> impl Layer<S> {
    HAS_LAYER.store(true, Ordering::Relaxed);
    Recorder.with_filter(dynamic_filter_fn(|metadata, _| {
        metadata.is_span() && IS_RECORDING.load(Ordering::Relaxed)
    }))
}

struct Recorder;

struct Fields<'m>(&'m mut Map<String, Value>);

impl Visit for Fields<'_> {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.insert(field.name().into(), value.into());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}

impl<S: Subscriber + for<'s> LookupSpan<'s>> Layer<S> for Recorder {
    fn on_new_span(&self, attributes: &Attributes, id: &Id, context: Context<S>) {
        let mut event = Event::new(
            Track::of_this_thread("Host"),
            attributes.metadata().name(),
            now(),
            Duration::ZERO,
        );
        attributes.record(&mut Fields(&mut event.details));
        if let Some(Value::String(name)) = event.details.remove("name") {
            event.details.insert("span".into(), std::mem::replace(&mut event.name, name).into());
        }
        context.span(id).inspect(|span| span.extensions_mut().insert(event));
    }

    fn on_close(&self, id: Id, context: Context<S>) {
        let event = context.span(&id).and_then(|span| span.extensions_mut().remove::<Event>());
        if let Some(event) = event.filter(|_| IS_RECORDING.load(Ordering::Relaxed)) {
            lock(&EVENTS).push(Event { duration: now() - event.start, ..event });
        }
    }
}

struct Host;

impl Profiler for Host {
    fn start(&mut self) -> Outcome<()> {
        lock(&EVENTS).clear();
        IS_RECORDING.store(true, Ordering::Relaxed);
        Ok(())
    }

    fn stop(&mut self) -> Outcome<()> {
        IS_RECORDING.store(false, Ordering::Relaxed);
        Ok(())
    }

    fn collect(&mut self) -> Outcome<Timeline> {
        Ok(Timeline { events: std::mem::take(&mut lock(&EVENTS)), ..Timeline::default() })
    }
}

pub(crate) fn factory(options: &Options) -> Result<Box<dyn Profiler>, Declined> {
    match (options.host, HAS_LAYER.load(Ordering::Relaxed)) {
        (false, _) => Err(Declined::because("the host is not being profiled")),
        (_, false) => Err(Declined::because("no `tracing` subscriber has `host::layer()`")),
        _ => Ok(Box::new(Host)),
    }
}
