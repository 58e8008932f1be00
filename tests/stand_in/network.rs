//! The stand-in's arithmetic: it reads a network back out of TensorRT, and runs it on the evaluator.

#![expect(unsafe_code)]

use std::collections::HashMap;
use std::ffi::{CStr, c_char, c_void};

use anyhow::{Result, ensure};
use trtforge_layers::{LayerKind, Network, Outline, TensorId, TensorType};
use trtforge_tensor::{Dim, Tensor};
use trtforge_trt_sys::{TrtBuilder, TrtDims, trtforge_api_rtx};

/// Appends a shape and its bytes to the results; see `plan.hpp`.
type Give = extern "C" fn(*mut c_void, &TrtDims, *const u8, usize);
type Values = HashMap<TensorId, Tensor>;

fn give_all(results: Result<Vec<(Vec<Dim>, Vec<u8>)>>, give: Give, to: *mut c_void) {
    let message = results.as_ref().err().map(|error| error.to_string());
    for (shape, bytes) in results.into_iter().flatten() {
        let size = |axis: usize| shape.get(axis).and_then(Dim::fixed).unwrap_or(-1);
        let dims = TrtDims { rank: shape.len() as i32, lengths: std::array::from_fn(size) };
        give(to, &dims, bytes.as_ptr(), bytes.len());
    }
    message.inspect(|text| {
        give(to, &TrtDims { rank: -1, lengths: [0; 8] }, text.as_ptr(), text.len())
    });
}

#[unsafe(no_mangle)]
extern "C" fn stand_in_serialize(builder: *mut TrtBuilder, give: Give, to: *mut c_void) {
    // SAFETY: the builder is live, and has the layout of TensorRT-RTX's shim.
    let network =
        unsafe { trtforge_tensorrt::read_network(&*trtforge_api_rtx(), builder) }.unwrap();
    give_network(&network, give, to);
}

fn give_network(network: &Network, give: Give, to: *mut c_void) {
    let weights: Vec<&[u8]> = network.weights().map(|tensor| &tensor.bytes()[..]).collect();
    let bytes = postcard::to_stdvec(&(network.outline(), weights)).unwrap();
    give_all(Ok(vec![(Vec::new(), bytes)]), give, to);
}

fn deserialize(network: *const u8, size: usize) -> Network {
    // SAFETY: the runtime passes what `give_network` gave it.
    let serialized = unsafe { std::slice::from_raw_parts(network, size) };
    let (outline, weights): (Outline, Vec<&[u8]>) = postcard::from_bytes(serialized).unwrap();
    let weights = outline.weights.iter().zip(weights);
    let weights = weights
        .map(|((dtype, shape), bytes)| Tensor::from_storage(*dtype, shape, bytes.to_vec()))
        .collect();
    outline.into_network(weights)
}

/// The network with other values for the placeholder `#LAYER.SLOT`.
#[unsafe(no_mangle)]
extern "C" fn stand_in_refit(
    network: *const u8,
    size: usize,
    name: *const c_char,
    values: *const u8,
    give: Give,
    to: *mut c_void,
) {
    // SAFETY: the refitter passes a C string.
    let (number, slot) = unsafe { CStr::from_ptr(name) }.to_str().unwrap().split_once('.').unwrap();
    let mut network = deserialize(network, size);
    let mut layers = network.layers.iter_mut().rev();
    let layer =
        layers.find(|layer| layer.source.ends_with(number) && !layer.kind.weights().is_empty());
    let mut weights = layer.unwrap().kind.weights_mut();
    let weight = weights.remove(if slot == "0" { 0 } else { weights.len() - 1 });
    // SAFETY: the refitter has checked the type and the count.
    let bytes = unsafe { std::slice::from_raw_parts(values, weight.size()) };
    *weight = Tensor::from_storage(weight.dtype(), weight.shape(), bytes.to_vec());
    give_network(&network, give, to);
}

