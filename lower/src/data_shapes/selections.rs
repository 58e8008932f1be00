//! `y[mask] = f(x[mask])` with an elementwise `f`, which is `select(mask, f(x), y)`.

use rustc_hash::FxHashMap;
use trtforge_layers::{LayerKind, TensorId};

use crate::{Builder, Result, Value};

/// How many elementwise layers deep `f` may be.
const MAX_DEPTH: usize = 64;

/// The tensors that were selected by a mask, by their buffers.
#[derive(Default)]
pub(crate) struct Selections {
    /// The mask that each list of coordinates, `[count, rank]`, was made from.
    masks: FxHashMap<TensorId, Value>,
    /// The mask and the whole tensor that each vector was selected from.
    sources: FxHashMap<TensorId, [Value; 2]>,
}

impl Builder {
    /// Notes that `coordinates`, `[rank, count]`, are those of the true elements of `mask`.
    pub fn note_coordinates(&self, coordinates: &Value, mask: &Value) -> Result<()> {
        if let Some(id) = self.transpose(coordinates, &[1, 0])?.buffer().tensor_id() {
            self.selections.borrow_mut().masks.insert(id, mask.clone());
        }
        Ok(())
    }

    /// The mask behind a list of coordinates, if it has the shape of `x`.
    fn mask_for(&self, coordinates: &Value, x: &Value) -> Option<Value> {
        let mask = self.selections.borrow().masks.get(&coordinates.buffer().tensor_id()?)?.clone();
        let count = self.data_length(&self.count_true(&mask).ok()?, &mask.volume()).ok()?;
        (mask.shape == x.shape && coordinates.shape[0] == count).then_some(mask)
    }

    /// Notes that `selected` holds the elements of `x` at these coordinates.
    pub fn note_selection(&self, selected: &Value, x: &Value, coordinates: &Value) {
        if let Some((id, mask)) = selected.buffer().tensor_id().zip(self.mask_for(coordinates, x)) {
            self.selections.borrow_mut().sources.insert(id, [mask, x.clone()]);
        }
    }

    /// `data` with `updates` at these coordinates, if that is a Select.
    pub fn put_back(
        &self,
        data: &Value,
        coordinates: &Value,
        updates: &Value,
    ) -> Option<Result<Value>> {
        let mask = self
            .mask_for(coordinates, data)
            .filter(|_| self.joins_nodes() && updates.rank() == 1)?;
        let whole =
            self.unselected(updates.buffer(), &mask, MAX_DEPTH, &mut FxHashMap::default())?;
        Some(self.select(&mask, whole, data))
    }

    /// What computes `x`, applied to the whole tensors in place of their selected elements.
    fn unselected(
        &self,
        x: &Value,
        mask: &Value,
        depth: usize,
        known: &mut FxHashMap<TensorId, Value>,
    ) -> Option<Value> {
        use LayerKind::*;
        let source =
            x.tensor_id().and_then(|id| self.selections.borrow().sources.get(&id).cloned());
        if let Some([other, whole]) = source {
            return (other == *mask)
                .then(|| self.cast(&self.carried(&whole).ok()?, x.dtype).ok())?;
        }
        if x.volume() == 1 && mask.volume().is_at_least(2) {
            return self.reshape(x, &vec![1.into(); mask.rank()]).ok();
        }
        let id = x.tensor_id()?;
        if !known.contains_key(&id) {
            let (kind, inputs) = self.producer(x)?;
            let is_elementwise =
                matches!(kind, Activation { .. } | Cast(_) | ElementWise(_) | Select | Unary(_));
            let depth = depth.checked_sub(1).filter(|_| is_elementwise)?;
            let inputs = inputs
                .iter()
                .map(|input| self.unselected(input, mask, depth, known))
                .collect::<Option<Vec<_>>>()?;
            known.insert(id, self.layer(kind, &inputs.iter().collect::<Vec<_>>()).ok()?);
        }
        Some(known[&id].relabelled(x.dtype))
    }
}
