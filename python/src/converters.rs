//! Python functions as converters. Python knows a value by its number in the node's scope.

use std::cell::{Cell, RefCell};
use std::ptr::NonNull;

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use trtforge::convert::{self, Builder, Call, Converter, Op, Value};
use trtforge_graph::Attribute;

use crate::errors::{bad_option, exception};
use crate::observer::keep;
use crate::tensors::{Packed, Unpacked, unpacked};

#[derive(FromPyObject)]
enum Given {
    Int(i64),
    Float(f32),
    Text(String),
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Texts(Vec<String>),
    Tensor(Packed),
}

impl Given {
    fn into_attribute(self) -> PyResult<Attribute> {
        Ok(match self {
            Self::Int(number) => Attribute::Int(number),
            Self::Float(number) => Attribute::Float(number),
            Self::Text(text) => Attribute::String(text),
            Self::Ints(numbers) => Attribute::Ints(numbers),
            Self::Floats(numbers) => Attribute::Floats(numbers),
            Self::Texts(texts) => Attribute::Strings(texts),
            Self::Tensor(packed) => Attribute::Tensor(packed.into_tensor()?),
        })
    }
}

/// One attempt to convert one node.
#[pyclass(unsendable, frozen)]
pub struct Scope {
    /// `None` once the converter has returned.
    op: Cell<Option<NonNull<Op<'static>>>>,
    values: RefCell<Vec<Value>>,
}

impl Scope {
    #[expect(unsafe_code)]
    fn with_op<T>(&self, work: impl FnOnce(&Op) -> PyResult<T>) -> PyResult<T> {
        let op = self
            .op
            .get()
            .ok_or_else(|| PyRuntimeError::new_err("this node's converter has returned"))?;
        // SAFETY: `call` clears the pointer before its borrow ends, and the scope stays on its thread.
        work(unsafe { op.as_ref() })
    }

    fn add(&self, value: Value) -> usize {
        self.values.borrow_mut().push(value);
        self.values.borrow().len() - 1
    }

    fn value(&self, number: usize) -> PyResult<Value> {
        self.values
            .borrow()
            .get(number)
            .cloned()
            .ok_or_else(|| PyValueError::new_err("there is no such value"))
    }
}

#[pymethods]
impl Scope {
    /// The node's name, its operator, its opset and the number of its outputs.
    fn node(&self) -> PyResult<(String, String, u32, usize)> {
        self.with_op(|op| {
            Ok((op.name().into(), op.kind().to_string(), op.opset(), op.output_count()))
        })
    }

    fn inputs(&self) -> PyResult<Vec<Option<usize>>> {
        self.with_op(|op| {
            Ok((0..op.input_count())
                .map(|index| Some(self.add(op.optional_input(index)?)))
                .collect())
        })
    }

    /// Those that are wanted, or all. The others stay unread, which declines the node.
    fn attributes(
        &self,
        py: Python,
        wanted: Option<Vec<String>>,
    ) -> PyResult<Vec<(String, Py<PyAny>)>> {
        self.with_op(|op| {
            let mut found = Vec::new();
            let attributes = op.in_model().1.attributes.iter();
            for (name, attribute) in attributes
                .filter(|(name, _)| wanted.as_ref().is_none_or(|wanted| wanted.contains(name)))
            {
                let value = match attribute {
                    Attribute::Int(number) => number.into_py_any(py),
                    Attribute::Ints(numbers) => numbers.into_py_any(py),
                    Attribute::Float(number) => number.into_py_any(py),
                    Attribute::Floats(numbers) => numbers.into_py_any(py),
                    Attribute::String(text) => text.into_py_any(py),
                    Attribute::Bytes(bytes) => bytes[..].into_py_any(py),
                    Attribute::Strings(texts) => texts.into_py_any(py),
                    Attribute::Tensor(tensor) => unpacked(py, tensor).into_py_any(py),
                    Attribute::Graph(_) | Attribute::Other => continue,
                };
                op.ignore(&[name]);
                found.push((name.clone(), value?));
            }
            Ok(found)
        })
    }

    fn constant(&self, tensor: Packed) -> PyResult<usize> {
        Ok(self.add(tensor.into_tensor()?.into()))
    }

    /// A value's type, and its shape with `None` for a dynamic dimension.
    fn describe(&self, number: usize) -> PyResult<(String, Vec<Option<i64>>)> {
        self.value(number).map(|value| {
            (value.dtype().to_string(), value.shape().iter().map(|dim| dim.fixed()).collect())
        })
    }

    fn elements<'py>(&self, py: Python<'py>, number: usize) -> PyResult<Option<Unpacked<'py>>> {
        Ok(self.value(number)?.constant().map(|tensor| unpacked(py, tensor)))
    }

    fn apply(
        &self,
        operator: &str,
        inputs: Vec<Option<usize>>,
        attributes: Vec<(String, Given)>,
        outputs: usize,
    ) -> PyResult<Vec<usize>> {
        let inputs =
            inputs.into_iter().map(|number| number.map(|number| self.value(number)).transpose());
        let attributes =
            attributes.into_iter().map(|(name, given)| Ok((name, given.into_attribute()?)));
        let call = Call {
            inputs: inputs.collect::<PyResult<_>>()?,
            attributes: attributes.collect::<PyResult<_>>()?,
            outputs,
            ..Call::new(operator, [])
        };
        match self.with_op(|op| Ok(op.apply(call)))? {
            Ok(results) => Ok(results.into_iter().map(|value| self.add(value)).collect()),
            Err(error @ (convert::Error::Declined(_) | convert::Error::DeclinedUnless(..))) => {
                Err(exception("Decline", format!("{operator}: {error}"), None))
            }
            Err(error) => Err(PyValueError::new_err(format!("{operator}: {error}"))),
        }
    }
}

fn call(py: Python, function: &Py<PyAny>, op: &Op) -> convert::Result<Vec<Option<Value>>> {
    let attempt = || -> PyResult<_> {
        let scope = Bound::new(
            py,
            Scope { op: Cell::new(Some(NonNull::from(op).cast())), values: RefCell::default() },
        )?;
        let returned = function.call1(py, (&scope,));
        scope.borrow().op.set(None);
        let numbers: Vec<Option<usize>> = returned?.extract(py)?;
        numbers
            .into_iter()
            .map(|number| number.map(|number| scope.borrow().value(number)).transpose())
            .collect()
    };
    attempt().map_err(|error: PyErr| {
        let declines = py.import("trtforge.errors").and_then(|errors| errors.getattr("Decline"));
        if declines.is_ok_and(|class| error.is_instance(py, &class)) {
            return convert::Error::Declined(error.value(py).to_string());
        }
        let problem = convert::Error::Internal(error.to_string());
        keep(error);
        problem
    })
}

#[pyfunction]
pub fn register(
    name: &str,
    operators: Vec<String>,
    opsets: (u32, u32),
    priority: i32,
    function: Py<PyAny>,
) -> PyResult<()> {
    let convert = move |op: &Op, _: &Builder| Python::attach(|py| call(py, &function, op));
    let registry = trtforge::converters().map_err(bad_option)?;
    let converter =
        Converter::new(operators.iter().map(String::as_str), opsets.0..=opsets.1, convert);
    registry.register(converter.with_priority(priority).with_name(name)).map_err(bad_option)
}
