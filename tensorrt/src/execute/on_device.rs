//! Inference from tensors on the GPU to tensors on the GPU, in the order of the caller's stream.
//!
//! The context's own stream waits for the caller's, and the caller's then waits for it. So the host
//! need not wait, the caller may use the default stream, which TensorRT handles badly, and a capture of
//! the caller's stream takes in ours.

use trtforge_cuda::cudarc::driver::result::{memcpy_dtod_async, memcpy_htod_async};
use trtforge_cuda::{CallerContext, DeviceBuffer, ForeignStream, PinnedBuffer};
use trtforge_tensor::{DType, Tensor};

use super::runner::check_type;
use super::{Operand, Runner};
use crate::{Error, Result};

/// TensorRT needs this of every address.
const ALIGNMENT: u64 = 256;

/// Gives the address of new memory on the GPU for an output, from its index, type and shape.
pub type Allocate<'a> = &'a mut dyn FnMut(usize, DType, &[usize]) -> Result<u64>;

/// Buffers for a port whose tensor the engine cannot use where it is.
#[derive(Default)]
pub(super) struct Staging {
    device: Option<DeviceBuffer>,
    host: Option<PinnedBuffer>,
}

/// A copy before or after the engine runs.
struct Transfer {
    port: usize,
    /// `None` for the port's pinned memory.
    from: Option<u64>,
    to: u64,
    size: usize,
}

/// What one call binds and copies.
#[derive(Default)]
struct Call {
    bindings: Vec<(u64, usize)>,
    transfers: Vec<Transfer>,
    is_capturing: bool,
}

