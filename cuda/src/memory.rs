//! Memory on the GPU, and page-locked memory that the GPU can copy from while the CPU goes on.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use cudarc::driver::{CudaContext, result};

use crate::{CallerContext, Result};

/// Aligned to 256 bytes, and never at address zero, even when empty.
pub struct DeviceBuffer {
    gpu: Arc<CudaContext>,
    address: u64,
    size: usize,
    caller: CallerContext,
}

impl DeviceBuffer {
    pub fn new(gpu: &Arc<CudaContext>, size: usize) -> Result<Self> {
        let _caller = CallerContext::enter(gpu)?;
        // SAFETY: the context is current, and the memory is only ever handed out as an address.
        let address = unsafe { result::malloc_sync(size.max(1)) }?;
        Ok(Self { address, gpu: gpu.clone(), size, caller: CallerContext::default() })
    }

    pub fn gpu(&self) -> &Arc<CudaContext> {
        &self.gpu
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn size(&self) -> usize {
        self.size
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        self.caller = CallerContext::enter_to_drop(&self.gpu);
        // SAFETY: the memory came from `malloc_sync`, and is freed once.
        self.gpu.record_err(unsafe { result::free_sync(self.address) });
    }
}

/// Starts as zeros.
pub struct PinnedBuffer {
    gpu: Arc<CudaContext>,
    start: NonNull<u8>,
    size: usize,
    caller: CallerContext,
}

// SAFETY: it owns plain bytes, as a `Vec` does.
unsafe impl Send for PinnedBuffer {}

impl PinnedBuffer {
    pub fn new(gpu: &Arc<CudaContext>, size: usize) -> Result<Self> {
        let _caller = CallerContext::enter(gpu)?;
        // SAFETY: the context is current, and the bytes are written before they can be read. No
        // flags are set, since the CPU reads write-combined memory very slowly.
        let start = unsafe {
            let start = result::malloc_host(size.max(1), 0)?.cast::<u8>();
            start.write_bytes(0, size);
            NonNull::new_unchecked(start)
        };
        Ok(Self { gpu: gpu.clone(), start, size, caller: CallerContext::default() })
    }
}

impl Deref for PinnedBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: it owns this many initialised bytes.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.size) }
    }
}

impl DerefMut for PinnedBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: it owns this many initialised bytes.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.size) }
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        self.caller = CallerContext::enter_to_drop(&self.gpu);
        // SAFETY: the memory came from `malloc_host`, and is freed once.
        self.gpu.record_err(unsafe { result::free_host(self.start.as_ptr().cast()) });
    }
}
