//! The operators that ONNX Runtime's optimizer and quantizer write, most in `com.microsoft`.

mod attention;
mod embedding;
mod experts;
mod fused;
mod images;
mod quantized;
mod recurrent;

use crate::Family;

pub(crate) const FAMILIES: &[Family] = &[
    Family { path: &["Transformer"], table: attention::table },
    Family { path: &["Normalization"], table: fused::normalizations },
    Family { path: &["Fused"], table: fused::table },
    Family { path: &[crate::QUANTIZATION], table: quantized::table },
    Family { path: &["Transformer"], table: experts::table },
    Family { path: &["Transformer"], table: recurrent::table },
    Family { path: &["Fused"], table: images::table },
    Family { path: &["Normalization"], table: images::normalizations },
    Family { path: &[crate::QUANTIZATION], table: images::quantized },
    Family { path: &[crate::QUANTIZATION], table: crate::onnx::recurrent::quantized },
    Family { path: &["Indexing"], table: embedding::table },
    Family {
        path: &[crate::QUANTIZATION, crate::INTEGER_PRODUCT],
        table: quantized::integer_products,
    },
];
