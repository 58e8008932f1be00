//! A plan as an ONNX model, in which each segment is an `EPContext` node that holds its engine.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use bytes::Bytes;
use trtforge_formats::onnx::{dtype_to_code, export, read_beside};
use trtforge_graph::{Attribute, DeclaredType, Model, Node, ValueId};
use trtforge_layers::Port;

use crate::execute::{is_segment, segment_nodes};
use crate::onnx_runtime::{Session, Use};
use crate::{Error, Plan, Result, Segment};

/// Users keep these files. A change that older files do not open under needs a new number, and a
/// migration in [`saved_engines`].
const FORMAT: u32 = 1;
const FORMAT_KEY: &str = "trtforge.format";

/// The execution provider of ONNX Runtime's that can load the engines.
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

pub struct SavedFiles {
    pub model: Vec<u8>,
    /// The name and the parts of each file that goes beside the model.
    pub beside: Vec<(String, Vec<Bytes>)>,
}

/// The name follows from the contents, so a new file never damages an earlier model.
fn name_for(model_name: &str, parts: &[Bytes], extension: &str) -> String {
    let mut hasher = DefaultHasher::new();
    parts.hash(&mut hasher);
    // The providers refuse a path with two dots in a row.
    let stem: Vec<_> = model_name.split('.').filter(|part| !part.is_empty()).collect();
    format!("{}.{:016x}.{extension}", stem.join("."), hasher.finish())
}

impl Plan {
    /// Everything goes into the model if that stays within `largest_file` bytes.
    pub fn save(
        &self,
        engines: &[Bytes],
        provider: Provider,
        version: &str,
        model_name: &str,
        largest_file: usize,
    ) -> Result<SavedFiles> {
        let with = |contexts: Vec<Attribute>| {
            export(&self.with_contexts(contexts, provider, version)).map_err(Error::Unfit)
        };
        let whole = with(engines.iter().cloned().map(Attribute::Bytes).collect())?;
        if whole.size() <= largest_file {
            return Ok(SavedFiles { model: whole.bytes(), beside: Vec::new() });
        }
        let file = |engine: &Bytes| {
            (name_for(model_name, std::slice::from_ref(engine), "engine"), vec![engine.clone()])
        };
        let mut beside: Vec<_> = engines.iter().map(file).collect();
        let mut exported =
            with(beside.iter().map(|(name, _)| Attribute::String(name.clone())).collect())?;
        if exported.size() > largest_file {
            beside.push(exported.move_weights_out(|parts| name_for(model_name, parts, "data")));
        }
        if exported.size() > largest_file {
            return Err(Error::Unfit(
                "the weights inside the subgraphs that stay on \
                ONNX Runtime exceed the size of an ONNX file"
                    .into(),
            ));
        }
        Ok(SavedFiles { model: exported.bytes(), beside })
    }

    fn with_contexts(&self, contexts: Vec<Attribute>, provider: Provider, version: &str) -> Model {
        let (mut model, mut segments) = (self.outer.clone(), self.segments.iter().zip(contexts));
        model.header.metadata.insert(FORMAT_KEY.into(), FORMAT.to_string());
        for mut node in std::mem::take(&mut model.graph.nodes) {
            let mut after = Vec::new();
            if let Some((segment, context)) =
                is_segment(node.kind).then(|| segments.next()).flatten()
            {
                node.attributes = [
                    ("embed_mode", Attribute::Int(matches!(context, Attribute::Bytes(_)).into())),
                    ("ep_cache_context", context),
                    ("ep_sdk_version", Attribute::String(version.into())),
                    // As each provider writes it.
                    (
                        "main_context",
                        Attribute::Int(matches!(provider, Provider::Enterprise).into()),
                    ),
                    ("partition_name", Attribute::String(segment.name.clone())),
                    ("source", Attribute::String(provider.name().into())),
                ]
                .map(|(name, value)| (name.into(), value))
                .into();
                after = cast_widened_ports(&mut model, &mut node, segment);
            }
            model.graph.nodes.push(node);
            model.graph.nodes.extend(after);
        }
        model
    }

    /// Fails if ONNX Runtime cannot load the nodes that are left to it.
    pub fn check_rest(&self) -> Result<()> {
        let mut rest = self.outer.clone();
        let (segments, nodes): (Vec<_>, Vec<_>) =
            rest.graph.nodes.drain(..).partition(|node| is_segment(node.kind));
        rest.graph.inputs.extend(segments.iter().flat_map(Node::writes));
        rest.graph.outputs = nodes.iter().flat_map(Node::writes).collect();
        rest.graph.nodes = nodes;
        if rest.graph.nodes.is_empty() {
            Ok(())
        } else {
            Session::of(&rest, Use::Reference).map(drop)
        }
    }
}

/// Adds the casts before the node to the graph, and gives those after it.
fn cast_widened_ports(model: &mut Model, node: &mut Node, segment: &Segment) -> Vec<Node> {
    let (network, opset) =
        (&segment.compiled.network, model.header.opsets.get("").copied().unwrap_or(13));
    let mut casts = |ids: &mut [Option<ValueId>], ports: &[Port], is_input: bool| -> Vec<Node> {
        let cast = |(id, port): (&mut ValueId, &Port)| {
            let (dtype, own) = (network[port.tensor].dtype, model[*id].declared.clone()?);
            let wide = (dtype != own.dtype)
                .then(|| model.add_value(&port.name, Some(DeclaredType { dtype, ..own })))?;
            let (from, to, dtype) =
                if is_input { (*id, wide, dtype) } else { (wide, *id, own.dtype) };
            *id = wide;
            let attributes = vec![("to".into(), Attribute::Int(dtype_to_code(dtype).into()))];
            Some(Node { attributes, ..Node::new(&port.name, "Cast", opset, &[from], &[to]) })
        };
        ids.iter_mut().flatten().zip(ports).filter_map(cast).collect()
    };
    let (before, after) = (
        casts(&mut node.inputs, &network.inputs, true),
        casts(&mut node.outputs, &network.outputs, false),
    );
    model.graph.nodes.extend(before);
    after
}

/// Whether a model holds engines.
pub fn is_saved(model: &Model) -> bool {
    segment_nodes(model).next().is_some()
}

/// The engine of each `EPContext` node of the model at `path`, in order.
pub fn saved_engines(model: &Model, path: &Path) -> Result<Vec<Bytes>> {
    let unfit = |problem: String| Error::Unfit(format!("{}: {problem}", path.display()));
    if let Some(format) =
        model.header.metadata.get(FORMAT_KEY).filter(|format| **format != FORMAT.to_string())
    {
        return Err(unfit(format!("it has format {format}, which needs a newer trtforge")));
    }
    let engine = |node: &Node| {
        if let Some(Attribute::String(source)) = node.attribute("source")
            && ![Provider::Rtx, Provider::Enterprise]
                .iter()
                .any(|provider| provider.name() == source)
        {
            return Err(unfit(format!("node `{}` is for {source}, not for TensorRT", node.name)));
        }
        Ok(match (node.attribute("embed_mode"), node.attribute("ep_cache_context")) {
            (Some(Attribute::Int(0)), Some(Attribute::String(location))) => {
                read_beside(path, location)?
            }
            (_, Some(Attribute::Bytes(engine))) => engine.clone(),
            _ => return Err(unfit(format!("node `{}` holds no engine", node.name))),
        })
    };
    segment_nodes(model).map(engine).collect()
}
