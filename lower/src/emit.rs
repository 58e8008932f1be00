//! The network under construction: appends layers, shares equal ones, and turns dimensions into
//! layers.
//!
//! No layer is removed here. Layers have no side effects, so the layers of a converter that
//! declined are dead code, and are removed with all other dead code at the end.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use trtforge_layers::{
    ElementWiseOperation, GatherMode, Layer, LayerKind, Network, Operand, Reshape, Shuffle,
    TensorId, TensorType, infer,
};
use trtforge_tensor::{Atom, Bounds, DType, Dim, Symbol, Tensor};

use crate::regions::OpenRegion;
use crate::value::{Content, MAX_SHAPE_ELEMENTS};
use crate::{Error, Result, Value, decline};

/// A dimension more complex than this is replaced by a new symbol, so that expressions stay small.
pub(crate) const MAX_COMPLEXITY: usize = 48;

/// How many layers a rule looks back for a tensor that has a dimension.
const FURTHEST_HOLDER: usize = 64;

/// Where the engine can read a symbol's value.
#[derive(Clone, Copy)]
enum Origin {
    Length(TensorId, usize),
    Element(TensorId, usize),
}

/// A boundary layer is never shared, since it also marks the branch or loop that its readers belong
/// to. Nor are random numbers.
fn is_shareable(kind: &LayerKind) -> bool {
    kind.region().is_none() && !matches!(kind, LayerKind::Random(_))
}

#[derive(Default)]
pub(crate) struct Emitter {
    pub network: Network,
    /// The node that is being converted.
    pub source: Arc<str>,
    pub is_sketch: bool,
    /// Whether to replace a zero divisor in a dimension with 1. Set from the first conditional on,
    /// since TensorRT computes even the shapes of a branch that is not taken, and from the first
    /// dimension that data decides.
    pub guards_divisors: bool,
    /// The names and the tensors of the network's inputs and outputs.
    pub port_names: FxHashSet<String>,
    pub port_tensors: FxHashSet<TensorId>,
    /// The inputs that the caller rounds from float64.
    pub float64_inputs: FxHashSet<TensorId>,
    shared: FxHashMap<(LayerKind, Vec<Option<TensorId>>), usize>,
    /// For each tensor, the index of its layer. An input has none.
    producers: Vec<Option<usize>>,
    /// For each tensor, whether it is computed from shapes and constants alone.
    from_shapes: Vec<bool>,
    /// For each tensor, the index of the last layer of a loop or conditional that it depends on.
    last_boundary: Vec<Option<usize>>,
    origins: FxHashMap<Symbol, Origin>,
    elements: FxHashMap<TensorId, Vec<Dim>>,
    computed_dims: FxHashMap<Dim, TensorId>,
    /// In a reopened network, the inputs of the layer that is being replaced.
    nearby: Vec<TensorId>,
}

impl Emitter {
    /// Goes on with a finished network, whose tensors keep their ids.
    pub fn holding(mut network: Network) -> Self {
        let (layers, count) = (std::mem::take(&mut network.layers), network.tensors.len());
        let (from_shapes, last_boundary) = (vec![false; count], vec![None; count]);
        let producers = vec![None; count];
        let mut emitter =
            Self { network, producers, from_shapes, last_boundary, ..Self::default() };
        emitter.shared.reserve(layers.len());
        emitter.network.layers.reserve(layers.len());
        for layer in layers {
            if is_shareable(&layer.kind) {
                let key = (layer.kind.clone(), layer.inputs.clone());
                emitter.shared.entry(key).or_insert(emitter.network.layers.len());
            }
            emitter.push(layer);
        }
        emitter
    }

    pub fn replacing(&mut self, index: usize) {
        let layer = &self.network.layers[index];
        self.source = layer.source.clone();
        self.nearby = layer.inputs.iter().flatten().copied().collect();
        self.computed_dims.clear();
        self.origins.clear();
    }

