//! The driver's errors as the package's exceptions, with the arguments that answer them.

use std::collections::BTreeSet;
use std::fmt::Display;

use pyo3::prelude::*;
use trtforge::{Error, Remedy, Setting};

/// An exception of `trtforge.errors`. Its report is JSON.
pub fn exception(class: &str, message: String, report: Option<String>) -> PyErr {
    Python::attach(|py| {
        let make = || {
            let report = report
                .map(|report| py.import("json")?.call_method1("loads", (report,)))
                .transpose()?;
            py.import("trtforge.errors")?.getattr(class)?.call1((message, report))
        };
        make().map_or_else(|error| error, PyErr::from_value)
    })
}

pub fn bad_option(problem: impl Display) -> PyErr {
    exception("OptionError", problem.to_string(), None)
}

pub fn bad_input(problem: impl Display) -> PyErr {
    exception("InputError", problem.to_string(), None)
}

fn for_remedies(remedies: &BTreeSet<Remedy>) -> String {
    let hint = |remedy: &Remedy| match remedy {
        Remedy::InputShapes => "; shapes= or dims= can fix the inputs' dimensions",
        Remedy::InputValues => " with values=",
        Remedy::DimensionRange => "; dims= gives one",
        Remedy::NarrowFloat64 => "; narrow_float64=True computes in float32 instead",
    };
    remedies.iter().map(hint).collect()
}

pub fn to_python(error: Error) -> PyErr {
    use Error::*;
    let (class, hint) = match &error {
        Refused(refused) | Stranded(refused) => {
            let advice = match error {
                Refused(_) => "With fallback=True, what does not convert runs on ONNX Runtime.",
                _ => "Fallback does not help, since ONNX Runtime cannot run these either.",
            };
            let message = format!("{}\n{advice}", refused.explained(for_remedies));
            return exception("ConversionError", message, Some(crate::to_json(refused)));
        }
        Read(_) | Write { .. } | Baseline(_) | AlreadyBuilt(_) => ("FileError", ""),
        Unbounded(_) => {
            ("OptionError", "; give dims={NAME: (MIN, OPT, MAX)}, shapes= or example_inputs=")
        }
        Setting(self::Setting::Calibration, _) => ("OptionError", "; give inputs with calibrate="),
        Setting(self::Setting::ParserVersion, _) => ("OptionError", "; name it with tensorrt="),
        Setting(..) | Startup(_) | NothingToQuantize { .. } => ("OptionError", ""),
        Refit(_) => ("RefitError", ""),
        NotRefittable => ("OptionError", "; compile it with refittable=True"),
        ContextFull { .. } => ("InputError", "; raise context="),
        Inputs(_) | Text(_) | Evaluation(_) | TensorRt(trtforge::tensorrt::Error::Capture(_)) => {
            ("InputError", "")
        }
        InvalidModel(_) | Fault(_) | Pass(_) | Partition(_) | Export(_) | NoEngine(_)
        | Triton(_) => ("ConversionError", ""),
        TooInaccurate { .. } => ("AccuracyError", "; max_error= allows more"),
        PortsTooNarrow { .. } => ("AccuracyError", "; leave out half_io="),
        BrokenAssumption(_) => {
            ("InputError", "; compile it for such inputs with calibrate= or input_ranges=")
        }
        Unverified(_) => ("VerificationError", ""),
        Rejected { can_fall_back: true, nodes, .. } if !nodes.is_empty() => {
            ("TensorRTError", "; with fallback=True, that node runs on ONNX Runtime")
        }
        Rejected { .. } | TensorRt(_) => ("TensorRTError", ""),
        Unavailable(_)
        | Cuda(trtforge::cuda::Error::NoDriver | trtforge::cuda::Error::NoGpu(_)) => {
            ("UnavailableError", "")
        }
        _ => ("Error", ""),
    };
    exception(class, format!("{error}{hint}"), None)
}
