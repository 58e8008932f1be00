//! The stored form of a partition: an ONNX model in which each segment is an `EPContext` node that
//! holds its engine.

use std::path::Path;

use bytes::Bytes;
use trtforge_formats::ReadError;
use trtforge_formats::onnx::{dtype_to_code, export, read_beside};
use trtforge_graph::{Attribute, DeclaredType, Model, Node, SourceFile, ValueId};
use trtforge_layers::Port;
use trtforge_tensor::with_threads;

use crate::onnx_runtime::{OrtModel, Purpose};
use crate::partition::{Partition, is_segment, segment_name, segment_nodes};
#[cfg(feature = "tensorrt")]
use crate::tokenizer::TextFiles;
use crate::{Error, Result, Segment};

/// Users keep these files. A change that older files do not open under needs a new number, and a
/// migration in [`read_engines`].
const FORMAT: u32 = 1;
/// Format 1, for one engine with state. The files that came with its decoder are in the metadata.
const FORMAT_WITH_TEXT: u32 = 2;
/// Format 2, for an engine without its weights. The metadata says where they are.
const FORMAT_STRIPPED: u32 = 3;
const FORMAT_KEY: &str = "trtforge.format";

/// The execution provider of ONNX Runtime's that a node names as its source, so that no other takes it.
#[derive(Clone, Copy)]
pub enum Provider {
    Rtx,
    Enterprise,
}

impl Provider {
    fn name(self) -> &'static str {
        match self {
            Self::Rtx => "NvTensorRTRTXExecutionProvider",
            Self::Enterprise => "TensorrtExecutionProvider",
        }
    }
}

/// The partition's model, with one plan for each segment. `version` is that of the TensorRT that built them.
/// The result needs none of the original's files.
pub fn with_engines(
    partition: &Partition,
    plans: &[Bytes],
    provider: Provider,
    version: &str,
) -> Model {
    let (mut model, mut segments) =
        (Model::clone(&partition.outer), partition.segments.iter().enumerate());
    model.graph.copy_weights();
    model.header.metadata.insert(FORMAT_KEY.into(), FORMAT.to_string());
    for mut node in std::mem::take(&mut model.graph.nodes) {
        let mut after = Vec::new();
        if let Some((number, segment)) = is_segment(node.kind).then(|| segments.next()).flatten() {
            let attributes = [
                ("ep_sdk_version", Attribute::String(version.into())),
                // As each provider writes it.
                ("main_context", Attribute::Int(matches!(provider, Provider::Enterprise).into())),
                ("partition_name", Attribute::String(segment_name(number))),
                ("source", Attribute::String(provider.name().into())),
            ];
            node.attributes = attributes.map(|(name, value)| (name.into(), value)).into();
            set_engine(&mut node, Attribute::Bytes(plans[number].clone()));
            after = cast_retyped_ports(&mut model, &mut node, segment);
        }
        model.graph.nodes.push(node);
        model.graph.nodes.extend(after);
    }
    model
}

/// Keeps a decoder's tokenizer with the model that holds its engine.
#[cfg(feature = "tensorrt")]
pub(crate) fn with_text(mut model: Model, files: &TextFiles) -> Model {
    files.embed_in(&mut model);
    model.header.metadata.insert(FORMAT_KEY.into(), FORMAT_WITH_TEXT.to_string());
    model
}

pub(super) fn mark_stripped(model: &mut Model) {
    model.header.metadata.insert(FORMAT_KEY.into(), FORMAT_STRIPPED.to_string());
}

/// `engine` is a plan's bytes, or the name of its file.
fn set_engine(node: &mut Node, engine: Attribute) {
    let is_embedded = Attribute::Int(matches!(engine, Attribute::Bytes(_)).into());
    let attributes = [("embed_mode".into(), is_embedded), ("ep_cache_context".into(), engine)];
    node.attributes.retain(|(name, _)| attributes.iter().all(|(replaced, _)| name != replaced));
    node.attributes.splice(..0, attributes);
}

/// Adds the casts of the node's inputs to the graph, and returns those of its outputs.
fn cast_retyped_ports(model: &mut Model, node: &mut Node, segment: &Segment) -> Vec<Node> {
    let (network, opset) = (&segment.network, model.header.opsets.get("").copied().unwrap_or(13));
    let mut casts = |ids: &mut [Option<ValueId>], ports: &[Port], is_input: bool| -> Vec<Node> {
        let cast = |(id, port): (&mut ValueId, &Port)| {
            let (dtype, declared) = (network[port.tensor].dtype, model[*id].declared.clone()?);
            let in_engine = (dtype != declared.dtype)
                .then(|| model.add_value(&port.name, Some(DeclaredType { dtype, ..declared })))?;
            let (from, to, dtype) =
                if is_input { (*id, in_engine, dtype) } else { (in_engine, *id, declared.dtype) };
            *id = in_engine;
            let attributes = vec![("to".into(), Attribute::Int(dtype_to_code(dtype).into()))];
            Some(Node { attributes, ..Node::new(&port.name, "Cast", opset, &[from], &[to]) })
        };
        ids.iter_mut().flatten().zip(ports).filter_map(cast).collect()
    };
    let before = casts(&mut node.inputs, &network.inputs, true);
    let after = casts(&mut node.outputs, &network.outputs, false);
    model.graph.nodes.extend(before);
    after
}

