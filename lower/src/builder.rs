use std::cell::{Cell, RefCell};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use trtforge_layers::{
    ElementWiseOperation, GatherMode, LayerKind, MAX_RANK, Network, Operand, Port, Release,
    TensorId, TensorType, infer,
};
use trtforge_tensor::{DType, Dim, Tensor};

use crate::data_shapes::{Buffers, Lengths, Selections};
use crate::emit::Emitter;
use crate::float64_arithmetic::Narrowed;
use crate::limits::{Allowance, check_size};
use crate::ops::Windows;
use crate::regions::OpenRegion;
use crate::value::Content;
use crate::{Result, Value, decline, float64, invalid, symbolic};

/// How operators become layers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Lowering {
    /// The TensorRT that will build the network.
    pub release: Release,
    /// Computes float64 tensors in float32.
    pub narrow_float64: bool,
    /// Joins no nodes and takes every workaround, for a network that TensorRT's builder failed on.
    pub is_plain: bool,
    /// A 16-bit type that becomes float32 before the network is recognised.
    pub widened_type: Option<DType>,
    /// Whether the stage `precision` follows, and may give any node a 16-bit type.
    pub narrows_any_node: bool,
    /// Whether the stage `state` follows.
    pub keeps_caches: bool,
}

/// Builds a [`Network`]. Its methods take `&self`, so that calls can be nested.
#[derive(Default)]
pub struct Builder {
    pub(crate) lowering: Lowering,
    pub(crate) emitter: RefCell<Emitter>,
    /// For a channels-last tensor, the channels-first one that it is the transpose of.
    pub(crate) layouts: RefCell<FxHashMap<TensorId, Value>>,
    keeps_nodes_apart: bool,
    pub(crate) selections: RefCell<Selections>,
    pub(crate) allowance: Allowance,
    pub(crate) regions: Cell<u32>,
    /// From the outermost to the innermost.
    pub(crate) open_regions: RefCell<Vec<OpenRegion>>,
    pub(crate) lengths: RefCell<Lengths>,
    /// Whether any float64 tensor has lost digits, so that it may only be cast to float32.
    pub(crate) has_rounded_float64: Cell<bool>,
    pub(crate) narrowed_float64: RefCell<FxHashMap<TensorId, Narrowed>>,
    /// The windows that each of these sums has added.
    pub(crate) added_windows: RefCell<FxHashMap<TensorId, Windows>>,
}

impl Builder {
    pub fn new(lowering: Lowering) -> Self {
        Self { lowering, keeps_nodes_apart: lowering.is_plain, ..Self::default() }
    }

    /// Joins no nodes, so that each node's cost is in its own layers.
    pub fn node_by_node(lowering: Lowering) -> Self {
        Self { keeps_nodes_apart: true, ..Self::new(lowering) }
    }

    /// A builder whose network is never built, and only tells each value's type. So it pads
    /// nothing, and takes float64.
    pub fn sketch() -> Self {
        let builder = Self::node_by_node(Lowering { narrow_float64: true, ..Lowering::default() });
        builder.emitter.borrow_mut().is_sketch = true;
        builder
    }

    pub fn is_sketch(&self) -> bool {
        self.emitter.borrow().is_sketch
    }

    /// Whether several nodes may be converted as one.
    pub fn joins_nodes(&self) -> bool {
        !self.keeps_nodes_apart
    }

    /// Names the node that the next layers belong to, and gives back the name before.
    pub fn set_source(&self, node: Arc<str>) -> Arc<str> {
        std::mem::replace(&mut self.emitter.borrow_mut().source, node)
    }

    /// Adds an input of the network. Each dimension is a number or a symbol.
    pub fn input(&self, name: &str, dtype: DType, shape: Vec<Dim>) -> Result<Value> {
        if shape.len() > MAX_RANK {
            decline!("it has {} axes, and TensorRT allows {MAX_RANK}", shape.len());
        }
        let ty = TensorType { dtype: self.port_type(dtype)?, shape };
        check_size(&ty)?;
        let mut emitter = self.emitter.borrow_mut();
        let tensor = emitter.add_tensor(ty);
        emitter.network.inputs.push(Port { name: name.to_owned(), tensor });
        emitter.port_names.insert(name.to_owned());
        emitter.port_tensors.insert(tensor);
        emitter.float64_inputs.extend((dtype == DType::Float64).then_some(tensor));
        Ok(emitter.value(tensor).relabelled(dtype))
    }

    /// Lets a small integer input decide shapes. Each element is a number or a new symbol.
    pub fn with_elements(&self, input: &Value, elements: Vec<Dim>) -> Value {
        let (id, shape) = input
            .tensor_id()
            .zip(input.ty().fixed_shape())
            .expect("it is an input of a fixed shape");
        self.emitter.borrow_mut().name_elements(id, elements.clone());
        Value::from_elements(input.dtype, &shape, elements)
    }

