//! Types that TensorRT lacks, and weights that stay compressed.

use trtforge::{DType, Tensor};

use crate::support::{Folder, Onnx, RUN, value};

fn with_input_type(mut model: Onnx, dtype: DType, shape: &str) -> Onnx {
    model.graph.input = vec![value("x", dtype, shape)];
    model
}

#[test]
fn float64_is_narrowed_only_when_asked() {
    let folder =
        Folder::with(&with_input_type(Onnx::new("2", &["y = Add x x"]), DType::Float64, "2"));
    folder.input("x", &Tensor::vector(vec![0.1f64, 3.0]));
    let refused = folder.run(RUN);
    assert_eq!(refused.status, Some(3));
    assert!(refused.stderr.contains("--narrow-float64"), "{}", refused.stderr);
    folder.run(&format!("{RUN} --narrow-float64")).succeeds();
    assert_eq!(folder.output().1, Tensor::vector(vec![f64::from(0.2f32), 6.0]));
}

#[test]
fn run_takes_and_gives_a_widened_type_as_the_model_has_it() {
    let folder =
        Folder::with(&with_input_type(Onnx::new("2", &["y = Mul x x"]), DType::UInt16, "2"));
    folder.input("x", &Tensor::vector(vec![65535i32, 300]).cast(DType::UInt16));
    folder.run(RUN).succeeds();
    assert_eq!(folder.output().1, Tensor::vector(vec![1, 90_000 % 65536]).cast(DType::UInt16));
}

#[cfg(feature = "tensorrt")]
#[test]
#[ignore = "needs TensorRT; run `cargo xtask test`"]
fn quantized_weights_stay_compressed_in_the_engine() {
    const SIDE: usize = 2048;
    let code = |index: usize| (index.wrapping_mul(2_654_435_761) >> 11) as u8;
    let bytes: Vec<u8> = (0..SIDE * SIDE).map(code).collect();
    let weights = |dtype: DType| {
        let stored = bytes[..SIDE * SIDE * dtype.bits() / 8].to_vec();
        Tensor::from_bytes(dtype, vec![SIDE, SIDE], stored.into()).unwrap()
    };
    let dequantized = ["f = DequantizeLinear w s z", "h = MatMul x f", "y = MatMul h f"];
    let integer = ["q t u = DynamicQuantizeLinear x", "y = MatMulInteger q w u z"];
    for (nodes, dtype, zero_point) in [
        (&dequantized[..], DType::Int8, 0),
        (&dequantized, DType::UInt8, 7),
        (&dequantized, DType::UInt4, 3),
        (&integer, DType::UInt8, 7),
    ] {
        let model = Onnx { opset: 21, ..Onnx::new(&format!("4 {SIDE}"), nodes) }
            .constant("w", weights(dtype))
            .constant("s", Tensor::scalar(0.5f32))
            .constant("z", Tensor::scalar(zero_point).cast(dtype));
        let folder = Folder::with(&model);
        folder.run("build model.onnx -o engine").succeeds();
        // The rest of a plan is its kernels.
        let (size, limit) = (folder.read("engine").len(), weights(dtype).bytes().len() + (1 << 20));
        assert!(size < limit, "{nodes:?} on {dtype}: {size} bytes");
    }
}
