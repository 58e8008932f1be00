//! Parallel work that also runs in a forked child, as in Python's `multiprocessing`.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use rayon::{ThreadPool, ThreadPoolBuilder};

/// Runs work that uses rayon. A fork copies its global pool without the threads, so a child would wait
/// for them for ever. It gets a pool of its own.
pub fn with_threads<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    static FIRST_PROCESS: OnceLock<u32> = OnceLock::new();
    static OF_CHILD: Mutex<Option<(u32, Arc<ThreadPool>)>> = Mutex::new(None);
    let process = std::process::id();
    if *FIRST_PROCESS.get_or_init(|| process) == process {
        return work();
    }
    let mut known = OF_CHILD.lock().unwrap_or_else(PoisonError::into_inner);
    // The pool of a child's parent has no threads to stop either.
    std::mem::forget(known.take_if(|(owner, _)| *owner != process));
    let new =
        || (process, ThreadPoolBuilder::new().build().expect("threads can be started").into());
    let pool = known.get_or_insert_with(new).1.clone();
    drop(known);
    pool.install(work)
}
