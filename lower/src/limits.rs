//! What keeps a small model from taking unbounded time or memory to convert.

use std::cell::Cell;

use trtforge_layers::{LayerKind, TensorType};
use trtforge_tensor::Tensor;

use crate::{Builder, Result, decline};

/// 16 GiB of float32, and twice the largest embedding in use.
const MAX_ELEMENTS: u128 = 1 << 32;
/// Folding may always make a constant this large. Beyond it, only one that its inputs justify,
/// since the engine stores constants and can compute a broadcast for nothing.
const FOLDED_BYTES: usize = 256 << 10;
/// Folding a constant this small costs no more than the layer would.
const FREE_WORK: usize = 1 << 10;

/// What a conversion has left. It starts with these, and each node and weight adds to it.
pub(crate) struct Allowance {
    steps: Cell<usize>,
    /// Bytes that folding reads and writes, and products that it computes.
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

/// For the least that its lengths can be.
pub(crate) fn check_size(ty: &TensorType) -> Result<()> {
    // An empty tensor's other lengths go into sums and strides all the same.
    let count = ty
        .shape
        .iter()
        .fold(1u128, |count, dim| count.saturating_mul(dim.bounds().min.max(1) as u128));
    if count > MAX_ELEMENTS {
        decline!("a tensor would be {ty}, and trtforge's limit is {MAX_ELEMENTS} elements");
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

    /// Whether to compute a result of `size` bytes now. If not, a layer does it.
    pub(crate) fn may_fold(
        &self,
        kind: &LayerKind,
        constants: &[Option<&Tensor>],
        size: usize,
    ) -> bool {
        use LayerKind::*;
        let operands = || constants.iter().flatten();
        let given: usize = operands().map(|tensor| tensor.bytes().len()).sum();
        // At most this many terms go into one element.
        let terms = match kind {
            Convolution(own) | Deconvolution(own) => own
                .window
                .size
                .iter()
                .chain(operands().next().and_then(|x| x.shape().get(1)))
                .fold(1, |terms, &length| length.saturating_mul(terms)),
            Pooling(own) => {
                own.window.size.iter().fold(1, |terms, &length| length.saturating_mul(terms))
            }
            Attention(_) | Lrn { .. } | MatrixMultiply(..) => {
                operands().flat_map(|x| x.shape()).copied().max().unwrap_or(1)
            }
            _ => 1,
        };
        let work = size.saturating_mul(terms.max(1)).saturating_add(given);
        size <= FOLDED_BYTES.max(given.saturating_mul(2))
            && (work <= FREE_WORK || spend(&self.allowance.folding, work))
    }
}
