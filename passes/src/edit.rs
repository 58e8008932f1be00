//! Replaces layers of a network, with a view of what computes and what reads each tensor.

use std::sync::Arc;

use trtforge_layers::{
    GatherMode, Layer, LayerKind, Network, Reshape, SampleMode, Shuffle, Slice, TensorId,
    TensorType,
};
use trtforge_tensor::{Dim, Tensor};

pub(crate) struct Editor<'n> {
    /// New layers are at its end until [`Editor::replace_layers`] has finished.
    pub network: &'n mut Network,
    producers: Vec<Option<usize>>,
    readers: Vec<usize>,
    last_readers: Vec<Option<usize>>,
    /// The node that new layers are made for.
    pub source: Arc<str>,
}

impl<'n> Editor<'n> {
    pub fn new(network: &'n mut Network) -> Self {
        let mut readers = vec![0; network.tensors.len()];
        let reads = network.layers.iter().flat_map(|layer| layer.inputs.iter().flatten());
        let outputs = network.outputs.iter().map(|port| &port.tensor);
        reads.chain(outputs).for_each(|id| readers[id.index()] += 1);
        let mut last_readers = vec![None; network.tensors.len()];
        for (index, layer) in network.layers.iter().enumerate() {
            layer.inputs.iter().flatten().for_each(|id| last_readers[id.index()] = Some(index));
        }
        Self { producers: network.producers(), network, readers, last_readers, source: "".into() }
    }

    /// Offers each layer of interest to `replace`, which returns the result of the last layer that
    /// it added, or `None` to keep the layer. Returns whether any was replaced.
    pub fn replace_layers(
        mut self,
        is_of_interest: impl Fn(&Layer) -> bool,
        mut replace: impl FnMut(&mut Self, &Layer) -> Option<TensorId>,
    ) -> bool {
        let (count, mut order, mut has_changed) = (self.network.layers.len(), Vec::new(), false);
        for index in 0..count {
            if !is_of_interest(&self.network.layers[index]) {
                order.push(index);
                continue;
            }
            let (layer, first_new) =
                (self.network.layers[index].clone(), self.network.layers.len());
            self.source = layer.source.clone();
            let result = replace(&mut self, &layer);
            order.extend(first_new..self.network.layers.len());
            let Some(result) = result else {
                order.push(index);
                continue;
            };
            let last = self.network.layers.len() - 1;
            assert!(last >= first_new && self.network.layers[last].outputs == [result]);
            self.producers[layer.outputs[0].index()] = Some(last);
            (self.network.layers[last].outputs, has_changed) = (layer.outputs, true);
        }
        if self.network.layers.len() > count {
            let mut layers: Vec<_> = self.network.layers.drain(..).map(Some).collect();
            self.network.layers.extend(order.into_iter().flat_map(|index| layers[index].take()));
            self.network.remove_dead_layers();
        }
        has_changed
    }

    pub fn producer(&self, id: TensorId) -> Option<&Layer> {
        Some(&self.network.layers[self.producers[id.index()]?])
    }

    /// How many layers and network outputs read a tensor. A new tensor counts as read once.
    pub fn readers(&self, id: TensorId) -> usize {
        self.readers[id.index()]
    }

    /// The producer of a tensor that nothing else reads, so that replacing it computes nothing twice.
    pub fn sole_producer(&self, id: TensorId) -> Option<&Layer> {
        self.producer(id).filter(|_| self.readers(id) == 1)
    }

    /// The one layer that read a tensor before any was replaced.
    pub fn sole_reader(&self, id: TensorId) -> Option<&Layer> {
        let index = self.last_readers.get(id.index()).copied()?;
        index.filter(|_| self.readers(id) == 1).map(|index| &self.network.layers[index])
    }

    pub fn value(&self, id: TensorId) -> Option<&Tensor> {
        match &self.producer(id)?.kind {
            LayerKind::Constant(tensor) => Some(tensor),
            _ => None,
        }
    }

    pub fn shape(&self, id: TensorId) -> &[Dim] {
        &self.network[id].shape
    }

    /// The two operands of a layer as a computed tensor of the result's shape, and a constant.
    pub fn with_constant(&self, layer: &Layer) -> Option<(TensorId, &Tensor)> {
        let &[Some(a), Some(b)] = &layer.inputs[..] else { return None };
        let split = |x, constant| Some((x, self.value(constant)?));
        split(a, b)
            .or_else(|| split(b, a))
            .filter(|(x, _)| self.shape(*x) == self.shape(layer.outputs[0]))
    }

    fn note_last_layer(&mut self, output: TensorId) -> TensorId {
        self.producers.resize(self.network.tensors.len(), Some(self.network.layers.len() - 1));
        self.readers.resize(self.network.tensors.len(), 1);
        output
    }

    /// Adds a layer that has no shape input.
    pub fn add(&mut self, kind: LayerKind, inputs: &[TensorId]) -> TensorId {
        let output = self.network.add_layer(kind, inputs, None, &self.source);
        self.note_last_layer(output)
    }

    /// The same for a layer with several results.
    pub fn add_with_outputs(&mut self, kind: LayerKind, inputs: &[TensorId]) -> Vec<TensorId> {
        let inputs = inputs.iter().copied().map(Some).collect();
        let mut layer = Layer { kind, inputs, outputs: Vec::new(), source: self.source.clone() };
        let types =
            self.network.infer_outputs(&layer, &|_| None).expect("the operands were made to fit");
        layer.outputs = types.into_iter().map(|ty| self.network.add_tensor(ty)).collect();
        let outputs = self.network.layers.push_mut(layer).outputs.clone();
        self.note_last_layer(outputs[0]);
        outputs
    }

