use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Index, IndexMut};

use trtforge_tensor::{DType, Tensor};

use crate::{Attribute, OpKind, SourceFile};

/// A value of a [`Model`]. Subgraphs share one numbering, so a captured value is just its id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ValueId(u32);

impl ValueId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeclaredDim {
    Fixed(usize),
    Named(String),
    Unknown,
}

impl DeclaredDim {
    pub fn fixed(&self) -> Option<usize> {
        if let DeclaredDim::Fixed(length) = self { Some(*length) } else { None }
    }
}

impl fmt::Display for DeclaredDim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            DeclaredDim::Fixed(length) => write!(f, "{length}"),
            DeclaredDim::Named(name) => f.write_str(name),
            DeclaredDim::Unknown => f.write_str("?"),
        }
    }
}

/// A tensor's type as the file declares it. Converters infer types and do not rely on this one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeclaredType {
    pub dtype: DType,
    /// `None` if even the rank is unknown.
    pub shape: Option<Vec<DeclaredDim>>,
}

impl DeclaredType {
    pub fn of(tensor: &Tensor) -> Self {
        Self {
            dtype: tensor.dtype(),
            shape: Some(tensor.shape().iter().copied().map(DeclaredDim::Fixed).collect()),
        }
    }
}

#[derive(Clone, Debug)]
pub struct ValueInfo {
    pub name: String,
    /// `None` if the file declares no type, or the value is not a tensor.
    pub declared: Option<DeclaredType>,
}

#[derive(Clone, Debug)]
pub struct Node {
    /// The node's name in the file, or else the name of its first output.
    pub name: String,
    pub kind: OpKind,
    /// The version of the node's operator set that the model imports.
    pub opset: u32,
    /// `None` stands for an optional input that is left out.
    pub inputs: Vec<Option<ValueId>>,
    pub outputs: Vec<Option<ValueId>>,
    /// The positions of outputs that the file has, and that are `None` because nothing reads them.
    pub unread_outputs: Vec<usize>,
    pub attributes: Vec<(String, Attribute)>,
}

impl Node {
    pub fn new(
        name: &str,
        operator: &str,
        opset: u32,
        inputs: &[ValueId],
        outputs: &[ValueId],
    ) -> Self {
        let [inputs, outputs] =
            [inputs, outputs].map(|ids| ids.iter().copied().map(Some).collect());
        Self {
            name: name.into(),
            kind: OpKind::named(operator),
            opset,
            inputs,
            outputs,
            unread_outputs: Vec::new(),
            attributes: Vec::new(),
        }
    }

    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|(key, _)| key == name).map(|(_, attribute)| attribute)
    }

    /// The node's outputs, without those that are left out.
    pub fn writes(&self) -> impl Iterator<Item = ValueId> {
        self.outputs.iter().flatten().copied()
    }

    pub fn subgraphs(&self) -> impl Iterator<Item = &Graph> {
        self.attributes.iter().filter_map(|(_, attribute)| match attribute {
            Attribute::Graph(graph) => Some(graph),
            _ => None,
        })
    }

    pub fn subgraphs_mut(&mut self) -> impl Iterator<Item = &mut Graph> {
        self.attributes.iter_mut().filter_map(|(_, attribute)| match attribute {
            Attribute::Graph(graph) => Some(graph),
            _ => None,
        })
    }

    /// The node itself, and the nodes of its subgraphs at any depth.
    pub fn with_inner_nodes(&self) -> Vec<&Node> {
        let inner =
            self.subgraphs().flat_map(|graph| &graph.nodes).flat_map(Node::with_inner_nodes);
        inner.chain([self]).collect()
    }

    /// The node's inputs, and the values that its subgraphs capture.
    pub fn reads(&self) -> impl Iterator<Item = ValueId> {
        self.inputs.iter().flatten().copied().chain(self.subgraphs().flat_map(Graph::captures))
    }
}

#[derive(Clone, Debug, Default)]
pub struct Graph {
    pub inputs: Vec<ValueId>,
    pub constants: Vec<(ValueId, Tensor)>,
    pub nodes: Vec<Node>,
    pub outputs: Vec<ValueId>,
}

