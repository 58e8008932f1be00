//! Inference from tensors on the GPU to tensors on the GPU, in the order of the caller's stream.
//!
//! The context's own stream waits for the caller's, and the caller's then waits for it. So the host
//! need not wait, and the caller may use the default stream, which TensorRT handles badly.

use std::sync::{Arc, Mutex, Weak};

use trtforge_cuda::cudarc::driver::result::{memcpy_dtod_async, memcpy_htod_async};
use trtforge_cuda::{DeviceBuffer, ForeignStream};
use trtforge_tensor::{DType, Tensor};

use super::runner::check_type;
use super::{Runner, Step};
use crate::callbacks::lock;
use crate::{Error, Result};

/// More spare buffers than this for each output are freed.
const SPARES_FOR_EACH_OUTPUT: usize = 4;

/// An input of [`Runner::run_on_device`].
#[derive(Clone)]
pub enum Operand {
    Host(Tensor),
    /// Row-major elements on the engine's GPU, at any alignment.
    Device {
        dtype: DType,
        shape: Vec<usize>,
        address: u64,
    },
}

impl Operand {
    fn ty(&self) -> (DType, &[usize]) {
        match self {
            Self::Host(tensor) => (tensor.dtype(), tensor.shape()),
            Self::Device { dtype, shape, .. } => (*dtype, shape),
        }
    }
}

/// The memory of dropped results, each with the stream that it was used on. Allocating and freeing
/// would make the host wait for the whole GPU.
pub(super) type Spares = Mutex<Vec<(ForeignStream, Memory)>>;

pub(super) struct Memory(DeviceBuffer);

impl Drop for Memory {
    fn drop(&mut self) {
        // Work on any stream may still read it.
        self.0.gpu().record_err(self.0.gpu().synchronize());
    }
}

/// A result on the GPU. Once it is dropped, a later run on the same stream reuses its memory.
pub struct DeviceTensor {
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// It is complete for the work that is queued on this stream.
    pub stream: ForeignStream,
    memory: Option<Memory>,
    spares: Weak<Spares>,
}

impl DeviceTensor {
    fn buffer(&self) -> &DeviceBuffer {
        &self.memory.as_ref().expect("only dropping takes it").0
    }

    pub fn address(&self) -> u64 {
        self.buffer().address()
    }

    /// The number of its GPU.
    pub fn gpu(&self) -> usize {
        self.buffer().gpu().ordinal()
    }

    /// Makes it complete for another stream too. Its memory is then not reused.
    pub fn share_with(&mut self, other: ForeignStream) -> Result<()> {
        if other != self.stream {
            self.spares = Weak::new();
            other.wait_for(self.stream, self.buffer().gpu())?;
        }
        Ok(())
    }
}

impl Drop for DeviceTensor {
    fn drop(&mut self) {
        if let Some(spares) = self.spares.upgrade() {
            lock(&spares).extend(self.memory.take().map(|memory| (self.stream, memory)));
        }
    }
}

