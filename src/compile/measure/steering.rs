//! Makes a reduced network choose as the float32 one did, and compares the scores that they choose by.
//!
//! On made-up inputs a detector finds nothing, or only rows whose scores all tie, so its outputs alone would
//! show either no fault or nothing else.

use std::collections::{HashMap, HashSet};

use trtforge_layers::{Network, TensorId};
use trtforge_passes::precision::Samples;
use trtforge_tensor::{DType, Tensor};

use crate::difference::choosing_layers;

/// What the choosing layers read and gave in a float32 run. The keys are those of [`Samples::key`].
#[derive(Clone, Default)]
pub(super) struct Choices {
    /// The indices or booleans, in the order in which they were computed.
    results: HashMap<String, Vec<Tensor>>,
    /// The first scores.
    pub scores: Vec<(String, Tensor)>,
}

/// Watches the choosing layers of one network in one run.
pub(super) struct Steering {
    results: HashMap<TensorId, String>,
    scores: HashMap<TensorId, Vec<String>>,
    /// How many results each key has had.
    counts: HashMap<String, usize>,
    pub seen: Choices,
}

impl Steering {
    pub fn new(network: &Network) -> Self {
        let (mut results, mut scores, mut keys) =
            (HashMap::new(), HashMap::<_, Vec<_>>::new(), HashSet::new());
        for layer in choosing_layers(network) {
            let key = Samples::key(layer);
            results.extend(layer.outputs.last().map(|&id| (id, key.clone())));
            // A 16-bit tensor may be scaled, and a node's later layers read what its first has chosen.
            let first = layer
                .operands()
                .next()
                .filter(|&id| keys.insert(key.clone()) && network[id].dtype == DType::Float32);
            first.into_iter().for_each(|id| scores.entry(id).or_default().push(key.clone()));
        }
        Self { results, scores, counts: HashMap::new(), seen: Choices::default() }
    }

    /// Records a tensor or, given the float32 run's choices, replaces it.
    pub fn see(&mut self, id: TensorId, tensor: &mut Tensor, given: Option<&Choices>) {
        let keys = self.scores.remove(&id).into_iter().flatten();
        self.seen.scores.extend(keys.map(|key| (key, tensor.clone())));
        let Some(key) = self.results.get(&id) else { return };
        let Some(given) = given else {
            return self.seen.results.entry(key.clone()).or_default().push(tensor.clone());
        };
        let count = self.counts.entry(key.clone()).or_default();
        let choice = given.results.get(key).and_then(|results| results.get(*count));
        if let Some(choice) = choice
            .filter(|choice| (choice.dtype(), choice.shape()) == (tensor.dtype(), tensor.shape()))
        {
            (*tensor, *count) = (choice.clone(), *count + 1);
        }
    }
}

impl Choices {
    pub fn add(&mut self, other: Self) {
        self.results.extend(other.results);
        self.scores.extend(other.scores);
    }

    /// For each of these scores, the other run's, or these where it has none.
    pub fn scores_in(&self, other: &Self) -> Vec<Tensor> {
        let others: HashMap<_, _> =
            other.scores.iter().map(|(key, scores)| (key, scores)).collect();
        self.scores
            .iter()
            .map(|(key, scores)| others.get(key).copied().unwrap_or(scores).clone())
            .collect()
    }
}