/// Fails if ONNX Runtime cannot load the nodes that are left to it.
pub fn check_nodes_outside(partition: &Partition) -> Result<()> {
    if !partition.has_nodes_outside() {
        return Ok(());
    }
    let mut outside = Model::clone(&partition.outer);
    let (segments, nodes): (Vec<_>, Vec<_>) =
        outside.graph.nodes.drain(..).partition(|node| is_segment(node.kind));
    outside.graph.inputs.extend(segments.iter().flat_map(Node::writes));
    outside.graph.outputs = nodes.iter().flat_map(Node::writes).collect();
    outside.graph.nodes = nodes;
    match OrtModel::of(&outside, Purpose::Reference) {
        Err(Error::OnnxRuntime(reason)) => Err(Error::Partition(format!(
            "ONNX Runtime cannot load the nodes that stay outside TensorRT: {reason}"
        ))),
        loaded => loaded.map(drop),
    }
}

pub struct EncodedFiles {
    pub model: Vec<u8>,
    /// The name and the parts of each file that goes beside the model.
    pub beside: Vec<(String, Vec<Bytes>)>,
}

/// The name follows from the contents, so a new file never damages an earlier model.
pub(crate) fn name_for(model_name: &str, parts: &[Bytes], extension: &str) -> String {
    let mut hasher = blake3::Hasher::new();
    with_threads(|| parts.iter().for_each(|part| _ = hasher.update_rayon(part)));
    // The providers refuse a path with two dots in a row.
    let stem: Vec<_> = model_name.split('.').filter(|part| !part.is_empty()).collect();
    format!("{}.{}.{extension}", stem.join("."), &hasher.finalize().to_hex()[..16])
}

/// Everything goes into the model's own file if that stays within `largest_file` bytes. Otherwise
/// the engines, and then the weights, go beside it.
pub fn encode(
    model: &Model,
    plans: &[Bytes],
    model_name: &str,
    largest_file: usize,
) -> Result<EncodedFiles> {
    let export_with = |engines: Vec<Attribute>| {
        let mut model = model.clone();
        let nodes = model.graph.nodes.iter_mut().filter(|node| is_segment(node.kind));
        nodes.zip(engines).for_each(|(node, engine)| set_engine(node, engine));
        export(&model).map_err(Error::Partition)
    };
    let whole = export_with(plans.iter().cloned().map(Attribute::Bytes).collect())?;
    if whole.size() <= largest_file {
        return Ok(EncodedFiles { model: whole.bytes(), beside: Vec::new() });
    }
    let file = |plan: &Bytes| {
        (name_for(model_name, std::slice::from_ref(plan), "engine"), vec![plan.clone()])
    };
    let mut beside: Vec<_> = plans.iter().map(file).collect();
    let mut exported =
        export_with(beside.iter().map(|(name, _)| Attribute::String(name.clone())).collect())?;
    if exported.size() > largest_file {
        beside.push(exported.move_weights_out(|parts| name_for(model_name, parts, "data")));
    }
    if exported.size() > largest_file {
        let problem = "the weights inside the subgraphs that stay on ONNX Runtime exceed the size of an ONNX file";
        return Err(Error::Partition(problem.into()));
    }
    Ok(EncodedFiles { model: exported.bytes(), beside })
}

/// The plan of each `EPContext` node of the model at `path`, in order. Their files join the model's.
pub fn read_engines(model: &mut Model, path: &Path) -> Result<Vec<Bytes>> {
    let unusable = |problem: String| Error::Read(ReadError { path: path.to_owned(), problem });
    if let Some(format) = model.header.metadata.get(FORMAT_KEY).filter(|format| {
        ![FORMAT, FORMAT_WITH_TEXT, FORMAT_STRIPPED].map(|known| known.to_string()).contains(format)
    }) {
        return Err(unusable(format!("it has format {format}, which needs a newer trtforge")));
    }
    let mut files = Vec::new();
    let plan = |node: &Node| {
        if let Some(Attribute::String(source)) = node.attribute("source")
            && ![Provider::Rtx, Provider::Enterprise]
                .iter()
                .any(|provider| provider.name() == source)
        {
            return Err(unusable(format!(
                "node `{}` is for {source}, not for TensorRT",
                node.name
            )));
        }
        match (node.attribute("embed_mode"), node.attribute("ep_cache_context")) {
            (Some(Attribute::Int(0)), Some(Attribute::String(location))) => {
                files.push(SourceFile::at(&path.with_file_name(location)));
                Ok(read_beside(path, location)?)
            }
            (_, Some(Attribute::Bytes(plan))) => Ok(plan.clone()),
            _ => Err(unusable(format!("node `{}` holds no engine", node.name))),
        }
    };
    let plans = segment_nodes(model).map(plan).collect();
    model.files.extend(files);
    plans
}
