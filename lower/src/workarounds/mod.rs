//! Choices during conversion that avoid faults of TensorRT-RTX 1.7's builder. None changes a result.
//!
//! Each item states its fault, and has a case in `tests/generate/written/workarounds.txt`. The
//! workarounds that rewrite a finished network are the rules in `passes/src/legalize`. Two more are applied where their
//! decisions are made: `tensorrt/src/definition.rs` names every dynamic input dimension, and
//! `passes/src/precision/choose.rs` puts a softmax's guard against NaN into 16 bits.

mod conditions;
mod layer_choice;
mod nested_regions;
