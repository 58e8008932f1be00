//! Makes the projections of one tensor a single matmul with a single bias, splits that into heads
//! once, and only then takes the queries, keys and values apart. One kernel then moves all three.

use std::collections::hash_map::Entry;

use rustc_hash::{FxHashMap, FxHashSet};
use trtforge_layers::{ElementWiseOperation, Layer, LayerKind, Network, Region, TensorId};

use super::heads::{HEADS_FIRST, Projection};
use super::matrix::Matrix;
use super::scales::rounded_bias;
use crate::edit::Editor;

/// Which of a conditional's branches needs a tensor, directly.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Scope {
    Outside,
    Branch(Region, usize),
    Several,
}

/// A layer may not serve both branches of a conditional, so their projections stay apart.
fn scopes(network: &Network) -> Vec<Option<Scope>> {
    let (mut scopes, mut of_region) = (vec![None; network.tensors.len()], FxHashMap::default());
    network.outputs.iter().for_each(|port| scopes[port.tensor.index()] = Some(Scope::Outside));
    for layer in network.layers.iter().rev() {
        let own = layer.outputs.iter().find_map(|id| scopes[id.index()]).unwrap_or(Scope::Outside);
        for (side, id) in layer.inputs.iter().flatten().enumerate() {
            let scope = match layer.kind {
                LayerKind::ConditionalOutput(region) => {
                    of_region.insert(region, own);
                    Scope::Branch(region, side)
                }
                LayerKind::ConditionalInput(region) | LayerKind::Condition(region) => {
                    of_region.get(&region).copied().unwrap_or(own)
                }
                _ => own,
            };
            let known = scopes[id.index()].get_or_insert(scope);
            *known = if *known == scope { scope } else { Scope::Several };
        }
    }
    scopes
}

pub(crate) fn merge_projections(network: &mut Network) -> bool {
    let scopes = scopes(network);
    let editor = Editor::new(network);
    let groups = editor.groups(&scopes);
    let members = groups.iter().enumerate().flat_map(|(number, group)| {
        group
            .iter()
            .enumerate()
            .map(move |(place, projection)| (projection.tensors[0], (number, place)))
    });
    let members: FxHashMap<_, _> = members.collect();
    let mut unbiased: Vec<_> = groups.iter().map(|group| editor.unbiased(group)).collect();
    let mut normalizations = FxHashMap::default();
    for (number, plan) in unbiased.iter_mut().enumerate() {
        // A normalization is rewritten for one group only.
        plan.take_if(|plan| {
            *normalizations.entry(plan.normalization.layer.outputs[0]).or_insert(number) != number
        });
    }
    // For each group, the tensor that its projections are taken from.
    let (mut shared, mut merged_weights) = (FxHashMap::default(), MergedWeights::default());
    let is_replaced = |layer: &Layer| {
        layer
            .outputs
            .first()
            .is_some_and(|id| members.contains_key(id) || normalizations.contains_key(id))
    };
    editor.replace_layers(is_replaced, |editor, layer| {
        if let Some(&number) = normalizations.get(&layer.outputs[0]) {
            let (offset, result) = editor.offset_normalization(unbiased[number].as_ref()?);
            shared.insert(number, Some(offset));
            return Some(result);
        }
        let (number, place) = members[&layer.outputs[0]];
        let group = &groups[number];
        let shared =
            (*shared.entry(number).or_insert_with(|| editor.merged(group, &mut merged_weights)))?;
        editor.source = group[place].matmul.source.clone();
        let heads = match &unbiased[number] {
            Some(plan) => editor.unbiased_heads(plan, place, &group[place].heads, shared),
            None => {
                let first = group[..place].iter().map(|earlier| earlier.heads.count).sum();
                editor.slice(shared, 1, [first, group[place].heads.count, 1])
            }
        };
        Some(if group[place].heads.has_tokens_last {
            editor.transpose(heads, &[0, 1, 3, 2])
        } else {
            heads
        })
    })
}

/// Merged weights by their parts, for models whose layers share weights.
type MergedWeights = FxHashMap<Vec<(Option<TensorId>, usize, usize, u32)>, TensorId>;