    /// An input with this dimension, or else the earliest such tensor that one of `nearby` is computed
    /// from in its region. A later one might be kept alive for its shape alone.
    fn holder(&self, dim: &Dim) -> Option<(TensorId, usize)> {
        let before = |&id: &TensorId| {
            let layer = Some(&self.network.layers[self.producer(id)?]);
            let inputs = layer.filter(|layer| layer.kind.region().is_none())?.inputs.iter();
            inputs.flatten().copied().find(|&input| self.constant(input).is_none())
        };
        let axis = |id| Some((id, self.network[id].shape.iter().position(|other| other == dim)?));
        let inputs = self.network.inputs.iter().filter(|_| !self.nearby.is_empty());
        let earlier = self
            .nearby
            .iter()
            .flat_map(|&id| std::iter::successors(Some(id), before).take(FURTHEST_HOLDER));
        let earliest = || earlier.filter_map(axis).min_by_key(|&(id, _)| self.producer(id));
        inputs.map(|port| port.tensor).find_map(axis).or_else(earliest)
    }

    pub fn constant(&self, id: TensorId) -> Option<&Tensor> {
        match &self.network.layers[self.producer(id)?].kind {
            LayerKind::Constant(tensor) => Some(tensor),
            _ => None,
        }
    }

    pub fn add_tensor(&mut self, mut ty: TensorType) -> TensorId {
        for dim in &mut ty.shape {
            if dim.complexity() > MAX_COMPLEXITY {
                *dim = Dim::symbol(None, dim.bounds());
            }
        }
        let id = self.network.add_tensor(ty);
        self.producers.push(None);
        self.from_shapes.push(false);
        self.last_boundary.push(None);
        for (axis, dim) in self.network[id].shape.iter().enumerate() {
            if let Some(symbol) =
                dim.as_symbol().filter(|symbol| !self.origins.contains_key(symbol))
            {
                self.origins.insert(symbol.clone(), Origin::Length(id, axis));
            }
        }
        id
    }

    pub fn value(&self, id: TensorId) -> Value {
        let ty = &self.network[id];
        Value { dtype: ty.dtype, shape: ty.shape.as_slice().into(), content: Content::Computed(id) }
    }

    pub fn producer(&self, id: TensorId) -> Option<usize> {
        self.producers[id.index()]
    }

    /// The tensor from whose shape or elements the engine reads a symbol.
    pub fn origin(&self, symbol: &Symbol) -> Option<TensorId> {
        let (Origin::Length(id, _) | Origin::Element(id, _)) = self.origins.get(symbol)?;
        Some(*id)
    }

    /// Whether `dim` is independent of the loops and conditionals that start at layer `index` or later.
    pub fn is_known_before(&self, dim: &Dim, index: usize) -> bool {
        let is_early =
            |id: TensorId| self.last_boundary[id.index()].is_none_or(|layer| layer < index);
        dim.symbols().iter().all(|symbol| self.origin(symbol).is_some_and(is_early))
    }

    /// The vector 0, 1, 2 and so on. Its data-dependent dimension is `length`, an int64 vector of
    /// one element that is a copy of `symbol`.
    pub fn range_by_data(
        &mut self,
        length: &Value,
        symbol: &Symbol,
        bounds: Bounds,
    ) -> Result<Value> {
        let inputs =
            [self.tensor(length)?, self.tensor(&Value::from_dim(0))?, self.numbers(vec![1])?];
        let ty = TensorType { dtype: DType::Int64, shape: vec![Dim::symbol(None, bounds)] };
        let range = self.append(LayerKind::Fill(ty.dtype), inputs.map(Some).into(), vec![ty])[0];
        self.last_boundary[range.index()] =
            self.origin(symbol).and_then(|id| self.last_boundary[id.index()]);
        Ok(self.value(range))
    }

    /// Whether a tensor is computed from constants and dimensions alone.
    pub fn is_from_shapes(&self, id: TensorId) -> bool {
        self.from_shapes[id.index()]
    }

