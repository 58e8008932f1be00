use std::ffi::{CString, c_void};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, OnceLock};

use trtforge_cuda::{CallerContext, CudaContext};
use trtforge_layers::{Assumptions, State};
use trtforge_logger::Logger;
use trtforge_tensor::{DType, Tensor};
use trtforge_trt_sys::{Library, TrtDims, TrtEngine, TrtLogger, TrtWriteCallback};

use super::layer_times::{NodeNames, node_names};
use crate::callbacks::{Errors, lock, record, shim_logger};
use crate::codes::{dtype_of, lengths, text};
use crate::definition::c_name;
use crate::{Error, Result, ShapeRange, call};

/// The bits of `nvinfer1::EngineInvalidityDiagnostics`, from the lowest.
const INVALIDITIES: [&str; 7] = [
    "it was built by another version of TensorRT; build it again with this one",
    "it was not built for this GPU; build it for the target `current`",
    "the driver is older than the engine needs; update the driver",
    "this TensorRT is for an older CUDA than the one that built the engine",
    "the GPU has too little memory for it",
    "the file is damaged, or is no engine of this TensorRT",
    "CUDA reported an error",
];

fn explain(invalidity: u64, reported: Option<String>) -> String {
    let known = INVALIDITIES.iter().enumerate().filter(|(bit, _)| invalidity >> bit & 1 == 1);
    let mut reasons: Vec<&str> = known.map(|(_, reason)| *reason).collect();
    if reasons.is_empty() {
        reasons.push(
            "an engine needs the TensorRT version that built it, and a GPU that it was built for",
        );
    }
    reasons.join("; ") + &reported.map_or(String::new(), |reported| format!(" ({reported})"))
}

/// An input or output of an engine.
#[derive(Clone, Debug)]
pub struct EnginePort {
    pub name: String,
    pub dtype: DType,
    /// A dynamic dimension is -1.
    pub shape: Vec<i64>,
    /// What an input may be, in each optimization profile. Empty for an output.
    pub ranges: Vec<ShapeRange>,
    /// For each of an input's axes, the model's name for it if it is dynamic. Empty unless trtforge
    /// built the engine.
    pub dimension_names: Vec<Option<String>>,
    /// TensorRT keeps some small integer tensors in host memory.
    pub on_host: bool,
    pub(super) c_name: CString,
}

/// What an engine takes of the GPU's memory, as far as TensorRT says.
#[derive(Clone, Copy, Debug)]
pub struct EngineMemory {
    pub weight_bytes: Option<u64>,
    /// Of each context.
    pub activation_bytes: Option<u64>,
}

/// A plan, loaded onto a GPU.
pub struct Engine {
    pub(super) raw: NonNull<TrtEngine>,
    pub(super) library: &'static Library,
    pub(super) gpu: Arc<CudaContext>,
    pub(super) errors: Box<Errors>,
    /// Held while the engine itself or its runtime cache is used.
    pub(super) exclusive: Mutex<()>,
    ports: Vec<EnginePort>,
    input_count: usize,
    assumptions: Assumptions,
    state: State,
    nodes: OnceLock<NodeNames>,
    logger: *mut TrtLogger,
    caller: CallerContext,
}

// SAFETY: TensorRT ties no object to a thread, and every call on the engine holds `exclusive`.
unsafe impl Send for Engine {}
// SAFETY: as above.
unsafe impl Sync for Engine {}

unsafe extern "C" fn append(context: *mut c_void, bytes: *const c_void, count: usize) -> bool {
    // SAFETY: the context is the vector in `Engine::collect`, and the shim passes `count` bytes.
    unsafe {
        (*context.cast::<Vec<u8>>())
            .extend_from_slice(std::slice::from_raw_parts(bytes.cast(), count))
    };
    true
}