    /// A value that nothing computes. It lets the nodes after a refused one be checked.
    pub fn placeholder(&self, dtype: DType, shape: Vec<Dim>) -> Result<Value> {
        if shape.len() > MAX_RANK {
            return self.reshape(&self.placeholder(dtype, vec![shape.iter().product()])?, &shape);
        }
        self.has_rounded_float64.update(|has| has || dtype == DType::Float64);
        let buffers = Buffers::of(self, []);
        let ty = TensorType { dtype: self.port_type(dtype)?, shape: buffers.sizes(&shape) };
        let tensor = self.emitter.borrow_mut().add_tensor(ty);
        let buffer = self.emitter.borrow().value(tensor).relabelled(dtype);
        buffers.tensor(buffer, &shape)
    }

    /// Adds an output of the network.
    pub fn output(&self, name: &str, value: &Value) -> Result<()> {
        let value = &self.merged(value)?;
        if value.rank() > MAX_RANK {
            decline!("it has {} axes, and TensorRT allows {MAX_RANK}", value.rank());
        }
        let (carried, port_type) = (self.exact(&self.moved(value)?)?, self.port_type(value.dtype)?);
        if self.keeps_float64(value.dtype) && self.has_rounded_float64.get() {
            return float64::refuse();
        }
        let mut emitter = self.emitter.borrow_mut();
        let tensor = emitter.tensor(&carried)?;
        let mut tensor = emitter.cast(tensor, port_type)?;
        // TensorRT wants a tensor and a name of its own for each input and output.
        let mut name = name.to_owned();
        while !emitter.port_names.insert(name.clone()) {
            name += ".output";
        }
        if !emitter.port_tensors.insert(tensor) {
            let ty = emitter.network[tensor].clone();
            tensor = emitter.append(LayerKind::Identity, vec![Some(tensor)], vec![ty])[0];
        }
        emitter.network.outputs.push(Port { name, tensor });
        Ok(())
    }

    /// Every layer so far, whether an output needs it or not.
    pub fn into_layers(self) -> Network {
        self.emitter.into_inner().network
    }

    /// The network, without the layers that no output needs.
    pub fn finish(self) -> Network {
        let mut network = self.into_layers();
        network.remove_dead_layers();
        network
    }

    /// Applies a TensorRT layer that has one output. The other methods are all built on this.
    pub fn layer(&self, kind: LayerKind, inputs: &[&Value]) -> Result<Value> {
        if let Some(result) = self.before_transpose(&kind, inputs) {
            return result;
        }
        let inputs: Vec<_> = inputs.iter().copied().map(Some).collect();
        Ok(self.layer_outputs(kind, &inputs)?.swap_remove(0))
    }

    /// Applies any TensorRT layer, with `None` for each optional input that is left out.
    pub fn layer_outputs(&self, kind: LayerKind, inputs: &[Option<&Value>]) -> Result<Vec<Value>> {
        let operands = || inputs.iter().flatten().copied();
        let gathered_rank = |(data, indices): (&Value, &Value)| data.rank() + indices.rank();
        let is_too_deep = matches!(kind, LayerKind::Gather { mode: GatherMode::Default, .. })
            && inputs[0].zip(inputs[1]).map(gathered_rank) > Some(MAX_RANK + 1);
        if is_too_deep || operands().any(|x| x.rank() > MAX_RANK) {
            return Ok(vec![self.layer_high_rank(kind, &operands().collect::<Vec<_>>())?]);
        }
        if operands().any(|x| self.keeps_float64(x.dtype)) {
            return self.layer_float64(kind, inputs);
        }
        self.in_carrier_types(kind, inputs)
    }

    /// The operands of a layer as the rules see them, and the types of its results.
    pub(crate) fn infer_types(
        &self,
        kind: &LayerKind,
        inputs: &[Option<&Value>],
    ) -> Result<(Vec<Option<Operand>>, Vec<TensorType>)> {
        let mut operands = Vec::with_capacity(inputs.len());
        for (index, input) in inputs.iter().enumerate() {
            let elements = input
                .filter(|_| kind.is_shape_input(index))
                .map(|value| self.elements(value))
                .transpose()?;
            operands.push(input.map(|value| Operand { ty: value.ty(), elements }));
        }
        self.count_steps(1)?;
        let types = infer(kind, &operands)?;
        types.iter().try_for_each(check_size)?;
        Ok((operands, types))
    }

    /// Folds or emits a layer whose inputs have TensorRT's own types.
    pub(crate) fn apply(&self, kind: LayerKind, inputs: &[Option<&Value>]) -> Result<Vec<Value>> {
        let (operands, types) = self.infer_types(&kind, inputs)?;
        if self.has_data_shape(&operands) {
            return self.apply_padded(kind, inputs, &types);
        }
        if kind.region().is_none()
            && !is_large_transpose(&kind, inputs)
            && let Some(folded) = fold(self, &kind, inputs, &types)?
        {
            return Ok(folded);
        }
        let mut emitter = self.emitter.borrow_mut();
        let mut ids: Vec<_> = inputs
            .iter()
            .map(|input| input.map(|value| emitter.tensor(value)).transpose())
            .collect::<Result<_>>()?;
        emitter.keep_in_branches(&kind, &mut ids, &types, &self.open_regions.borrow());
        let outputs = emitter.share(kind, ids, types);
        Ok(outputs.into_iter().map(|id| emitter.value(id)).collect())
    }