impl Editor<'_> {
    /// The sets of projections that read one tensor and have heads of one width.
    fn groups(&self, scopes: &[Option<Scope>]) -> Vec<Vec<Projection>> {
        let found: Vec<_> =
            self.network.layers.iter().filter_map(|layer| self.projection(layer)).collect();
        let before_factor: FxHashSet<_> =
            found.iter().map(|projection| projection.tensors[1]).collect();
        let (mut numbers, mut groups) =
            (FxHashMap::<_, usize>::default(), Vec::<Vec<Projection>>::new());
        for projection in
            found.into_iter().filter(|projection| !before_factor.contains(&projection.tensors[0]))
        {
            let (heads, scope) = (projection.heads.clone(), scopes[projection.tensors[0].index()]);
            let operands = (projection.x, projection.weights.format());
            match numbers.entry((operands, heads.batch, heads.tokens, heads.width, scope)) {
                Entry::Occupied(number) => groups[*number.get()].push(projection),
                Entry::Vacant(number) => {
                    number.insert(groups.len());
                    groups.push(vec![projection]);
                }
            }
        }
        groups.retain(|group| group.len() > 1 && self.is_replaceable(group));
        groups
    }

    /// Whether nothing else needs a part of the group, and no column would be computed twice.
    fn is_replaceable(&self, group: &[Projection]) -> bool {
        let steps: FxHashSet<_> =
            group.iter().flat_map(|projection| projection.tensors.windows(2)).collect();
        let mut readers = FxHashMap::<_, usize>::default();
        steps.iter().for_each(|step| *readers.entry(step[1]).or_default() += 1);
        let overlap = |a: &Projection, b: &Projection| {
            a.matmul.outputs == b.matmul.outputs
                && a.columns.start < b.columns.end
                && b.columns.start < a.columns.end
        };
        let (x, heads) = (group[0].x, &group[0].heads);
        readers.iter().all(|(&id, &count)| self.readers(id) == count)
            && group.iter().enumerate().all(|(at, a)| !group[..at].iter().any(|b| overlap(a, b)))
            && [&heads.batch, &heads.tokens]
                .into_iter()
                .all(|dim| dim.fixed().is_some() || self.find_dimension(x, dim).is_some())
    }

    /// The heads of all of a group's projections, as `[batch, heads, tokens, width]`.
    fn merged(
        &mut self,
        group: &[Projection],
        merged_weights: &mut MergedWeights,
    ) -> Option<TensorId> {
        let (first, count) =
            (&group[0], group.iter().map(|projection| projection.heads.count).sum::<usize>());
        let (dtype, rank, width) =
            (self.network[first.x].dtype, self.shape(first.x).len(), count * first.heads.width);
        let shape = |rows: usize| [vec![1; rank - 2], vec![rows, width]].concat();
        let terms = |projection: &Projection| match &projection.bias {
            Some(bias) => bias.iter().map(|term| term * projection.factor).collect(),
            None => vec![0.0; projection.columns.len()],
        };
        let bias = rounded_bias(dtype, &shape(1), group.iter().flat_map(terms).collect())?;
        self.source = first.matmul.source.clone();
        let part = |of: &Projection| {
            (of.matmul.inputs[1], of.columns.start, of.columns.end, of.factor.to_bits())
        };
        let weights = match merged_weights.entry(group.iter().map(part).collect()) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(entry) => {
                let scaled = |of: &Projection| of.own_weights().scaled(&[of.factor]);
                let joined = Matrix::joined(&group.iter().map(scaled).collect::<Option<Vec<_>>>()?);
                *entry.insert(self.add_matrix(joined, rank))
            }
        };
        let mut all = self.add(first.matmul.kind.clone(), &[first.x, weights]);
        if group.iter().any(|projection| projection.bias.is_some()) {
            let bias = self.constant(bias);
            all = self.add(LayerKind::ElementWise(ElementWiseOperation::Sum), &[all, bias]);
        }
        let dims = [
            first.heads.batch.clone(),
            first.heads.tokens.clone(),
            count.into(),
            first.heads.width.into(),
        ];
        Some(self.reshape(all, &dims, Some(&HEADS_FIRST)))
    }
}