impl Engine {
    /// A plan can hold code for the GPU, so load only those that you trust.
    pub fn load(plan: &[u8], gpu: Arc<CudaContext>, logger: Arc<dyn Logger>) -> Result<Self> {
        let _span = tracing::debug_span!("load engine").entered();
        let library = Library::load()?;
        let failed = |reason: String| Error::Load { version: library.version, reason };
        let factory = library
            .function("createInferRuntime_INTERNAL")
            .ok_or_else(|| failed("it has no runtime".into()))?;
        let _caller = CallerContext::enter(&gpu)?;
        let (api, raw_logger, errors, mut invalidity) =
            (library.api, shim_logger(library.api, &logger), Errors::new(logger), 0);
        // SAFETY: the shim matches the library, a context is current, and `errors` is dropped last.
        let raw = unsafe {
            call!(
                api,
                load_engine(
                    factory,
                    raw_logger,
                    Some(record),
                    errors.context(),
                    plan.as_ptr().cast(),
                    plan.len(),
                    &mut invalidity
                )
            )
        };
        let raw = NonNull::new(raw).ok_or_else(|| failed(explain(invalidity, errors.take())))?;
        let mut engine = Self {
            raw,
            library,
            gpu,
            errors,
            exclusive: Mutex::new(()),
            ports: Vec::new(),
            input_count: 0,
            assumptions: Assumptions::default(),
            state: State::default(),
            nodes: OnceLock::new(),
            logger: raw_logger,
            caller: CallerContext::default(),
        };
        // SAFETY: the engine is live.
        for index in 0..unsafe { call!(api, port_count(raw.as_ptr())) } {
            engine.ports.push(engine.port(index)?);
        }
        engine.ports.sort_by_key(|port| port.ranges.is_empty());
        engine.input_count = engine.ports.partition_point(|port| !port.ranges.is_empty());
        // SAFETY: the engine is live, and its name is a C string.
        let name = unsafe { text(call!(api, engine_name(raw.as_ptr()))) };
        (engine.assumptions, engine.state) =
            crate::engine_name::decode(&name, engine.ports.split_at_mut(engine.input_count));
        Ok(engine)
    }

    /// Gives a stripped engine all its weights, by the names of [`Network::stripped`](trtforge_layers::Network::stripped).
    /// It first waits for the GPU, and no context may run meanwhile. After an error, some may have changed.
    pub fn refit(&self, weights: &[(String, Tensor)]) -> Result<()> {
        let _span = tracing::debug_span!("refit engine").entered();
        let failed = |reason: String| Error::Load { version: self.library.version, reason };
        if weights.is_empty() {
            return Ok(());
        }
        let factory = self
            .library
            .function("createInferRefitter_INTERNAL")
            .ok_or_else(|| failed("it has no refitter".into()))?;
        let names = weights.iter().map(|(name, _)| c_name(name)).collect::<Result<Vec<_>>>()?;
        let names = Vec::from_iter(names.iter().map(|name| name.as_ptr()));
        let values =
            Vec::from_iter(weights.iter().map(|(_, tensor)| crate::encode::weights(Some(tensor))));
        let (_exclusive, _caller) = (lock(&self.exclusive), CallerContext::enter(&self.gpu)?);
        self.gpu.synchronize()?;
        // SAFETY: the engine is live and idle, and the names and the weights outlive the call, which copies them.
        let is_done = unsafe {
            call!(
                self.library.api,
                refit(
                    self.raw.as_ptr(),
                    factory,
                    self.logger,
                    names.as_ptr(),
                    values.as_ptr(),
                    values.len()
                )
            )
        };
        match self.errors.take() {
            None if is_done => Ok(()),
            reason => Err(failed(format!(
                "it does not take its weights: {}",
                reason.unwrap_or("it gave no reason".into())
            ))),
        }
    }

    /// What its 16-bit layers assume of the inputs, if trtforge built it. Nothing here checks that.
    pub fn assumptions(&self) -> &Assumptions {
        &self.assumptions
    }

    /// The inputs and outputs that a [`Runner`](super::Runner) keeps on the GPU, if trtforge built it.
    pub fn state(&self) -> &State {
        &self.state
    }

    fn port(&self, index: i32) -> Result<EnginePort> {
        // SAFETY: the engine is live, the index is in range, and the name is a C string.
        let (port, name) = unsafe {
            let port = call!(self.library.api, port(self.raw.as_ptr(), index));
            (port, text(port.info.name))
        };
        let dtype = dtype_of(port.info.data_type)
            .ok_or_else(|| Error::Run(format!("`{name}` has an unknown type")))?;
        let sizes = |dims: &TrtDims| {
            lengths(dims)?
                .iter()
                .map(|&length| usize::try_from(length).ok())
                .collect::<Option<Vec<_>>>()
        };
        let shape =
            |dims: &TrtDims| sizes(&port.info.dims).or_else(|| sizes(dims)).unwrap_or_default();
        let (api, c_name) = (self.library.api, c_name(&name)?);
        // SAFETY: the engine is live and has this input and profile. It owns `value_count` values
        // at each pointer that is not null.
        let range = |profile: i32| unsafe {
            let range = call!(api, input_range(self.raw.as_ptr(), c_name.as_ptr(), profile));
            let has_values = range.value_count > 0 && !range.values.contains(&std::ptr::null());
            let values = has_values.then(|| {
                range
                    .values
                    .map(|end| std::slice::from_raw_parts(end, range.value_count as usize).to_vec())
            });
            ShapeRange {
                input: name.clone(),
                min: shape(&range.min),
                opt: shape(&range.opt),
                max: shape(&range.max),
                values,
            }
        };
        // SAFETY: the engine is live.
        let count = unsafe { call!(api, profile_count(self.raw.as_ptr())) };
        let profiles = if port.is_input { count.max(1) } else { 0 };
        Ok(EnginePort {
            ranges: (0..profiles).map(range).collect(),
            shape: lengths(&port.info.dims).unwrap_or_default().to_vec(),
            c_name,
            name,
            dtype,
            dimension_names: Vec::new(),
            on_host: port.on_host,
        })
    }

