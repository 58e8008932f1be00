//! Semantics that operators of several families and domains share.

pub mod attention;
pub mod operands;
pub mod quantization;