impl Runner<'_> {
    /// Queues one inference. The host waits only if shapes change, if an operand or a result passes
    /// through it, or if data decides a shape.
    ///
    /// # Safety
    /// Each address holds its operand for the work that is queued on `stream` so far, and stays valid
    /// until that stream has passed this point.
    pub unsafe fn run_on_device(
        &mut self,
        inputs: &[Operand],
        stream: ForeignStream,
    ) -> Result<Vec<DeviceTensor>> {
        let _span = tracing::debug_span!("run engine").entered();
        self.prepare(inputs)?;
        let (own, gpu) = (ForeignStream::of(self.context.stream()), &self.context.engine().gpu);
        own.wait_for(stream, gpu)?;
        self.is_busy = true;
        // SAFETY: the caller vouches for the addresses, and its stream waits below, even after an error.
        let results = unsafe { self.queue_on_device(inputs, stream) };
        stream.wait_for(own, gpu)?;
        results
    }

    /// Sets the shapes, and puts the host's operands into pinned memory.
    fn prepare(&mut self, inputs: &[Operand]) -> Result<()> {
        let (ports, mut is_as_before) = (self.context.engine().inputs(), !self.bindings.is_empty());
        for (index, (port, input)) in ports.iter().zip(inputs).enumerate() {
            check_type(port, input.ty().0)?;
            match input {
                Operand::Device { .. } if port.on_host => {
                    let reason = "its elements decide shapes, so it must be on the host".into();
                    return Err(Error::Port { name: port.name.clone(), reason });
                }
                Operand::Device { shape, .. } => {
                    is_as_before &= self.context.shape(index) == Some(shape)
                }
                Operand::Host(_) => is_as_before = false,
            }
        }
        if is_as_before && inputs.len() == ports.len() {
            return Ok(());
        }
        let on_host = inputs.iter().enumerate().filter_map(|(index, input)| {
            if let Operand::Host(tensor) = input { Some((index, tensor)) } else { None }
        });
        self.stage(inputs.iter().map(|input| input.ty().1), on_host)
    }

    /// Operands are copied, since TensorRT needs aligned addresses, and a CUDA graph fixed ones.
    unsafe fn queue_on_device(
        &mut self,
        inputs: &[Operand],
        stream: ForeignStream,
    ) -> Result<Vec<DeviceTensor>> {
        let own = self.context.stream().cu_stream();
        for (slot, input) in self.slots.iter().zip(inputs).filter(|(slot, _)| slot.used > 0) {
            // SAFETY: both sides hold `used` bytes. The slot is left alone until the runner has waited.
            unsafe {
                match (slot.device.as_ref().map(DeviceBuffer::address), input) {
                    (Some(to), Operand::Device { address, .. }) => {
                        memcpy_dtod_async(to, *address, slot.used, own)?
                    }
                    (Some(to), Operand::Host(_)) => {
                        memcpy_htod_async(to, &slot.host[..slot.used], own)?
                    }
                    (None, _) => {}
                }
            }
        }
        self.queue(false, |_: Step| {})?;
        (inputs.len()..self.slots.len()).map(|index| self.result(index, stream)).collect()
    }

    fn result(&mut self, index: usize, stream: ForeignStream) -> Result<DeviceTensor> {
        let (context, slot) = (&self.context, &self.slots[index]);
        let port = &context.engine().ports()[index];
        let sized = context.shape(index).and_then(|shape| {
            Some((shape.to_vec(), Tensor::size_in_bytes(port.dtype, shape).ok()?))
        });
        let (shape, size) =
            sized.ok_or_else(|| Error::Run(format!("`{}` got no shape", port.name)))?;
        let memory = {
            let mut spares = lock(&self.spares);
            let excess = spares
                .len()
                .saturating_sub(SPARES_FOR_EACH_OUTPUT * context.engine().outputs().len());
            spares.drain(..excess);
            let fits = |(used_on, memory): &(ForeignStream, Memory)| {
                *used_on == stream && (size..=2 * size).contains(&memory.0.size())
            };
            match spares.iter().position(fits) {
                Some(at) => spares.remove(at).1,
                None => Memory(DeviceBuffer::new(&context.engine().gpu, size)?),
            }
        };
        let (to, own) = (memory.0.address(), context.stream().cu_stream());
        let from = if context.is_data_dependent(index) {
            Some(context.output_address(index))
        } else {
            slot.device.as_ref().map(DeviceBuffer::address)
        };
        // SAFETY: both sides hold `size` bytes, and the copy follows the inference on its stream.
        unsafe {
            match from {
                _ if size == 0 => {}
                Some(from) => memcpy_dtod_async(to, from, size, own)?,
                None => {
                    context.stream().synchronize()?;
                    memcpy_htod_async(to, &slot.host[..size], own)?;
                    context.stream().synchronize()?;
                }
            }
        }
        Ok(DeviceTensor {
            dtype: port.dtype,
            shape,
            stream,
            memory: Some(memory),
            spares: Arc::downgrade(&self.spares),
        })
    }
}
