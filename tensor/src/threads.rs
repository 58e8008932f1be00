//! Parallel work that also runs in a forked child, as in Python's `multiprocessing`.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use rayon::{Scope, ThreadPool, ThreadPoolBuilder};

const BETWEEN_POLLS: Duration = Duration::from_millis(10);

/// A fork copies rayon's global pool without the threads, so a child would wait for them for ever. It
/// gets a pool of its own.
fn pool_of_child() -> Option<Arc<ThreadPool>> {
    static FIRST_PROCESS: OnceLock<u32> = OnceLock::new();
    static OF_CHILD: Mutex<Option<(u32, Arc<ThreadPool>)>> = Mutex::new(None);
    let process = std::process::id();
    if *FIRST_PROCESS.get_or_init(|| process) == process {
        return None;
    }
    let mut known = OF_CHILD.lock().unwrap_or_else(PoisonError::into_inner);
    // The pool of a child's parent has no threads to stop either.
    std::mem::forget(known.take_if(|(owner, _)| *owner != process));
    let new =
        || (process, ThreadPoolBuilder::new().build().expect("threads can be started").into());
    Some(known.get_or_insert_with(new).1.clone())
}

/// Runs work that uses rayon.
pub fn with_threads<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    match pool_of_child() {
        Some(pool) => pool.install(work),
        None => work(),
    }
}

/// Runs many short parallel steps on one of rayon's threads, where a step starts without waking two
/// threads in turn. `work` gets a stand-in for `is_stopped`, which Python answers only on this thread.
pub fn in_pool<T: Send>(
    is_stopped: &dyn Fn() -> bool,
    work: impl FnOnce(&dyn Fn() -> bool) -> T + Send,
) -> T {
    let pool = pool_of_child();
    if rayon::current_thread_index().is_some() {
        return work(is_stopped);
    }
    let stops = &AtomicBool::new(is_stopped());
    let run = || work(&|| stops.load(Relaxed));
    let poll = || _ = stops.fetch_or(is_stopped(), Relaxed);
    let result = match pool {
        Some(pool) => pool.in_place_scope(|scope| spawn_and_poll(scope, run, poll)),
        None => rayon::in_place_scope(|scope| spawn_and_poll(scope, run, poll)),
    };
    result.expect("the scope passes on a panic")
}

/// `None` if the work panics.
fn spawn_and_poll<'s, T: Send + 's>(
    scope: &Scope<'s>,
    work: impl FnOnce() -> T + Send + 's,
    poll: impl Fn(),
) -> Option<T> {
    let (sender, receiver) = mpsc::channel();
    scope.spawn(move |_| _ = sender.send(work()));
    loop {
        match receiver.recv_timeout(BETWEEN_POLLS) {
            Err(RecvTimeoutError::Timeout) => poll(),
            result => return result.ok(),
        }
    }
}
