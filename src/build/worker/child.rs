//! The builder's process. It is the driver's own program, taken over before its `main`.

#![expect(unsafe_code)]

use std::fs::File;
use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use bytes::Bytes;
use trtforge_logger::Severity;
use trtforge_tensorrt::{EngineBuilder, Progress};

use super::protocol::{Event, Failure, Order, WORKER_VARIABLE, receive, send};
use super::weights::map_weights;

/// Run by the loader, so that a program which uses the library needs no code of its own for this.
#[used]
#[unsafe(link_section = ".init_array")]
pub static ENTRY: extern "C" fn() = take_over;

extern "C" fn take_over() {
    if std::env::var_os(WORKER_VARIABLE).is_none() {
        return;
    }
    crate::allocator::return_large_blocks_at_once();
    // SAFETY: the driver made standard input the socket, and nothing else has run that could use it.
    let socket = unsafe { UnixStream::from_raw_fd(0) };
    let driver = Arc::new(Driver { socket, turn: Mutex::new(()), maps: OnceLock::new() });
    driver.tell(&build(&driver).map_or_else(Event::Failed, Event::Built));
    // SAFETY: nothing is buffered. The destructors of TensorRT's statics would only take time.
    unsafe { libc::_exit(0) }
}

struct Driver {
    socket: UnixStream,
    /// TensorRT logs from several threads.
    turn: Mutex<()>,
    /// The files of weights.
    maps: OnceLock<Vec<Bytes>>,
}

impl Driver {
    /// If the driver is gone, this process is being killed too.
    fn tell(&self, event: &Event) {
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        _ = send(&self.socket, event);
    }
}

impl Progress for Driver {
    fn start(&self, phase: &str, _parent: Option<&str>, steps: u64) {
        self.tell(&Event::PhaseStarted(phase.into(), steps));
    }

    fn step(&self, phase: &str, completed: u64) {
        self.tell(&Event::PhaseAdvanced(phase.into(), completed));
    }

    fn finish(&self, phase: &str) {
        // TensorRT copies the weights that it reads, so the system may take their pages back first.
        for map in self.maps.get().into_iter().flatten() {
            // SAFETY: it is a whole read-only map of a file, whose pages come back when they are read.
            unsafe { libc::madvise(map.as_ptr() as _, map.len(), libc::MADV_DONTNEED) };
        }
        self.tell(&Event::PhaseFinished(phase.into()));
    }

    fn timings(&self, cache: &[u8]) {
        self.tell(&Event::Timings(cache.into()));
    }
}

fn inherited(descriptor: RawFd) -> ManuallyDrop<File> {
    // SAFETY: the driver left this descriptor open for this process, which never closes it.
    ManuallyDrop::new(unsafe { File::from_raw_fd(descriptor) })
}

/// Counts the bytes of a plan, and discards them if there is no file.
struct PlanWriter {
    file: Option<ManuallyDrop<File>>,
    written: u64,
}

/// The disk starts on each piece of this size while the next one is written.
const PIECE_BYTES: usize = 8 << 20;

impl Write for PlanWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut count = bytes.len();
        if let Some(file) = &mut self.file {
            count = file.write(&bytes[..count.min(PIECE_BYTES)])?;
            let (offset, flags) = (self.written as _, libc::SYNC_FILE_RANGE_WRITE);
            // SAFETY: it takes no pointer. A failure shows when the driver syncs the file.
            unsafe { libc::sync_file_range(file.as_raw_fd(), offset, count as _, flags) };
        }
        self.written += count as u64;
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Returns the size of the plan.
fn build(driver: &Arc<Driver>) -> Result<u64, Failure> {
    let log = driver.clone();
    let logger = move |severity: Severity, message: &str| {
        log.tell(&Event::Log(severity as i32, message.into()))
    };
    let builder = EngineBuilder::new(Arc::new(logger))?;
    driver.tell(&Event::Ready);
    let unreceived = |error: io::Error| match error.kind() {
        io::ErrorKind::OutOfMemory => {
            Failure::OutOfMemory("there is no room for the weights".into())
        }
        _ => Failure::Unable(format!("the builder's process got no network: {error}")),
    };
    let Order { outline, weights, options, plan } = receive(&driver.socket).map_err(unreceived)?;
    let (weights, maps) = map_weights(&outline.weights, &weights, |file| {
        trtforge_formats::map_private_file(&inherited(file))
    })
    .map_err(unreceived)?;
    driver.maps.get_or_init(|| maps);
    // Neither is freed, as the process ends sooner without that.
    let network = ManuallyDrop::new(outline.into_network(weights));
    let definition = ManuallyDrop::new(builder.define(&network)?);
    driver.tell(&Event::Defined);
    let mut output = PlanWriter { file: plan.map(inherited), written: 0 };
    definition.build(&options, &**driver, &mut output)?;
    Ok(output.written)
}
