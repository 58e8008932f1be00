//! Appends the ONNX nodes of one network to a model, each in the graph where it belongs.

use std::collections::HashMap;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use trtforge_formats::onnx::dtype_to_code;
use trtforge_graph::{Attribute, DeclaredDim, DeclaredType, Graph, Model, Node, ValueId};
use trtforge_layers::{Layer, LayerKind, Network, ParserVersion, Region, TensorId, TensorType};
use trtforge_tensor::{DType, Dim, Tensor};

use super::facts::Facts;

/// The newest opset that TensorRT 10.3 names. Only types and operators that it lacks raise it.
pub(super) const BASE_OPSET: u32 = 20;
/// Constants up to this many elements are shared by their contents.
const LARGEST_LITERAL: usize = 16;

/// The main graph, a loop's body or a branch, while it is written.
#[derive(Default)]
pub(super) struct Scope {
    pub region: Option<Region>,
    pub nodes: Vec<Node>,
    pub values: FxHashMap<TensorId, ValueId>,
}

pub(super) struct Writer<'w> {
    pub model: &'w mut Model,
    pub network: &'w Network,
    pub parser: ParserVersion,
    pub facts: Facts<'w>,
    /// The main graph first. New nodes go into the last.
    pub scopes: Vec<Scope>,
    /// The model's node that new nodes are named after.
    pub source: Arc<str>,
    pub opset: u32,
    /// The model's nodes that have a matmul or a convolution, which then gets their exact name.
    with_products: FxHashSet<&'w str>,
    literals: HashMap<Tensor, ValueId>,
    /// By the address of their bytes, and their shape.
    weights: FxHashMap<(usize, DType, Vec<usize>), ValueId>,
}

pub(super) fn declared(ty: &TensorType) -> DeclaredType {
    let dim = |dim: &Dim| {
        dim.fixed().map_or(DeclaredDim::Unknown, |length| DeclaredDim::Fixed(length as usize))
    };
    DeclaredType { dtype: ty.dtype, shape: Some(ty.shape.iter().map(dim).collect()) }
}

impl<'w> Writer<'w> {
    /// `inputs` are the values of the network's inputs.
    pub fn new(
        model: &'w mut Model,
        network: &'w Network,
        inputs: &[ValueId],
        parser: ParserVersion,
    ) -> Self {
        let values =
            network.inputs.iter().map(|port| port.tensor).zip(inputs.iter().copied()).collect();
        let products = network.layers.iter().filter(|layer| layer.kind.is_product());
        let results = network.layers.iter().flat_map(|layer| &layer.outputs);
        let opset_of = |&id: &TensorId| match network[id].dtype {
            DType::Int4 => 21,
            DType::BFloat16 => 22,
            _ => BASE_OPSET,
        };
        Self {
            model,
            network,
            parser,
            facts: Facts::of(network),
            scopes: vec![Scope { values, ..Scope::default() }],
            source: "".into(),
            opset: results
                .chain(network.inputs.iter().map(|port| &port.tensor))
                .map(opset_of)
                .fold(BASE_OPSET, u32::max),
            with_products: products.map(|layer| &*layer.source).collect(),
            literals: HashMap::new(),
            weights: FxHashMap::default(),
        }
    }

    /// The outermost scope in which all that a tensor depends on is defined.
    fn depth_of(&self, id: TensorId) -> usize {
        let regions = self.facts.regions(id);
        self.scopes
            .iter()
            .rposition(|scope| scope.region.is_some_and(|region| regions.contains(&region)))
            .unwrap_or(0)
    }

    fn written(&self, id: TensorId) -> Option<ValueId> {
        self.scopes[self.depth_of(id)].values.get(&id).copied()
    }

    /// Writes the nodes that a tensor still needs. The stack is explicit, since networks are deep.
    pub fn value(&mut self, wanted: TensorId) -> ValueId {
        if let Some(tensor) = self.facts.constant(wanted) {
            return self.constant(tensor.clone());
        }
        let (mut pending, source) = (vec![wanted], self.source.clone());
        while let Some(&id) = pending.last() {
            if self.written(id).is_some() {
                pending.pop();
                continue;
            }
            let (layer, waiting) =
                (self.facts.producer(id).expect("inputs are written first"), pending.len());
            if !matches!(layer.kind, LayerKind::LoopOutput { .. } | LayerKind::ConditionalOutput(_))
            {
                let inputs = layer.inputs.iter().rev().flatten();
                pending.extend(inputs.filter(|&&id| {
                    self.facts.constant(id).is_none() && self.written(id).is_none()
                }));
            }
            if pending.len() == waiting {
                let inner = self.scopes.split_off(self.depth_of(id) + 1);
                self.source = layer.source.clone();
                let results = self.layer(layer);
                self.scope().values.extend(results);
                self.scopes.extend(inner);
            }
        }
        self.source = source;
        self.written(wanted).expect("it was just written")
    }

