//! ONNX Runtime on the CPU, loaded from its wheel.

use std::cell::Cell;
use std::ffi::CString;
use std::mem::ManuallyDrop;
use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Once};

use bytes::Bytes;
use ort::AsPointer;
use ort::environment::Environment;
use ort::memory::Allocator;
use ort::session::builder::{GraphOptimizationLevel, SessionBuilder};
use ort::value::{DynTensor, DynTensorValueType, DynValue, TensorElementType, ValueType};
use trtforge_formats::onnx::export;
use trtforge_graph::{DeclaredDim, DeclaredType, Model};
use trtforge_locate::{LibraryFile, Wanted};
use trtforge_tensor::{DType, Tensor};

use crate::{Error, Result};

const WANTED: Wanted = Wanted {
    name: "ONNX Runtime",
    files: &[LibraryFile { name: "libonnxruntime.so", wheel_folder: "onnxruntime/capi" }],
    install: "pip install 'onnxruntime>=1.24'",
};

pub struct OnnxRuntime {
    pub path: PathBuf,
    environment: Environment,
}

impl OnnxRuntime {
    pub fn load() -> Result<&'static Self> {
        static LIBRARY: LazyLock<std::result::Result<OnnxRuntime, String>> = LazyLock::new(|| {
            disable_telemetry();
            let path = WANTED.load().map_err(|error| error.to_string())?.path;
            let unusable = |error: &dyn std::error::Error| {
                format!("{} cannot be used ({error}); {}", path.display(), WANTED.install)
            };
            // Its errors also come back as results, so its log is only for debugging.
            let log = Arc::new(
                |_, _: &str, _: &str, _: &str, message: &str| tracing::debug!(target: "onnxruntime", "{message}"),
            );
            let builder = ort::init_from(&path).map_err(|error| unusable(&error))?;
            let environment = builder
                .with_telemetry(false)
                .with_logger(log)
                .build()
                .map_err(|error| unusable(&error))?;
            Ok(OnnxRuntime { path, environment })
        });
        LIBRARY.as_ref().map_err(|problem| Error::Unavailable(problem.clone()))
    }
}

/// Otherwise loading the library stores a device id and queues events for its maker. Its API's own
/// switch comes too late for that.
#[expect(unsafe_code)]
fn disable_telemetry() {
    const VARIABLE: &str = "ORT_DISABLE_TELEMETRY";
    if std::env::var_os(VARIABLE).is_none_or(|value| value != "1") {
        // SAFETY: Rust's own readers take a lock. This happens once, and can race only with a C
        // library that reads the environment on another thread; a program with such threads sets
        // the variable before it starts them.
        unsafe { std::env::set_var(VARIABLE, "1") };
    }
}

fn failed(error: impl ToString) -> Error {
    Error::OnnxRuntime(error.to_string().trim().replace('\n', " "))
}

/// `ort` panics if ONNX Runtime infers a negative dimension, which an invalid model can make it do.
fn without_panic<T>(work: impl FnOnce() -> T) -> Result<T> {
    thread_local!(static IS_EXPECTED: Cell<bool> = const { Cell::new(false) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !IS_EXPECTED.get() {
                report(info)
            }
        }));
    });
    IS_EXPECTED.set(true);
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    IS_EXPECTED.set(false);
    result.map_err(|panic| {
        failed(panic.downcast_ref::<String>().map_or("it cannot load the model", String::as_str))
    })
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Speed,
    /// Each node is computed as the model has it, with no fusion.
    Reference,
}

/// A model that ONNX Runtime has loaded.
pub struct OrtModel {
    session: ManuallyDrop<ort::session::Session>,
    /// The session may read these in place, so they are dropped after it.
    _weights: Vec<Bytes>,
    process: u32,
}

/// A forked child lacks the session's threads. It can run it, and would wait for ever to end them.
impl Drop for OrtModel {
    #[expect(unsafe_code)]
    fn drop(&mut self) {
        if self.process == std::process::id() {
            // SAFETY: nothing uses it after this.
            unsafe { ManuallyDrop::drop(&mut self.session) }
        }
    }
}

