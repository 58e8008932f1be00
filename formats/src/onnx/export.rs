//! From our graph back to ONNX's.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use prost::Message;
use trtforge_graph::{Attribute, DeclaredDim, Graph, Model, Node, ValueId};

use super::proto::{self, AttributeType};
use super::{dtype_to_code, tensor_to_proto};
use crate::Parsed;

/// Protocol buffers' limit.
pub const LARGEST_FILE: usize = i32::MAX as usize;
/// Runtimes read shapes and indices from the model's own file only.
const SMALLEST_EXTERNAL: usize = 1024;
/// Before it, every weight had to be an input too.
const OLDEST_IR: i64 = 4;

pub struct Exported(proto::Model);

/// Writes every type that the model declares.
pub fn export(model: &Model) -> Result<Exported, String> {
    let mut model = model.clone();
    model.make_names_unique();
    let mut exporter = Exporter { model: &model, opsets: model.header.opsets.clone() };
    let graph = Some(exporter.graph(&model.graph)?);
    let opset =
        |(domain, version): (String, u32)| proto::OperatorSet { domain, version: version.into() };
    Ok(Exported(proto::Model {
        ir_version: model.header.ir_version.max(OLDEST_IR),
        graph,
        opset_import: exporter.opsets.into_iter().map(opset).collect(),
        metadata_props: model
            .header
            .metadata
            .iter()
            .map(|(key, value)| entry(key, value))
            .collect(),
        functions: Vec::new(),
    }))
}

fn entry(key: &str, value: impl ToString) -> proto::Entry {
    proto::Entry { key: key.into(), value: value.to_string() }
}

impl Exported {
    pub fn size(&self) -> usize {
        self.0.encoded_len()
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.0.encode_to_vec()
    }

    /// Writes `model.onnx` and, if that would be too large, `model.data`. Gives the former's path.
    pub fn write_into(mut self, folder: &Path) -> io::Result<PathBuf> {
        if self.size() > LARGEST_FILE {
            let (name, parts) = self.move_weights_out(|_| "model.data".into());
            let mut file = File::create(folder.join(name))?;
            parts.iter().try_for_each(|part| file.write_all(part))?;
        }
        let path = folder.join("model.onnx");
        fs::write(&path, self.bytes()).map(|()| path)
    }

    /// Refers to the weights as external data, and gives the parts that make up that file.
    /// `location` names the file, given those parts.
    pub fn move_weights_out(
        &mut self,
        location: impl FnOnce(&[Bytes]) -> String,
    ) -> (String, Vec<Bytes>) {
        let is_large = |tensor: &&mut proto::Tensor| {
            tensor.raw_data.as_ref().is_some_and(|data| data.len() >= SMALLEST_EXTERNAL)
        };
        let mut tensors: Vec<_> = self
            .0
            .graph
            .iter_mut()
            .flat_map(|graph| &mut graph.initializer)
            .filter(is_large)
            .collect();
        let parts: Vec<_> =
            tensors.iter_mut().filter_map(|tensor| tensor.raw_data.take()).collect();
        let (location, mut offset) = (location(&parts), 0);
        for (tensor, part) in tensors.into_iter().zip(&parts) {
            tensor.is_external = true;
            tensor.external_data = vec![
                entry("location", &location),
                entry("offset", offset),
                entry("length", part.len()),
            ];
            offset += part.len();
        }
        (location, parts)
    }
}

struct Exporter<'m> {
    model: &'m Model,
    opsets: BTreeMap<String, u32>,
}

