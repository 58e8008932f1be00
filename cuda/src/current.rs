//! The thread's current context, which CUDA's runtime, and so PyTorch, takes for the current device.

use std::sync::Arc;

use cudarc::driver::{CudaContext, result, sys};

use crate::{Driver, Result};

/// Makes the context that was current before current again when it is dropped. `cudarc` makes its own
/// current in most calls, and in its destructors, and leaves it so.
///
/// A type that holds CUDA's objects has one as its last field, and sets that in its destructor.
#[derive(Default)]
#[must_use]
pub struct CallerContext(Option<usize>);

impl CallerContext {
    fn now() -> Self {
        Self(result::ctx::get_current().ok().map(|context| context.map_or(0, |it| it as usize)))
    }

    /// Makes `gpu` current meanwhile.
    pub fn enter(gpu: &Arc<CudaContext>) -> Result<Self> {
        let caller = Self::now();
        Ok(gpu.bind_to_thread().map(|()| caller)?)
    }

    /// The same for a destructor, which leaves its error for the next call.
    pub fn enter_to_drop(gpu: &Arc<CudaContext>) -> Self {
        let caller = Self::now();
        gpu.record_err(gpu.bind_to_thread());
        caller
    }
}

/// Opens a GPU, which is the thread's current device only while `work` runs.
pub fn on_gpu<T>(ordinal: usize, work: impl FnOnce(&Arc<CudaContext>) -> T) -> Result<T> {
    let driver = Driver::load()?;
    let _caller = CallerContext::now();
    Ok(work(&driver.open(ordinal)?))
}

impl Drop for CallerContext {
    fn drop(&mut self) {
        // SAFETY: CUDA gave this handle, or it is null, which leaves no context current.
        _ = self.0.map(|context| unsafe { result::ctx::set_current(context as sys::CUcontext) });
    }
}
