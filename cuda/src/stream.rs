//! Ordering work between streams, of which other libraries may own either.

use std::sync::Arc;

use cudarc::driver::sys::{CUevent_flags, CUevent_wait_flags, CUstream, CUstreamCaptureStatus};
use cudarc::driver::{CudaContext, CudaStream, result};

use crate::{CallerContext, Result};

/// A stream by its handle. 0 and 1 are the default stream, and 2 is the thread's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ForeignStream(usize);

impl ForeignStream {
    /// # Safety
    /// It is a stream of the GPU that it is used with, and is not destroyed while a call has it.
    pub unsafe fn new(handle: usize) -> Self {
        Self(handle.max(1))
    }

    /// For use while `stream` lives.
    pub fn of(stream: &CudaStream) -> Self {
        Self(stream.cu_stream() as usize)
    }

    /// Whether work on it is being recorded into a CUDA graph, and not run.
    pub fn is_capturing(self, gpu: &Arc<CudaContext>) -> Result<bool> {
        let _caller = CallerContext::enter(gpu)?;
        // SAFETY: the stream is live.
        let status = unsafe { result::stream::is_capturing(self.0 as CUstream) }?;
        Ok(status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    /// Makes later work on this stream wait for all that is queued on `other`. The host does not wait.
    pub fn wait_for(self, other: Self, gpu: &Arc<CudaContext>) -> Result<()> {
        let _caller = CallerContext::enter(gpu)?;
        let event = gpu.new_event(Some(CUevent_flags::CU_EVENT_DISABLE_TIMING))?;
        // SAFETY: both streams are live. CUDA keeps an event that is destroyed until it has passed.
        unsafe {
            result::event::record(event.cu_event(), other.0 as CUstream)?;
            Ok(result::stream::wait_event(
                self.0 as CUstream,
                event.cu_event(),
                CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT,
            )?)
        }
    }
}
