//! A context with buffers, and the copies to and from them.

use std::time::{Duration, Instant};

use trtforge_cuda::cudarc::driver::result::{memcpy_dtoh_async, memcpy_htod_async};
use trtforge_cuda::{CallerContext, DeviceBuffer, PinnedBuffer, TimingEvent};
use trtforge_tensor::{DType, Tensor};

use super::on_device::Staging;
use super::state::Kept;
use super::{Context, EnginePort};
use crate::{Error, Result};

struct Slot {
    host: PinnedBuffer,
    /// `None` for a port that TensorRT keeps on the host, for a data-dependent output, and for state.
    device: Option<DeviceBuffer>,
    /// How many bytes the current shape uses.
    used: usize,
    /// The input that the device's buffer holds, in an engine with state.
    uploaded: Option<Tensor>,
    /// Whether the next inference copies nothing for this port.
    is_skipped: bool,
}

/// How much of an inference has been queued on the stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Nothing,
    Upload,
    Compute,
    /// All of it. The host waits next.
    Download,
}

/// The time of each step of one inference on the GPU, between CUDA events.
#[derive(Clone, Copy, Debug, Default)]
pub struct StepTimes {
    pub upload: Duration,
    pub compute: Duration,
    pub download: Duration,
    /// What the host took to queue the computation.
    pub enqueue: Duration,
}

/// A context with pinned and device buffers of its own, which grow only when a shape needs it.
///
/// Every method but [`Runner::run_into`] waits for the GPU before it returns, which is what makes
/// the buffers safe to use. After that one, the next to touch them waits.
///
/// It keeps the engine's [state](super::Engine::state) on the GPU. Of the tensors that it takes and gives
/// for that, only the shapes count.
pub struct Runner<'e> {
    /// First, so that it is dropped, and waits for its stream, before the buffers are freed.
    pub(super) context: Context<'e>,
    slots: Vec<Slot>,
    pub(super) bindings: Vec<(u64, usize)>,
    /// Whether queued work may still use the buffers.
    pub(super) is_busy: bool,
    /// For each port.
    pub(super) staging: Vec<Staging>,
    /// What the caller's CUDA graphs still use.
    captured: Vec<(Context<'e>, Vec<Staging>)>,
    pub(super) state: Vec<Kept>,
    /// Holds a cache while its sequences change places.
    pub(super) spare: Option<DeviceBuffer>,
}

pub(super) fn check_type(port: &EnginePort, dtype: DType) -> Result<()> {
    if dtype == port.dtype {
        return Ok(());
    }
    let reason = format!("it is {dtype}, and the engine takes {}", port.dtype);
    Err(Error::Port { name: port.name.clone(), reason })
}

impl<'e> Runner<'e> {
    pub fn new(context: Context<'e>) -> Self {
        let (slots, bindings, staging, captured, state) = Default::default();
        Self { context, slots, bindings, is_busy: false, staging, captured, state, spare: None }
    }