    /// Appends a layer whose output types are known, even if an equal layer exists.
    pub fn append(
        &mut self,
        kind: LayerKind,
        inputs: Vec<Option<TensorId>>,
        types: Vec<TensorType>,
    ) -> Vec<TensorId> {
        let outputs: Vec<_> = types.into_iter().map(|ty| self.add_tensor(ty)).collect();
        self.push(Layer { kind, inputs, outputs: outputs.clone(), source: self.source.clone() });
        outputs
    }

    fn push(&mut self, layer: Layer) {
        let (index, inputs) = (self.network.layers.len(), || layer.inputs.iter().flatten());
        let from_shapes = layer.kind == LayerKind::Shape
            || (is_shareable(&layer.kind) && inputs().all(|id| self.from_shapes[id.index()]));
        let inherited = inputs().filter_map(|id| self.last_boundary[id.index()]).max();
        for &id in &layer.outputs {
            self.from_shapes[id.index()] = from_shapes;
            self.last_boundary[id.index()] = layer.kind.region().map(|_| index).or(inherited);
            self.producers[id.index()] = Some(index);
        }
        self.network.layers.push(layer);
    }

    /// Appends a layer, or finds an equal one.
    pub fn share(
        &mut self,
        kind: LayerKind,
        inputs: Vec<Option<TensorId>>,
        types: Vec<TensorType>,
    ) -> Vec<TensorId> {
        if is_shareable(&kind) {
            let next = self.network.layers.len();
            let index = *self.shared.entry((kind.clone(), inputs.clone())).or_insert(next);
            if index != next {
                return self.network.layers[index].outputs.clone();
            }
        }
        self.append(kind, inputs, types)
    }

    /// A layer that reads nothing of a branch is computed before it, where a lookup's indices may be
    /// out of range. So they enter each open conditional first, unless the result may be a shape.
    pub fn keep_in_branches(
        &mut self,
        kind: &LayerKind,
        inputs: &mut [Option<TensorId>],
        results: &[TensorType],
        open: &[OpenRegion],
    ) {
        if self.is_sketch || !matches!(kind, LayerKind::Gather { .. } | LayerKind::Scatter { .. }) {
            return;
        }
        let result = &results[0];
        let is_small = result
            .fixed_shape()
            .is_some_and(|shape| shape.iter().product::<usize>() <= MAX_SHAPE_ELEMENTS);
        let may_be_shape = is_small
            && result.dtype.is_integer()
            && inputs.iter().flatten().all(|&id| self.is_from_shapes(id));
        for branch in open.iter().filter(|open| !open.is_loop && !may_be_shape) {
            let is_inside =
                |id: &TensorId| self.last_boundary[id.index()] >= Some(branch.first_layer);
            if let Some(indices) = inputs[1].filter(|_| !inputs.iter().flatten().any(is_inside)) {
                let (kind, ty) =
                    (LayerKind::ConditionalInput(branch.region), self.network[indices].clone());
                inputs[1] = Some(self.append(kind, vec![Some(indices)], vec![ty])[0]);
            }
        }
    }

    /// Adds a layer with one output and no shape input, exactly as given.
    pub fn emit(&mut self, kind: LayerKind, inputs: &[TensorId]) -> Result<TensorId> {
        let operand =
            |&id: &TensorId| Some(Operand { ty: self.network[id].clone(), elements: None });
        let types = infer(&kind, &inputs.iter().map(operand).collect::<Vec<_>>())?;
        Ok(self.share(kind, inputs.iter().copied().map(Some).collect(), types)[0])
    }

    /// The tensor that holds a value.
    pub fn tensor(&mut self, value: &Value) -> Result<TensorId> {
        match &value.content {
            Content::Computed(id) => Ok(*id),
            Content::Constant(tensor) => self.emit(LayerKind::Constant(tensor.clone()), &[]),
            Content::Symbolic(elements) => {
                let vector = self.vector(elements)?;
                let shaped =
                    self.reshape(vector, Dim::all_fixed(&value.shape).unwrap_or_default())?;
                let id = self.cast(shaped, value.dtype)?;
                self.elements.entry(id).or_insert_with(|| elements.to_vec());
                Ok(id)
            }
            _ => Err(Error::Internal(format!("{value} reached a layer, and is no plain tensor"))),
        }
    }

