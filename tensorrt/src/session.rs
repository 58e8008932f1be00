//! A TensorRT builder with its logger and its errors.

use std::ffi::{c_char, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use trtforge_locate::{LibraryFile, Wanted};
use trtforge_logger::{Logger, Severity};
use trtforge_trt_sys::{Library, Product, TrtApi, TrtLogger, TrtSession, Version};

use crate::codes::text;
use crate::{Error, Result, call};

const DRIVER: Wanted = Wanted {
    name: "NVIDIA's driver",
    files: &[LibraryFile { name: "libcuda.so.1", wheel_folder: "" }],
    install: "",
};

/// A builder with an empty network.
pub struct Session {
    pub(crate) raw: NonNull<TrtSession>,
    pub(crate) library: &'static Library,
    /// Boxed, since the shim holds its address.
    errors: Box<Errors>,
}

struct Errors {
    recorded: Mutex<Vec<String>>,
    logger: Arc<dyn Logger>,
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs the body of a callback. A panic must not unwind into C++, so it gives `None`.
pub(crate) fn contained<T>(callback: impl FnOnce() -> T) -> Option<T> {
    // The payload is leaked, because dropping it could panic again.
    catch_unwind(AssertUnwindSafe(callback)).map_err(std::mem::forget).ok()
}

unsafe extern "C" fn log(context: *mut c_void, severity: i32, message: *const c_char) {
    // SAFETY: the context is the leaked `Arc` from `shim_logger`, and TensorRT passes a C string.
    let (logger, message) = unsafe { (&*context.cast::<Arc<dyn Logger>>(), text(message)) };
    contained(|| logger.log(Severity::from_repr(severity).unwrap_or(Severity::Verbose), &message));
}

unsafe extern "C" fn record(context: *mut c_void, _code: i32, message: *const c_char) {
    // SAFETY: the context is the `Errors` of a live session, and TensorRT passes a C string.
    let (errors, message) = unsafe { (&*context.cast::<Errors>(), text(message)) };
    // TensorRT tells its recorder instead of its logger, but a log should hold the errors too.
    contained(|| errors.logger.log(Severity::Error, &message));
    lock(&errors.recorded).push(message);
}

/// The `ILogger` for a Rust logger. Neither is ever freed, since TensorRT may keep any logger
/// that it has seen as its global one.
pub(crate) fn shim_logger(api: &TrtApi, logger: &Arc<dyn Logger>) -> *mut TrtLogger {
    struct Known(&'static Arc<dyn Logger>, *mut TrtLogger);
    // SAFETY: the shim's logger is immutable, and only forwards to a `Sync` one.
    unsafe impl Send for Known {}
    static KNOWN: Mutex<Vec<Known>> = Mutex::new(Vec::new());

    let mut known = lock(&KNOWN);
    if let Some(Known(_, raw)) = known.iter().find(|known| Arc::ptr_eq(known.0, logger)) {
        return *raw;
    }
    let leaked: &'static Arc<dyn Logger> = Box::leak(Box::new(logger.clone()));
    // SAFETY: the context lives for ever and is what `log` expects.
    let raw = unsafe {
        call!(api, create_logger(Some(log), std::ptr::from_ref(leaked).cast_mut().cast()))
    };
    known.push(Known(leaked, raw));
    raw
}

impl Session {
    /// Loads TensorRT if need be, and creates a builder that logs to `logger`.
    pub fn new(logger: Arc<dyn Logger>) -> Result<Self> {
        let _span = tracing::debug_span!("start TensorRT").entered();
        let library = Library::load()?;
        let unable =
            |reason: &str| Error::NoBuilder { version: library.version, reason: reason.to_owned() };
        let factory = library
            .function("createInferBuilder_INTERNAL")
            .ok_or_else(|| unable("this is a runtime without the builder"))?;
        // Without a driver, TensorRT 11's factories can return garbage instead of null.
        if library.version.product == Product::Enterprise && DRIVER.load().is_err() {
            return Err(unable("it needs a GPU and NVIDIA's driver, which TensorRT-RTX does not"));
        }
        let raw_logger = shim_logger(library.api, &logger);
        let errors = Box::new(Errors { recorded: Mutex::default(), logger });
        let context = std::ptr::from_ref(&*errors).cast_mut().cast();
        // SAFETY: the shim matches the library, and `errors` is dropped after the session.
        let raw = unsafe {
            call!(library.api, create_session(factory, raw_logger, Some(record), context))
        };
        Ok(Self {
            raw: NonNull::new(raw).ok_or_else(|| unable("it made no builder; its log says why"))?,
            library,
            errors,
        })
    }

    pub fn version(&self) -> Version {
        self.library.version
    }

    /// What TensorRT has reported since the last call.
    pub(crate) fn take_errors(&self) -> Option<String> {
        let mut errors = std::mem::take(&mut *lock(&self.errors.recorded));
        // With no driver, TensorRT follows many errors with an unrelated one about the driver.
        if errors.iter().any(|error| !error.contains("cudaError 35")) {
            errors.retain(|error| !error.contains("cudaError 35"));
        }
        (!errors.is_empty()).then(|| errors.join("; "))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // SAFETY: the session is live, and nothing uses it after this.
        unsafe { call!(self.library.api, destroy_session(self.raw.as_ptr())) }
    }
}
