//! Emits a decoder's layers again, with the number of tokens so far as data. Lowering then pads every
//! tensor of that length to the capacity, and keeps the padding out of each result.

use rustc_hash::FxHashMap;
use trtforge_layers::{
    Carried, Context, GatherMode, Network, Origins, Port, Reshape, SampleMode, State, TensorId,
};
use trtforge_lower::decline;
use trtforge_tensor::Symbol;

use super::Lengths;
use super::last_position::last_position;
use crate::rewrite::prelude::*;

/// A cache with a spare row gets a multiple of this, which tensor cores need of a mask's rows.
const ROW_MULTIPLE: usize = 8;

struct Replay<'r> {
    network: &'r Network,
    lengths: &'r Lengths,
    b: Builder,
    /// The number of tokens so far, the new ones included.
    total: Dim,
    values: FxHashMap<TensorId, Value>,
    /// What each of the old network's symbols is in the new one.
    symbols: FxHashMap<Symbol, Dim>,
    /// The tensors that hold a cache's old value, with its input.
    old_caches: FxHashMap<TensorId, &'r Port>,
    /// The tensors that hold a cache's new value, with its input and its buffer.
    new_caches: FxHashMap<TensorId, (&'r Port, Value)>,
    context: Context,
}

/// An error says why the network cannot be proven to be a decoder.
pub(super) fn with_buffers(
    network: &Network,
    caches: &[&str],
    lengths: &Lengths,
) -> std::result::Result<Network, String> {
    let mut replay = Replay::new(network, lengths).map_err(|error| error.to_string())?;
    for port in &network.inputs {
        let added = replay.input(port, caches.contains(&&*port.name));
        added.map_err(|error| format!("input `{}`: {error}", port.name))?;
    }
    for layer in &network.layers {
        replay.layer(layer).map_err(|error| format!("node `{}`: {error}", layer.source))?;
    }
    replay.finish(caches).map_err(|error| error.to_string())
}

impl<'r> Replay<'r> {
    fn new(network: &'r Network, lengths: &'r Lengths) -> Result<Self> {
        let b = Builder::unlimited();
        b.set_source(State::LENGTH.into());
        let counts = b.input(State::LENGTH, DType::Int32, vec![2.into()])?;
        let is_guarded =
            |layer: &Layer| matches!(layer.kind, LayerKind::Attention { zeroes_nan: true, .. });
        let rows = match lengths.past.fixed().is_none() && network.layers.iter().any(is_guarded) {
            true => (lengths.capacity + 1).next_multiple_of(ROW_MULTIPLE),
            false => lengths.capacity,
        };
        let total = b.context_length(&counts, &lengths.tokens, lengths.capacity, rows)?;
        let of_inputs = network.inputs.iter().flat_map(|port| &network[port.tensor].shape);
        let mut symbols: FxHashMap<_, _> = of_inputs
            .flat_map(Dim::symbols)
            .map(|symbol| (symbol.clone(), symbol.into()))
            .collect();
        symbols
            .extend(lengths.past.as_symbol().map(|past| (past.clone(), &total - &lengths.tokens)));
        let (values, old_caches, new_caches) = Default::default();
        let context = Context { capacity: lengths.capacity, ..Context::default() };
        Ok(Self { network, lengths, b, total, values, symbols, old_caches, new_caches, context })
    }

    /// `None` if it has a symbol that no layer has given yet.
    fn shape(&self, id: TensorId) -> Option<Vec<Dim>> {
        let dim = |dim: &Dim| {
            let is_known = dim.symbols().iter().all(|symbol| self.symbols.contains_key(symbol));
            is_known.then(|| dim.substitute(&|symbol| self.symbols.get(symbol).cloned()))
        };
        self.network[id].shape.iter().map(dim).collect()
    }

    fn input(&mut self, port: &'r Port, is_cache: bool) -> Result<()> {
        if is_cache {
            self.old_caches.insert(port.tensor, port);
            return Ok(());
        }
        let (b, shape) = (&self.b, self.shape(port.tensor).expect("inputs have the first symbols"));
        for (axis, dim) in shape.iter().enumerate() {
            if *dim == self.total {
                self.context.padded_axes.push((port.name.clone(), axis));
            } else if b.is_from_data(dim) {
                decline!("it has an element for each past token, and is no cache");
            }
        }
        let sizes = shape.iter().map(|dim| b.capacity(dim)).collect();
        let buffer = b.input(&port.name, self.network[port.tensor].dtype, sizes)?;
        self.values.insert(port.tensor, b.padded(buffer, &shape)?);
        Ok(())
    }