/// The network with these shapes for its inputs, and the inputs whose pointers are not null.
fn load(
    network: *const u8,
    size: usize,
    shapes: *const TrtDims,
    inputs: *const *const u8,
) -> (Network, Values) {
    let (mut network, mut values) = (deserialize(network, size), Values::new());
    for (index, port) in network.inputs.iter().enumerate() {
        // SAFETY: there is a shape and a pointer for each input.
        let (dims, start) = unsafe { (*shapes.add(index), *inputs.add(index)) };
        let ty = &mut network.tensors[port.tensor.index()];
        ty.shape = dims.lengths[..dims.rank as usize].iter().map(|&size| size.into()).collect();
        let shape = ty.fixed_shape().unwrap();
        if !start.is_null() {
            // SAFETY: the runtime has checked that the tensor lies within an allocation.
            let bytes = unsafe {
                std::slice::from_raw_parts(start, Tensor::size_in_bytes(ty.dtype, &shape).unwrap())
            };
            values.insert(port.tensor, Tensor::from_storage(ty.dtype, &shape, bytes.to_vec()));
        }
    }
    (network, values)
}

#[unsafe(no_mangle)]
extern "C" fn stand_in_evaluate(
    network: *const u8,
    size: usize,
    shapes: *const TrtDims,
    inputs: *const *const u8,
    give: Give,
    to: *mut c_void,
) {
    let (network, values) = load(network, size, shapes, inputs);
    let inputs: Vec<_> = network.inputs.iter().map(|port| values[&port.tensor].clone()).collect();
    let result = |tensor: &Tensor| (TensorType::of(tensor).shape, tensor.bytes().to_vec());
    let outputs = trtforge_eval::run(&network, &inputs).map_err(Into::into);
    give_all(outputs.map(|outputs| outputs.iter().map(result).collect()), give, to);
}

/// Like TensorRT, it computes only what follows from shapes, constants and the inputs that decide
/// shapes. A dimension that needs more stays open.
#[unsafe(no_mangle)]
extern "C" fn stand_in_infer_shapes(
    network: *const u8,
    size: usize,
    shapes: *const TrtDims,
    inputs: *const *const u8,
    give: Give,
    to: *mut c_void,
) {
    let (mut network, mut values) = load(network, size, shapes, inputs);
    let infer = || {
        for mut layer in std::mem::take(&mut network.layers) {
            layer.inputs.truncate(if matches!(layer.kind, LayerKind::Recurrence(_)) {
                1
            } else {
                usize::MAX
            });
            let types = network.infer_outputs(&layer, &|id| values.get(&id))?;
            let operands: Vec<_> = layer.inputs.iter().map(|id| values.get(id.as_ref()?)).collect();
            let is_known =
                operands.iter().flatten().count() == layer.inputs.iter().flatten().count();
            let computed = match layer.kind {
                LayerKind::Assertion if is_known => {
                    ensure!(
                        !operands[0].unwrap().bytes().contains(&0),
                        "an assertion on shapes fails: {}",
                        layer.source
                    );
                    None
                }
                LayerKind::Shape => Dim::all_fixed(&network[layer.inputs[0].unwrap()].shape)
                    .map(|shape| vec![Tensor::vector(shape)]),
                LayerKind::ConditionalInput(_) => operands[0].map(|tensor| vec![tensor.clone()]),
                _ if is_known && layer.kind.region().is_none() => {
                    trtforge_eval::evaluate(&layer.kind, &operands).ok()
                }
                _ => None,
            };
            values.extend(layer.outputs.iter().copied().zip(computed.into_iter().flatten()));
            layer.outputs.iter().zip(types).for_each(|(id, ty)| network.tensors[id.index()] = ty);
        }
        Ok(network
            .outputs
            .iter()
            .map(|port| (network[port.tensor].shape.clone(), Vec::new()))
            .collect())
    };
    give_all({ infer }(), give, to);
}