fn session_builder(purpose: Purpose) -> Result<SessionBuilder> {
    let is_fast = purpose == Purpose::Speed;
    // The higher levels fuse into kernels that approximate.
    let level =
        if is_fast { GraphOptimizationLevel::Level1 } else { GraphOptimizationLevel::Disable };
    let builder =
        ort::session::Session::builder(&OnnxRuntime::load()?.environment).map_err(failed)?;
    let builder = builder.with_optimization_level(level).map_err(failed)?;
    // By default the file's name would decide its format.
    let builder = builder.with_config_entry("session.load_model_format", "ONNX").map_err(failed)?;
    // An arena keeps up to twice what a run needs, for as long as the session lives.
    let cpu = ort::ep::CPU::default().with_arena_allocator(is_fast).build();
    builder
        .with_execution_providers([cpu])
        .map_err(failed)?
        .with_prepacking(is_fast)
        .map_err(failed)
}

/// `ort`'s own method would copy each buffer.
#[expect(unsafe_code)]
fn add_external_files(builder: &mut SessionBuilder, files: &[(String, Bytes)]) -> Result<()> {
    if files.is_empty() {
        return Ok(());
    }
    let names = files
        .iter()
        .map(|(name, _)| CString::new(&**name))
        .collect::<std::result::Result<Vec<_>, _>>();
    let names = names.map_err(failed)?;
    let name_pointers: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
    let (buffers, sizes): (Vec<_>, Vec<_>) =
        files.iter().map(|(_, data)| (data.as_ptr().cast_mut().cast(), data.len())).unzip();
    // SAFETY: the three lists have this length. ONNX Runtime copies the names, and only reads the
    // buffers, which the caller keeps alive.
    unsafe {
        let add = ort::api().AddExternalInitializersFromMemory;
        let status = add(
            builder.ptr_mut(),
            name_pointers.as_ptr(),
            buffers.as_ptr(),
            sizes.as_ptr(),
            files.len(),
        );
        ort::Error::result_from_status(status).map_err(failed)
    }
}

impl OrtModel {
    fn new(session: ort::session::Session, weights: Vec<Bytes>) -> Self {
        Self { session: ManuallyDrop::new(session), _weights: weights, process: std::process::id() }
    }

    pub fn open(path: &Path, purpose: Purpose) -> Result<Self> {
        let mut builder = session_builder(purpose)?;
        let session = without_panic(|| builder.commit_from_file(path))?.map_err(failed)?;
        Ok(Self::new(session, Vec::new()))
    }

    /// Loads the model from memory, so no copy of its weights reaches the disk. Only the inputs'
    /// declared types count, and ONNX Runtime infers the others.
    pub fn of(model: &Model, purpose: Purpose) -> Result<Self> {
        let mut builder = session_builder(purpose)?;
        let mut exported = export(&without_types(model)).map_err(Error::Partition)?;
        let files = exported.move_each_weight_out();
        add_external_files(&mut builder, &files)?;
        let session =
            without_panic(|| builder.commit_from_memory(&exported.bytes()))?.map_err(failed)?;
        Ok(Self::new(session, files.into_iter().map(|(_, data)| data).collect()))
    }

    /// The number of inputs that have no default.
    pub fn input_count(&self) -> usize {
        self.session.inputs().len()
    }

    /// Takes a tensor for each input. An output that is not a tensor of numbers gives `None`.
    pub fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Option<Tensor>>> {
        let _span = tracing::debug_span!("run ONNX Runtime").entered();
        let names: Vec<String> =
            self.session.outputs().iter().map(|port| port.name().into()).collect();
        let named = self
            .session
            .inputs()
            .iter()
            .zip(inputs)
            .map(|(port, tensor)| Ok((port.name().to_owned(), copy_in(tensor)?)));
        let named: Vec<_> = named.collect::<Result<_>>()?;
        let outputs = self.session.run(named).map_err(failed)?;
        Ok(names.iter().map(|name| copy_out(outputs.get(name)?)).collect())
    }

    /// What ONNX Runtime infers for each output, if it is a tensor.
    pub fn output_types(&self) -> Vec<Option<DeclaredType>> {
        let declared = |(index, port): (usize, &ort::value::Outlet)| {
            let ValueType::Tensor { ty, shape, dimension_symbols } = port.dtype() else {
                return None;
            };
            let dim = |(&length, name): (&i64, &String)| match usize::try_from(length) {
                Ok(length) => DeclaredDim::Fixed(length),
                Err(_) if name.is_empty() => DeclaredDim::Unknown,
                Err(_) => DeclaredDim::Named(name.clone()),
            };
            let shape = self
                .has_rank(index)
                .then(|| shape.iter().zip(dimension_symbols.iter()).map(dim).collect());
            Some(DeclaredType { dtype: dtype_of(*ty)?, shape })
        };
        self.session.outputs().iter().enumerate().map(declared).collect()
    }

