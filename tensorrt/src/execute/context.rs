//! An execution context: shapes, optimization profiles, and the caller's buffers.

use std::ptr::NonNull;
use std::sync::Arc;

use trtforge_cuda::{CallerContext, CudaStream};
use trtforge_tensor::{ShapeText, Tensor};
use trtforge_trt_sys::{Product, TrtContext, TrtContextOptions};

use super::callbacks::Callbacks;
use super::graph::Graph;
use super::layer_times::{LayerTime, publish};
use super::{Engine, EnginePort};
use crate::callbacks::lock;
use crate::codes::{dims, lengths};
use crate::{Error, Result, call};

#[derive(Clone, Default)]
pub struct ContextOptions {
    /// The stream to run on. With `None`, the context makes its own.
    pub stream: Option<Arc<CudaStream>>,
    /// Replays repeated calls as one CUDA graph, where the engine allows it.
    pub cuda_graph: bool,
    /// Times each layer. That makes every call wait for the GPU, and rules out a graph.
    pub time_layers: bool,
    /// Compiles the kernels for a new shape in the first call that has it. By default TensorRT-RTX
    /// does so in the background, and runs slower kernels meanwhile.
    pub specialize_eagerly: bool,
    /// Keeps the details of a detailed engine in its NVTX markers, which makes each launch slower.
    pub detailed_markers: bool,
}

/// The elements of an input that decides shapes, where TensorRT can read them.
#[derive(Clone)]
struct ShapeValues {
    tensor: Tensor,
    copy: Vec<AlignedBytes>,
}

/// TensorRT wants this alignment of every address, on the host too.
#[derive(Clone, Copy)]
#[repr(C, align(256))]
struct AlignedBytes([u8; 256]);

/// One inference at a time on an engine, on buffers that the caller owns.
pub struct Context<'e> {
    raw: NonNull<TrtContext>,
    engine: &'e Engine,
    stream: Arc<CudaStream>,
    /// Boxed, since the shim holds its address.
    callbacks: Box<Callbacks>,
    graph: Graph,
    /// For each port. An output's is `None` while it depends on data that is not computed yet.
    shapes: Vec<Option<Vec<usize>>>,
    /// For each input that decides shapes, its elements.
    values: Vec<Option<ShapeValues>>,
    profile: usize,
    /// Empty until buffers are bound for the current shapes.
    bound: Vec<(u64, usize)>,
    /// For each port.
    is_data_dependent: Vec<bool>,
    layer_times: Vec<LayerTime>,
    pub(super) options: ContextOptions,
    /// Whether a call has had the current shapes. The first does work that cannot be captured.
    pub(super) is_warm: bool,
    /// Whether a CUDA graph of the caller's holds its memory and its shapes.
    pub(super) is_captured: bool,
    caller: CallerContext,
}

// SAFETY: TensorRT's contexts and CUDA's graphs may move between threads, and `&mut self` keeps
// two from using them at once.
unsafe impl Send for Context<'_> {}

impl Engine {
    pub fn context(&self, options: &ContextOptions) -> Result<Context<'_>> {
        let _span = tracing::debug_span!("create context").entered();
        let _caller = CallerContext::enter(&self.gpu)?;
        let stream = options.stream.clone().map_or_else(|| self.gpu.new_stream(), Ok)?;
        if *stream.context() != self.gpu {
            return Err(Error::Run("the stream is of another CUDA context than the engine".into()));
        }
        let (callbacks, wants_graph) =
            (Callbacks::new(self, stream.clone()), options.cuda_graph && !options.time_layers);
        let raw_options = TrtContextOptions {
            cuda_graph: wants_graph,
            specialize_eagerly: options.specialize_eagerly,
            detailed_markers: options.detailed_markers,
            ..callbacks.options(options.time_layers)
        };
        let _exclusive = lock(&self.exclusive);
        // SAFETY: the engine is live, and `callbacks` is dropped after the context.
        let raw =
            unsafe { call!(self.library.api, create_context(self.raw.as_ptr(), &raw_options)) };
        let raw = NonNull::new(raw).ok_or_else(|| {
            Error::Run(self.errors.take().unwrap_or("TensorRT made no context".into()))
        })?;
        Ok(Context {
            raw,
            engine: self,
            stream,
            callbacks,
            graph: Graph::new(wants_graph && self.library.version.product == Product::Enterprise),
            shapes: vec![None; self.ports().len()],
            values: vec![None; self.inputs().len()],
            profile: 0,
            bound: Vec::new(),
            is_data_dependent: vec![false; self.ports().len()],
            layer_times: Vec::new(),
            options: options.clone(),
            is_warm: false,
            is_captured: false,
            caller: CallerContext::default(),
        })
    }
}

