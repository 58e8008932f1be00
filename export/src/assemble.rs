//! Puts the nodes of each network in its place in the outer model.

use std::collections::{HashMap, HashSet};

use trtforge_graph::{DeclaredDim, DeclaredType, Graph, Model, Node, ValueId};
use trtforge_layers::{ParserVersion, Port};

use super::opsets;
use super::writer::{BASE_OPSET, Writer, declared};
use crate::{Outer, Part};

/// The oldest IR version that has each opset from [`BASE_OPSET`] on. A newer opset is the model's own.
const IR_VERSIONS: [i64; 4] = [9, 10, 10, 11];

/// `original` is the model that was converted.
pub fn assemble(outer: &Outer, original: &Model, parser: ParserVersion) -> Result<Model, String> {
    let mut model = outer.model.clone();
    if outer.is_whole {
        declare_ports(&mut model, &outer.parts[0], original);
    }
    let own_opset = model.header.opsets.get("").filter(|_| outer.has_own_nodes);
    let (mut opset, mut written) =
        (own_opset.map_or(BASE_OPSET, |&own| own.max(BASE_OPSET)), Vec::new());
    let places: Vec<_> =
        model.graph.nodes.iter().filter(|node| node.kind == outer.placeholder).cloned().collect();
    let mut aliases = HashMap::new();
    for (place, part) in places.iter().zip(&outer.parts) {
        let (nodes, needed) = write_part(&mut model, place, part, parser, &mut aliases);
        written.push(nodes);
        opset = opset.max(needed);
    }
    opsets::raise(&mut model, opset)?;
    let mut written = written.into_iter();
    let in_place = |node: Node| {
        if node.kind == outer.placeholder { written.next().unwrap_or_default() } else { vec![node] }
    };
    model.graph.nodes = model.graph.nodes.drain(..).flat_map(in_place).collect();
    rename(&mut model.graph, &aliases);

    let ir_version = IR_VERSIONS[IR_VERSIONS.len().min((opset - BASE_OPSET) as usize + 1) - 1];
    model.header.ir_version =
        if outer.has_own_nodes { model.header.ir_version.max(ir_version) } else { ir_version };
    model.header.metadata = original.header.metadata.clone();
    model.normalize().map_err(|error| format!("the exported graph is malformed: {error}"))?;
    Ok(model)
}

/// A whole model has the engine's types, and the model's names for its dimensions.
fn declare_ports(model: &mut Model, part: &Part, original: &Model) {
    let (network, mut names) = (part.network, Vec::new());
    for ((&id, port), input) in model.graph.inputs.iter().zip(&network.inputs).zip(&part.inputs) {
        let mut ty = declared(&network[port.tensor]);
        let dims = ty.shape.iter_mut().flatten().zip(&network[port.tensor].shape).zip(&input.dims);
        // TensorRT-RTX fails where a named dimension meets an unnamed one.
        for ((declared, dim), (name, _)) in dims.filter(|((_, dim), _)| dim.fixed().is_none()) {
            *declared = DeclaredDim::Named(name.clone());
            names.push((dim, name.clone()));
        }
        model.values[id.index()].declared = Some(ty);
    }
    // Runtimes take dimensions of one name to be equal, so the model's other names stay only if that is proven.
    for ((&id, port), &own) in
        model.graph.outputs.iter().zip(&network.outputs).zip(&original.graph.outputs)
    {
        let (mut ty, own) = (
            declared(&network[port.tensor]),
            original[own].declared.as_ref().and_then(|ty| ty.shape.as_ref()),
        );
        for (axis, (declared, dim)) in
            ty.shape.iter_mut().flatten().zip(&network[port.tensor].shape).enumerate()
        {
            let name = match own.and_then(|own| own.get(axis)) {
                _ if dim.fixed().is_some() => None,
                Some(DeclaredDim::Named(name))
                    if names.iter().all(|(other, taken)| taken != name || *other == dim) =>
                {
                    Some(name)
                }
                _ => names.iter().find(|(other, _)| *other == dim).map(|(_, name)| name),
            };
            if let Some(name) = name.cloned() {
                *declared = DeclaredDim::Named(name.clone());
                names.push((dim, name));
            }
        }
        model.values[id.index()].declared = Some(ty);
    }
}

/// The nodes that take the place of a part's node, and the opset that they need. `aliases` gets
/// each of its outputs that is just another value.
fn write_part(
    model: &mut Model,
    place: &Node,
    part: &Part,
    parser: ParserVersion,
    aliases: &mut HashMap<ValueId, ValueId>,
) -> (Vec<Node>, u32) {
    let (network, inputs): (_, Vec<_>) =
        (part.network, place.inputs.iter().flatten().copied().collect());
    let mut writer = Writer::new(model, network, &inputs, parser);
    let type_outside = |writer: &Writer, id: ValueId, port: &Port| {
        writer.model[id]
            .declared
            .as_ref()
            .map_or(network[port.tensor].dtype, |ty: &DeclaredType| ty.dtype)
    };
    for (&id, port) in inputs.iter().zip(&network.inputs) {
        writer.source = port.name.as_str().into();
        let inside = writer.cast(id, type_outside(&writer, id, port), network[port.tensor].dtype);
        writer.scope().values.insert(port.tensor, inside);
    }
    let results = writer.guarded_outputs(&part.inputs);
    let mut renamed = Vec::new();
    for ((&id, port), result) in place.outputs.iter().zip(&network.outputs).zip(results) {
        let Some(id) = id else { continue };
        writer.source = port.name.as_str().into();
        renamed.push((
            writer.cast(result, network[port.tensor].dtype, type_outside(&writer, id, port)),
            id,
        ));
    }
    let (mut graph, opset) = (
        Graph { nodes: std::mem::take(&mut writer.scope().nodes), ..Graph::default() },
        writer.opset,
    );
    // A result that a node computes becomes the output itself.
    let mut computed: HashSet<_> = graph.nodes.iter().flat_map(Node::writes).collect();
    let (direct, copied): (Vec<_>, Vec<_>) =
        renamed.into_iter().partition(|(result, _)| computed.remove(result));
    let direct: HashMap<_, _> = direct.into_iter().collect();
    rename(&mut graph, &direct);
    for (result, id) in copied {
        let result = *direct.get(&result).or(aliases.get(&result)).unwrap_or(&result);
        // Only the model's outputs get an Identity, since ONNX Runtime's optimizer trips on inner ones.
        if model.graph.outputs.contains(&id) {
            graph.nodes.push(Node::new(&model[id].name, "Identity", opset, &[result], &[id]));
        } else {
            aliases.insert(id, result);
        }
    }
    (graph.nodes, opset)
}

fn rename(graph: &mut Graph, names: &HashMap<ValueId, ValueId>) {
    for node in &mut graph.nodes {
        node.inputs
            .iter_mut()
            .chain(&mut node.outputs)
            .flatten()
            .for_each(|id| *id = *names.get(id).unwrap_or(id));
        node.subgraphs_mut().for_each(|inner| rename(inner, names));
    }
    graph.outputs.iter_mut().for_each(|id| *id = *names.get(id).unwrap_or(id));
}