    /// The GPU that it is loaded onto.
    pub fn gpu(&self) -> &Arc<CudaContext> {
        &self.gpu
    }

    /// The inputs, then the outputs.
    pub fn ports(&self) -> &[EnginePort] {
        &self.ports
    }

    pub fn inputs(&self) -> &[EnginePort] {
        &self.ports[..self.input_count]
    }

    pub fn outputs(&self) -> &[EnginePort] {
        &self.ports[self.input_count..]
    }

    fn collect(
        &self,
        produce: impl FnOnce(TrtWriteCallback, *mut c_void) -> bool,
    ) -> Option<Vec<u8>> {
        let (_exclusive, mut bytes) = (lock(&self.exclusive), Vec::new());
        let _caller = CallerContext::enter(&self.gpu).ok()?;
        produce(Some(append), (&raw mut bytes).cast()).then_some(bytes)
    }

    /// Reuses kernels that TensorRT-RTX compiled in an earlier run. Call it before making a
    /// context. False if they are for another GPU, driver or version, which does no harm.
    pub fn load_runtime_cache(&mut self, cache: &[u8]) -> bool {
        let Ok(_caller) = CallerContext::enter(&self.gpu) else { return false };
        // SAFETY: the engine is live and not shared, and TensorRT copies the bytes.
        let loaded = unsafe {
            call!(
                self.library.api,
                load_runtime_cache(self.raw.as_ptr(), cache.as_ptr().cast(), cache.len())
            )
        };
        self.errors.take();
        loaded
    }

    /// The kernels compiled so far. `None` on TensorRT 11, whose plans hold their kernels.
    pub fn runtime_cache(&self) -> Option<Vec<u8>> {
        // SAFETY: the engine is live, and `collect` passes a matching callback and context.
        self.collect(|write, context| unsafe {
            call!(self.library.api, save_runtime_cache(self.raw.as_ptr(), write, context))
        })
    }

    /// What TensorRT's inspector says of the layers: its JSON, or a line for each.
    pub fn describe(&self, as_json: bool) -> Result<String> {
        // SAFETY: as in `runtime_cache`.
        let text = self.collect(|write, context| unsafe {
            call!(self.library.api, describe_engine(self.raw.as_ptr(), as_json, write, context))
        });
        let failed =
            || Error::Run(self.errors.take().unwrap_or("TensorRT does not describe it".into()));
        Ok(String::from_utf8_lossy(&text.ok_or_else(failed)?).into_owned())
    }

    pub fn memory(&self) -> EngineMemory {
        let (_exclusive, api, raw) = (lock(&self.exclusive), self.library.api, self.raw.as_ptr());
        // SAFETY: the engine is live.
        let sizes = unsafe { [call!(api, weight_bytes(raw)), call!(api, activation_bytes(raw))] };
        let [weight_bytes, activation_bytes] = sizes.map(|size| size.try_into().ok());
        EngineMemory { weight_bytes, activation_bytes }
    }

    pub(super) fn node_names(&self) -> &NodeNames {
        self.nodes.get_or_init(|| node_names(self.describe(true).unwrap_or_default().as_bytes()))
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.caller = CallerContext::enter_to_drop(&self.gpu);
        // SAFETY: contexts borrow the engine, so none is left.
        unsafe { call!(self.library.api, destroy_engine(self.raw.as_ptr())) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_reason_is_at_the_bit_that_the_header_gives_it() {
        let header = std::fs::read_to_string(
            trtforge_trt_headers::SUPPORTED[0].find().unwrap().join("NvInferRuntime.h"),
        )
        .unwrap();
        for (name, words) in [
            ("kVERSION_MISMATCH", "another version"),
            ("kUNSUPPORTED_CC", "not built for this GPU"),
            ("kOLD_CUDA_DRIVER", "update the driver"),
            ("kOLD_CUDA_RUNTIME", "older CUDA"),
            ("kINSUFFICIENT_GPU_MEMORY", "too little memory"),
            ("kMALFORMED_ENGINE", "damaged"),
            ("kCUDA_ERROR", "CUDA reported"),
        ] {
            let bit: u32 =
                header.split_once(&format!("{name} = 1ULL << ")).unwrap().1[..1].parse().unwrap();
            assert!(explain(1 << bit, None).contains(words), "{name}");
        }
        assert!(
            explain(0, Some("bad tag".into())).ends_with("a GPU that it was built for (bad tag)")
        );
    }
}