    fn layer(&mut self, layer: &Layer) -> Result<()> {
        use LayerKind::*;
        self.b.set_source(layer.source.clone());
        let first = layer.inputs.first().copied().flatten();
        let results = match (&layer.kind, first.and_then(|id| self.old_caches.get(&id).copied())) {
            (Shape, Some(_)) => vec![Value::from_dims(&self.known_shape(layer.inputs[0])?)],
            (Concatenation { .. } | KvCacheUpdate, Some(cache)) => vec![self.update(layer, cache)?],
            (kind, Some(cache)) if keeps_rows(kind) => {
                self.old_caches.insert(layer.outputs[0], cache);
                return Ok(());
            }
            (KvCacheUpdate, None) => decline!("its cache is not an input of the model"),
            _ => self.emit(layer)?,
        };
        if !self.b.waited_symbols().is_empty() {
            decline!(
                "it needs a dimension that changes from step to step, and cannot ignore padding"
            );
        }
        if let (Cast(_) | Identity, Some(new)) =
            (&layer.kind, first.and_then(|id| self.new_caches.get(&id)))
        {
            self.new_caches.insert(layer.outputs[0], new.clone());
        }
        for (&id, result) in layer.outputs.iter().zip(results) {
            for (old, new) in self.network[id].shape.iter().zip(result.shape()) {
                old.as_symbol().map(|old| self.symbols.entry(old.clone()).or_insert(new.clone()));
            }
            self.values.insert(id, result);
        }
        Ok(())
    }

    fn known_shape(&self, id: Option<TensorId>) -> Result<Vec<Dim>> {
        let Some(shape) = id.and_then(|id| self.shape(id)) else {
            decline!("the cache's shape is unknown")
        };
        Ok(shape)
    }

    fn operands(&self, ids: &[Option<TensorId>]) -> Result<Vec<Option<Value>>> {
        let value = |id: TensorId| match self.old_caches.get(&id) {
            Some(cache) => decline!("it reads `{}` before the new tokens are added", cache.name),
            None => Ok(self.values[&id].clone()),
        };
        ids.iter().map(|id| id.map(value).transpose()).collect()
    }

    fn emit(&self, layer: &Layer) -> Result<Vec<Value>> {
        use LayerKind::*;
        // A loop's next state comes later.
        let count = if matches!(layer.kind, Recurrence(_)) { 1 } else { layer.inputs.len() };
        let (b, operands) = (&self.b, self.operands(&layer.inputs[..count])?);
        let first = || operands[0].as_ref().expect("the rules require it");
        let has_padding = || first().shape().iter().any(|dim| b.is_from_data(dim));
        let shape = layer.outputs.first().and_then(|&id| self.shape(id));
        Ok(vec![match (&layer.kind, shape) {
            (Constant(tensor), _) => tensor.clone().into(),
            (Shape, _) => Value::from_dims(first().shape()),
            (Assertion, _) if first().is_all(1.0) => return Ok(Vec::new()),
            (Assertion, _) if !b.is_from_shapes(b.tensor(first())?) => {
                decline!("its shapes may not fit together at every length up to the context")
            }
            (Iterator { .. } | LoopOutput { .. } | Recurrence(_), _) if has_padding() => {
                decline!("a loop goes over the tokens so far")
            }
            // The rules infer less of a dimension that is spelled -1.
            (Shuffle(shuffle), Some(shape))
                if shuffle.reshape != Reshape::Keep && first().dtype().bits() > 8 =>
            {
                let transposed = |x: Value, order: &Option<Vec<usize>>| {
                    order.as_ref().map_or(Ok(x.clone()), |order| b.transpose(&x, order))
                };
                let mut target = shape.clone();
                for (dim, &axis) in shape.into_iter().zip(shuffle.second.iter().flatten()) {
                    target[axis] = dim;
                }
                let reshaped = b.reshape(&transposed(first().clone(), &shuffle.first)?, &target)?;
                transposed(reshaped, &shuffle.second)?
            }
            _ => return b.replay(layer.kind.clone(), &operands),
        }])
    }

    /// The buffer has the four axes of TensorRT's layer, whatever the model's cache has.
    fn update(&mut self, layer: &Layer, cache: &'r Port) -> Result<Value> {
        let (b, operands) = (&self.b, self.operands(&layer.inputs[1..])?);
        let (past, shape) =
            (&self.total - &self.lengths.tokens, self.known_shape(Some(layer.outputs[0]))?);
        let (axis, new, starts) = match (&layer.kind, &operands[..]) {
            (&LayerKind::Concatenation { axis }, [Some(new)]) => (axis, new, None),
            (LayerKind::KvCacheUpdate, [Some(new), starts]) => (2, new, starts.as_ref()),
            _ => decline!("it joins `{}` with several tensors", cache.name),
        };
        let capacity = b.capacity(&self.total);
        let is_whole = shape[axis] == self.total || (starts.is_some() && shape[axis] == capacity);
        if !is_whole || new.shape()[axis] != self.lengths.tokens {
            decline!("it does not add one row to `{}` for each new token", cache.name);
        }
        if self.new_caches.values().any(|(other, _)| *other == cache) {
            decline!("it is the second to add to `{}`", cache.name);
        }
        let (before, after) = (&new.shape()[..axis], &new.shape()[axis + 1..]);
        let (batch, heads) = before.split_at(before.len().min(1));
        let [batch, heads, width] = [batch, heads, after].map(|dims| dims.iter().product::<Dim>());
        let rows = |count: &Dim| [batch.clone(), heads.clone(), count.clone(), width.clone()];
        let buffer = b.input(&cache.name, new.dtype(), rows(&capacity).into())?;
        let starts = starts
            .cloned()
            .map_or_else(|| b.expand(&Value::from_dim(past), std::slice::from_ref(&batch)), Ok)?;
        // The builder takes no int64 here, though the header allows it.
        let starts = b.cast(&starts, DType::Int32)?;
        let new = b.reshape(new, &rows(&self.lengths.tokens))?;
        let updated = b.emit(LayerKind::KvCacheUpdate, &[&buffer, &new, &starts])?;
        let whole = b.reshape(&updated, &[before, &[capacity], after].concat())?;
        let given =
            self.network.inputs.iter().find(|port| layer.inputs.get(2) == Some(&Some(port.tensor)));
        self.context.starts.extend(given.map(|port| port.name.clone()));
        self.context.starts.dedup();
        self.new_caches.insert(layer.outputs[0], (cache, updated));
        b.padded(whole, &shape)
    }

