//! An engine's state, in buffers that never reach the host and never move.

use trtforge_cuda::cudarc::driver::result::{memcpy_dtod_async, memset_d8_async};
use trtforge_cuda::{CallerContext, DeviceBuffer};
use trtforge_layers::Carried;
use trtforge_tensor::Tensor;

use super::{Context, Runner};
use crate::{Error, Result};

/// One tensor of state.
pub(super) struct Kept {
    /// Among the engine's ports.
    input: usize,
    output: usize,
    /// It has room for the input's largest shape.
    buffer: DeviceBuffer,
    /// `None` for a cache, whose output has the input's address.
    next: Option<DeviceBuffer>,
}

impl Kept {
    fn new(context: &Context, carried: &Carried) -> Result<Self> {
        let engine = context.engine();
        let position = |name: &String| engine.ports().iter().position(|port| port.name == *name);
        let (input, output) =
            position(&carried.input).zip(position(&carried.output)).expect("they are the engine's");
        let port = &engine.ports()[input];
        let sizes = port.ranges.iter().map(|range| Tensor::size_in_bytes(port.dtype, &range.max));
        let size = sizes.map(|size| size.unwrap_or(usize::MAX)).max().unwrap_or(0);
        let allocate = || DeviceBuffer::new(&engine.gpu, size);
        Ok(Self {
            input,
            output,
            buffer: allocate()?,
            next: (!carried.is_cache).then(allocate).transpose()?,
        })
    }
}

impl Runner<'_> {
    /// Allocates the state before its first use.
    pub(super) fn prepare_state(&mut self) -> Result<()> {
        let carried = &self.context.engine().state().carried;
        if self.state.len() == carried.len() {
            return Ok(());
        }
        self.state =
            carried.iter().map(|pair| Kept::new(&self.context, pair)).collect::<Result<_>>()?;
        self.reset_state()
    }

    /// The address and the size to bind a port to, if it holds state.
    pub(super) fn state_binding(&self, port: usize) -> Option<(u64, usize)> {
        let kept = self.state.iter().find(|kept| kept.input == port || kept.output == port)?;
        let buffer = kept.next.as_ref().filter(|_| port == kept.output).unwrap_or(&kept.buffer);
        Some((buffer.address(), buffer.size()))
    }

    /// Makes each output that is no cache the next input. A swap of addresses would end a CUDA graph's replay.
    pub(super) fn queue_state_copies(&self) -> Result<()> {
        for kept in &self.state {
            let Some(next) = &kept.next else { continue };
            let size = self.context.bytes_needed(kept.output)?;
            // SAFETY: binding the output has checked that these buffers, of one size, hold it.
            unsafe {
                memcpy_dtod_async(
                    kept.buffer.address(),
                    next.address(),
                    size,
                    self.context.stream().cu_stream(),
                )
            }?;
        }
        Ok(())
    }

    /// Sets the state to zeros.
    pub fn reset_state(&mut self) -> Result<()> {
        let (_caller, stream) =
            (CallerContext::enter(&self.context.engine().gpu)?, self.context.stream());
        for Kept { buffer, .. } in &self.state {
            // SAFETY: the buffer has this size, and all work on it is in this stream's order.
            unsafe { memset_d8_async(buffer.address(), 0, buffer.size(), stream.cu_stream()) }?;
        }
        Ok(stream.synchronize()?)
    }

    /// Gives sequence `i` of the last run's batch the caches of sequence `sources[i]`.
    pub fn reorder_caches(&mut self, sources: &[usize]) -> Result<()> {
        let (gpu, stream) = (&self.context.engine().gpu, self.context.stream());
        let _caller = CallerContext::enter(gpu)?;
        let caches = || self.state.iter().filter(|kept| kept.next.is_none());
        let largest = caches().map(|kept| kept.buffer.size()).max().unwrap_or(0);
        let spare = match &mut self.spare {
            Some(spare) => spare,
            none => none.insert(DeviceBuffer::new(gpu, largest)?),
        };
        for kept in caches() {
            let batch = self.context.shape(kept.input).map(|shape| shape[0]);
            if batch != Some(sources.len()) || sources.iter().any(|&from| from >= sources.len()) {
                return Err(Error::Run("the new order is not one of the last run's batch".into()));
            }
            let row = self.context.bytes_needed(kept.input)? / sources.len();
            let moves = || sources.iter().copied().enumerate().filter(|(to, from)| to != from);
            let at = |buffer: &DeviceBuffer, index: usize| buffer.address() + (index * row) as u64;
            let out = moves().map(|(to, from)| (at(spare, to), at(&kept.buffer, from)));
            for (to, from) in
                out.chain(moves().map(|(to, _)| (at(&kept.buffer, to), at(spare, to))))
            {
                // SAFETY: both rows lie within their buffers, and all work on them is in this stream's order.
                unsafe { memcpy_dtod_async(to, from, row, stream.cu_stream()) }?;
            }
        }
        Ok(stream.synchronize()?)
    }
}
