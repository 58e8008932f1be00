//! Runs TensorRT's builder in a process of its own, so that its crashes end only that process, and
//! so that a build can be cancelled at any moment.

mod child;
mod protocol;
mod spawn;
mod weights;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, ExitStatus};
use std::time::{Duration, Instant};

use nix::sys::memfd::{MFdFlags, memfd_create};
use trtforge_formats::map_private_file;
use trtforge_layers::Network;
use trtforge_logger::Severity;
use trtforge_tensorrt::{BuildLog, BuildOptions, Library};

pub(super) use protocol::Failure;
use protocol::{Event, Order, receive, send};
use weights::WeightFiles;
#[cfg(gpu)]
pub(crate) use weights::mapped_weights;

use crate::files::occupy_standard_descriptors;
use crate::{Error, Observer, Progress, Result, Stage};

const CANCELLATION_INTERVAL: Duration = Duration::from_millis(100);
/// Of what the process prints, this many of the last lines go into an error.
const LAST_LINES: usize = 3;

/// The time of each stage. Starting the process and loading TensorRT count towards neither.
#[derive(Clone, Copy, Default)]
pub(super) struct Times {
    pub define: Duration,
    pub build: Duration,
}

pub(super) struct Built {
    pub times: Times,
    /// The timing cache, if the build was given one.
    pub timings: Option<Vec<u8>>,
    pub log: BuildLog,
    pub plan_bytes: u64,
}

/// A file in memory, with no name.
pub(super) fn memory_file() -> io::Result<File> {
    occupy_standard_descriptors()?;
    Ok(memfd_create("trtforge", MFdFlags::MFD_CLOEXEC)?.into())
}

/// Builds a network, and writes its plan to `plan`. `gpu` is the number of the current GPU, and `folder`
/// is the output's. The inner error is TensorRT's failure.
pub(super) fn build(
    network: &Network,
    options: &BuildOptions,
    gpu: usize,
    plan: Option<&File>,
    folder: Option<&Path>,
    observer: &dyn Observer,
) -> Result<std::result::Result<Built, Failure>> {
    let unstarted = |error| {
        Error::Unavailable(format!("cannot start a process for TensorRT's builder: {error}"))
    };
    occupy_standard_descriptors().map_err(unstarted)?;
    let (library, begun) = (Library::load()?, Instant::now());
    let made =
        observer.measure(Stage::Convert, || WeightFiles::of(network.weights(), folder, observer));
    let (WeightFiles { files, places }, making) = match made {
        Ok(files) => (files, begun.elapsed()),
        Err(error) => {
            return Ok(Err(Failure::OutOfMemory(format!(
                "there is no room for the weights: {error}"
            ))));
        }
    };
    let start = || -> io::Result<_> {
        let ((ours, theirs), printed) = (UnixStream::pair()?, memory_file()?);
        ours.set_read_timeout(Some(CANCELLATION_INTERVAL))?;
        let inherited = files.iter().chain(plan).map(AsRawFd::as_raw_fd).collect();
        let process = spawn::spawn(library, gpu, theirs, &printed, inherited)?;
        let events = BufReader::new(Cancellable { socket: ours, observer });
        Ok(Worker {
            process,
            events,
            printed,
            observer,
            phases: HashMap::new(),
            timings: None,
            log: BuildLog::default(),
            plan_bytes: 0,
        })
    };
    let mut worker = start().map_err(unstarted)?;
    observer.progress(Progress::Started);
    let order = || Order {
        outline: network.outline(),
        weights: places,
        options: options.clone(),
        plan: plan.map(AsRawFd::as_raw_fd),
    };
    let outcome = worker.follow(order);
    let outcome = outcome.map(|times| Built {
        times: Times { define: making + times.define, ..times },
        timings: worker.timings.take(),
        log: std::mem::take(&mut worker.log),
        plan_bytes: worker.plan_bytes,
    });
    drop(worker);
    observer.progress(Progress::Finished);
    if observer.is_cancelled() { Err(Error::Cancelled) } else { Ok(outcome) }
}

/// A socket whose reads fail once the observer cancels.
struct Cancellable<'o> {
    socket: UnixStream,
    observer: &'o dyn Observer,
}

impl Read for Cancellable<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while !self.observer.is_cancelled() {
            match self.socket.read(buffer) {
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                read => return read,
            }
        }
        Err(ErrorKind::ConnectionAborted.into())
    }
}

