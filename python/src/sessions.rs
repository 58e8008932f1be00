//! The driver's `Session`. Calls from several threads take turns.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use trtforge::cuda::ForeignStream;
use trtforge::tensorrt::{self, Operand};
use trtforge::{DType, Error};

use crate::dlpack;
use crate::models::Compiled;
use crate::observer::{BETWEEN_SIGNAL_CHECKS, is_interrupted, keep, released};
use crate::tensors::{Packed, Unpacked, unpacked};

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A lock that Ctrl-C ends the wait for. It is taken only without the GIL, which its holder may need.
#[derive(Default)]
struct Turns {
    /// The process whose thread has the turn.
    holder: Mutex<Option<u32>>,
    is_free: Condvar,
}

struct Turn<'t>(&'t Turns);

impl Turns {
    fn take(&self) -> trtforge::Result<Turn<'_>> {
        loop {
            let waited = self.is_free.wait_timeout_while(
                lock(&self.holder),
                BETWEEN_SIGNAL_CHECKS,
                |holder| holder.is_some(),
            );
            let mut holder = waited.unwrap_or_else(PoisonError::into_inner).0;
            match *holder {
                None => {
                    *holder = Some(std::process::id());
                    return Ok(Turn(self));
                }
                Some(process) if process != std::process::id() => {
                    let problem = "another thread was running this session when the process forked; make a new one";
                    return Err(Error::Unavailable(problem.into()));
                }
                Some(_) => drop(holder),
            }
            if is_interrupted() {
                return Err(Error::Cancelled);
            }
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        *lock(&self.0.holder) = None;
        self.0.is_free.notify_one();
    }
}

#[derive(FromPyObject)]
enum Input<'py> {
    Device(Bound<'py, PyCapsule>),
    Host(Packed),
}

#[pyclass(frozen)]
pub struct Session {
    turns: Turns,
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
        Self { turns: Turns::default(), session: Mutex::new(session), input_names, output_names }
    }
}

impl Session {
    fn in_turn<T: Send>(
        &self,
        py: Python,
        work: impl FnOnce(&mut trtforge::Session) -> trtforge::Result<T> + Send,
    ) -> PyResult<T> {
        released(py, || self.turns.take().and_then(|_turn| work(&mut lock(&self.session))))
    }
}

#[pymethods]
impl Session {
    fn run<'py>(&self, py: Python<'py>, inputs: Vec<Packed>) -> PyResult<Vec<Unpacked<'py>>> {
        let inputs = Packed::all(inputs)?;
        let outputs = self.in_turn(py, |session| session.run(&inputs))?;
        Ok(outputs.iter().map(|tensor| unpacked(py, tensor)).collect())
    }

    /// The caller's list keeps the capsules alive. `allocate` gets an output's index, type and shape,
    /// and returns the address of memory that the caller keeps.
    #[expect(unsafe_code)]
    fn run_into(
        &self,
        py: Python,
        inputs: Vec<Input>,
        gpu: usize,
        stream: usize,
        allocate: Py<PyAny>,
    ) -> PyResult<()> {
        let operand = |input| match input {
            Input::Device(capsule) => dlpack::operand(&capsule, gpu),
            Input::Host(packed) => packed.into_tensor().map(Operand::Host),
        };
        let operands = inputs.into_iter().map(operand).collect::<PyResult<_>>()?;
        let mut allocate = |index: usize, dtype: DType, shape: &[usize]| {
            let address = Python::attach(|py| {
                allocate.call1(py, (index, dtype.to_string(), shape))?.extract(py)
            });
            address.map_err(keep).map_err(|()| tensorrt::Error::Cancelled)
        };
        // SAFETY: each producer has made its tensor ready for this stream, and frees in its order.
        self.in_turn(py, |session| unsafe {
            session.run_into(operands, ForeignStream::new(stream), &mut allocate)
        })
    }

    fn refit(&self, py: Python, refitted: &Compiled) -> PyResult<Compiled> {
        self.in_turn(py, |session| session.refit(&refitted.0)).map(Compiled)
    }

    fn reset(&self, py: Python) -> PyResult<()> {
        self.in_turn(py, |session| session.reset())
    }

    fn reorder(&self, py: Python, sources: Vec<usize>) -> PyResult<()> {
        self.in_turn(py, |session| session.reorder(&sources))
    }

    fn generate(&self, py: Python, prompt: Vec<u32>, settings: &str) -> PyResult<Vec<u32>> {
        let settings = crate::from_json(settings)?;
        self.in_turn(py, |session| {
            let tokens = session.generate(&prompt, &settings)?;
            tokens
                .map(|token| if is_interrupted() { Err(Error::Cancelled) } else { token })
                .collect()
        })
    }

    fn save_runtime_cache(&self, py: Python) -> PyResult<()> {
        self.in_turn(py, |session| session.save_runtime_cache())
    }
}