    /// The value as the result of a layer, even if it is known.
    pub fn computed(&self, value: &Value) -> Result<Value> {
        let mut emitter = self.emitter.borrow_mut();
        emitter.tensor(value).map(|id| emitter.value(id))
    }

    /// Makes the engine refuse inputs for which these two dimensions differ.
    pub fn assert_equal(&self, a: &Dim, b: &Dim) -> Result<()> {
        let [a, b] = [a, b].map(Value::from_dim);
        let mut emitter = self.emitter.borrow_mut();
        let operands = [emitter.tensor(&a)?, emitter.tensor(&b)?];
        let holds = emitter.emit(LayerKind::ElementWise(ElementWiseOperation::Equal), &operands)?;
        emitter.share(LayerKind::Assertion, vec![Some(holds)], Vec::new());
        Ok(())
    }

    /// The elements of a small integer tensor that decides a shape.
    pub fn elements(&self, value: &Value) -> Result<Vec<Dim>> {
        if !value.dtype.is_integer() {
            invalid!("a shape, index or count is {value}, not integers");
        }
        let elements = match &value.content {
            Content::Constant(tensor) => {
                Some(tensor.to_i64().iter().map(|&number| number.into()).collect())
            }
            Content::Symbolic(elements) => Some(elements.to_vec()),
            Content::Computed(id) => self.emitter.borrow_mut().element_symbols(*id),
            _ => None,
        };
        elements.map_or_else(|| self.data_elements(value), Ok)
    }

    /// The one element of an integer tensor that decides a shape.
    pub fn element(&self, value: &Value) -> Result<Dim> {
        match self.elements(value)?.as_slice() {
            [only] => Ok(only.clone()),
            _ => invalid!("a count or index is {value}, not one number"),
        }
    }

    /// The layer that computes a value, and its inputs, for converters that recognise patterns.
    pub fn producer(&self, value: &Value) -> Option<(LayerKind, Vec<Value>)> {
        let Content::Computed(id) = value.content else { return None };
        let emitter = self.emitter.borrow();
        let layer = &emitter.network.layers[emitter.producer(id)?];
        let input = |&id: &TensorId| self.value(id);
        Some((layer.kind.clone(), layer.inputs.iter().flatten().map(input).collect()))
    }
}

/// The layer's outputs, if they need no layer.
fn fold(
    builder: &Builder,
    kind: &LayerKind,
    inputs: &[Option<&Value>],
    types: &[TensorType],
) -> Result<Option<Vec<Value>>> {
    let Some(shape) = types[0].fixed_shape() else { return Ok(None) };
    let Ok(size) = Tensor::size_in_bytes(types[0].dtype, &shape) else {
        invalid!("the result, {}, is too large", types[0])
    };
    if size == 0 {
        return Ok(Some(
            types
                .iter()
                .map(|ty| Tensor::from_storage::<u8>(ty.dtype, &shape, Vec::new()).into())
                .collect(),
        ));
    }
    if matches!(kind, LayerKind::Random(_)) {
        return Ok(None);
    }
    let constants: Vec<_> = inputs.iter().map(|input| input.and_then(Value::constant)).collect();
    if constants.iter().flatten().count() < inputs.iter().flatten().count() {
        // A short context's masks are no shapes, and would get layers for each element.
        if builder.has_context() && shape.iter().product::<usize>() > MAX_RANK {
            return Ok(None);
        }
        return Ok(symbolic::fold(kind, inputs, types[0].dtype, &shape)?.map(|value| vec![value]));
    }
    // Quantized weights are to stay compressed, and tell TensorRT to compute in their type.
    let keeps_quantization = matches!(kind, LayerKind::Dequantize { .. });
    if keeps_quantization || !builder.may_fold(kind, &constants, size) {
        return Ok(None);
    }
    Ok(Some(trtforge_eval::fold(kind, &constants)?.into_iter().map(Value::from).collect()))
}

/// Such a matrix is as a rule a tied embedding, which the matmul that reads it can transpose.
fn is_large_transpose(kind: &LayerKind, inputs: &[Option<&Value>]) -> bool {
    const LARGE_BYTES: usize = 4 << 20;
    let is_large = |x: &Tensor| x.rank() == 2 && x.dtype().is_float() && x.size() >= LARGE_BYTES;
    matches!(kind, LayerKind::Shuffle(shuffle) if shuffle.first.is_some() && shuffle.reshape == trtforge_layers::Reshape::Keep)
        && inputs[0].and_then(Value::constant).is_some_and(is_large)
}
