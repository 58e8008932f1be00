use std::fmt::Display;
use std::sync::{Arc, LazyLock, Mutex};

use crate::{Duplicate, Profiler, lock};

/// What a profiling run should cover.
#[derive(Clone, Debug)]
pub struct Options {
    pub host: bool,
    pub gpu: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { host: true, gpu: true }
    }
}

impl Options {
    /// Declines unless the GPU is to be profiled.
    pub fn require_gpu(&self) -> Result<(), Declined> {
        if self.gpu { Ok(()) } else { Err(Declined::because("the GPU is not being profiled")) }
    }
}

/// Why a factory or a creator has nothing to offer here.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Declined(pub String);

impl Declined {
    pub fn because(reason: impl Display) -> Self {
        Self(reason.to_string())
    }
}

type Factory = Arc<dyn Fn(&Options) -> Result<Box<dyn Profiler>, Declined> + Send + Sync>;

/// Profiler factories, in order of registration.
#[derive(Default)]
pub struct Factories(Mutex<Vec<(String, Factory)>>);

impl Factories {
    /// The registry that `--trace` uses. It starts with `host`, and `cupti` if CUDA is compiled in.
    pub fn global() -> &'static Self {
        static GLOBAL: LazyLock<Factories> = LazyLock::new(|| {
            Factories(Mutex::new(vec![
                ("host".into(), Arc::new(crate::host::factory) as Factory),
                #[cfg(feature = "cuda")]
                ("cupti".into(), Arc::new(crate::cupti::factory)),
            ]))
        });
        &GLOBAL
    }

    pub fn register(
        &self,
        name: &str,
        factory: impl Fn(&Options) -> Result<Box<dyn Profiler>, Declined> + Send + Sync + 'static,
    ) -> Result<(), Duplicate> {
        let mut factories = lock(&self.0);
        if factories.iter().any(|(own, _)| own == name) {
            return Err(Duplicate { what: "profiler factory", name: name.to_owned() });
        }
        factories.push((name.to_owned(), Arc::new(factory)));
        Ok(())
    }

    pub fn names(&self) -> Vec<String> {
        lock(&self.0).iter().map(|(name, _)| name.clone()).collect()
    }

    /// A copy, so that a factory may itself use the registry.
    pub(crate) fn snapshot(&self) -> Vec<(String, Factory)> {
        lock(&self.0).clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn racing_threads_register_each_name_once_and_keep_their_order() {
        let factories = Factories::default();
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    (0..100).for_each(|n| {
                        drop(factories.register(&n.to_string(), |_| Err(Declined::because("no"))))
                    })
                });
            }
        });
        assert_eq!(factories.names(), (0..100).map(|n| n.to_string()).collect::<Vec<_>>());
    }
}
