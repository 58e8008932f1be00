//! The driver's `Session`. Calls from several threads take turns.

use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use trtforge::cuda::ForeignStream;
use trtforge::tensorrt::Operand;

use crate::dlpack::{self, DeviceTensor};
use crate::observer::released;
use crate::tensors::{Packed, Unpacked, unpacked};

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(FromPyObject)]
enum Input<'py> {
    Device(Bound<'py, PyCapsule>),
    Host(Packed),
}

#[pyclass(frozen)]
pub struct Session {
    /// Locked only without the GIL, which its holder may need for a message.
    session: Mutex<trtforge::Session>,
    #[pyo3(get)]
    input_names: Vec<String>,
    #[pyo3(get)]
    output_names: Vec<String>,
}

impl From<trtforge::Session> for Session {
    fn from(session: trtforge::Session) -> Self {
        let [input_names, output_names] = [session.profiles().span.names(), session.output_names()]
            .map(|names| names.into_iter().map(String::from).collect());
        Self { session: Mutex::new(session), input_names, output_names }
    }
}

#[pymethods]
impl Session {
    fn run<'py>(&self, py: Python<'py>, inputs: Vec<Packed>) -> PyResult<Vec<Unpacked<'py>>> {
        let inputs = Packed::all(inputs)?;
        let outputs = released(py, || lock(&self.session).run(&inputs))?;
        Ok(outputs.iter().map(|tensor| unpacked(py, tensor)).collect())
    }

    /// The caller's list keeps the capsules alive.
    #[expect(unsafe_code)]
    fn run_on_device(
        &self,
        py: Python,
        inputs: Vec<Input>,
        gpu: usize,
        stream: usize,
    ) -> PyResult<Vec<DeviceTensor>> {
        let operand = |input| match input {
            Input::Device(capsule) => dlpack::operand(&capsule, gpu),
            Input::Host(packed) => packed.into_tensor().map(Operand::Host),
        };
        let operands = inputs.into_iter().map(operand).collect::<PyResult<_>>()?;
        // SAFETY: each producer has made its tensor ready for this stream, and frees in its order.
        let outputs = released(py, || unsafe {
            lock(&self.session).run_on_device(operands, ForeignStream::new(stream))
        })?;
        Ok(outputs.into_iter().map(DeviceTensor::from).collect())
    }

    fn save_runtime_cache(&self, py: Python) -> PyResult<()> {
        released(py, || lock(&self.session).save_runtime_cache())
    }
}