    /// `ort` gives a tensor of unknown rank the shape of a scalar.
    #[expect(unsafe_code)]
    fn has_rank(&self, tensor_output: usize) -> bool {
        let (api, mut info, mut tensor) = (ort::api(), std::ptr::null_mut(), std::ptr::null());
        // SAFETY: the session is live and has that output. `tensor` points into `info`.
        unsafe {
            if !(api.SessionGetOutputTypeInfo)(self.session.ptr(), tensor_output, &mut info)
                .0
                .is_null()
            {
                return false;
            }
            let is_tensor =
                (api.CastTypeInfoToTensorInfo)(info, &mut tensor).0.is_null() && !tensor.is_null();
            let has_rank = is_tensor && (api.TensorTypeAndShape_HasShape)(tensor);
            (api.ReleaseTypeInfo)(info);
            has_rank
        }
    }
}

macro_rules! element_types {
    ($($ours:ident $theirs:ident),*) => {
        const ELEMENT_TYPES: &[(DType, TensorElementType)] = &[$((DType::$ours, TensorElementType::$theirs)),*];
    };
}

element_types!(
    Float32 Float32, Float16 Float16, BFloat16 Bfloat16, Float64 Float64, Bool Bool,
    Int2 Int2, Int4 Int4, Int8 Int8, Int16 Int16, Int32 Int32, Int64 Int64,
    UInt2 Uint2, UInt4 Uint4, UInt8 Uint8, UInt16 Uint16, UInt32 Uint32, UInt64 Uint64,
    Float8E4M3Fn Float8E4M3FN, Float8E4M3Fnuz Float8E4M3FNUZ, Float8E5M2 Float8E5M2,
    Float8E5M2Fnuz Float8E5M2FNUZ, Float8E8M0 Float8E8M0, Float4E2M1 Float4E2M1
);

fn dtype_of(element: TensorElementType) -> Option<DType> {
    ELEMENT_TYPES.iter().find(|pair| pair.1 == element).map(|pair| pair.0)
}

#[expect(unsafe_code)]
fn copy_in(tensor: &Tensor) -> Result<DynTensor> {
    let element = ELEMENT_TYPES.iter().find(|pair| pair.0 == tensor.dtype());
    let element = element.ok_or_else(|| failed(format!("it has no type {}", tensor.dtype())))?.1;
    let mut value =
        DynTensor::new(&Allocator::default(), element, tensor.shape()).map_err(failed)?;
    if !tensor.bytes().is_empty() {
        // SAFETY: the new tensor is in host memory, and has this type and shape, so this size.
        unsafe {
            value
                .data_ptr_mut()
                .cast::<u8>()
                .copy_from(tensor.bytes().as_ptr(), tensor.bytes().len())
        };
    }
    Ok(value)
}

#[expect(unsafe_code)]
fn copy_out(value: &DynValue) -> Option<Tensor> {
    let ValueType::Tensor { ty, shape, .. } = value.dtype() else { return None };
    let (dtype, shape) =
        (dtype_of(*ty)?, shape.iter().map(|&length| length as usize).collect::<Vec<_>>());
    let tensor = value.view().downcast::<DynTensorValueType>().ok()?;
    let bytes = match Tensor::size_in_bytes(dtype, &shape).ok()? {
        0 => Vec::new(),
        size => {
            // SAFETY: the tensor is in host memory, and its type and shape give this size.
            unsafe { std::slice::from_raw_parts(tensor.data_ptr().cast::<u8>(), size) }.to_vec()
        }
    };
    Tensor::from_bytes(dtype, shape, bytes.into()).ok()
}

/// The model with no type on any node's output.
pub fn without_types(model: &Model) -> Model {
    let mut bare = model.clone();
    model
        .graph
        .nodes
        .iter()
        .flat_map(trtforge_graph::Node::writes)
        .for_each(|id| bare[id].declared = None);
    bare
}