impl<'e> Context<'e> {
    pub fn engine(&self) -> &'e Engine {
        self.engine
    }

    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }

    /// The layers of the last call, if they are timed.
    pub fn layer_times(&self) -> &[LayerTime] {
        &self.layer_times
    }

    fn check(&self, succeeded: bool, port: Option<&EnginePort>) -> Result<()> {
        match (self.callbacks.errors.take(), port) {
            (None, _) if succeeded => Ok(()),
            (reason, Some(port)) => {
                Err(Error::Port { name: port.name.clone(), reason: reason.unwrap_or_default() })
            }
            (reason, None) => Err(Error::Run(reason.unwrap_or("TensorRT gave no reason".into()))),
        }
    }

    /// Gives an input that decides shapes its elements, before [`Context::set_shapes`]. Its buffer
    /// must hold the same.
    pub fn set_values(&mut self, input: usize, values: &Tensor) {
        if self.values[input].as_ref().is_none_or(|known| known.tensor != *values) {
            let block = |bytes: &[u8]| {
                let mut block = AlignedBytes([0; _]);
                block.0[..bytes.len()].copy_from_slice(bytes);
                block
            };
            let copy = values.bytes().chunks(size_of::<AlignedBytes>()).map(block).collect();
            self.values[input] = Some(ShapeValues { tensor: values.clone(), copy });
            self.shapes.fill(None);
        }
    }

    /// Picks the first optimization profile that holds these inputs, unless the current one does.
    fn choose_profile(&mut self, shapes: &[&[usize]]) -> Result<()> {
        let inputs = self.engine.inputs();
        let values = |index: usize| {
            self.values[index].as_ref().map(|values| values.tensor.to_i64()).unwrap_or_default()
        };
        let misfit = |profile: usize| {
            (0..inputs.len()).find(|&index| {
                !inputs[index].ranges[profile].contains(shapes[index], &values(index))
            })
        };
        let Some(index) = misfit(self.profile) else { return Ok(()) };
        let Some(profile) = (0..inputs[0].ranges.len()).find(|&profile| misfit(profile).is_none())
        else {
            let ranges: Vec<_> = inputs[index].ranges.iter().map(ToString::to_string).collect();
            let reason = format!(
                "its shape is {}, and the engine takes {}",
                ShapeText(shapes[index]),
                ranges.join(" or ")
            );
            return Err(Error::Port { name: inputs[index].name.clone(), reason });
        };
        // SAFETY: the context is live, the engine has this profile, and the stream is of this GPU.
        let accepted = unsafe {
            call!(
                self.engine.library.api,
                use_profile(self.raw.as_ptr(), profile as i32, self.stream.cu_stream().cast())
            )
        };
        self.check(accepted, None).map(|()| self.profile = profile)
    }

    /// Gives each input its shape. If none has changed, this does nothing.
    pub fn set_shapes<'s>(
        &mut self,
        shapes: impl ExactSizeIterator<Item = &'s [usize]> + Clone,
    ) -> Result<()> {
        let inputs = self.engine.inputs();
        if shapes.len() != inputs.len() {
            return Err(Error::Run(format!(
                "it has {} inputs, not {}",
                inputs.len(),
                shapes.len()
            )));
        }
        if !inputs.is_empty()
            && shapes.clone().zip(&self.shapes).all(|(new, old)| Some(new) == old.as_deref())
        {
            return Ok(());
        }
        let _caller = CallerContext::enter(&self.engine.gpu)?;
        self.is_warm = false;
        self.graph.invalidate();
        // A failure half way must not leave the old shapes looking valid.
        self.shapes.fill(None);
        self.bound.clear();
        self.choose_profile(&shapes.clone().collect::<Vec<_>>())?;
        for ((port, shape), values) in inputs.iter().zip(shapes.clone()).zip(&self.values) {
            let (api, raw, name) =
                (self.engine.library.api, self.raw.as_ptr(), port.c_name.as_ptr());
            let values = values.as_ref().filter(|values| {
                values.tensor.dtype() == port.dtype && values.tensor.shape() == shape
            });
            // SAFETY: the context is live, and the name is a C string. The values have the port's
            // type and shape, and are bound again before they are read after a change.
            let accepted = unsafe {
                call!(api, set_input_shape(raw, name, &dims(shape)))
                    && values.is_none_or(|values| {
                        call!(api, bind(raw, name, values.copy.as_ptr() as u64))
                    })
            };
            self.check(accepted, Some(port))?;
        }
        self.read_output_shapes()?;
        for (index, port) in self.engine.ports().iter().enumerate().skip(inputs.len()) {
            if self.shapes[index].is_none() && !self.is_data_dependent[index] {
                // SAFETY: the context is live, and the name is a C string.
                let accepted = unsafe {
                    call!(
                        self.engine.library.api,
                        use_allocator(self.raw.as_ptr(), port.c_name.as_ptr())
                    )
                };
                self.check(accepted, Some(port))?;
                self.is_data_dependent[index] = true;
            }
        }
        self.shapes.iter_mut().zip(shapes).for_each(|(known, shape)| *known = Some(shape.to_vec()));
        Ok(())
    }

    fn read_output_shapes(&mut self) -> Result<()> {
        for (index, port) in self.engine.ports().iter().enumerate().skip(self.engine.inputs().len())
        {
            // SAFETY: the context is live, and the name is a C string.
            let shape = unsafe {
                call!(
                    self.engine.library.api,
                    output_shape(self.raw.as_ptr(), port.c_name.as_ptr())
                )
            };
            self.check(shape.rank >= 0, Some(port))?;
            self.shapes[index] = lengths(&shape)
                .and_then(|shape| shape.iter().map(|&length| length.try_into().ok()).collect());
        }
        Ok(())
    }

    /// The shape of one of [`Engine::ports`], once it is known.
    pub fn shape(&self, port: usize) -> Option<&[usize]> {
        self.shapes[port].as_deref()
    }

    /// Whether data decides the shape of this output, which is then known only after a call.
    pub fn is_data_dependent(&self, port: usize) -> bool {
        self.is_data_dependent[port]
    }

    /// Where the last call wrote a data-dependent output. Memory of the context's own is valid
    /// until the next call.
    pub fn output_address(&self, port: usize) -> u64 {
        lock(&self.callbacks.outputs)[port].address()
    }

    /// The size that a port's buffer needs for the current input shapes. For a data-dependent
    /// output, that is TensorRT's upper bound.
    pub fn bytes_needed(&self, index: usize) -> Result<usize> {
        let port = &self.engine.ports()[index];
        let size = match self.shape(index) {
            _ if self.is_data_dependent[index] => {
                // SAFETY: the context is live, and the name is a C string.
                usize::try_from(unsafe {
                    call!(
                        self.engine.library.api,
                        max_output_bytes(self.raw.as_ptr(), port.c_name.as_ptr())
                    )
                })
                .ok()
            }
            shape => shape.and_then(|shape| Tensor::size_in_bytes(port.dtype, shape).ok()),
        };
        size.ok_or_else(|| {
            Error::Run(format!(
                "the size of `{}` is unknown; set the inputs' shapes first",
                port.name
            ))
        })
    }

    /// Queues one inference on the stream. `buffers` has an address and a size for each of
    /// [`Engine::ports`]. A repeated call allocates nothing, except for a data-dependent output whose
    /// address is 0: the context grows memory of its own for that; see [`Context::output_address`].
    ///
    /// # Safety
    /// Each buffer is memory of that size, aligned to 256 bytes, on the engine's GPU or, for a
    /// port that is `on_host`, on the host. It stays valid, and nothing else writes to it or reads
    /// an output, until the stream has finished this work.
    pub unsafe fn enqueue(&mut self, buffers: &[(u64, usize)]) -> Result<()> {
        let _caller = CallerContext::enter(&self.engine.gpu)?;
        if buffers != self.bound {
            self.bind(buffers)?;
        }
        let start = trtforge_profiler::now();
        let is_data_dependent = self.is_data_dependent.contains(&true);
        let mut graph = std::mem::take(&mut self.graph);
        let launched = match is_data_dependent {
            true => self.launch(),
            false => graph.launch(&self.stream, || self.launch()),
        };
        self.graph = graph;
        launched?;
        self.is_warm = true;
        if is_data_dependent {
            self.read_output_shapes()?;
        }
        let times = std::mem::take(&mut *lock(&self.callbacks.layer_times));
        if !times.is_empty() {
            self.layer_times = publish(times, start, self.engine.node_names());
        }
        Ok(())
    }

    fn bind(&mut self, buffers: &[(u64, usize)]) -> Result<()> {
        if buffers.len() != self.shapes.len() {
            return Err(Error::Run(format!(
                "it needs {} buffers, not {}",
                self.shapes.len(),
                buffers.len()
            )));
        }
        self.graph.invalidate();
        self.bound.clear();
        for (index, (port, &(address, size))) in self.engine.ports().iter().zip(buffers).enumerate()
        {
            let is_allocated = self.is_data_dependent[index] && address == 0;
            let needed = if is_allocated { 0 } else { self.bytes_needed(index)? };
            if size < needed {
                return Err(Error::Port {
                    name: port.name.clone(),
                    reason: format!("its buffer has {size} bytes, and needs {needed}"),
                });
            }
            // SAFETY: the context is live, and the address is not used before `enqueue`.
            let accepted = unsafe {
                call!(
                    self.engine.library.api,
                    bind(self.raw.as_ptr(), port.c_name.as_ptr(), address)
                )
            };
            self.check(accepted, Some(port))?;
            lock(&self.callbacks.outputs)[index].given = (address, size);
        }
        self.bound.extend(buffers);
        Ok(())
    }

    fn launch(&self) -> Result<()> {
        let (api, stream) = (self.engine.library.api, self.stream.cu_stream());
        // SAFETY: `enqueue` has bound its caller's buffers, and the stream is of this GPU.
        let queued = unsafe { call!(api, enqueue(self.raw.as_ptr(), stream.cast())) };
        let checked = self.check(queued, None);
        lock(&self.callbacks.allocation_failure).take().map_or(checked, |error| Err(error.into()))
    }
}

impl Drop for Context<'_> {
    fn drop(&mut self) {
        let gpu = &self.engine.gpu;
        self.caller = CallerContext::enter_to_drop(gpu);
        // Queued work uses the context's memory, and a graph may be running on any stream.
        gpu.record_err(if self.is_captured {
            gpu.synchronize()
        } else {
            self.stream.synchronize()
        });
        self.graph = Graph::default();
        let _exclusive = lock(&self.engine.exclusive);
        // SAFETY: the context is live and idle, and nothing uses it after this.
        unsafe { call!(self.engine.library.api, destroy_context(self.raw.as_ptr())) }
    }
}
