//! The symbols that data decides, their capacities, and the waits that bring them to the host.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use trtforge_layers::TensorId;
use trtforge_tensor::{Bounds, DType, Dim, Symbol};

use crate::emit::MAX_COMPLEXITY;
use crate::{Builder, Remedy, Result, Value, decline};

/// A dimension that may be larger than this is made exact, not padded.
pub(crate) const MAX_CAPACITY: i64 = 1 << 22;

#[derive(Clone, Default)]
struct DataSymbol {
    /// `None` for a number that was read from a tensor. It may be negative, so no shape holds it.
    capacity: Option<Dim>,
    /// The node that decides it.
    source: Arc<str>,
    /// The expression that the symbol abbreviates.
    definition: Option<Dim>,
    /// The vector 0, 1, 2 and so on of this length, once the host has waited for it.
    range: Option<Value>,
}

#[derive(Default)]
pub(crate) struct Lengths {
    symbols: FxHashMap<Symbol, DataSymbol>,
    abbreviations: FxHashMap<Dim, Dim>,
    /// The dimension that each tensor holds, so that equal selections have one.
    counts: FxHashMap<TensorId, Dim>,
    /// The greatest value of each loop's iteration number.
    pub(super) counters: FxHashMap<TensorId, Dim>,
    /// See [`Builder::context_length`].
    pub(super) context: Option<Dim>,
}

/// A dimension at the inputs' largest shapes. A symbol with no bound, as in a dry run, counts as 1.
pub(crate) fn largest(dim: &Dim) -> i64 {
    dim.evaluate(&|symbol| match symbol.bounds() {
        Bounds { min, max } if max >= Bounds::LENGTH.max => min.max(1),
        bounds => bounds.max,
    })
}

impl Builder {
    /// Whether only the GPU knows the value, since data decides it.
    pub fn is_from_data(&self, dim: &Dim) -> bool {
        !self.data_symbols(dim).is_empty()
    }

    /// Whether data decides the value, and nothing keeps it to a size that a buffer could have.
    pub fn is_unbounded_by_data(&self, dim: &Dim) -> bool {
        let waited = self.waited_symbols();
        let is_open =
            |symbol: &Symbol| waited.contains(symbol) && symbol.bounds().max > MAX_CAPACITY;
        (self.is_from_data(dim) && largest(&self.capacity(dim)) > MAX_CAPACITY)
            || dim.symbols().iter().any(is_open)
    }

    /// The distinct symbols of `dim` that data decides.
    pub(crate) fn data_symbols(&self, dim: &Dim) -> Vec<Symbol> {
        let known = &self.lengths.borrow().symbols;
        let mut symbols = if known.is_empty() { Vec::new() } else { dim.symbols() };
        symbols.retain(|symbol| known.contains_key(symbol));
        symbols.sort();
        symbols.dedup();
        symbols
    }

    fn data_symbol(&self, symbol: &Symbol) -> Option<DataSymbol> {
        self.lengths.borrow().symbols.get(symbol).cloned()
    }

    /// An upper bound on `dim` that follows from the inputs' shapes.
    pub fn capacity(&self, dim: &Dim) -> Dim {
        if !self.is_from_data(dim) {
            return dim.clone();
        }
        let [_, high] = dim.extremes(&|symbol| {
            let Bounds { min, max } = symbol.bounds();
            let capacity = self.data_symbol(symbol)?.capacity;
            Some([min.into(), capacity.unwrap_or(max.into())])
        });
        if high.complexity() > MAX_COMPLEXITY { high.bounds().max.into() } else { high }
    }

    /// `dim` with the symbols that abbreviate other expressions written out.
    pub(crate) fn written_out(&self, dim: &Dim) -> Dim {
        dim.substitute(&|symbol| Some(self.written_out(&self.data_symbol(symbol)?.definition?)))
    }

    /// The dimension that an integer scalar holds. The caller must know it to be in `0..=capacity`.
    pub fn data_length(&self, count: &Value, capacity: &Dim) -> Result<Dim> {
        if let Some(mut known) = count.known_elements() {
            return Ok(known.remove(0));
        }
        let id = count.tensor_id();
        if let Some(known) = id.and_then(|id| self.lengths.borrow().counts.get(&id).cloned()) {
            return Ok(known);
        }
        let capacity = self.capacity(capacity);
        let length = self.new_length(count, Bounds::new(0, capacity.bounds().max), capacity)?;
        // A sketch's recorder finds a dimension in the results of the node that decides it.
        self.lengths
            .borrow_mut()
            .counts
            .extend(id.filter(|_| !self.is_sketch()).map(|id| (id, length.clone())));
        Ok(length)
    }

    /// The number of true elements, as an int32 vector of one element.
    pub fn count_true(&self, mask: &Value) -> Result<Value> {
        self.sum(&self.cast(&self.flatten(mask)?, DType::Int32)?, &[0])
    }

    pub(crate) fn new_length(&self, count: &Value, bounds: Bounds, capacity: Dim) -> Result<Dim> {
        let bounds = Bounds::new(bounds.min.max(0), bounds.max.clamp(0, Bounds::LENGTH.max));
        let mut lengths = self.new_symbols(count, &[bounds])?;
        if let Some(symbol) = lengths[0].as_symbol() {
            let symbols = &mut self.lengths.borrow_mut().symbols;
            symbols.entry(symbol.clone()).and_modify(|entry| entry.capacity = Some(capacity));
        }
        Ok(lengths.remove(0))
    }

    pub(crate) fn bound_counter(&self, counter: &Value, most: Dim) {
        self.lengths.borrow_mut().counters.extend(counter.tensor_id().map(|id| (id, most)));
    }

