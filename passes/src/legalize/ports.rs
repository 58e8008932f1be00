//! Gives an engine's inputs and outputs the types that the user asks for. Where the network already
//! casts to or from such a type, the two casts then cancel.

use trtforge_layers::{Layer, LayerKind, Network, TensorType};
use trtforge_tensor::DType::{BFloat16, Float16, Float32, Int32, Int64, UInt8};

use crate::{Options, PassError};

pub(crate) fn retype(network: &mut Network, options: &Options) -> Result<(), PassError> {
    let narrowed = options
        .precision
        .map(|types| &types.policy)
        .filter(|policy| policy.narrows_ports)
        .map(|policy| policy.dtype);
    let (mut inputs, mut outputs) = (network.inputs.clone(), network.outputs.clone());
    let ports = inputs
        .iter_mut()
        .map(|port| (port, true))
        .chain(outputs.iter_mut().map(|port| (port, false)));
    for (port, is_input) in ports {
        let (inner, from) = (port.tensor, network[port.tensor].dtype);
        let wanted =
            options.port_types.get(&port.name).copied().or(narrowed.filter(|_| from == Float32));
        let Some(to) = wanted.filter(|&to| to != from && !network.state.hides(&port.name)) else {
            continue;
        };
        match (from, to) {
            (Float32 | Float16 | BFloat16, Float32 | Float16 | BFloat16)
            | (Int32 | Int64, Int32 | Int64) => {}
            (Float32 | Float16, UInt8) if is_input => {}
            _ => return Err(PassError::PortType { name: port.name.clone(), from, to }),
        }
        port.tensor = network.add_tensor(TensorType { dtype: to, ..network[inner].clone() });
        let (at, [read, written], dtype) = match is_input {
            true => (0, [port.tensor, inner], from),
            false => (network.layers.len(), [inner, port.tensor], to),
        };
        let (kind, source) = (LayerKind::Cast(dtype), port.name.as_str().into());
        network
            .layers
            .insert(at, Layer { kind, inputs: vec![Some(read)], outputs: vec![written], source });
    }
    (network.inputs, network.outputs) = (inputs, outputs);
    Ok(())
}