    pub fn cast(&mut self, id: TensorId, to: DType) -> Result<TensorId> {
        if self.network[id].dtype == to { Ok(id) } else { self.emit(LayerKind::Cast(to), &[id]) }
    }

    /// A symbol for each element of a small integer tensor that is computed from shapes alone.
    pub fn element_symbols(&mut self, id: TensorId) -> Option<Vec<Dim>> {
        let count: usize = self.network[id].fixed_shape()?.iter().product();
        if !(self.from_shapes[id.index()] || self.is_sketch) || count > MAX_SHAPE_ELEMENTS {
            return None;
        }
        if let Some(known) =
            self.elements.get(&id).cloned().or_else(|| self.elements_from_producer(id))
        {
            return Some(known);
        }
        self.name_elements(id, (0..count).map(|_| Dim::symbol(None, Bounds::ANY)).collect());
        Some(self.elements[&id].clone())
    }

    /// The elements of a constant, or of a concatenation part by part, so that one unknown element
    /// of a shape leaves the others known.
    fn elements_from_producer(&mut self, id: TensorId) -> Option<Vec<Dim>> {
        let layer = self.network.layers[self.producer(id)?].clone();
        match layer.kind {
            LayerKind::Constant(tensor) => {
                Some(tensor.to_i64().iter().map(|&number| number.into()).collect())
            }
            LayerKind::Concatenation { axis: 0 } => {
                let parts =
                    layer.inputs.into_iter().flatten().map(|part| self.element_symbols(part));
                Some(parts.collect::<Option<Vec<_>>>()?.concat())
            }
            _ => None,
        }
    }

    pub fn known_elements(&self, id: TensorId) -> Option<Vec<Dim>> {
        self.elements.get(&id).cloned()
    }

    /// The same, or the elements of a constant.
    pub fn shape_elements(&self, id: TensorId) -> Option<Vec<Dim>> {
        let numbers =
            |tensor: &Tensor| tensor.to_i64().iter().map(|&number| number.into()).collect();
        self.producer(id)?;
        self.constant(id).map(numbers).or_else(|| self.known_elements(id))
    }

    pub fn remember_elements(&mut self, id: TensorId, elements: Vec<Dim>) {
        self.elements.insert(id, elements);
    }

    pub fn name_elements(&mut self, id: TensorId, elements: Vec<Dim>) {
        self.set_origins(id, &elements);
        self.remember_elements(id, elements);
    }

    /// Makes each element of a tensor the value of a symbol.
    pub fn set_origins(&mut self, id: TensorId, elements: &[Dim]) {
        let symbols = elements.iter().enumerate().filter_map(|(index, dim)| {
            Some((dim.as_symbol()?.clone(), Origin::Element(id, index)))
        });
        self.origins.extend(symbols);
    }

    fn reshape(&mut self, id: TensorId, shape: Vec<i64>) -> Result<TensorId> {
        if Dim::all_fixed(&self.network[id].shape).as_ref() == Some(&shape) {
            return Ok(id);
        }
        self.emit(
            LayerKind::Shuffle(Shuffle { reshape: Reshape::To(shape), ..Shuffle::default() }),
            &[id],
        )
    }

    fn numbers(&mut self, numbers: Vec<i64>) -> Result<TensorId> {
        self.emit(LayerKind::Constant(Tensor::vector(numbers)), &[])
    }