    pub fn scope(&mut self) -> &mut Scope {
        self.scopes.last_mut().expect("the main graph is always open")
    }

    pub fn input(&mut self, layer: &Layer, index: usize) -> ValueId {
        self.value(operand(layer, index))
    }

    pub fn input_type(&self, layer: &Layer, index: usize) -> &'w TensorType {
        &self.network[operand(layer, index)]
    }

    pub fn result_type(&self, layer: &Layer) -> &'w TensorType {
        &self.network[layer.outputs[0]]
    }

    /// An input in another shape with the same elements. A constant is stored in that shape.
    pub fn input_as(&mut self, layer: &Layer, index: usize, shape: &[usize]) -> ValueId {
        let id = operand(layer, index);
        match self.facts.constant(id) {
            Some(tensor) => self.constant(tensor.reshaped(shape)),
            None if self.network[id].fixed_shape().as_deref() == Some(shape) => self.value(id),
            None => {
                let (x, shape) =
                    (self.value(id), self.integers(shape.iter().map(|&length| length as i64)));
                self.reshape(x, shape)
            }
        }
    }

    /// ONNX takes shapes and some indices in int64 only.
    pub fn input_as_int64(&mut self, layer: &Layer, index: usize) -> ValueId {
        let id = operand(layer, index);
        match self.facts.constant(id) {
            Some(tensor) => self.constant(tensor.cast(DType::Int64)),
            None => {
                let x = self.value(id);
                self.cast(x, self.network[id].dtype, DType::Int64)
            }
        }
    }

    pub fn node_with_outputs(
        &mut self,
        operator: &str,
        inputs: &[Option<ValueId>],
        attributes: Vec<(&str, Attribute)>,
        count: usize,
    ) -> Vec<ValueId> {
        let is_product = matches!(operator, "Attention" | "Conv" | "ConvTranspose" | "MatMul");
        let name = match is_product || !self.with_products.contains(&*self.source) {
            true => self.source.to_string(),
            false => format!("{}/{operator}", self.source),
        };
        let outputs: Vec<_> =
            (0..count).map(|_| self.model.add_value(&format!("{name}_output"), None)).collect();
        let attributes = attributes.into_iter().map(|(name, value)| (name.into(), value)).collect();
        let node = Node {
            inputs: inputs.into(),
            attributes,
            ..Node::new(&name, operator, BASE_OPSET, &[], &outputs)
        };
        self.scope().nodes.push(node);
        outputs
    }

    pub fn node_with(
        &mut self,
        operator: &str,
        inputs: &[ValueId],
        attributes: Vec<(&str, Attribute)>,
    ) -> ValueId {
        let inputs: Vec<_> = inputs.iter().copied().map(Some).collect();
        self.node_with_outputs(operator, &inputs, attributes, 1)[0]
    }

    pub fn node(&mut self, operator: &str, inputs: &[ValueId]) -> ValueId {
        self.node_with(operator, inputs, Vec::new())
    }

    /// All constants are initializers of the main graph, so that they can go into an external file.
    pub fn constant(&mut self, tensor: Tensor) -> ValueId {
        let mut add = |suffix: &str| {
            let id = self.model.add_value(&format!("{}/{suffix}", self.source), None);
            self.model.graph.constants.push((id, tensor.clone()));
            id
        };
        match tensor.len() <= LARGEST_LITERAL {
            true => *self.literals.entry(tensor.clone()).or_insert_with(|| add("constant")),
            false => {
                let key = (tensor.bytes().as_ptr().addr(), tensor.dtype(), tensor.shape().to_vec());
                *self.weights.entry(key).or_insert_with(|| add("weights"))
            }
        }
    }

    pub fn number(&mut self, dtype: DType, number: f32) -> ValueId {
        self.constant(Tensor::scalar(number).cast(dtype))
    }

    pub fn integer(&mut self, number: i64) -> ValueId {
        self.constant(Tensor::scalar(number))
    }

    pub fn integers(&mut self, numbers: impl IntoIterator<Item = i64>) -> ValueId {
        self.constant(Tensor::vector(numbers.into_iter().collect()))
    }

    pub fn with_number(
        &mut self,
        operator: &str,
        x: ValueId,
        dtype: DType,
        number: f32,
    ) -> ValueId {
        let number = self.number(dtype, number);
        self.node(operator, &[x, number])
    }

    /// For the operators whose second input is their axes.
    pub fn along(&mut self, operator: &str, x: ValueId, axes: &[usize]) -> ValueId {
        let axes = self.integers(axes.iter().map(|&axis| axis as i64));
        self.node(operator, &[x, axes])
    }

    /// Between the types that every layer takes.
    pub fn cast(&mut self, x: ValueId, from: DType, to: DType) -> ValueId {
        if from == to {
            x
        } else {
            self.node_with("Cast", &[x], vec![("to", i64::from(dtype_to_code(to)).into())])
        }
    }

    /// For the operators that a parser or a runtime does not take on booleans.
    pub fn on_numbers(
        &mut self,
        dtype: DType,
        inputs: &[ValueId],
        apply: impl FnOnce(&mut Self, &[ValueId]) -> ValueId,
    ) -> ValueId {
        let wide = if dtype == DType::Bool { DType::Int32 } else { dtype };
        let inputs: Vec<_> = inputs.iter().map(|&x| self.cast(x, dtype, wide)).collect();
        let result = apply(self, &inputs);
        self.cast(result, wide, dtype)
    }

    /// A 0 in `shape` means 0.
    pub fn reshape(&mut self, x: ValueId, shape: ValueId) -> ValueId {
        self.node_with("Reshape", &[x, shape], vec![("allowzero", true.into())])
    }

    pub fn transpose(&mut self, x: ValueId, order: &[usize]) -> ValueId {
        if order.is_sorted() {
            x
        } else {
            self.node_with("Transpose", &[x], vec![("perm", order.into())])
        }
    }

    pub fn concat(&mut self, parts: &[ValueId], axis: usize) -> ValueId {
        self.node_with("Concat", parts, vec![("axis", axis.into())])
    }

    pub fn gather(&mut self, x: ValueId, indices: ValueId, axis: usize) -> ValueId {
        self.node_with("Gather", &[x, indices], vec![("axis", axis.into())])
    }

    /// One element of a vector, as a scalar.
    pub fn element(&mut self, vector: ValueId, index: usize) -> ValueId {
        let index = self.integer(index as i64);
        self.gather(vector, index, 0)
    }

    /// The dimension `dim`, which `x` has on this axis, as a scalar.
    pub fn length(&mut self, x: ValueId, axis: usize, dim: &Dim) -> ValueId {
        match dim.fixed() {
            Some(length) => self.integer(length),
            None => {
                let shape = self.node("Shape", &[x]);
                self.element(shape, axis)
            }
        }
    }

    /// Joins scalars into a vector.
    pub fn stack(&mut self, scalars: &[ValueId]) -> ValueId {
        let parts: Vec<_> =
            scalars.iter().map(|&scalar| self.along("Unsqueeze", scalar, &[0])).collect();
        self.concat(&parts, 0)
    }

    /// 0, 1, 2 and so on, in int64.
    pub fn positions(&mut self, count: ValueId) -> ValueId {
        let [zero, one] = [0, 1].map(|number| self.integer(number));
        self.node("Range", &[zero, count, one])
    }

    /// Closes the last scope. Each result gets a node of its own, as parsers need.
    pub fn subgraph(&mut self, inputs: Vec<ValueId>, results: &[(ValueId, DeclaredType)]) -> Graph {
        let mut output = |(result, ty): &(ValueId, DeclaredType)| {
            let output = self.node("Identity", &[*result]);
            self.model[output].declared = Some(ty.clone());
            output
        };
        let outputs = results.iter().map(&mut output).collect();
        Graph {
            inputs,
            outputs,
            nodes: self.scopes.pop().unwrap_or_default().nodes,
            constants: Vec::new(),
        }
    }
}

pub(super) fn operand(layer: &Layer, index: usize) -> TensorId {
    layer.inputs[index].expect("the layer's rules require this input")
}

pub(super) fn optional(layer: &Layer, index: usize) -> Option<TensorId> {
    layer.inputs.get(index).copied().flatten()
}
