//! Hands a network to TensorRT, layer by layer.

use std::ffi::CString;
use std::marker::PhantomData;
use std::ptr::null_mut;

use trtforge_layers::{Layer, LayerKind, Network, Port, TensorId, TensorType};
use trtforge_tensor::ShapeText;
use trtforge_trt_sys::{TrtLayer, TrtList, TrtTensor, TrtTensorInfo};

use crate::codes::{dims, dtype_code, dtype_of, lengths};
use crate::encode::encode;
use crate::{EngineBuilder, Error, Result, call};

/// TensorRT allows 4,096 bytes, and derives the names of tensors from a layer's.
const MAX_NAME_CHARS: usize = 512;

/// Starts a node's name in a layer's metadata.
pub(crate) const NODE_MARK: &str = "[ONNX Layer: ";

/// A network that TensorRT holds. It borrows the weights until the engine is built.
pub struct Definition<'n> {
    pub(crate) builder: EngineBuilder,
    pub(crate) weights: PhantomData<&'n Network>,
}

struct Replay<'n> {
    builder: EngineBuilder,
    network: &'n Network,
    tensors: Vec<*mut TrtTensor>,
}

pub(crate) fn c_name(name: &str) -> Result<CString> {
    CString::new(name).map_err(|_| Error::Port {
        name: name.into(),
        reason: "the name has a NUL character".into(),
    })
}

fn label(name: &str, suffix: &str) -> CString {
    let printable: String = name.chars().filter(|c| !c.is_control()).take(MAX_NAME_CHARS).collect();
    CString::new(printable + suffix).expect("NUL is a control character")
}

impl EngineBuilder {
    /// Adds every layer of `network`, and checks TensorRT's type and dimensions for each.
    pub fn define(self, network: &Network) -> Result<Definition<'_>> {
        let _span = tracing::debug_span!("define network").entered();
        let mut replay =
            Replay { builder: self, network, tensors: vec![null_mut(); network.tensors.len()] };
        let at_port = |port: &Port, reason| Error::Port { name: port.name.clone(), reason };
        let at_layer = |layer: &Layer, reason| Error::Layer {
            node: layer.source.clone(),
            layer: layer.kind.name(),
            reason,
        };
        if let Some(name) = crate::engine_name::encode(network) {
            // SAFETY: the builder is live, and TensorRT copies the name.
            unsafe {
                call!(
                    replay.builder.library.api,
                    name_network(replay.builder.raw.as_ptr(), name.as_ptr())
                )
            };
        } else if let Some(last) = network.state.carried.last() {
            let reason = "an engine has no room to record so many tensors of state".into();
            return Err(Error::Port { name: last.input.clone(), reason });
        }
        for port in &network.inputs {
            replay.add_input(port, &c_name(&port.name)?).map_err(|reason| at_port(port, reason))?;
        }
        let mut recurrences = Vec::new();
        for (index, layer) in network.layers.iter().enumerate() {
            let raw = replay.add_layer(layer, index).map_err(|reason| at_layer(layer, reason))?;
            if let (LayerKind::Recurrence(_), [_, Some(next)]) =
                (&layer.kind, layer.inputs.as_slice())
            {
                recurrences.push((layer, raw, *next));
            }
        }
        for (layer, raw, next) in recurrences {
            replay.close_recurrence(raw, next).map_err(|reason| at_layer(layer, reason))?;
        }
        for port in &network.outputs {
            replay
                .mark_output(port, &c_name(&port.name)?)
                .map_err(|reason| at_port(port, reason))?;
        }
        Ok(Definition { builder: replay.builder, weights: PhantomData })
    }
}

/// The reason that TensorRT did not take something.
type Accepted<T> = std::result::Result<T, String>;