struct Worker<'o> {
    process: Child,
    events: BufReader<Cancellable<'o>>,
    /// The process's standard output and error.
    printed: File,
    observer: &'o dyn Observer,
    /// A span for each phase that is under way.
    phases: HashMap<String, tracing::Span>,
    timings: Option<Vec<u8>>,
    log: BuildLog,
    plan_bytes: u64,
}

impl Worker<'_> {
    fn follow(&mut self, order: impl FnOnce() -> Order) -> std::result::Result<Times, Failure> {
        let observer = self.observer;
        tracing::debug_span!("start TensorRT").in_scope(|| self.next_stage())?;
        let start = Instant::now();
        observer.measure(Stage::Convert, || {
            let _span = tracing::debug_span!("define network").entered();
            // If the process has ended, its last events or its status say why.
            _ = send(&self.events.get_ref().socket, &order());
            self.next_stage()
        })?;
        let define = start.elapsed();
        observer.measure(Stage::Build, || {
            let _span = tracing::debug_span!("build engine").entered();
            self.next_stage()?;
            let build = start.elapsed() - define;
            // A child's CPU time counts only once it has been waited for.
            _ = self.process.wait();
            self.log_printed();
            Ok(Times { define, build })
        })
    }

    /// Passes the process's messages on until it has completed a stage.
    fn next_stage(&mut self) -> std::result::Result<(), Failure> {
        let (observer, logger) = (self.observer, self.observer.logger());
        loop {
            match receive(&mut self.events) {
                Ok(Event::Ready | Event::Defined) => return Ok(()),
                Ok(Event::Built(size)) => {
                    self.plan_bytes = size;
                    return Ok(());
                }
                Ok(Event::Failed(failure)) => return Err(self.with_printed(failure)),
                Ok(Event::Log(severity, message)) => {
                    self.log.read(&message);
                    let log = || {
                        logger.log(
                            Severity::from_repr(severity).unwrap_or(Severity::Verbose),
                            &message,
                        )
                    };
                    // A logger's panic loses that one message.
                    _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(log));
                }
                Ok(Event::PhaseStarted(phase, steps)) => {
                    observer.progress(Progress::PhaseStarted(&phase, steps));
                    let span = tracing::debug_span!("builder phase", name = phase);
                    self.phases.insert(phase, span);
                }
                Ok(Event::PhaseAdvanced(phase, steps)) => {
                    observer.progress(Progress::PhaseAdvanced(&phase, steps))
                }
                Ok(Event::PhaseFinished(phase)) => {
                    observer.progress(Progress::PhaseFinished(&phase));
                    self.phases.remove(&phase);
                }
                Ok(Event::Timings(cache)) => self.timings = Some(cache),
                Err(_) => return Err(self.cause_of_death()),
            }
        }
    }

    /// Logs what the process printed by itself, and returns the last lines.
    fn log_printed(&self) -> String {
        let printed = map_private_file(&self.printed).unwrap_or_default();
        let text = String::from_utf8_lossy(&printed);
        let lines: Vec<_> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        lines.iter().for_each(|line| self.observer.logger().log(Severity::Info, line));
        lines[lines.len().saturating_sub(LAST_LINES)..].join(" ")
    }

    /// A shortage may show only in what the process printed.
    fn with_printed(&self, failure: Failure) -> Failure {
        let shortage = trtforge_tensorrt::Error::shortage_in(&self.log_printed());
        match (shortage, &failure) {
            (Some(shortage), Failure::Rejected { .. }) => shortage.into(),
            _ => failure,
        }
    }

    fn cause_of_death(&mut self) -> Failure {
        // A process that is dying already keeps its own status.
        _ = self.process.kill();
        let status = self.process.wait().unwrap_or_default();
        let last_words = self.log_printed();
        if let Some(shortage) = trtforge_tensorrt::Error::shortage_in(&last_words) {
            return shortage.into();
        }
        if status.signal() == Some(libc::SIGKILL) {
            return Failure::OutOfMemory(
                "its process was killed, as the system does when memory runs out".into(),
            );
        }
        Failure::Rejected { node: None, reason: crash_text(status, &last_words) }
    }
}

fn crash_text(status: ExitStatus, last_words: &str) -> String {
    if last_words.is_empty() {
        format!("it crashed with {status}")
    } else {
        format!("it crashed with {status}: {last_words}")
    }
}

impl Drop for Worker<'_> {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
