//! The registry that the command line uses: the built-ins, and what other crates add.

use std::fmt;
use std::sync::LazyLock;

pub use inventory;
use trtforge_registry::{Converter, Registry};

/// Converters that a crate adds at start-up.
pub struct Registration(pub fn() -> Vec<Converter>);

inventory::collect!(Registration);

/// Adds converters to [`converters`](crate::converters), from any crate in the program.
///
/// ```no_run
/// use trtforge::convert::{Builder, Converter, Op, Result, Value};
///
/// fn double(op: &Op, b: &Builder) -> Result<Value> {
///     b.mul(op.input(0)?, 2)
/// }
///
/// trtforge::register_converters![Converter::new(["com.example::Double"], 1.., double)];
///
/// fn main() -> std::process::ExitCode {
///     trtforge::cli::main()
/// }
/// ```
#[macro_export]
macro_rules! register_converters {
    ($($converter:expr),+ $(,)?) => {
        $crate::inventory::submit! { $crate::Registration(|| vec![$($converter),+]) }
    };
}

/// Converters that cannot be registered together.
#[derive(Clone, Debug)]
pub struct StartupError(String);

impl fmt::Display for StartupError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for StartupError {}

/// The process's registry, filled on first use. More can be registered on it at any time.
pub fn converters() -> Result<&'static Registry, StartupError> {
    static REGISTRY: LazyLock<Result<Registry, StartupError>> = LazyLock::new(|| {
        let registry = Registry::default();
        trtforge_converters::register_builtins(&registry)
            .map_err(|error| StartupError(error.to_string()))?;
        for converter in
            inventory::iter::<Registration>.into_iter().flat_map(|registration| registration.0())
        {
            registry.register(converter).map_err(|conflict| StartupError(conflict.to_string()))?;
        }
        Ok(registry)
    });
    REGISTRY.as_ref().map_err(Clone::clone)
}
