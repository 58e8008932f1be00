//! ONNX's standard operators.
//!
//! A table row's opset range starts at the first version whose semantics the converter implements.
//! A later version that only adds types needs no new row. If a later version adds an attribute that
//! the converter does not read, a node that sets it is declined.

pub(crate) mod activation;
pub(crate) mod attention;
mod binary;
mod bitwise;
pub(crate) mod cast;
mod classical;
mod control;
pub(crate) mod convolution;
mod detection;
mod einsum;
mod elimination;
mod filter;
mod fourier;
mod gather;
mod generate;
mod grid_taps;
pub(crate) mod linear;
mod loops;
mod loss;
pub(crate) mod normalization;
pub(crate) mod pooling;
pub(crate) mod quantize;
mod random;
mod rearrange;
pub(crate) mod recurrent;
mod reduce;
pub(crate) mod regions;
mod repeats;
mod resize;
mod rows_read;
mod sampling;
mod scan;
mod scatter;
mod selection;
mod sequence;
mod shape;
pub(crate) mod slice;
mod text;
mod unary;
mod window;

use crate::Family;

pub(crate) const FAMILIES: &[Family] = &[
    Family { path: &["Elementwise", "Unary"], table: unary::table },
    Family { path: &["Elementwise", "Unary"], table: activation::table },
    Family { path: &["Elementwise", "Binary"], table: binary::table },
    Family { path: &["Elementwise", "Binary"], table: activation::gated_table },
    Family { path: &["Elementwise"], table: binary::other_table },
    Family { path: &["Elementwise"], table: cast::table },
    Family { path: &["Generator"], table: generate::table },
    Family { path: &["Layout"], table: shape::table },
    Family { path: &["Layout"], table: slice::table },
    Family { path: &["Indexing"], table: gather::table },
    Family { path: &["Reduction", "Reduce"], table: reduce::table },
    Family { path: &["Reduction"], table: scan::table },
    Family { path: &["Normalization"], table: normalization::table },
    Family { path: &["Linear"], table: linear::table },
    Family { path: &["Linear"], table: elimination::table },
    Family { path: &["Spatial", "Convolution"], table: convolution::table },
    Family { path: &["Spatial", "Pooling"], table: pooling::table },
    Family { path: &["Spatial", "Sampling"], table: resize::table },
    Family { path: &["ControlFlow"], table: control::table },
    Family { path: &["ControlFlow"], table: loops::table },
    Family { path: &["Generator", crate::RANDOM], table: random::table },
    Family { path: &["Bitwise"], table: bitwise::table },
    Family { path: &["Layout"], table: rearrange::table },
    Family { path: &["Indexing"], table: scatter::table },
    Family { path: &["Selection"], table: selection::table },
    Family { path: &["Selection"], table: filter::table },
    Family { path: &["Selection"], table: detection::table },
    Family { path: &["Classical"], table: classical::table },
    Family { path: &["Container"], table: sequence::table },
    Family { path: &["Loss"], table: loss::table },
    Family { path: &["Recurrent"], table: recurrent::table },
    Family { path: &["Linear"], table: einsum::table },
    Family { path: &["Signal"], table: fourier::table },
    Family { path: &["Spatial", "Sampling"], table: sampling::table },
    Family { path: &["Spatial", "Pooling"], table: regions::table },
    Family { path: &["Text"], table: text::table },
    Family { path: &[crate::QUANTIZATION], table: quantize::table },
    Family {
        path: &[crate::QUANTIZATION, crate::INTEGER_PRODUCT],
        table: quantize::integer_products,
    },
    Family { path: &["Transformer"], table: attention::table },
];
