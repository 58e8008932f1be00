//! Tensors on a GPU cross as DLPack capsules, in the unversioned form that every framework takes.

#![expect(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;
use std::sync::Arc;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use trtforge::DType::{self, *};
use trtforge::cuda::{self, ForeignStream};
use trtforge::tensorrt::{self, Operand};

use crate::errors::{bad_input, to_python};
use crate::observer::released;

const CAPSULE: &CStr = c"dltensor";
/// DLPack's number for a CUDA device.
const CUDA: i32 = 2;
/// Each type that an engine's input or output can have, with DLPack's code for its kind.
const KINDS: [(DType, u8); 8] = [
    (Int8, 0),
    (Int32, 0),
    (Int64, 0),
    (UInt8, 1),
    (Float16, 2),
    (Float32, 2),
    (BFloat16, 4),
    (Bool, 6),
];

/// `DLManagedTensor`, with the fields of its `DLTensor` in line.
#[repr(C)]
struct Managed {
    data: *mut c_void,
    device: [i32; 2],
    rank: i32,
    kind: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Managed)>,
}

fn row_major(shape: &[i64]) -> Vec<i64> {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product()).collect()
}

/// The capsule is only borrowed: its memory lives as long as it does.
pub fn operand(capsule: &Bound<PyCapsule>, gpu: usize) -> PyResult<Operand> {
    // SAFETY: a capsule of this name holds a live `DLManagedTensor`, whose arrays have `rank` elements.
    let (tensor, shape, strides) = unsafe {
        let tensor = capsule.pointer_checked(Some(CAPSULE))?.cast::<Managed>().as_ref();
        let array = |start: *const i64| {
            (tensor.rank > 0 && !start.is_null())
                .then(|| std::slice::from_raw_parts(start, tensor.rank as usize))
        };
        (tensor, array(tensor.shape).unwrap_or_default(), array(tensor.strides))
    };
    if tensor.device != [CUDA, gpu as i32] {
        return Err(bad_input(format!("an input is not on GPU {gpu}, where the engine runs")));
    }
    let is_dense = |strides: &[i64]| {
        shape.contains(&0)
            || (strides.iter().zip(row_major(shape)).zip(shape))
                .all(|((&stride, dense), &length)| length == 1 || stride == dense)
    };
    if !strides.is_none_or(is_dense) {
        return Err(bad_input("an input on the GPU must be contiguous"));
    }
    let is_its_type = |(dtype, kind): &(DType, u8)| {
        (*kind, dtype.bits(), 1) == (tensor.kind, tensor.bits.into(), tensor.lanes)
    };
    let (dtype, _) = KINDS.into_iter().find(is_its_type).ok_or_else(|| {
        bad_input("an input on the GPU has a type that no engine takes; cast it to the model's")
    })?;
    let shape = shape.iter().map(|&length| length as usize).collect();
    Ok(Operand::Device { dtype, shape, address: tensor.data as u64 + tensor.byte_offset })
}

/// What a capsule points to. It keeps the memory alive.
#[repr(C)]
struct Exported {
    managed: Managed,
    _arrays: [Vec<i64>; 2],
    _tensor: Arc<tensorrt::DeviceTensor>,
}

unsafe extern "C" fn delete(managed: *mut Managed) {
    // SAFETY: it is the first field of a boxed `Exported`, and DLPack calls this once.
    drop(unsafe { Box::from_raw(managed.cast::<Exported>()) });
}

/// A consumer renames the capsule, and then calls the deleter itself.
unsafe extern "C" fn delete_unless_consumed(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes the capsule that `export` made.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, CAPSULE.as_ptr()) == 1 {
            delete(ffi::PyCapsule_GetPointer(capsule, CAPSULE.as_ptr()).cast());
        }
    }
}

/// Calls a function while this GPU is the thread's current device, as DLPack's producers expect.
#[pyfunction]
pub fn on_gpu(py: Python, number: usize, work: Py<PyAny>) -> PyResult<Py<PyAny>> {
    cuda::on_gpu(number, |_| work.call0(py)).map_err(|error| to_python(error.into()))?
}

#[pyclass(frozen)]
pub struct DeviceTensor(Arc<tensorrt::DeviceTensor>);

#[pymethods]
impl DeviceTensor {
    #[new]
    fn new(dtype: &str, shape: Vec<usize>, gpu: usize, stream: usize) -> PyResult<Self> {
        // SAFETY: the caller names a live stream of this GPU.
        let (dtype, stream) =
            (dtype.parse().map_err(bad_input)?, unsafe { ForeignStream::new(stream) });
        let new = || {
            Ok(cuda::on_gpu(gpu, |gpu| tensorrt::DeviceTensor::new(gpu, dtype, &shape, stream))??)
        };
        new().map(|tensor| Self(Arc::new(tensor))).map_err(to_python)
    }

    fn address(&self) -> u64 {
        self.0.address()
    }

    /// A capsule for a consumer that works on this stream.
    fn export<'py>(
        &self,
        py: Python<'py>,
        stream: Option<usize>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        if let Some(stream) = stream {
            // SAFETY: DLPack's consumer names a live stream of this GPU.
            released(py, || Ok(self.0.share_with(unsafe { ForeignStream::new(stream) })?))?;
        }
        let tensor = &self.0;
        let (dtype, kind) = KINDS
            .into_iter()
            .find(|(dtype, _)| *dtype == tensor.dtype)
            .ok_or_else(|| bad_input(format!("DLPack has no {}", tensor.dtype)))?;
        let shape: Vec<_> = tensor.shape.iter().map(|&length| length as i64).collect();
        let strides = row_major(&shape);
        let managed = Managed {
            data: tensor.address() as _,
            device: [CUDA, tensor.gpu() as i32],
            rank: shape.len() as i32,
            kind,
            bits: dtype.bits() as u8,
            lanes: 1,
            shape: shape.as_ptr(),
            strides: strides.as_ptr(),
            byte_offset: 0,
            context: std::ptr::null_mut(),
            deleter: Some(delete),
        };
        let exported = Box::leak(Box::new(Exported {
            managed,
            _arrays: [shape, strides],
            _tensor: self.0.clone(),
        }));
        // SAFETY: the pointer stays valid until `delete`, which the consumer or the destructor calls.
        unsafe {
            PyCapsule::new_with_pointer_and_destructor(
                py,
                NonNull::from(exported).cast(),
                CAPSULE,
                Some(delete_unless_consumed),
            )
        }
    }
}