impl Replay<'_> {
    fn no_errors(&self) -> Accepted<()> {
        self.builder.take_errors().map_or(Ok(()), Err)
    }

    fn non_null<T>(&self, pointer: *mut T) -> Accepted<*mut T> {
        self.no_errors()?;
        if pointer.is_null() { Err("it gave no reason".into()) } else { Ok(pointer) }
    }

    fn tensor(&self, id: TensorId) -> Accepted<*mut TrtTensor> {
        let tensor = self.tensors.get(id.index()).copied().filter(|tensor| !tensor.is_null());
        tensor.ok_or_else(|| "it reads a tensor that nothing before it computes".into())
    }

    fn add_input(&mut self, port: &Port, name: &CString) -> Accepted<()> {
        let (api, ty) = (self.builder.library.api, &self.network[port.tensor]);
        let shape: Vec<i64> = ty.shape.iter().map(|dim| dim.fixed().unwrap_or(-1)).collect();
        let info = TrtTensorInfo {
            name: name.as_ptr(),
            data_type: dtype_code(ty.dtype),
            dims: dims(&shape),
        };
        // SAFETY: the builder is live, and TensorRT copies the name.
        let tensor =
            self.non_null(unsafe { call!(api, add_input(self.builder.raw.as_ptr(), &info)) })?;
        // Equal names make TensorRT enforce the equalities that the converters relied on. Every
        // dynamic dimension gets one, since TensorRT-RTX fails where a named one meets an unnamed one.
        for (axis, dim) in ty.shape.iter().enumerate().filter(|(_, dim)| dim.fixed().is_none()) {
            let name = match dim.as_symbol().and_then(|symbol| symbol.name()) {
                Some(name) => label(name, ""),
                None => label(&port.name, &format!(" #{}, axis {axis}", port.tensor.index())),
            };
            // SAFETY: the tensor is an input with this axis, and TensorRT copies the name.
            unsafe { call!(api, name_dimension(tensor, axis as i32, name.as_ptr())) };
        }
        self.tensors[port.tensor.index()] = tensor;
        self.no_errors()
    }

    fn add_layer(&mut self, layer: &Layer, index: usize) -> Accepted<*mut TrtLayer> {
        let (api, builder) = (self.builder.library.api, self.builder.raw.as_ptr());
        let available =
            if matches!(layer.kind, LayerKind::Recurrence(_)) { 1 } else { layer.inputs.len() };
        let inputs = layer
            .inputs
            .iter()
            .take(available)
            .map(|id| id.map_or(Ok(null_mut()), |id| self.tensor(id)));
        let inputs = inputs.collect::<Accepted<Vec<_>>>()?;
        let (params, name) = (encode(&layer.kind), label(&layer.source, &format!(" #{index}")));
        // Metadata survives fusion, and NVIDIA's tools know this form of it.
        let metadata = label(&format!("{NODE_MARK}{}", layer.source), "]");
        // SAFETY: the tensors are this builder's or null, which the shim checks. The weights
        // belong to the network, which outlives `self`.
        let raw = unsafe {
            call!(
                api,
                add_layer(
                    builder,
                    &params,
                    inputs.as_ptr(),
                    inputs.len() as i32,
                    name.as_ptr(),
                    metadata.as_ptr()
                )
            )
        };
        let raw = self.non_null(raw)?;
        for (position, &id) in layer.outputs.iter().enumerate() {
            // SAFETY: the layer is live, and TensorRT gives null for an output that it lacks.
            let tensor = self.non_null(unsafe {
                call!(api, tensor(builder, raw, TrtList::TRT_OUTPUTS, position as i32))
            })?;
            // SAFETY: the tensor is live.
            let info = unsafe { call!(api, tensor_info(tensor)) };
            self.no_errors()?;
            check_agreement(&info, &self.network[id])?;
            self.tensors[id.index()] = tensor;
        }
        Ok(raw)
    }

    fn close_recurrence(&self, layer: *mut TrtLayer, next: TensorId) -> Accepted<()> {
        // SAFETY: both are this builder's and not null.
        unsafe { call!(self.builder.library.api, set_input(layer, 1, self.tensor(next)?)) };
        self.no_errors()
    }

    fn mark_output(&self, port: &Port, name: &CString) -> Accepted<()> {
        // SAFETY: the tensor is this builder's and not null, and TensorRT copies the name.
        unsafe {
            call!(
                self.builder.library.api,
                mark_output(self.builder.raw.as_ptr(), self.tensor(port.tensor)?, name.as_ptr())
            )
        };
        self.no_errors()
    }
}

/// Either side may know a dimension that the other does not: we see the shape ranges, and TensorRT
/// folds arithmetic on floats.
fn check_agreement(theirs: &TrtTensorInfo, ours: &TensorType) -> Accepted<()> {
    let shape = lengths(&theirs.dims).ok_or("it cannot compute the output's shape")?;
    let dtype = dtype_of(theirs.data_type).ok_or("the output has an unknown type")?;
    let lengths_agree = shape
        .iter()
        .zip(&ours.shape)
        .all(|(&length, dim)| length == -1 || dim.bounds().contains(length));
    if dtype == ours.dtype && shape.len() == ours.shape.len() && lengths_agree {
        return Ok(());
    }
    Err(format!("it computes {dtype}{}, where trtforge expects {ours}", ShapeText(shape)))
}
