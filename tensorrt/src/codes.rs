//! TensorRT's numbers for types and layers, and its fixed-size vectors.

use std::ffi::{CStr, c_char};

use trtforge_tensor::DType;
use trtforge_trt_sys::TrtDims;

/// In the order of `nvinfer1::DataType`.
const DATA_TYPES: [DType; 12] = {
    use DType::*;
    [
        Float32,
        Float16,
        Int8,
        Int32,
        Bool,
        UInt8,
        Float8E4M3Fn,
        BFloat16,
        Int64,
        Int4,
        Float4E2M1,
        Float8E8M0,
    ]
};

/// -1, which TensorRT rejects, for a type that it lacks.
pub fn dtype_code(dtype: DType) -> i32 {
    DATA_TYPES.iter().position(|&known| known == dtype).map_or(-1, |code| code as i32)
}

pub fn dtype_of(code: i32) -> Option<DType> {
    DATA_TYPES.get(usize::try_from(code).ok()?).copied()
}

/// The members of `nvinfer1::LayerType` that can be read into the layer network.
#[derive(
    Clone, Copy, Debug, PartialEq, strum::EnumString, strum::FromRepr, strum::VariantArray,
)]
#[repr(i32)]
pub enum LayerType {
    Convolution = 0,
    Cast = 1,
    Activation = 2,
    Pooling = 3,
    Lrn = 4,
    Scale = 5,
    SoftMax = 6,
    Deconvolution = 7,
    Concatenation = 8,
    ElementWise = 9,
    Unary = 11,
    Shuffle = 13,
    Reduce = 14,
    TopK = 15,
    Gather = 16,
    MatrixMultiply = 17,
    Constant = 19,
    Identity = 20,
    Slice = 22,
    Shape = 23,
    ParametricRelu = 24,
    Resize = 25,
    TripLimit = 26,
    Recurrence = 27,
    Iterator = 28,
    LoopOutput = 29,
    Select = 30,
    Fill = 31,
    Quantize = 32,
    Dequantize = 33,
    Condition = 34,
    ConditionalInput = 35,
    ConditionalOutput = 36,
    Scatter = 37,
    Assertion = 39,
    OneHot = 40,
    GridSample = 42,
    ReverseSequence = 44,
    Normalization = 45,
    Squeeze = 47,
    Unsqueeze = 48,
    Cumulative = 49,
    DynamicQuantize = 50,
    #[strum(serialize = "Attention")]
    AttentionInput = 51,
    AttentionOutput = 52,
    RotaryEmbedding = 53,
    KvCacheUpdate = 54,
}

pub const NO_DIMS: TrtDims = TrtDims { rank: -1, lengths: [0; 8] };

/// More than eight dimensions give [`NO_DIMS`], which TensorRT rejects.
pub fn dims<T: Copy + TryInto<i64>>(lengths: &[T]) -> TrtDims {
    let mut dims = NO_DIMS;
    if let Some(slots) = dims.lengths.get_mut(..lengths.len()) {
        slots
            .iter_mut()
            .zip(lengths)
            .for_each(|(slot, &length)| *slot = length.try_into().unwrap_or(i64::MAX));
        dims.rank = lengths.len() as i32;
    }
    dims
}

pub fn lengths(dims: &TrtDims) -> Option<&[i64]> {
    dims.lengths.get(..usize::try_from(dims.rank).ok()?)
}

/// # Safety
/// The pointer is null or points to a C string.
pub unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: the caller promises a C string.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::fmt::Debug;

    use strum::VariantArray;
    use trtforge_layers as layers;

    use super::*;

    /// The members of an enumeration in a header, by name without `k` and underscores.
    fn declared(headers: &str, name: &str) -> HashMap<String, i32> {
        let body = headers.split_once(&format!("enum class {name} : int32_t")).expect(name).1;
        let lines = body.lines().take_while(|line| line.trim() != "};");
        let member = |line: &str| {
            let (name, value) =
                line.split("//").next()?.trim().strip_prefix('k')?.split_once('=')?;
            Some((name.trim().replace('_', ""), value.trim_matches([' ', ',']).parse().ok()?))
        };
        lines.filter_map(member).collect()
    }

    fn check<T: VariantArray + Copy + Debug>(headers: &str, name: &str, number: fn(T) -> i32) {
        let declared = declared(headers, name);
        for &variant in T::VARIANTS {
            let spelled = format!("{variant:?}").to_uppercase();
            assert_eq!(declared.get(&spelled), Some(&number(variant)), "{name}::{variant:?}");
        }
    }

    /// Reading a layer back cannot show a wrong number, since it is wrong both ways.
    #[test]
    fn our_numbers_are_those_of_both_products_headers() {
        for product in trtforge_trt_headers::SUPPORTED {
            let folder = product.find().unwrap();
            let files = ["NvInfer.h", "NvInferRuntime.h", "NvInferRuntimeBase.h"];
            let headers =
                &files.map(|file| std::fs::read_to_string(folder.join(file)).unwrap()).concat();
            macro_rules! check_all {
                ($($name:ident),*) => { $(check(headers, stringify!($name), |variant: layers::$name| variant as i32);)* };
            }
            check_all!(
                ActivationType,
                CausalMaskKind,
                ElementWiseOperation,
                UnaryOperation,
                ReduceOperation,
                PoolingType,
                PaddingMode,
                GatherMode,
                ScatterMode,
                SampleMode,
                TopKOperation,
                MatrixOperation,
                InterpolationMode,
                ResizeCoordinateTransformation,
                ResizeSelector,
                ResizeRoundMode,
                TacticSource,
                TripLimit,
                LoopOutput
            );
            check(headers, "LayerType", |variant: LayerType| variant as i32);
            check(headers, "Severity", |variant: trtforge_logger::Severity| variant as i32);
            if product.tag == "rtx" {
                check(headers, "ComputeCapability", |target: crate::Architecture| target as i32);
            }
            let verbosities = declared(headers, "ProfilingVerbosity");
            assert_eq!(
                ["LAYERNAMESONLY", "NONE", "DETAILED"].map(|name| verbosities[name]),
                [0, 1, 2]
            );
            let types = declared(headers, "DataType");
            for (name, dtype) in [
                ("FLOAT", DType::Float32),
                ("HALF", DType::Float16),
                ("BF16", DType::BFloat16),
                ("BOOL", DType::Bool),
                ("INT4", DType::Int4),
                ("INT8", DType::Int8),
                ("INT32", DType::Int32),
                ("INT64", DType::Int64),
                ("UINT8", DType::UInt8),
                ("FP4", DType::Float4E2M1),
                ("FP8", DType::Float8E4M3Fn),
                ("E8M0", DType::Float8E8M0),
            ] {
                assert_eq!(types[name], dtype_code(dtype), "{name}");
            }
        }
    }
}