    fn vector(&mut self, dims: &[Dim]) -> Result<TensorId> {
        let whole_shape = dims.iter().find_map(|dim| match self.origins.get(dim.as_symbol()?)? {
            Origin::Length(id, _) if self.network[*id].shape == dims => Some(*id),
            _ => None,
        });
        if let Some(id) = whole_shape.filter(|_| self.nearby.is_empty()) {
            return self.emit(LayerKind::Shape, &[id]);
        }
        let mut parts = Vec::new();
        for run in dims.chunk_by(|a, b| a.fixed().is_some() && b.fixed().is_some()) {
            parts.push(match Dim::all_fixed(run) {
                Some(numbers) => self.numbers(numbers)?,
                None => self.dim(&run[0])?,
            });
        }
        match parts[..] {
            [only] => Ok(only),
            _ => self.emit(LayerKind::Concatenation { axis: 0 }, &parts),
        }
    }

    /// Records that an int64 vector of one element holds `dim`.
    pub fn hold_dim(&mut self, dim: Dim, holder: &Value) -> Result<()> {
        self.tensor(holder).map(|id| _ = self.computed_dims.insert(dim, id))
    }

    /// Computes `dim` as an int64 vector of one element.
    fn dim(&mut self, dim: &Dim) -> Result<TensorId> {
        if let Some(&id) = self.computed_dims.get(dim) {
            return Ok(id);
        }
        if let Some((id, axis)) = self.holder(dim) {
            let shape = self.emit(LayerKind::Shape, &[id])?;
            return self.element(shape, axis);
        }
        let mut summands = Vec::new();
        for term in dim.terms() {
            let mut factors =
                term.factors.iter().map(|atom| self.atom(atom)).collect::<Result<Vec<_>>>()?;
            if term.coefficient != 1 || factors.is_empty() {
                factors.push(self.numbers(vec![term.coefficient])?);
            }
            summands.push(self.combine(ElementWiseOperation::Prod, &factors)?);
        }
        let id = self.combine(ElementWiseOperation::Sum, &summands)?;
        self.computed_dims.insert(dim.clone(), id);
        Ok(id)
    }

    fn combine(
        &mut self,
        operation: ElementWiseOperation,
        operands: &[TensorId],
    ) -> Result<TensorId> {
        let Some((&first, rest)) = operands.split_first() else { return self.numbers(vec![0]) };
        rest.iter().try_fold(first, |total, &next| {
            self.emit(LayerKind::ElementWise(operation), &[total, next])
        })
    }

    fn atom(&mut self, atom: &Atom) -> Result<TensorId> {
        let (operation, a, b) = match atom {
            Atom::Symbol(symbol) => return self.symbol(symbol),
            Atom::FloorDiv(a, b) => (ElementWiseOperation::FloorDiv, a, b),
            Atom::Min(a, b) => (ElementWiseOperation::Min, a, b),
            Atom::Max(a, b) => (ElementWiseOperation::Max, a, b),
        };
        let is_guarded = self.guards_divisors && operation == ElementWiseOperation::FloorDiv;
        let operands =
            [self.dim(a)?, self.dim(&if is_guarded { b + b.equal(0) } else { b.clone() })?];
        self.combine(operation, &operands)
    }

    fn symbol(&mut self, symbol: &Symbol) -> Result<TensorId> {
        let held =
            || self.holder(&symbol.clone().into()).map(|(id, axis)| Origin::Length(id, axis));
        let (vector, index) = match self.origins.get(symbol).copied().or_else(held) {
            Some(Origin::Length(id, axis)) => (self.emit(LayerKind::Shape, &[id])?, axis),
            Some(Origin::Element(id, index)) => {
                let count = self.network[id].shape.iter().product::<Dim>();
                let flat = self.reshape(id, vec![count.bounds().max])?;
                (self.cast(flat, DType::Int64)?, index)
            }
            None if !self.nearby.is_empty() => {
                decline!("no tensor before it has one of its dimensions")
            }
            None => {
                return Err(Error::Internal(format!("no tensor holds the value of {symbol:?}")));
            }
        };
        self.element(vector, index)
    }

    fn element(&mut self, vector: TensorId, index: usize) -> Result<TensorId> {
        let index = self.numbers(vec![index as i64])?;
        self.emit(
            LayerKind::Gather { mode: GatherMode::Default, axis: 0, batch_dims: 0 },
            &[vector, index],
        )
    }
}