    fn finish(mut self, caches: &[&str]) -> Result<Network> {
        let (b, mut carried) = (&self.b, Vec::new());
        for layer in &self.network.layers {
            if let (LayerKind::Recurrence(_), &[_, Some(next)]) = (&layer.kind, &layer.inputs[..]) {
                let [state, next] = [layer.outputs[0], next].map(|id| b.tensor(&self.values[&id]));
                let (index, next) = (b.producer_index(state?).expect("it is a layer"), next?);
                b.network_mut().layers[index].inputs.push(Some(next));
            }
        }
        let (of_caches, others): (Vec<_>, Vec<_>) = self
            .network
            .outputs
            .iter()
            .partition(|port| self.new_caches.contains_key(&port.tensor));
        for Port { name, tensor } in others {
            b.set_source(name.as_str().into());
            let mut value = self.operands(&[Some(*tensor)])?.remove(0).expect("it is given");
            if value.shape().iter().any(|dim| b.is_from_data(dim)) {
                decline!(
                    "output `{name}` grows from step to step, and is no cache with new tokens added"
                );
            }
            if name == State::LOGITS && value.rank() == 3 && value.shape()[1] == self.lengths.tokens
            {
                value = last_position(b, &value)?;
            }
            b.output(name, &value)?;
        }
        for Port { name, tensor } in of_caches {
            let (cache, buffer) = &self.new_caches[tensor];
            b.output(name, buffer)?;
            carried.push(Carried {
                input: cache.name.clone(),
                output: name.clone(),
                is_cache: true,
            });
        }
        let count = |cache: &&str| carried.iter().filter(|pair| pair.input == *cache).count();
        if let Some(cache) = caches.iter().find(|cache| count(cache) != 1) {
            decline!("`{cache}` with the new tokens added is not one of the model's outputs");
        }
        let context = Some(std::mem::take(&mut self.context));
        let mut step = Network { state: State { carried, context }, ..self.b.finish() };
        step.inputs.sort_by_key(|port| step.state.hides(&port.name));
        check_position_tables(&step, self.lengths.capacity).map(|()| step)
    }
}

/// Whether the layer leaves a cache's rows as they are, or adds zeros after them.
fn keeps_rows(kind: &LayerKind) -> bool {
    match kind {
        LayerKind::Slice(slice) => {
            slice.outside == SampleMode::Fill
                && slice.start == Some(vec![0; 4])
                && slice.stride == Some(vec![1; 4])
        }
        _ => matches!(kind, LayerKind::Cast(_) | LayerKind::Identity),
    }
}

/// A GPU reads zeros beyond the end of a table of positions, with no error.
fn check_position_tables(step: &Network, capacity: usize) -> Result<()> {
    use LayerKind::*;
    let is_source = |name: &str| {
        name == State::LENGTH || name.contains("position") || name.ends_with("attention_mask")
    };
    let sources = step
        .inputs
        .iter()
        .filter(|port| is_source(&port.name) && !port.name.starts_with("encoder"));
    let (sources, origins): (Vec<_>, _) =
        (sources.map(|port| port.tensor).collect(), Origins::of(step));
    let is_position = step.downstream(|layer, follows| {
        let counts = matches!(
            layer.kind,
            Cast(_)
                | Cumulative { .. }
                | ElementWise(Sum | Sub | Prod)
                | Fill(_)
                | Reduce { .. }
                | Shuffle(_)
                | Slice(_)
        );
        counts && (follows || layer.operands().any(|id| sources.contains(&id)))
    });
    for layer in &step.layers {
        if let (Gather { mode: GatherMode::Default, axis: 0, .. }, &[Some(table), Some(indices)]) =
            (&layer.kind, &layer.inputs[..])
            && (is_position[indices.index()] || sources.contains(&indices))
            && let Some(&[rows, _]) = origins.constant(table).map(Tensor::shape)
            && (3..capacity).contains(&rows)
        {
            decline!(
                "node `{}` has a table of {rows} positions, and the context is {capacity}",
                layer.source
            );
        }
    }
    Ok(())
}