    /// Adds a layer whose result is known to have this type.
    pub fn add_typed(
        &mut self,
        kind: LayerKind,
        inputs: Vec<Option<TensorId>>,
        ty: TensorType,
    ) -> TensorId {
        let output = self.network.add_tensor(ty);
        self.network.layers.push(Layer {
            kind,
            inputs,
            outputs: vec![output],
            source: self.source.clone(),
        });
        self.note_last_layer(output)
    }

    /// Adds a copy of a layer, in which one input is another tensor of the same shape.
    pub fn repeat(&mut self, layer: &Layer, index: usize, input: TensorId) -> TensorId {
        let mut inputs = layer.inputs.clone();
        (inputs[index], self.source) = (Some(input), layer.source.clone());
        self.add_typed(layer.kind.clone(), inputs, self.network[layer.outputs[0]].clone())
    }

    pub fn constant(&mut self, tensor: Tensor) -> TensorId {
        self.add(LayerKind::Constant(tensor), &[])
    }

    pub fn gather(&mut self, x: TensorId, axis: usize, indices: Tensor) -> TensorId {
        let indices = self.constant(indices);
        self.add(
            LayerKind::Gather { mode: GatherMode::Default, axis, batch_dims: 0 },
            &[x, indices],
        )
    }

    pub fn transpose(&mut self, x: TensorId, order: &[usize]) -> TensorId {
        self.add(
            LayerKind::Shuffle(Shuffle { first: Some(order.to_vec()), ..Shuffle::default() }),
            &[x],
        )
    }

    /// A tensor and an axis that have this dimension, among `x` and what it is computed from.
    pub fn find_dimension(&self, x: TensorId, dim: &Dim) -> Option<(TensorId, usize)> {
        let before = |&id: &TensorId| {
            let layer = self.producer(id).filter(|layer| layer.kind.region().is_none())?;
            layer.inputs.iter().flatten().copied().find(|&input| self.value(input).is_none())
        };
        std::iter::successors(Some(x), before)
            .find_map(|id| Some((id, self.shape(id).iter().position(|other| other == dim)?)))
    }

    /// These dimensions as a shape tensor. [`Editor::find_dimension`] must find the dynamic ones.
    pub fn shape_tensor(&mut self, x: TensorId, dims: &[Dim]) -> TensorId {
        let mut element = |dim: &Dim| match dim.fixed() {
            Some(length) => self.constant(Tensor::vector(vec![length])),
            None => {
                let (holder, axis) = self.find_dimension(x, dim).expect("the caller found it");
                let shape = self.add(LayerKind::Shape, &[holder]);
                self.gather(shape, 0, Tensor::vector(vec![axis as i64]))
            }
        };
        let elements: Vec<_> = dims.iter().map(&mut element).collect();
        self.add(LayerKind::Concatenation { axis: 0 }, &elements)
    }

    /// A shape as a layer's parameter if it is fixed, and otherwise as its input.
    fn parameter_or_input(
        &mut self,
        x: TensorId,
        dims: &[Dim],
    ) -> (Option<Vec<i64>>, Option<TensorId>) {
        let fixed: Option<Vec<_>> = dims.iter().map(Dim::fixed).collect();
        let input = fixed.is_none().then(|| self.shape_tensor(x, dims));
        (fixed, input)
    }

    /// Reshapes to `dims`, and then puts the axes in this order.
    pub fn reshape(&mut self, x: TensorId, dims: &[Dim], order: Option<&[usize]>) -> TensorId {
        let (fixed, input) = self.parameter_or_input(x, dims);
        let (reshape, second) =
            (fixed.map_or(Reshape::Input, Reshape::To), order.map(<[_]>::to_vec));
        let shape = order
            .map_or(dims.to_vec(), |order| order.iter().map(|&axis| dims[axis].clone()).collect());
        let inputs = [x].into_iter().chain(input).map(Some).collect();
        let kind = LayerKind::Shuffle(Shuffle { reshape, second, ..Shuffle::default() });
        self.add_typed(kind, inputs, TensorType { dtype: self.network[x].dtype, shape })
    }

    /// Merges all axes but the last, which must be fixed and not 0.
    pub fn as_matrix(&mut self, x: TensorId) -> TensorId {
        let Some((last, leading)) = self.shape(x).split_last().filter(|_| self.shape(x).len() > 2)
        else {
            return x;
        };
        let reshape = Reshape::To(vec![-1, last.fixed().expect("the caller has checked it")]);
        let ty = TensorType {
            dtype: self.network[x].dtype,
            shape: vec![leading.iter().product(), last.clone()],
        };
        self.add_typed(
            LayerKind::Shuffle(Shuffle { reshape, ..Shuffle::default() }),
            vec![Some(x)],
            ty,
        )
    }

    /// Takes `count` elements along an axis, `stride` apart. A stride of 0 repeats one.
    pub fn slice(
        &mut self,
        x: TensorId,
        axis: usize,
        [first, count, stride]: [usize; 3],
    ) -> TensorId {
        let mut ty = self.network[x].clone();
        ty.shape[axis] = count.into();
        let along = |value: usize, others: i64| {
            Some(
                (0..ty.shape.len())
                    .map(|at| if at == axis { value as i64 } else { others })
                    .collect(),
            )
        };
        let (start, stride) = (along(first, 0), along(stride, 1));
        let (size, input) = self.parameter_or_input(x, &ty.shape);
        let inputs = input.map_or(vec![Some(x)], |size| vec![Some(x), None, Some(size)]);
        self.add_typed(
            LayerKind::Slice(Slice { start, size, stride, outside: SampleMode::StrictBounds }),
            inputs,
            ty,
        )
    }
}
