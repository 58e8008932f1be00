//! Limits that keep a small model from taking unbounded time or memory to convert.

use std::cell::Cell;

use trtforge_layers::{LayerKind, TensorType};
use trtforge_tensor::Tensor;

use crate::{Builder, Result, decline};

/// 16 GiB of float32, and twice the largest embedding in use.
const MAX_ELEMENTS: u128 = 1 << 32;
/// Folding may always make a constant this large. A larger one may be at most twice the size of its
/// inputs, since the engine must store a constant but computes a broadcast for free.
const FOLDED_BYTES: usize = 256 << 10;
/// Folding a constant this small costs no more than the layer would.
const FREE_WORK: usize = 1 << 10;

/// The remaining budget of a conversion. Each node and weight of the model adds to the default.
pub(crate) struct Allowance {
    steps: Cell<usize>,
    /// The budget for constant folding: bytes read and written, and multiplications.
    folding: Cell<usize>,
}

impl Default for Allowance {
    fn default() -> Self {
        Self { steps: Cell::new(200_000), folding: Cell::new(1 << 29) }
    }
}

fn spend(account: &Cell<usize>, amount: usize) -> bool {
    account.get().checked_sub(amount).map(|rest| account.set(rest)).is_some()
}

/// Declines a tensor that has too many elements even at its minimum dimensions.
pub(crate) fn check_size(ty: &TensorType) -> Result<()> {
    // Count 0 as 1, since an empty tensor's other dimensions still go into sums and strides.
    let count = ty
        .shape
        .iter()
        .fold(1u128, |count, dim| count.saturating_mul(dim.bounds().min.max(1) as u128));
    if count > MAX_ELEMENTS {
        decline!(
            "a tensor would be {ty}, which exceeds trtforge's limit of {MAX_ELEMENTS} elements"
        );
    }
    Ok(())
}

impl Builder {
    /// Raises the limits for a model of this size.
    pub fn allow_for(&self, nodes: usize, weight_bytes: usize) {
        self.allowance.steps.update(|steps| steps.saturating_add(nodes.saturating_mul(200)));
        self.allowance.folding.update(|work| work.saturating_add(weight_bytes.saturating_mul(16)));
    }

    /// Counts layers or nodes towards the limit.
    pub fn count_steps(&self, count: usize) -> Result<()> {
        if !spend(&self.allowance.steps, count) {
            self.allowance.steps.set(0);
            decline!("the model expands to more layers than trtforge allows for one of its size");
        }
        Ok(())
    }

    /// Whether to fold a result of `size` bytes into a constant. If not, a layer computes it.
    pub(crate) fn may_fold(
        &self,
        kind: &LayerKind,
        constants: &[Option<&Tensor>],
        size: usize,
    ) -> bool {
        use LayerKind::*;
        let operands = || constants.iter().flatten();
        let given: usize = operands().map(|tensor| tensor.size()).sum();
        // An upper bound on the number of terms in one output element.
        let terms = match kind {
            Convolution(layer) | Deconvolution(layer) => layer
                .window
                .size
                .iter()
                .chain(operands().next().and_then(|x| x.shape().get(1)))
                .fold(1, |terms, &length| length.saturating_mul(terms)),
            Pooling(layer) => {
                layer.window.size.iter().fold(1, |terms, &length| length.saturating_mul(terms))
            }
            Attention { .. } | Lrn { .. } | MatrixMultiply(..) => {
                operands().flat_map(|x| x.shape()).copied().max().unwrap_or(1)
            }
            _ => 1,
        };
        let work = size.saturating_mul(terms.max(1)).saturating_add(given);
        size <= FOLDED_BYTES.max(given.saturating_mul(2))
            && (work <= FREE_WORK || spend(&self.allowance.folding, work))
    }
}
