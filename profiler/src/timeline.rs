//! Events on one clock, and their form in the Trace Event format that Perfetto opens.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use serde_json::{Map, Value, json};

/// The time since this clock was first read. Every profiler reports on it.
pub fn now() -> Duration {
    static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
    EPOCH.elapsed()
}

/// A row of the timeline, within a group of rows.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Track {
    pub group: String,
    pub row: String,
}

impl Track {
    pub fn of_this_thread(group: &str) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        thread_local!(static NUMBER: u64 = NEXT.fetch_add(1, Ordering::Relaxed));
        Self { group: group.to_owned(), row: format!("thread {}", NUMBER.with(|number| *number)) }
    }
}

/// One end of an arrow, from a launch to the work on the GPU that has the same number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    From(u64),
    To(u64),
}

#[derive(Clone, Debug)]
pub struct Event {
    pub track: Track,
    pub name: String,
    pub start: Duration,
    pub duration: Duration,
    pub details: Map<String, Value>,
    pub flow: Option<Flow>,
}

impl Event {
    pub fn new(track: Track, name: &str, start: Duration, duration: Duration) -> Self {
        Self { track, name: name.to_owned(), start, duration, details: Map::new(), flow: None }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Timeline {
    pub events: Vec<Event>,
    /// The model's nodes behind the events of each name, whichever profiler saw those.
    pub nodes: BTreeMap<String, Vec<String>>,
    /// What a reader should know, such as that records were dropped.
    pub notes: Vec<String>,
}

fn microseconds(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}

impl Timeline {
    pub fn merge(&mut self, other: Timeline) {
        self.events.extend(other.events);
        self.nodes.extend(other.nodes);
        self.notes.extend(other.notes);
    }

    pub fn to_trace(&self) -> Value {
        let mut events: Vec<&Event> = self.events.iter().collect();
        events.sort_by_key(|event| (event.start, std::cmp::Reverse(event.duration)));
        let (mut groups, mut rows, mut records) = (BTreeMap::new(), BTreeMap::new(), Vec::new());
        for event in events {
            let (next_group, next_row) = (groups.len() + 1, rows.len() + 1);
            let pid = *groups.entry(&event.track.group).or_insert(next_group);
            let tid = *rows.entry(&event.track).or_insert(next_row);
            let title = |kind: &str, name: &str| json!({ "ph": "M", "name": kind, "pid": pid, "args": { "name": name } });
            if pid == next_group {
                records.push(title("process_name", &event.track.group));
            }
            if tid == next_row {
                let mut record = title("thread_name", &event.track.row);
                record["tid"] = tid.into();
                records.push(record);
            }
            let (ts, dur, mut details) =
                (microseconds(event.start), microseconds(event.duration), event.details.clone());
            details.extend(
                self.nodes.get(&event.name).map(|nodes| ("nodes".to_owned(), json!(nodes))),
            );
            let mut record = json!({
                "ph": "X", "name": event.name, "cat": event.track.group, "args": details,
                "pid": pid, "tid": tid, "ts": ts, "dur": dur,
            });
            // In this form of flow, one launch of a graph can lead to many kernels.
            if let Some(flow @ (Flow::From(id) | Flow::To(id))) = event.flow {
                record["bind_id"] = format!("{id:#x}").into();
                record[if flow == Flow::From(id) { "flow_out" } else { "flow_in" }] = true.into();
            }
            records.push(record);
        }
        json!({ "traceEvents": records, "displayTimeUnit": "ms", "metadata": { "notes": self.notes } })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trace_names_its_tracks_and_keeps_names_as_text() {
        let hostile = "a\"},{\"ph\":\"X\n</script>";
        let event = |group: &str, name: &str, start: u64, flow| {
            let track = Track { group: group.into(), row: "row".into() };
            Event {
                flow: Some(flow),
                ..Event::new(track, name, Duration::from_nanos(start), Duration::from_micros(2))
            }
        };
        let timeline = Timeline {
            events: vec![
                event("GPU", hostile, 2500, Flow::To(7)),
                event("Host", "launch", 1000, Flow::From(7)),
            ],
            nodes: [(hostile.to_owned(), vec!["conv1".to_owned()])].into(),
            notes: Vec::new(),
        };
        let trace: Value = serde_json::from_str(&timeline.to_trace().to_string()).unwrap();
        let records = trace["traceEvents"].as_array().unwrap();
        assert_eq!(
            records.iter().map(|record| record["ph"].as_str().unwrap()).collect::<String>(),
            "MMXMMX"
        );
        assert_eq!(
            (&records[0]["args"]["name"], &records[2]["flow_out"]),
            (&json!("Host"), &json!(true))
        );
        let kernel = json!({
            "ph": "X", "name": hostile, "cat": "GPU", "pid": 2, "tid": 2, "ts": 2.5, "dur": 2.0,
            "args": { "nodes": ["conv1"] }, "bind_id": "0x7", "flow_in": true,
        });
        assert_eq!(records[5], kernel);
    }
}