impl Graph {
    /// The values that this graph reads from enclosing graphs, in order of id.
    pub fn captures(&self) -> Vec<ValueId> {
        let produced = self.nodes.iter().flat_map(|node| node.outputs.iter().flatten());
        let constants = self.constants.iter().map(|(id, _)| id);
        let defined: rustc_hash::FxHashSet<_> =
            self.inputs.iter().chain(constants).chain(produced).collect();
        let read = self.nodes.iter().flat_map(Node::reads).chain(self.outputs.iter().copied());
        let mut captures: Vec<_> = read.filter(|id| !defined.contains(id)).collect();
        captures.sort_unstable();
        captures.dedup();
        captures
    }

    /// The size of the graph's constants and tensor attributes, those of subgraphs included.
    pub fn weight_bytes(&self) -> usize {
        let of_attribute = |(_, attribute): &(String, Attribute)| match attribute {
            Attribute::Tensor(tensor) => tensor.size(),
            Attribute::Graph(graph) => graph.weight_bytes(),
            _ => 0,
        };
        let attributes = self.nodes.iter().flat_map(|node| &node.attributes).map(of_attribute);
        self.constants.iter().map(|(_, tensor)| tensor.size()).chain(attributes).sum()
    }

    /// Copies those weights, so that they no longer change with the files that they were mapped from.
    pub fn copy_weights(&mut self) {
        self.constants.iter_mut().for_each(|(_, tensor)| *tensor = tensor.copied());
        for (_, attribute) in self.nodes.iter_mut().flat_map(|node| &mut node.attributes) {
            match attribute {
                Attribute::Tensor(tensor) => *tensor = tensor.copied(),
                Attribute::Bytes(bytes) => *bytes = bytes.to_vec().into(),
                Attribute::Graph(graph) => graph.copy_weights(),
                _ => {}
            }
        }
    }

    /// The number of nodes, those of subgraphs included.
    pub fn node_count(&self) -> usize {
        self.nodes.len()
            + self.nodes.iter().flat_map(Node::subgraphs).map(Graph::node_count).sum::<usize>()
    }
}

#[derive(Clone, Debug, Default)]
pub struct Model {
    pub graph: Graph,
    pub values: Vec<ValueInfo>,
    /// The inputs that have a default value in the file. Each is among the graph's constants.
    pub defaults: Vec<ValueId>,
    /// The files that the weights are memory-mapped from.
    pub files: Vec<SourceFile>,
    pub header: Header,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    #[default]
    Onnx,
    TensorFlow,
}

impl Format {
    /// Whether this format's nodes can run on ONNX Runtime only after expansion into the ONNX
    /// operators that their converters apply.
    pub fn expands_to_onnx(self) -> bool {
        self != Self::Onnx
    }
}

/// What a model file holds besides its graph. A model exported from this one keeps the header.
#[derive(Clone, Debug, Default)]
pub struct Header {
    pub format: Format,
    pub ir_version: i64,
    /// The opset version of each domain. The standard domain is the empty string.
    pub opsets: BTreeMap<String, u32>,
    pub metadata: BTreeMap<String, String>,
}

impl Model {
    pub fn names(&self, values: &[ValueId]) -> Vec<&str> {
        values.iter().map(|&id| self[id].name.as_str()).collect()
    }

    /// Turns each input with a default into an ordinary input, if `is_given` accepts its name.
    pub fn override_defaults(&mut self, is_given: impl Fn(&str) -> bool) {
        for id in self.defaults.extract_if(.., |id| is_given(&self.values[id.index()].name)) {
            self.graph.constants.retain(|(constant, _)| *constant != id);
            self.graph.inputs.push(id);
        }
    }

    pub fn add_value(&mut self, name: &str, declared: Option<DeclaredType>) -> ValueId {
        self.values.push(ValueInfo { name: name.to_owned(), declared });
        ValueId(u32::try_from(self.values.len() - 1).expect("memory runs out before ids do"))
    }
}

impl Index<ValueId> for Model {
    type Output = ValueInfo;

    fn index(&self, id: ValueId) -> &ValueInfo {
        &self.values[id.index()]
    }
}

impl IndexMut<ValueId> for Model {
    fn index_mut(&mut self, id: ValueId) -> &mut ValueInfo {
        &mut self.values[id.index()]
    }
}
