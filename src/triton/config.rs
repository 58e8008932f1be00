//! A model's `config.pbtxt`.

use std::fmt::Write;

use trtforge_tensor::DType;

use crate::reports::{PortReport, ReportedDim};
use crate::{Error, Result};

/// What runs a model in Triton.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
pub enum TritonBackend {
    /// Triton's own, which links TensorRT 11.
    #[strum(to_string = "TensorRT")]
    TensorrtPlan,
    /// Triton's Python backend, over the package `trtforge`.
    Python,
}

#[doc(hidden)]
pub struct Config {
    pub name: String,
    pub backend: TritonBackend,
    pub is_on_gpu: bool,
    /// 0 without batching.
    pub max_batch_size: usize,
    pub inputs: Vec<PortReport>,
    pub outputs: Vec<PortReport>,
    /// The names of the inputs whose elements decide shapes.
    pub shape_tensors: Vec<String>,
    pub profiles: usize,
}

/// As protobuf's text format spells it, so that no name can end its string.
fn quoted(text: &str) -> String {
    format!("\"{}\"", text.as_bytes().escape_ascii())
}

impl Config {
    fn type_name(&self, port: &PortReport) -> Result<String> {
        use DType::*;
        Ok(match port.dtype {
            Float16 | Float32 | Float64 => format!("TYPE_FP{}", port.dtype.bits()),
            BFloat16 if self.backend == TritonBackend::TensorrtPlan => "TYPE_BF16".into(),
            dtype if dtype == Bool || (dtype.is_integer() && dtype.bits() >= 8) => {
                format!("TYPE_{dtype}").to_uppercase()
            }
            dtype => {
                return Err(Error::Triton(format!(
                    "`{}` is {dtype}, which Triton's {} backend does not take",
                    port.name, self.backend
                )));
            }
        })
    }

    /// Triton has no scalars, so one travels as a vector of one element.
    fn port(&self, field: &str, port: &PortReport) -> Result<String> {
        let (is_batched, is_plan) =
            (self.max_batch_size > 0, self.backend == TritonBackend::TensorrtPlan);
        let size = |dim: &ReportedDim| {
            if let ReportedDim::Fixed(size) = dim { size.to_string() } else { "-1".into() }
        };
        let dims: Vec<_> = port.shape.iter().skip(usize::from(is_batched)).map(size).collect();
        let mut fields = vec![
            format!("name: {}", quoted(&port.name)),
            format!("data_type: {}", self.type_name(port)?),
        ];
        fields.push(format!(
            "dims: [{}]",
            if dims.is_empty() { "1".into() } else { dims.join(", ") }
        ));
        match (dims.is_empty() && is_plan, is_batched) {
            (true, true) => fields.push("reshape { shape: [] }".into()),
            (true, false) => {
                return Err(Error::Triton(format!(
                    "`{}` is a scalar, which Triton's TensorRT backend does not take; give it one axis",
                    port.name
                )));
            }
            (false, _) => {}
        }
        fields.extend(
            (is_plan && field == "input" && self.shape_tensors.contains(&port.name))
                .then(|| "is_shape_tensor: true".into()),
        );
        Ok(format!("{field} {{ {} }}\n", fields.join(" ")))
    }

    pub fn text(&self) -> Result<String> {
        let (backend, profiles) = match self.backend {
            TritonBackend::TensorrtPlan => ("platform: \"tensorrt_plan\"", self.profiles),
            TritonBackend::Python => ("backend: \"python\"", 0),
        };
        let mut text = format!(
            "name: {}\n{backend}\nmax_batch_size: {}\n",
            quoted(&self.name),
            self.max_batch_size
        );
        for (field, ports) in [("input", &self.inputs), ("output", &self.outputs)] {
            text += &ports.iter().map(|port| self.port(field, port)).collect::<Result<String>>()?;
        }
        // Triton uses only profile 0 unless all are listed.
        let listed =
            (0..profiles).filter(|_| profiles > 1).map(|number| format!(" profile: \"{number}\""));
        let kind = if self.is_on_gpu { "KIND_GPU" } else { "KIND_CPU" };
        _ = writeln!(
            text,
            "instance_group {{ count: 1 kind: {kind}{} }}",
            listed.collect::<String>()
        );
        Ok(text + if self.max_batch_size > 1 { "dynamic_batching {}\n" } else { "" })
    }
}
