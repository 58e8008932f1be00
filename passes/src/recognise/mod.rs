//! Finds the operations that exporters write in pieces, in any float type, and gives each one form.
//! Ranges are measured on the result of this stage, and types are chosen for it.

mod attention;
mod convolution_constants;
mod gelu;
mod key_bias;
mod masks;
mod normalization;
mod rotary;

pub(crate) use attention::is_finite;

use crate::rewrite::prelude::*;

/// The plainest lowering has only the rule without which TensorRT's builder fails.
pub(crate) fn rules(is_plain: bool) -> Vec<Rule<'static>> {
    let recognised = [
        drop_idle_cast(),
        cancel_casts(),
        gelu::by_erf(),
        gelu::by_tanh(),
        normalization::layer_normalization(),
        normalization::absorb_scale(),
        normalization::absorb_bias(),
        rotary::rotary_embedding(),
        attention::attention(),
        masks::compact(),
        key_bias::drop_key_bias(),
    ];
    recognised.into_iter().filter(|_| !is_plain).chain([convolution_constants::combine()]).collect()
}

/// Exporters of 16-bit models widen a result and narrow it again.
pub(crate) fn cancel_casts() -> Rule<'static> {
    vars!(x);
    rule(
        "cancel two casts",
        layer!(Cast(_), layer!(Cast(DType::Float32 | DType::Int64), x)),
        move |m, _| {
            let wide = m.graph.input(&m.layer, 0).dtype();
            let is_exact = matches!(
                (m[x].dtype(), wide),
                (DType::Float16 | DType::BFloat16, DType::Float32) | (DType::Int32, DType::Int64)
            );
            Ok(if is_exact && m[x].dtype() == m.result.dtype() { &m[x] } else { &m.result }.clone())
        },
    )
}

/// Such casts are left where a model's 16-bit type has become float32.
fn drop_idle_cast() -> Rule<'static> {
    vars!(x);
    rule("drop a cast to the same type", layer!(Cast(_), x), move |m, _| {
        Ok(if m[x].dtype() == m.result.dtype() { &m[x] } else { &m.result }.clone())
    })
}
