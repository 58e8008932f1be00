use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Arc, LazyLock, PoisonError, RwLock};

use crate::{JsonLines, Logger, Tracing};

/// The name of the logger that forwards to `tracing`.
pub const DEFAULT_LOGGER: &str = "default";

#[derive(Debug, thiserror::Error)]
#[error("a logger named `{0}` is already registered")]
pub struct DuplicateLogger(pub String);

/// Loggers by name. None is ever removed, and whoever uses one shares its ownership.
#[derive(Default)]
pub struct Loggers(RwLock<BTreeMap<String, Arc<dyn Logger>>>);

impl Loggers {
    /// The registry that `--logger` reads. It starts with `default`, and `json` on stderr.
    pub fn global() -> &'static Self {
        static GLOBAL: LazyLock<Loggers> = LazyLock::new(|| {
            let default: Arc<dyn Logger> = Arc::new(Tracing);
            let json: Arc<dyn Logger> = Arc::new(JsonLines::new(std::io::stderr()));
            Loggers(RwLock::new([(DEFAULT_LOGGER.into(), default), ("json".into(), json)].into()))
        });
        &GLOBAL
    }

    pub fn register(
        &self,
        name: &str,
        logger: impl Logger + 'static,
    ) -> Result<(), DuplicateLogger> {
        match self.0.write().unwrap_or_else(PoisonError::into_inner).entry(name.to_owned()) {
            Entry::Occupied(_) => Err(DuplicateLogger(name.to_owned())),
            Entry::Vacant(slot) => {
                slot.insert(Arc::new(logger));
                Ok(())
            }
        }
    }

    pub fn get(&self, name: &str) -> Option<Arc<dyn Logger>> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).get(name).cloned()
    }

    /// In alphabetical order.
    pub fn names(&self) -> Vec<String> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).keys().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::Severity;

    #[test]
    fn a_duplicate_is_an_error_and_the_first_logger_stays() {
        let loggers = Loggers::default();
        let (sender, received) = mpsc::channel();
        loggers
            .register("mine", move |_, message: &str| sender.send(message.to_owned()).unwrap())
            .unwrap();
        let error = loggers.register("mine", Tracing).unwrap_err();
        assert_eq!(error.to_string(), "a logger named `mine` is already registered");
        loggers.get("mine").unwrap().log(Severity::Info, "hello");
        assert_eq!(received.try_recv().unwrap(), "hello");
        assert!(loggers.get("other").is_none());
    }

    #[test]
    fn one_thread_wins_each_name() {
        let loggers = Loggers::default();
        let register_all =
            || (0..200).filter(|n| loggers.register(&n.to_string(), Tracing).is_ok()).count();
        let wins: usize = std::thread::scope(|scope| {
            let threads: Vec<_> = (0..8).map(|_| scope.spawn(register_all)).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).sum()
        });
        assert_eq!((wins, loggers.names().len()), (200, 200));
    }
}