impl Runner<'_> {
    /// Queues one inference, which reads the inputs and writes the outputs where they are. The host
    /// waits only if shapes change, if a tensor passes through it, or if data decides a shape.
    ///
    /// `stream` may be capturing a CUDA graph, after an ordinary call with the same shapes. That graph is
    /// valid for as long as this runner lives.
    ///
    /// # Safety
    /// Each address holds its operand for the work that is queued on `stream` so far, or is memory from
    /// `allocate` that such work no longer uses. It stays valid until that stream has passed this point.
    pub unsafe fn run_into(
        &mut self,
        inputs: &[Operand],
        stream: ForeignStream,
        allocate: Allocate,
    ) -> Result<()> {
        let _span = tracing::debug_span!("run engine").entered();
        let gpu = &self.context.engine().gpu;
        let _caller = CallerContext::enter(gpu)?;
        let mut call = Call { is_capturing: stream.is_capturing(gpu)?, ..Call::default() };
        self.prepare(inputs, call.is_capturing)?;
        for port in 0..self.context.engine().ports().len() {
            let binding = self.place(port, inputs, allocate, &mut call)?;
            call.bindings.push(binding);
        }
        let own = ForeignStream::of(self.context.stream());
        own.wait_for(stream, gpu)?;
        self.context.is_captured |= call.is_capturing;
        self.is_busy |= !call.is_capturing;
        // SAFETY: the caller vouches for the addresses, and its stream waits below, even after an error.
        let queued = unsafe { self.queue_call(&call, stream, allocate) };
        stream.wait_for(own, gpu)?;
        queued
    }

    /// Checks the inputs, and gives the context their shapes.
    fn prepare(&mut self, inputs: &[Operand], is_capturing: bool) -> Result<()> {
        let ports = self.context.engine().inputs();
        for (port, input) in ports.iter().zip(inputs) {
            check_type(port, input.ty().0)?;
            if port.on_host && input.on_host().is_none() {
                let reason = "its elements decide shapes, so it must be on the host".into();
                return Err(Error::Port { name: port.name.clone(), reason });
            }
        }
        if !is_capturing {
            self.leave_captured_context()?;
        }
        self.bindings.clear();
        self.prepare_state()?;
        self.staging.resize_with(self.context.engine().ports().len(), Staging::default);
        let is_as_before = |(index, input): (usize, &Operand)| {
            input.on_host().is_none() && self.context.shape(index) == Some(input.ty().1)
        };
        let is_repeat = self.context.is_warm
            && inputs.len() == ports.len()
            && inputs.iter().enumerate().all(is_as_before);
        if is_capturing {
            return self
                .why_not_capturable(inputs, is_repeat)
                .map_or(Ok(()), |why| Err(Error::Capture(why)));
        }
        if !is_repeat {
            self.wait_if_busy()?;
            self.set_values(
                inputs.iter().enumerate().filter_map(|(at, x)| Some((at, x.on_host()?))),
            );
            self.context.set_shapes(inputs.iter().map(|input| input.ty().1))?;
        }
        Ok(())
    }

    fn why_not_capturable(&self, inputs: &[Operand], is_repeat: bool) -> Option<String> {
        let (context, options) = (&self.context, &self.context.options);
        let passes_host = |(index, port): (usize, &super::EnginePort)| match inputs.get(index) {
            Some(input) => input.on_host().map(|_| format!("`{}` is on the host", port.name)),
            None => (port.on_host || context.is_data_dependent(index))
                .then(|| format!("the host must wait for `{}`", port.name)),
        };
        let mut ports = context.engine().ports().iter().enumerate();
        ports.find_map(passes_host).or(match () {
            _ if !self.state.is_empty() => Some("the host keeps track of its state".into()),
            _ if options.cuda_graph => Some("it makes a graph of its own".into()),
            _ if options.time_layers => Some("its layers are timed".into()),
            _ if !is_repeat => {
                Some("the call before it must be an ordinary one with the same shapes".into())
            }
            _ => None,
        })
    }

    /// The address and the size to bind a port to. `call` gets the copies that this takes.
    fn place(
        &mut self,
        index: usize,
        inputs: &[Operand],
        allocate: Allocate,
        call: &mut Call,
    ) -> Result<(u64, usize)> {
        if let Some(binding) = self.state_binding(index) {
            return Ok(binding);
        }
        if self.context.is_data_dependent(index) {
            return Ok((0, 0));
        }
        let (port, size) =
            (&self.context.engine().ports()[index], self.context.bytes_needed(index)?);
        let given = match inputs.get(index) {
            Some(Operand::Device { address, .. }) => Some(*address),
            Some(Operand::Host(_)) => None,
            None => Some(self.allocate_output(index, allocate)?.0),
        };
        let mut copy = |from, to| call.transfers.push(Transfer { port: index, from, to, size });
        if port.on_host || given.is_none() {
            let pinned = self.pinned(index, size)?;
            if let Some(tensor) = inputs.get(index).and_then(Operand::on_host) {
                pinned[..size].copy_from_slice(tensor.bytes());
            }
            if port.on_host {
                given.into_iter().for_each(|output| copy(None, output));
                return Ok((pinned.as_mut_ptr() as u64, size));
            }
        }
        // The context's own graph needs the same addresses in each call, and an empty tensor may have none.
        let is_usable = |address: &u64| {
            size > 0 && address.is_multiple_of(ALIGNMENT) && !self.context.options.cuda_graph
        };
        if let Some(address) = given.filter(is_usable) {
            return Ok((address, size));
        }
        let staged = self.staged(index, size, call.is_capturing)?;
        match given.filter(|_| index >= inputs.len()) {
            Some(output) => copy(Some(staged), output),
            None => copy(given, staged),
        }
        Ok((staged, size))
    }

    /// Returns its address and its size.
    fn allocate_output(&self, index: usize, allocate: Allocate) -> Result<(u64, usize)> {
        let engine = self.context.engine();
        let port = &engine.ports()[index];
        let sized = self
            .context
            .shape(index)
            .and_then(|shape| Some((shape, Tensor::size_in_bytes(port.dtype, shape).ok()?)));
        let (shape, size) =
            sized.ok_or_else(|| Error::Run(format!("`{}` got no shape", port.name)))?;
        Ok((allocate(index - engine.inputs().len(), port.dtype, shape)?, size))
    }

    fn pinned(&mut self, index: usize, size: usize) -> Result<&mut PinnedBuffer> {
        self.wait_if_busy()?;
        let (buffer, gpu) = (&mut self.staging[index].host, &self.context.engine().gpu);
        Ok(match buffer.take().filter(|buffer| buffer.len() >= size) {
            Some(kept) => buffer.insert(kept),
            None => buffer.insert(PinnedBuffer::new(gpu, size)?),
        })
    }

    fn staged(&mut self, index: usize, size: usize, is_capturing: bool) -> Result<u64> {
        if let Some(buffer) =
            self.staging[index].device.as_ref().filter(|buffer| buffer.size() >= size)
        {
            return Ok(buffer.address());
        }
        let engine = self.context.engine();
        if is_capturing {
            let name = &engine.ports()[index].name;
            return Err(Error::Capture(format!(
                "`{name}` is not aligned to {ALIGNMENT} bytes, as it was before"
            )));
        }
        self.wait_if_busy()?;
        Ok(self.staging[index].device.insert(DeviceBuffer::new(&engine.gpu, size)?).address())
    }

    unsafe fn queue_call(
        &mut self,
        call: &Call,
        stream: ForeignStream,
        allocate: Allocate,
    ) -> Result<()> {
        let engine = self.context.engine();
        let first_output =
            call.transfers.partition_point(|transfer| transfer.port < engine.inputs().len());
        let (before, after) = call.transfers.split_at(first_output);
        // SAFETY: the bindings and the transfers are of the caller's tensors, and of buffers that are left
        // alone until the runner has waited.
        unsafe {
            before.iter().try_for_each(|transfer| self.queue_transfer(transfer))?;
            self.context.enqueue(&call.bindings)?;
            self.queue_state_copies()?;
            if after.iter().any(|transfer| transfer.from.is_none()) {
                self.context.stream().synchronize()?;
            }
            after.iter().try_for_each(|transfer| self.queue_transfer(transfer))?;
            for port in
                (0..engine.ports().len()).filter(|&port| self.context.is_data_dependent(port))
            {
                let (to, size) = self.allocate_output(port, allocate)?;
                // That memory is free only after the work that the caller's stream has by now.
                ForeignStream::of(self.context.stream()).wait_for(stream, &engine.gpu)?;
                self.queue_transfer(&Transfer {
                    port,
                    from: Some(self.context.output_address(port)),
                    to,
                    size,
                })?;
            }
        }
        Ok(())
    }

    unsafe fn queue_transfer(&self, &Transfer { port, from, to, size }: &Transfer) -> Result<()> {
        let own = self.context.stream().cu_stream();
        // SAFETY: both sides hold `size` bytes.
        unsafe {
            match (from, &self.staging[port].host) {
                _ if size == 0 => {}
                (Some(from), _) => memcpy_dtod_async(to, from, size, own)?,
                (None, pinned) => {
                    memcpy_htod_async(to, &pinned.as_ref().expect("`place` made it")[..size], own)?
                }
            }
        }
        Ok(())
    }
}