    pub fn context(&self) -> &Context<'e> {
        &self.context
    }

    /// TensorRT does not define what a graph does once its context has changed, so the graph keeps it.
    pub(super) fn leave_captured_context(&mut self) -> Result<()> {
        if self.context.is_captured {
            let new = self.context.engine().context(&self.context.options)?;
            let old = std::mem::replace(&mut self.context, new);
            self.captured.push((old, std::mem::take(&mut self.staging)));
        }
        Ok(())
    }

    pub(super) fn wait_if_busy(&mut self) -> Result<()> {
        self.leave_captured_context()?;
        if std::mem::take(&mut self.is_busy) {
            let _caller = CallerContext::enter(&self.context.engine().gpu)?;
            self.context.stream().synchronize()?;
        }
        Ok(())
    }

    /// Gives the context the elements of those of these inputs that decide shapes.
    pub(super) fn set_values<'t>(&mut self, inputs: impl Iterator<Item = (usize, &'t Tensor)>) {
        let ports = self.context.engine().inputs();
        for (index, tensor) in inputs {
            if ports.get(index).is_some_and(|port| port.ranges[0].values.is_some()) {
                self.context.set_values(index, tensor);
            }
        }
    }

    /// Gives each input its shape, and makes room for it and for the outputs.
    pub fn set_shapes<'s>(
        &mut self,
        shapes: impl ExactSizeIterator<Item = &'s [usize]> + Clone,
    ) -> Result<()> {
        self.wait_if_busy()?;
        self.bindings.clear();
        self.context.set_shapes(shapes)?;
        self.prepare_state()?;
        let engine = self.context.engine();
        for (index, port) in engine.ports().iter().enumerate() {
            let is_late = self.context.is_data_dependent(index);
            let kept = self.state_binding(index);
            let used =
                if is_late || kept.is_some() { 0 } else { self.context.bytes_needed(index)? };
            if self.slots.get(index).is_none_or(|slot| slot.host.len() < used) {
                let is_own = !port.on_host && !is_late && kept.is_none();
                let device = is_own.then(|| DeviceBuffer::new(&engine.gpu, used));
                let (device, host) = (device.transpose()?, PinnedBuffer::new(&engine.gpu, used)?);
                let slot = Slot { host, device, used, uploaded: None, is_skipped: false };
                self.slots.splice(index..self.slots.len().min(index + 1), [slot]);
            }
            let slot = &mut self.slots[index];
            (slot.used, slot.is_skipped) = (used, kept.is_some());
            let address =
                slot.device.as_ref().map_or(slot.host.as_mut_ptr() as u64, DeviceBuffer::address);
            let own = if is_late { (0, 0) } else { (address, slot.host.len()) };
            self.bindings.push(kept.unwrap_or(own));
        }
        Ok(())
    }

    /// The pinned memory of an input, to fill in place.
    ///
    /// # Panics
    /// Before [`Runner::set_shapes`].
    pub fn input_mut(&mut self, index: usize) -> &mut [u8] {
        let slot = &mut self.slots[..self.context.engine().inputs().len()][index];
        slot.uploaded = None;
        &mut slot.host[..slot.used]
    }

    /// The shape and the pinned memory of an output, after [`Runner::infer`].
    pub fn output(&self, index: usize) -> Option<(&[usize], &[u8])> {
        let engine = self.context.engine();
        let (port, position) = (engine.outputs().get(index)?, engine.inputs().len() + index);
        let shape = self.context.shape(position)?;
        Some((
            shape,
            self.slots.get(position)?.host.get(..Tensor::size_in_bytes(port.dtype, shape).ok()?)?,
        ))
    }

    /// Sets the shapes, and copies the tensors to pinned memory.
    pub fn load(&mut self, inputs: &[Tensor]) -> Result<()> {
        let mut pairs = self.context.engine().inputs().iter().zip(inputs);
        pairs.try_for_each(|(port, tensor)| check_type(port, tensor.dtype()))?;
        self.wait_if_busy()?;
        self.set_values(inputs.iter().enumerate());
        self.set_shapes(inputs.iter().map(Tensor::shape))?;
        for (index, tensor) in inputs.iter().enumerate() {
            let slot = &mut self.slots[index];
            // An encoder's results are the same tensors in every step of a decoder.
            let is_there =
                |known: &Tensor| std::ptr::eq::<[u8]>(&known.bytes()[..], &tensor.bytes()[..]);
            slot.is_skipped = slot.is_skipped || slot.uploaded.as_ref().is_some_and(is_there);
            if !slot.is_skipped {
                self.input_mut(index).copy_from_slice(tensor.bytes());
                self.slots[index].uploaded = (!self.state.is_empty()).then(|| tensor.clone());
            }
        }
        Ok(())
    }

    /// Leaves an output on the GPU, until the next [`Runner::load`].
    pub fn skip_download(&mut self, index: usize) {
        self.slots[self.context.engine().inputs().len() + index].is_skipped = true;
    }

    /// Copies the inputs to the GPU, runs the engine, and copies the outputs back.
    pub fn infer(&mut self) -> Result<()> {
        self.run_steps(true, |_| {})
    }

    /// Runs the engine on the inputs that the last [`Runner::infer`] left on the GPU.
    pub fn compute(&mut self) -> Result<()> {
        self.run_steps(false, |_| {})
    }

    /// [`Runner::infer`] or, without transfers, [`Runner::compute`]. `on_queued` is called as each
    /// step has been queued, so that it can record events before the host waits.
    pub fn run_steps(&mut self, with_transfers: bool, on_queued: impl FnMut(Step)) -> Result<()> {
        let _caller = CallerContext::enter(&self.context.engine().gpu)?;
        let queued = self.queue(with_transfers, on_queued);
        let done = self.context.stream().synchronize().map_err(Error::from).and(queued);
        self.slots.iter_mut().filter(|_| done.is_err()).for_each(|slot| slot.uploaded = None);
        done
    }

    /// Times one inference. If `sleeps`, the thread does so while it waits, where CUDA would spin.
    pub fn time_steps(&mut self, with_transfers: bool, sleeps: bool) -> Result<StepTimes> {
        let _caller = CallerContext::enter(&self.context.engine().gpu)?;
        let stream = self.context.stream().clone();
        let event = || TimingEvent::new(&stream, sleeps);
        let (events, mut queued_at) =
            ([event()?, event()?, event()?, event()?], [Instant::now(); 4]);
        let mut recorded = Ok(());
        self.run_steps(with_transfers, |step| {
            queued_at[step as usize] = Instant::now();
            recorded = recorded.clone().and_then(|()| events[step as usize].record());
            if step == Step::Download {
                recorded = recorded.clone().and_then(|()| events[step as usize].wait());
            }
        })?;
        recorded?;
        let time_of = |step: Step| events[step as usize].since(&events[step as usize - 1]);
        let transfer = |step| if with_transfers { time_of(step) } else { Ok(Duration::ZERO) };
        Ok(StepTimes {
            upload: transfer(Step::Upload)?,
            compute: time_of(Step::Compute)?,
            download: transfer(Step::Download)?,
            enqueue: queued_at[Step::Compute as usize] - queued_at[Step::Upload as usize],
        })
    }

    /// One inference from tensors to tensors. Only the results are allocated.
    pub fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let _span = tracing::debug_span!("run engine").entered();
        self.load(inputs)?;
        self.infer()?;
        self.outputs()
    }

    /// A copy of each output, after [`Runner::infer`].
    pub fn outputs(&self) -> Result<Vec<Tensor>> {
        let output = |(index, port): (usize, &super::EnginePort)| {
            let position = self.context.engine().inputs().len() + index;
            if let (Some(true), Some(shape)) =
                (self.slots.get(position).map(|slot| slot.is_skipped), self.context.shape(position))
            {
                return Ok(Tensor::deferred_zeros(port.dtype, shape));
            }
            let (shape, bytes) = self
                .output(index)
                .ok_or_else(|| Error::Run(format!("`{}` got no shape", port.name)))?;
            Ok(Tensor::from_storage(port.dtype, shape, bytes.to_vec()))
        };
        self.context.engine().outputs().iter().enumerate().map(output).collect()
    }

    /// The caller waits for the stream, even after an error.
    fn queue(&mut self, with_transfers: bool, mut on_queued: impl FnMut(Step)) -> Result<()> {
        let (engine, stream) = (self.context.engine(), self.context.stream().cu_stream());
        if self.bindings.len() != engine.ports().len() {
            return Err(Error::Run("its inputs have no shapes yet".into()));
        }
        on_queued(Step::Nothing);
        for Slot { host, device, used, is_skipped, .. } in &self.slots[..engine.inputs().len()] {
            if let Some(device) =
                device.as_ref().filter(|_| with_transfers && *used > 0 && !is_skipped)
            {
                // SAFETY: both buffers hold `used` bytes, and are left alone until the wait.
                unsafe { memcpy_htod_async(device.address(), &host[..*used], stream) }?;
            }
        }
        on_queued(Step::Upload);
        // SAFETY: the bindings are the slots' buffers, which are left alone until the wait.
        unsafe { self.context.enqueue(&self.bindings) }?;
        self.queue_state_copies()?;
        on_queued(Step::Compute);
        if with_transfers {
            (engine.inputs().len()..self.slots.len())
                .try_for_each(|index| self.queue_download(index))?;
        }
        on_queued(Step::Download);
        Ok(())
    }

    fn queue_download(&mut self, index: usize) -> Result<()> {
        let (context, slot) = (&self.context, &mut self.slots[index]);
        let mut address = slot.device.as_ref().map(DeviceBuffer::address);
        if context.is_data_dependent(index) {
            let dtype = context.engine().ports()[index].dtype;
            let size =
                context.shape(index).and_then(|shape| Tensor::size_in_bytes(dtype, shape).ok());
            slot.used = size.unwrap_or(0);
            if slot.host.len() < slot.used {
                slot.host =
                    PinnedBuffer::new(&context.engine().gpu, slot.used.next_power_of_two())?;
            }
            address = Some(context.output_address(index));
        }
        if let Some(address) = address.filter(|_| slot.used > 0 && !slot.is_skipped) {
            // SAFETY: both buffers hold `used` bytes, and are left alone until the wait.
            unsafe {
                memcpy_dtoh_async(
                    &mut slot.host[..slot.used],
                    address,
                    context.stream().cu_stream(),
                )
            }?;
        }
        Ok(())
    }
}