impl Exporter<'_> {
    fn graph(&mut self, graph: &Graph) -> Parsed<proto::Graph> {
        let model = self.model;
        let inner =
            graph.nodes.iter().flat_map(Node::writes).filter(|&id| model[id].declared.is_some());
        Ok(proto::Graph {
            name: "graph".into(),
            node: graph.nodes.iter().map(|node| self.node(node)).collect::<Parsed<_>>()?,
            initializer: graph
                .constants
                .iter()
                .map(|(id, tensor)| tensor_to_proto(&model[*id].name, tensor))
                .collect(),
            input: graph.inputs.iter().map(|&id| self.info(id)).collect(),
            output: graph.outputs.iter().map(|&id| self.info(id)).collect(),
            value_info: inner.map(|id| self.info(id)).collect(),
            sparse_initializer: Vec::new(),
        })
    }

    fn info(&self, id: ValueId) -> proto::ValueInfo {
        let dim = |dim: &DeclaredDim| match dim {
            DeclaredDim::Fixed(length) => {
                proto::Dimension { dim_value: Some(*length as i64), dim_param: None }
            }
            DeclaredDim::Named(name) => {
                proto::Dimension { dim_value: None, dim_param: Some(name.clone()) }
            }
            DeclaredDim::Unknown => proto::Dimension::default(),
        };
        let r#type = self.model[id].declared.as_ref().map(|declared| {
            let shape = declared
                .shape
                .as_ref()
                .map(|shape| proto::Shape { dim: shape.iter().map(dim).collect() });
            proto::Type {
                tensor_type: Some(proto::TensorType {
                    elem_type: dtype_to_code(declared.dtype),
                    shape,
                }),
            }
        });
        proto::ValueInfo { name: self.model[id].name.clone(), r#type }
    }

    fn node(&mut self, node: &Node) -> Parsed<proto::Node> {
        let key = node.kind.key();
        let (domain, operator) = key.rsplit_once("::").unwrap_or(("", &key));
        self.opsets.entry(domain.into()).or_insert(node.opset);
        let names = |ids: &[Option<ValueId>]| -> Vec<_> {
            ids.iter()
                .map(|id| id.map_or(String::new(), |id| self.model[id].name.clone()))
                .collect()
        };
        let (input, mut output) = (names(&node.inputs), names(&node.outputs));
        for &position in &node.unread_outputs {
            output[position] = format!("{}~unread {position}", node.name);
        }
        let attribute = |(name, value): &(String, Attribute)| {
            self.attribute(name, value)
                .map_err(|problem| format!("node `{}`: {problem}", node.name))
        };
        Ok(proto::Node {
            input,
            output,
            name: node.name.clone(),
            op_type: operator.into(),
            attribute: node.attributes.iter().map(attribute).collect::<Parsed<_>>()?,
            domain: domain.into(),
            overload: String::new(),
        })
    }

    fn attribute(&mut self, name: &str, value: &Attribute) -> Parsed<proto::Attribute> {
        let of = |kind: AttributeType| proto::Attribute {
            name: name.into(),
            r#type: kind as i32,
            ..Default::default()
        };
        Ok(match value {
            Attribute::Int(i) => proto::Attribute { i: Some(*i), ..of(AttributeType::Int) },
            Attribute::Ints(ints) => {
                proto::Attribute { ints: ints.clone(), ..of(AttributeType::Ints) }
            }
            Attribute::Float(f) => proto::Attribute { f: Some(*f), ..of(AttributeType::Float) },
            Attribute::Floats(floats) => {
                proto::Attribute { floats: floats.clone(), ..of(AttributeType::Floats) }
            }
            Attribute::String(text) => {
                proto::Attribute { s: Some(text.clone().into()), ..of(AttributeType::String) }
            }
            Attribute::Bytes(bytes) => {
                proto::Attribute { s: Some(bytes.clone()), ..of(AttributeType::String) }
            }
            Attribute::Strings(texts) => proto::Attribute {
                strings: texts.iter().cloned().map(Bytes::from).collect(),
                ..of(AttributeType::Strings)
            },
            Attribute::Tensor(tensor) => proto::Attribute {
                t: Some(tensor_to_proto("", tensor).into()),
                ..of(AttributeType::Tensor)
            },
            Attribute::Graph(graph) => {
                proto::Attribute { g: Some(self.graph(graph)?.into()), ..of(AttributeType::Graph) }
            }
            Attribute::Other => {
                return Err(format!("attribute `{name}` is of a type that trtforge cannot write"));
            }
        })
    }
}
