//! The builder fails on most loops inside a conditional, and on a conditional inside another if its
//! result has a dynamic shape. Both build inside a loop.
//!
//! So such a branch becomes a loop that runs once if the branch is taken, and otherwise not at all.
//! The conditional then only passes on that loop's results.
//!
//! Other conditionals fail near a dimension that data decides ("only allowed in the top-level
//! scope"), by no rule that we know. So the plainest lowering has loops and a Select in place of each.

use rustc_hash::FxHashSet;
use trtforge_layers::{LayerKind, Nesting, TensorId, TripLimit};
use trtforge_tensor::DType;

use crate::{Branch, Result, Value, decline};

impl Branch<'_> {
    /// The results of both branches, where a branch with a region that would fail has moved into a
    /// loop. Also returns true if no conditional is left, so that a Select must choose.
    pub(crate) fn without_inner_regions(
        &self,
        sides: [Vec<Value>; 2],
    ) -> Result<([Vec<Value>; 2], bool)> {
        let b = self.builder;
        let layers = sides.each_ref().map(|results| self.layers_needed_by(results));
        let blocker = |side: usize| self.with_inner_shape(&sides[side]);
        if b.lowering.is_plain && blocker(0).or(blocker(1)).is_none() {
            let [then, otherwise] =
                [0, 1].map(|side| self.in_loop(side == 0, &sides[side], &layers[side]));
            return Ok(([then?, otherwise?], true));
        }
        let [then, otherwise] = [0, 1].map(|side| {
            if b.is_sketch() || !self.has_failing_region(&layers[side]) {
                return Ok(sides[side].clone());
            }
            if let Some(result) = blocker(side) {
                decline!(unless crate::Remedy::InputShapes,
                    "a branch contains a loop or conditional and computes the shape of its output, {result}, which \
                     TensorRT-RTX does not build"
                );
            }
            let moved = self.in_loop(side == 0, &sides[side], &layers[side])?;
            let entered = |(moved, result): (Value, &Value)| if moved == *result { Ok(moved) } else { self.enter(&moved) };
            moved.into_iter().zip(&sides[side]).map(entered).collect()
        });
        Ok(([then?, otherwise?], false))
    }

    /// A result whose shape the branch computes, so that it cannot be a loop's state.
    fn with_inner_shape<'v>(&self, results: &'v [Value]) -> Option<&'v Value> {
        let (is_inside, emitter) = (self.inside(), self.builder.emitter.borrow());
        let is_inner = |symbol| emitter.origin(&symbol).is_none_or(&is_inside);
        let computed = results.iter().filter(|result| result.tensor_id().is_some_and(&is_inside));
        computed
            .into_iter()
            .find(|result| result.shape().iter().flat_map(|dim| dim.symbols()).any(is_inner))
    }

    /// Moves the layers of the branch that runs when the condition is `side` into a loop.
    fn in_loop(&self, side: bool, results: &[Value], layers: &[usize]) -> Result<Vec<Value>> {
        let (b, is_inside) = (self.builder, self.inside());
        let once = b.repeat();
        let is_taken = if side { self.condition.clone() } else { b.not(&self.condition)? };
        once.limit(TripLimit::Count, &b.cast(&is_taken, DType::Int32)?)?;
        for &index in layers {
            let layer = &mut b.emitter.borrow_mut().network.layers[index];
            if layer.kind == LayerKind::ConditionalInput(self.region) {
                // A recurrence that is its own next value ties its readers to the loop.
                layer.kind = LayerKind::Recurrence(once.region);
                layer.inputs.push(Some(layer.outputs[0]));
            }
        }
        let through_loop = |result: &Value| {
            if result.tensor_id().is_none_or(|id| !is_inside(id)) {
                return Ok(result.clone());
            }
            let state = once.recurrence(&b.full(result.shape(), result.dtype(), 0)?)?;
            once.update(&state, result)?;
            once.last(&state)
        };
        results.iter().map(through_loop).collect()
    }

    /// The sorted indices of the layers that `results` need, among those added since the
    /// conditional began.
    pub(crate) fn layers_needed_by(&self, results: &[Value]) -> Vec<usize> {
        let emitter = self.builder.emitter.borrow();
        let layers = &emitter.network.layers;
        let (mut needed, mut regions) = (FxHashSet::default(), FxHashSet::default());
        let producer = |id| emitter.producer(id).filter(|&index| index >= self.first_layer);
        let mut pending: Vec<_> = results.iter().filter_map(|x| producer(x.tensor_id()?)).collect();
        while let Some(index) = pending.pop() {
            if !needed.insert(index) {
                continue;
            }
            pending.extend(layers[index].inputs.iter().flatten().filter_map(|&id| producer(id)));
            let region = layers[index].kind.region();
            if region.is_some_and(|inner| inner != self.region && regions.insert(inner)) {
                // Conditions and trip limits have no output that would lead to them.
                pending.extend((self.first_layer..layers.len()).filter(|&other| {
                    layers[other].kind.region() == region && layers[other].outputs.is_empty()
                }));
            }
        }
        let mut needed: Vec<_> = needed.into_iter().collect();
        needed.sort_unstable();
        needed
    }

    fn has_failing_region(&self, layers: &[usize]) -> bool {
        let network = &self.builder.emitter.borrow().network;
        layers.iter().map(|&index| &network.layers[index]).any(|layer| match layer.kind {
            LayerKind::LoopOutput { .. } => true,
            LayerKind::ConditionalOutput(_) => network[layer.outputs[0]].fixed_shape().is_none(),
            _ => false,
        })
    }

    /// Tells whether a tensor depends on the conditional's inputs.
    fn inside(&self) -> impl Fn(TensorId) -> bool {
        let (nesting, region) = (Nesting::of(&self.builder.network()), self.region);
        move |id| nesting.regions(id).contains(&region)
    }
}
