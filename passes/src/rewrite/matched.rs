//! Matches a pattern, and tells a rule what it needs to know of that place.

use std::cell::RefCell;
use std::ops::Index;

use trtforge_layers::{Layer, LayerKind, Network, TensorId};
use trtforge_lower::{Builder, Value};

use super::Graph;
use super::pattern::{Pattern, Var};

/// A pattern that is still to be matched, at this tensor. The flag is for [`Pattern::ThroughCasts`].
type Goal<'p> = (&'p Pattern, TensorId, bool);

/// A search that takes back its steps where it fails.
struct Search<'s> {
    b: &'s Builder,
    network: &'s Network,
    goals: Vec<Goal<'s>>,
    bound: Vec<(Var, TensorId)>,
    layers: Vec<usize>,
}

impl<'s> Search<'s> {
    fn before_cast(&self, id: TensorId) -> Option<TensorId> {
        let layer = &self.network.layers[self.b.producer_index(id)?];
        let is_float = |id: &TensorId| self.network[*id].dtype.is_float();
        layer
            .inputs
            .first()?
            .filter(|x| matches!(layer.kind, LayerKind::Cast(_)) && is_float(x) && is_float(&id))
    }

    /// Whether these goals, and then all earlier ones, can be met. `layer` is then part of the match.
    fn attempt(&mut self, goals: impl IntoIterator<Item = Goal<'s>>, layer: Option<usize>) -> bool {
        let (earlier, layers) = (self.goals.len(), self.layers.len());
        self.goals.extend(goals);
        self.layers.extend(layer);
        let Some(goal) = self.goals.pop() else { return true };
        let is_met = self.meet(goal);
        self.goals.push(goal);
        self.goals.truncate(earlier);
        self.layers.truncate(if is_met { usize::MAX } else { layers });
        is_met
    }

    fn meet(&mut self, (pattern, id, through_casts): Goal<'s>) -> bool {
        let (index, network) = (self.b.producer_index(id), self.network);
        let layer = index.map(|index| &network.layers[index]);
        let is_met = match pattern {
            Pattern::Any => return self.attempt([], None),
            Pattern::ThroughCasts(inner) => return self.attempt([(&**inner, id, true)], None),
            Pattern::Either(both) => {
                return both.iter().any(|one| self.attempt([(one, id, through_casts)], None));
            }
            Pattern::Named(name, inner) => {
                let source = |id| {
                    let before = |&id: &TensorId| self.before_cast(id).filter(|_| through_casts);
                    std::iter::successors(Some(id), before).last()
                };
                let earlier = self.bound.iter().find(|(other, _)| other == name);
                if earlier.is_some_and(|&(_, other)| source(other) != source(id)) {
                    return false;
                }
                // A name for a layer is for that layer's own result, not for a cast of it.
                let is_leaf = matches!(**inner, Pattern::Any);
                self.bound.push((*name, if is_leaf { id } else { source(id).unwrap_or(id) }));
                let is_met = self.attempt([(&**inner, id, through_casts)], None);
                self.bound.pop_if(|_| !is_met);
                return is_met;
            }
            Pattern::Number(wanted) => {
                matches!(layer.map(|layer| &layer.kind), Some(LayerKind::Constant(tensor))
                    if tensor.len() == 1 && !tensor.is_variable() && wanted.is_none_or(|wanted| tensor.to_f64()[0] == wanted))
                    && self.attempt([], None)
            }
            Pattern::Layer(is_it, inputs) => {
                let given = layer.filter(|layer| is_it(&layer.kind)).and_then(|layer| {
                    let goal = |(input, id): (_, &Option<_>)| Some((input, (*id)?, through_casts));
                    inputs
                        .iter()
                        .zip(layer.inputs.get(..inputs.len())?)
                        .rev()
                        .map(goal)
                        .collect::<Option<Vec<_>>>()
                });
                given.is_some_and(|goals| self.attempt(goals, index))
            }
        };
        let before = self.before_cast(id).filter(|_| through_casts);
        is_met || before.is_some_and(|x| self.attempt([(pattern, x, true)], index))
    }
}

/// One place at which a rule's pattern holds. Indexing it by a [`Var`] gives that tensor.
pub(crate) struct Match<'g> {
    pub graph: &'g Graph,
    /// The pattern's last layer, its index in the network, and its result.
    pub layer: Layer,
    pub index: usize,
    pub result: Value,
    bound: Vec<(Var, Value)>,
    layers: Vec<usize>,
    pub(super) others: RefCell<Vec<(Value, Value)>>,
}

impl<'g> Match<'g> {
    pub(super) fn at(graph: &'g Graph, index: usize, pattern: &Pattern) -> Option<Self> {
        let (b, network) = (&graph.b, &*graph.b.network());
        let layer = Some(&network.layers[index]).filter(|layer| pattern.may_end_in(&layer.kind))?;
        let result = *layer.outputs.first()?;
        let (goals, bound, layers) = Default::default();
        let mut search = Search { b, network, goals, bound, layers };
        search.attempt([(pattern, result, false)], None).then(|| Self {
            graph,
            layer: layer.clone(),
            index,
            result: b.value(result),
            bound: search.bound.iter().map(|&(name, id)| (name, b.value(id))).collect(),
            layers: search.layers,
            others: RefCell::default(),
        })
    }

    /// `None` for a name in an alternative that was not taken.
    pub fn get(&self, name: Var) -> Option<&Value> {
        self.bound.iter().find(|(other, _)| *other == name).map(|(_, value)| value)
    }

    /// The constant that a [`constant`](super::pattern::constant) pattern matched.
    pub fn tensor(&self, name: Var) -> &trtforge_tensor::Tensor {
        self[name].constant().expect("the pattern is a constant")
    }

    /// The layer that computes a named tensor.
    pub fn layer_of(&self, name: Var) -> Layer {
        self.graph.producer(&self[name]).expect("the pattern is a layer")
    }

    /// What a [`scaled`](super::pattern::scaled) pattern multiplies by.
    pub fn factor(&self, name: Var) -> f64 {
        let number = |name| self.get(name).and_then(Value::as_number);
        number(name).or(number(name.as_divisor()).map(f64::recip)).unwrap_or(1.0)
    }

    /// Whether only the pattern's own layers need a tensor, so that it goes once they are replaced.
    pub fn is_private(&self, name: Var) -> bool {
        self.graph.b.tensor(&self[name]).is_ok_and(|id| self.keeps_to_itself(id))
    }

    fn keeps_to_itself(&self, id: TensorId) -> bool {
        self.graph.reader_indices(id).is_some_and(|readers| {
            readers.iter().all(|&reader| {
                reader == self.index
                    || (self.layers.contains(&reader)
                        && self.keeps_to_itself(self.graph.b.network().layers[reader].outputs[0]))
            })
        })
    }

    /// Replaces another tensor together with the pattern's result, if the rule does not decline.
    pub fn also_replace(&self, old: &Value, new: Value) {
        self.others.borrow_mut().push((old.clone(), new));
    }
}

impl Index<Var> for Match<'_> {
    type Output = Value;

    fn index(&self, name: Var) -> &Value {
        self.get(name).expect("every alternative of the pattern has this name")
    }
}
