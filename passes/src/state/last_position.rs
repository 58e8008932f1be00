//! Computes a decoder's logits for its last position only.

use crate::rewrite::prelude::*;

/// The last token's row of `[batch, tokens, width]`. It is taken before the head's matmul where that is
/// followed only by a bias, a scale or a soft cap.
pub(super) fn last_position(b: &Builder, x: &Value) -> Result<Value> {
    use LayerKind::*;
    let tokens = &x.shape()[1];
    let sliced = |x: &Value| b.slice(x, 1, Span::new(tokens - 1, 1));
    let Some((kind, mut inputs)) = b.producer(x).filter(|_| *tokens != 1) else { return sliced(x) };
    let has_rows = |x: &Value| x.rank() == 3 && x.shape()[1] == *tokens;
    match kind {
        MatrixMultiply(MatrixOperation::None, _) if has_rows(&inputs[0]) => {
            inputs[0] = sliced(&inputs[0])?
        }
        Activation { .. } | Cast(_) | ElementWise(_) | Identity | Unary(_)
            if inputs.iter().filter(|x| x.shape()[1] != 1).count() == 1 =>
        {
            for input in inputs.iter_mut().filter(|x| has_rows(x)) {
                *input = last_position(b, input)?;
            }
        }
        _ => return sliced(x),
    }
    b.beside(x, || b.emit(kind, &inputs.iter().collect::<Vec<_>>()))
}
