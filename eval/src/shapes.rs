//! Remembers each layer's shapes from its last use, since the rules cost more than a small layer.

use trtforge_layers::LayerKind;
use trtforge_tensor::Tensor;

use crate::{Result, output_shapes};

#[derive(Clone, Default)]
pub(crate) struct Shapes {
    /// All that the rules read of the inputs.
    inputs: Vec<i64>,
    outputs: Vec<Vec<usize>>,
}

impl Shapes {
    pub fn of(&mut self, kind: &LayerKind, inputs: &[Option<&Tensor>]) -> Result<&[Vec<usize>]> {
        let mut read = Vec::with_capacity(self.inputs.len());
        for (index, x) in inputs.iter().enumerate().filter_map(|(index, x)| Some((index, (*x)?))) {
            read.extend([x.dtype() as i64, x.rank() as i64]);
            read.extend(x.shape().iter().map(|&length| length as i64));
            if kind.is_shape_input(index) && x.dtype().is_integer() {
                read.extend(&*x.to_i64());
            }
        }
        if self.outputs.is_empty() || read != self.inputs {
            *self = Self { outputs: output_shapes(kind, inputs)?, inputs: read };
        }
        Ok(&self.outputs)
    }
}
