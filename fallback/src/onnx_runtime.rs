//! ONNX Runtime on the CPU, loaded from its wheel.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Once};

use ort::AsPointer;
use ort::environment::Environment;
use ort::memory::Allocator;
use ort::session::builder::GraphOptimizationLevel;
use ort::value::{DynTensor, DynTensorValueType, DynValue, TensorElementType, ValueType};
use trtforge_formats::onnx::export;
use trtforge_graph::{DeclaredDim, DeclaredType, Model};
use trtforge_locate::{LibraryFile, Wanted};
use trtforge_tensor::{DType, Tensor};

use crate::annotations::without_types;
use crate::{Error, Result};

const WANTED: Wanted = Wanted {
    name: "ONNX Runtime",
    files: &[LibraryFile { name: "libonnxruntime.so", wheel_folder: "onnxruntime/capi" }],
    install: "pip install 'onnxruntime>=1.24'",
};

pub struct Library {
    pub path: PathBuf,
    environment: Environment,
}

impl Library {
    pub fn load() -> Result<&'static Self> {
        static LIBRARY: LazyLock<std::result::Result<Library, String>> = LazyLock::new(|| {
            let path = WANTED.load().map_err(|error| error.to_string())?.path;
            let unusable = |error: &dyn std::error::Error| {
                format!("{} cannot be used ({error}); {}", path.display(), WANTED.install)
            };
            // What matters comes back as an error too.
            let log = Arc::new(
                |_, _: &str, _: &str, _: &str, message: &str| tracing::debug!(target: "onnxruntime", "{message}"),
            );
            let builder = ort::init_from(&path).map_err(|error| unusable(&error))?;
            let environment = builder
                .with_telemetry(false)
                .with_logger(log)
                .build()
                .map_err(|error| unusable(&error))?;
            Ok(Library { path, environment })
        });
        LIBRARY.as_ref().map_err(|problem| Error::NoRuntime(problem.clone()))
    }
}

fn failed(error: impl ToString) -> Error {
    Error::Runtime(error.to_string().trim().replace('\n', " "))
}

/// `ort` panics if ONNX Runtime infers a negative length, which an invalid model can make it do.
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
pub enum Use {
    Speed,
    /// Each node is computed as the model has it, with no fusion.
    Reference,
}

pub struct Session {
    session: ort::session::Session,
    /// Holds the files that the session maps.
    _folder: Option<tempfile::TempDir>,
}

impl Session {
    pub fn open(path: &Path, purpose: Use) -> Result<Self> {
        let is_fast = purpose == Use::Speed;
        // The higher levels fuse into kernels that approximate.
        let level =
            if is_fast { GraphOptimizationLevel::Level1 } else { GraphOptimizationLevel::Disable };
        let builder =
            ort::session::Session::builder(&Library::load()?.environment).map_err(failed)?;
        let builder = builder.with_optimization_level(level).map_err(failed)?;
        let mut builder = builder.with_prepacking(is_fast).map_err(failed)?;
        let session = without_panic(|| builder.commit_from_file(path))?.map_err(failed)?;
        Ok(Self { session, _folder: None })
    }

    /// Only the inputs' declared types count. ONNX Runtime infers the others.
    pub fn of(model: &Model, purpose: Use) -> Result<Self> {
        Library::load()?;
        let exported = export(&without_types(model)).map_err(Error::Unfit)?;
        let (path, folder) = tempfile::tempdir()
            .and_then(|folder| Ok((exported.write_into(folder.path())?, folder)))
            .map_err(|error| Error::Unfit(format!("cannot write a temporary model: {error}")))?;
        let opened = Self::open(&path, purpose)?;
        Ok(Self { _folder: Some(folder), ..opened })
    }

    /// Inputs that have a default do not count.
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
