//! Takes the repetition out of attention masks. Exporters expand a padding mask to every query, and
//! write a mask even where nothing is masked.

use rustc_hash::FxHashMap;
use trtforge_layers::{SampleMode, TensorId, UnaryOperation};

use crate::rewrite::prelude::*;

/// How many layers to search back from an attention. Exporters make a mask in a handful.
const DEEPEST_MASK: usize = 12;

/// For each tensor of a mask, a tensor that broadcasts to it. All layers share these.
#[derive(Default)]
struct Compacted(FxHashMap<TensorId, Value>);

pub(super) fn compact() -> Rule<'static> {
    vars!(query, key, value, whole);
    let mut compacted = Compacted::default();
    rule("compact a mask", layer!(Attention { .. }, query, key, value, whole), move |m, b| {
        let mask = compacted.of(b, &m[whole], DEEPEST_MASK)?;
        if mask.dtype().is_float() && mask.as_number() == Some(0.0) {
            return b.like(&Layer { inputs: m.layer.inputs[..3].to_vec(), ..m.layer.clone() }, &[]);
        }
        if mask.shape() == m[whole].shape() {
            Ok(m.result.clone())
        } else {
            b.like(&m.layer, &[(3, &mask)])
        }
    })
}

impl Compacted {
    fn of(&mut self, b: &Builder, x: &Value, depth: usize) -> Result<Value> {
        let id = b.tensor(x)?;
        if !self.0.contains_key(&id) {
            let smaller = if depth > 0 { self.smaller(b, x, depth - 1)? } else { None };
            self.0.insert(id, smaller.unwrap_or(x.clone()));
        }
        Ok(self.0[&id].clone())
    }

    fn smaller(&mut self, b: &Builder, x: &Value, depth: usize) -> Result<Option<Value>> {
        use LayerKind::*;
        let Some((kind, inputs)) = b.producer(x) else {
            return Ok(x.invariable().and_then(without_repetition).map(Value::from));
        };
        Ok(Some(match &kind {
            Slice(trtforge_layers::Slice {
                start: Some(start),
                stride: Some(stride),
                outside,
                ..
            }) => {
                let dims = inputs[0].shape().iter().zip(x.shape()).zip(stride);
                let only_expands = *outside == SampleMode::StrictBounds
                    && start.iter().all(|&start| start == 0)
                    && dims
                        .into_iter()
                        .all(|((from, to), &stride)| *from == 1 || (from == to && stride == 1));
                return only_expands.then(|| self.of(b, &inputs[0], depth)).transpose();
            }
            ElementWise(Greater)
                if inputs[0].as_number().is_some_and(|limit| limit <= 0.0)
                    && counts_up(b, &inputs[1]) =>
            {
                Tensor::from_bools(&vec![1; x.rank()], [false]).into()
            }
            Cast(_) | ElementWise(_) | Select | Unary(UnaryOperation::Not) => {
                let operands = inputs
                    .iter()
                    .map(|input| self.of(b, input, depth))
                    .collect::<Result<Vec<_>>>()?;
                match (&kind, &operands.iter().map(Value::as_number).collect::<Vec<_>>()[..]) {
                    (Select, [Some(0.0), ..]) => operands[2].clone(),
                    (Select, [Some(_), ..]) | (ElementWise(And), [Some(1.0), _]) => {
                        operands[1].clone()
                    }
                    (ElementWise(And), [_, Some(1.0)]) => operands[0].clone(),
                    _ if operands == inputs => return Ok(None),
                    _ => b.beside(x, || b.emit(kind, &operands.iter().collect::<Vec<_>>()))?,
                }
            }
            _ => return Ok(None),
        }))
    }
}

/// Whether a tensor holds the positions 0, 1, 2 and so on, in any arrangement.
fn counts_up(b: &Builder, x: &Value) -> bool {
    match b.producer(x) {
        Some((LayerKind::Shuffle(_), inputs)) => counts_up(b, &inputs[0]),
        Some((LayerKind::Fill(_), inputs)) => {
            (inputs[1].as_number(), inputs[2].as_number()) == (Some(0.0), Some(1.0))
        }
        _ => false,
    }
}

/// Shrinks each axis along which a tensor does not change to 1. `None` if there is none.
fn without_repetition(tensor: &Tensor) -> Option<Tensor> {
    let (mut shape, mut bytes) = (tensor.shape().to_vec(), tensor.made().bytes().clone());
    for axis in (0..shape.len()).filter(|_| !tensor.is_empty()) {
        let block = bytes.len() / shape[..axis].iter().product::<usize>();
        let row = block / shape[axis];
        if row < block && bytes.chunks(block).all(|rows| rows[row..] == rows[..block - row]) {
            (shape[axis], bytes) =
                (1, bytes.chunks(block).flat_map(|rows| &rows[..row]).copied().collect());
        }
    }
    (shape != tensor.shape()).then(|| Tensor::from_bytes(tensor.dtype(), shape, bytes).ok())?
}
