//! Weights as recipes: the named tensors of a model's files, and the steps that are applied to them.
//!
//! A large recipe has no bytes until something reads them. So converting copies no weight, and a
//! build holds one changed weight at a time.

use std::fmt;
use std::sync::OnceLock;

use bytes::Bytes;

use crate::Tensor;

/// A result of up to this many bytes is made at once, and compared by its values.
pub(crate) const SMALL_BYTES: usize = 4096;
/// Each reader repeats all steps, so a result that would have more is a plain tensor.
pub(crate) const MOST_STEPS: usize = 64;

/// The first words of two steps' labels.
pub(crate) const VARIABLE: &str = "Variable";
pub(crate) const PLACEHOLDER: &str = "Placeholder";

pub(crate) type Apply = dyn Fn(&[Tensor]) -> Tensor + Send + Sync;

/// Where a tensor's bytes come from.
pub struct Recipe {
    /// The model's name for a stored tensor. For any other, its last step with all parameters.
    pub label: String,
    /// What the step reads. Empty for a stored tensor.
    pub inputs: Vec<Tensor>,
    pub(crate) steps: usize,
    /// Whether a refit may change the values.
    pub(crate) is_variable: bool,
    pub(crate) apply: Option<Box<Apply>>,
    pub(crate) kept: OnceLock<Bytes>,
}

impl Recipe {
    /// Keeps nothing that was not kept before.
    pub(crate) fn make(&self) -> Bytes {
        self.kept.get().cloned().unwrap_or_else(|| {
            let inputs: Vec<_> = self.inputs.iter().map(Tensor::made).collect();
            self.apply.as_ref().expect("a stored tensor is kept")(&inputs).bytes().clone()
        })
    }

    pub(crate) fn keep(&self) -> &Bytes {
        // A step may use rayon, whose threads take other work while they wait. So no lock is held.
        self.kept.get().unwrap_or_else(|| {
            let bytes = self.make();
            self.kept.get_or_init(|| bytes)
        })
    }
}

/// As `Cast(Concatenation("q", "k"))`, without the steps' parameters.
impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.inputs.is_empty() {
            return write!(f, "{:?}", self.label);
        }
        let step = self.label.split(['(', ' ']).next().unwrap_or_default();
        let input = |input: &Tensor| input.recipe().map_or("_".into(), Recipe::to_string);
        write!(f, "{step}({})", self.inputs.iter().map(input).collect::<Vec<_>>().join(", "))
    }
}