    /// A dimension that could be anything, for layers that are made only to learn their shapes.
    pub(crate) fn unknown_length(&self) -> Result<Dim> {
        let (length, mut emitter) = (Dim::symbol(None, Bounds::LENGTH), self.emitter.borrow_mut());
        let id = emitter.tensor(&Value::from_dim(0))?;
        emitter.set_origins(id, std::slice::from_ref(&length));
        Ok(length)
    }

    /// A new symbol for each element of a small integer tensor.
    pub(super) fn new_symbols(&self, numbers: &Value, bounds: &[Bounds]) -> Result<Vec<Dim>> {
        let numbers = self.cast(numbers, DType::Int64)?;
        let symbols: Vec<_> = bounds.iter().map(|&bounds| Dim::symbol(None, bounds)).collect();
        let mut emitter = self.emitter.borrow_mut();
        let id = emitter.tensor(&numbers)?;
        emitter.set_origins(id, &symbols);
        // Unlike an input's dimensions, these are often 0.
        emitter.guards_divisors = true;
        if !emitter.is_sketch {
            let new = symbols.iter().filter_map(Dim::as_symbol);
            let new = new.map(|symbol| {
                (
                    symbol.clone(),
                    DataSymbol { source: emitter.source.clone(), ..DataSymbol::default() },
                )
            });
            self.lengths.borrow_mut().symbols.extend(new);
        }
        Ok(symbols)
    }

    /// `dim` as a tensor's shape may hold it: with at most one symbol that data decides, which has
    /// a capacity. So one wait makes a dimension exact.
    pub(crate) fn as_length(&self, dim: &Dim) -> Result<Dim> {
        let symbols = self.data_symbols(dim);
        let has_capacity = |symbol| self.data_symbol(symbol).is_some_and(|s| s.capacity.is_some());
        match &symbols[..] {
            [] => return Ok(dim.clone()),
            [only] if has_capacity(only) && dim.complexity() <= MAX_COMPLEXITY / 2 => {
                return Ok(dim.clone());
            }
            _ => {}
        }
        if let Some(known) = self.lengths.borrow().abbreviations.get(dim) {
            return Ok(known.clone());
        }
        let capacity = self.capacity(dim).max(0);
        let is_unbounded = largest(&capacity) > MAX_CAPACITY;
        let length = match &symbols[..] {
            // Waiting for the symbol itself serves its other multiples too.
            [only] if is_unbounded && only.bounds().min >= 0 && dim.is_at_least(only.clone()) => {
                self.wait_for(dim)?
            }
            _ => {
                let bounds = Bounds::new(dim.bounds().min, capacity.bounds().max);
                let length = self.new_length(&Value::from_dim(dim), bounds, capacity)?;
                for symbol in self.data_symbols(&length) {
                    let symbols = &mut self.lengths.borrow_mut().symbols;
                    symbols.entry(symbol).and_modify(|entry| entry.definition = Some(dim.clone()));
                }
                if is_unbounded { self.wait_for(&length)? } else { length }
            }
        };
        self.lengths.borrow_mut().abbreviations.insert(dim.clone(), length.clone());
        Ok(length)
    }

    /// TensorRT lets the host wait only outside loops and conditionals.
    pub(crate) fn can_wait_for(&self, dim: &Dim) -> bool {
        let Some(&start) = self.open_regions.borrow().first().map(|region| &region.first_layer)
        else {
            return true;
        };
        self.emitter.borrow().is_known_before(dim, start)
    }

    /// Makes the host wait for the symbols of `dim`, and returns it in terms that the host knows.
    pub(crate) fn wait_for(&self, dim: &Dim) -> Result<Dim> {
        for symbol in self.data_symbols(dim) {
            if self.range_of(&symbol).is_some() {
                continue;
            }
            let Bounds { min, max } = symbol.bounds();
            let (bounds, length) =
                (Bounds::new(min, max.min(Bounds::LENGTH.max)), symbol.clone().into());
            if !self.can_wait_for(&length) {
                decline!(unless Remedy::InputValues,
                    "data decides a dimension inside a loop or conditional, where TensorRT allows that only if the \
                     dimension has a bound and its readers can ignore padding; compute it outside or, if an input \
                     decides it, give the range of that input's values"
                );
            }
            // Without a loop in between, TensorRT would treat the inputs that the length depends on
            // as shape tensors.
            let reader = self.set_source(self.data_symbol(&symbol).unwrap_or_default().source);
            let length = self.through_loop(&Value::from_dims(&[length]))?;
            let length = self.with_stated_bound(&length, bounds.max)?;
            let range = self.emitter.borrow_mut().range_by_data(&length, &symbol, bounds)?;
            self.set_source(reader);
            let symbols = &mut self.lengths.borrow_mut().symbols;
            symbols.entry(symbol).and_modify(|entry| entry.range = Some(range));
        }
        Ok(self.on_host(dim))
    }

    /// The host's copy of each symbol that it has waited for.
    pub fn waited_symbols(&self) -> Vec<Symbol> {
        let symbols = &self.lengths.borrow().symbols;
        symbols
            .values()
            .filter_map(|entry| entry.range.as_ref()?.shape[0].as_symbol().cloned())
            .collect()
    }

    pub(super) fn range_of(&self, symbol: &Symbol) -> Option<Value> {
        self.data_symbol(symbol)?.range
    }

    /// `dim` with the host's copy of each symbol that it has waited for.
    pub(super) fn on_host(&self, dim: &Dim) -> Dim {
        dim.substitute(&|symbol| Some(self.range_of(symbol)?.shape[0].clone()))
    }
}
