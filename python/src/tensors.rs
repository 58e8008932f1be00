//! Tensors on the host cross as a type's name, a shape and bytes, with a byte for each narrower element.

use bytes::Bytes;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyByteArray;
use trtforge::{DType, Tensor};

use crate::errors::bad_input;

#[derive(FromPyObject)]
pub enum Packed {
    ResidentTensor(Py<ResidentTensor>),
    Bytes(String, Vec<usize>, PyBackedBytes),
}

/// A tensor that has crossed already. A session with state uploads it only once.
#[pyclass(frozen)]
pub struct ResidentTensor(Tensor);

#[pymethods]
impl ResidentTensor {
    #[new]
    fn new(packed: Packed) -> PyResult<Self> {
        packed.into_tensor().map(Self)
    }
}

pub type Unpacked<'py> = (String, Vec<usize>, Bound<'py, PyByteArray>);

impl Packed {
    pub fn into_tensor(self) -> PyResult<Tensor> {
        let (name, shape, bytes) = match self {
            Self::ResidentTensor(held) => return Ok(held.get().0.clone()),
            Self::Bytes(name, shape, bytes) => (name, shape, bytes),
        };
        let dtype = name.parse().ok().filter(|dtype: &DType| *dtype != DType::String);
        let dtype =
            dtype.ok_or_else(|| bad_input(format!("a tensor cannot have the type {name}")))?;
        if dtype.bits() < 8
            && Tensor::size_in_bytes(DType::UInt8, &shape).is_ok_and(|size| size == bytes.len())
        {
            return Ok(Tensor::from_codes(dtype, &shape, bytes.iter().copied()));
        }
        // A copy, since the driver may drop a tensor on a thread that cannot take the GIL.
        Tensor::from_bytes(dtype, shape, Bytes::copy_from_slice(&bytes)).map_err(bad_input)
    }

    pub fn all(packed: Vec<Self>) -> PyResult<Vec<Tensor>> {
        packed.into_iter().map(Self::into_tensor).collect()
    }
}

pub fn unpacked<'py>(py: Python<'py>, tensor: &Tensor) -> Unpacked<'py> {
    let bytes = match tensor.dtype().bits() {
        1..8 => PyByteArray::new(py, &tensor.codes().collect::<Vec<_>>()),
        _ => PyByteArray::new(py, tensor.bytes()),
    };
    (tensor.dtype().to_string(), tensor.shape().into(), bytes)
}
