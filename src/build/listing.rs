//! An engine's list of kernels, for an engine that is not to keep its details.
//!
//! TensorRT logs the kernels only in a detailed build, and a detailed engine is slower to launch.
//! So a second build makes the list, and its plan is discarded.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::ScopedJoinHandle;
use std::time::Duration;

use trtforge_tensorrt::{BuildLog, BuildOptions, Library, Product};

use super::engine::{BuiltEngine, PlanFile, Rejection};
use super::worker;
use crate::{Compiled, Notice, Observer, Result, Segment};

/// With more weights, two builders at once could run out of memory where one would not.
const MOST_WEIGHTS_AT_ONCE: usize = 1 << 30;

impl Compiled {
    /// [`Compiled::build_engine`], with the kernels in the engine's log if the settings ask for them.
    pub(super) fn build_and_list(
        &self,
        segment: &Segment,
        output: Option<PlanFile>,
    ) -> Result<std::result::Result<BuiltEngine, Rejection>> {
        let builder = &self.compiler.settings.builder;
        if !builder.list_kernels || builder.keep_node_names {
            return self.build_engine(segment, output);
        }
        let weights: usize = segment.network.weights().map(|tensor| tensor.bytes().len()).sum();
        // TensorRT 11 times kernels on the GPU, which another build would disturb.
        let at_once =
            weights <= MOST_WEIGHTS_AT_ONCE && Library::load()?.version.product == Product::Rtx;
        let is_abandoned = &AtomicBool::new(false);
        std::thread::scope(|scope| {
            let beside = at_once.then(|| scope.spawn(|| self.detailed_log(segment, is_abandoned)));
            let mut engine = match self.build_engine(segment, output) {
                Ok(Ok(engine)) => engine,
                failed => {
                    is_abandoned.store(true, Ordering::Relaxed);
                    return failed;
                }
            };
            let log = match beside {
                Some(thread) => self.wait_for(thread, is_abandoned),
                None => self.detailed_log(segment, is_abandoned),
            };
            engine.log = log?.unwrap_or(engine.log);
            Ok(Ok(engine))
        })
    }

    /// An observer may learn of a cancellation only on the caller's thread, as Python's does.
    fn wait_for<T>(&self, thread: ScopedJoinHandle<T>, is_abandoned: &AtomicBool) -> T {
        while !thread.is_finished() {
            is_abandoned.fetch_or(self.compiler.observer.is_cancelled(), Ordering::Relaxed);
            std::thread::sleep(Duration::from_millis(5));
        }
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// `None` if the builder fails.
    fn detailed_log(
        &self,
        segment: &Segment,
        is_abandoned: &AtomicBool,
    ) -> Result<Option<BuildLog>> {
        let (settings, observer) = (&*self.compiler.settings, &*self.compiler.observer);
        let options = BuildOptions { detailed: true, ..segment.build_options(settings) };
        let cache = self.cache_for(segment, &options)?;
        if let Some(log) = cache.as_ref().and_then(|(cache, key)| cache.get_value(key.of_log())) {
            return Ok(Some(log));
        }
        let built = worker::build(
            &segment.network,
            &options,
            settings.target.current_gpu,
            None,
            &Silent { observer, is_abandoned },
        )?;
        let log = built.ok().map(|built| built.log);
        trtforge_formats::check_unchanged(&self.model.files)?;
        if let Some(((cache, key), log)) = cache.zip(log.as_ref()) {
            // The engine's own build reports a cache that cannot be written.
            _ = cache.put_value(key.of_log(), log);
        }
        Ok(log)
    }

    pub(super) fn note_unlisted(&self, engines: &[BuiltEngine]) {
        if engines.iter().any(|engine| engine.log.steps().is_none()) {
            let reason = "this TensorRT's log has no list of them that trtforge can read";
            self.compiler.observer.notice(&Notice::NoKernels(reason.into()));
        }
    }
}

/// The second build's messages, progress and costs would only repeat the first's.
struct Silent<'o> {
    observer: &'o dyn Observer,
    /// Set once the first build has failed or is cancelled.
    is_abandoned: &'o AtomicBool,
}

impl Observer for Silent<'_> {
    fn logger(&self) -> std::sync::Arc<dyn trtforge_logger::Logger> {
        std::sync::Arc::new(|_, _: &str| {})
    }

    fn is_cancelled(&self) -> bool {
        self.is_abandoned.load(Ordering::Relaxed) || self.observer.is_cancelled()
    }
}
