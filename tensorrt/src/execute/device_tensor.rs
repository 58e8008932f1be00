//! Tensors on the GPU, as they go into and come out of a run.

use std::sync::Arc;

use trtforge_cuda::{CallerContext, CudaContext, DeviceBuffer, ForeignStream};
use trtforge_tensor::{DType, Tensor};

use crate::{Error, Result};

/// An input of [`Runner::run_into`](super::Runner::run_into).
#[derive(Clone)]
pub enum Operand {
    Host(Tensor),
    /// Row-major elements on the engine's GPU. Unless they are aligned to 256 bytes, they are copied.
    Device {
        dtype: DType,
        shape: Vec<usize>,
        address: u64,
    },
}

impl Operand {
    pub(super) fn ty(&self) -> (DType, &[usize]) {
        match self {
            Self::Host(tensor) => (tensor.dtype(), tensor.shape()),
            Self::Device { dtype, shape, .. } => (*dtype, shape),
        }
    }

    pub(super) fn on_host(&self) -> Option<&Tensor> {
        if let Self::Host(tensor) = self { Some(tensor) } else { None }
    }
}

/// A result for a caller that has no allocator of its own. Dropping it waits for the whole GPU, since
/// work on any stream may still read it.
pub struct DeviceTensor {
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// It is complete for the work that is queued on this stream.
    pub stream: ForeignStream,
    memory: DeviceBuffer,
}

impl DeviceTensor {
    /// Its elements are undefined.
    pub fn new(
        gpu: &Arc<CudaContext>,
        dtype: DType,
        shape: &[usize],
        stream: ForeignStream,
    ) -> Result<Self> {
        if stream.is_capturing(gpu)? {
            return Err(Error::Capture(
                "its outputs need an allocator that knows of graphs".into(),
            ));
        }
        let size =
            Tensor::size_in_bytes(dtype, shape).map_err(|error| Error::Run(error.to_string()))?;
        Ok(Self { dtype, shape: shape.into(), stream, memory: DeviceBuffer::new(gpu, size)? })
    }

    pub fn address(&self) -> u64 {
        self.memory.address()
    }

    /// The number of its GPU.
    pub fn gpu(&self) -> usize {
        self.memory.gpu().ordinal()
    }

    /// Makes it complete for another stream too.
    pub fn share_with(&self, other: ForeignStream) -> Result<()> {
        if other != self.stream {
            other.wait_for(self.stream, self.memory.gpu())?;
        }
        Ok(())
    }
}

impl Drop for DeviceTensor {
    fn drop(&mut self) {
        let gpu = self.memory.gpu();
        let _caller = CallerContext::enter_to_drop(gpu);
        gpu.record_err(gpu.synchronize());
    }
}
