//! `--precision fp16` and `bf16`.

use serde_json::json;
use trtforge::internals::sample_tensor;
use trtforge::{Compiler, DType, HalfSettings, Model, Precision, Settings, Tensor};
use trtforge::{internals::Tolerance, verify::Difference};

use crate::patterns::{printed, with_numbers};
use crate::support::{Folder, Onnx, RUN, int_attribute};

pub fn weighted(nodes: &[&str]) -> Onnx {
    with_numbers("2 8", nodes).constant("w", sample_tensor(DType::Float32, &[8, 8], 1))
}

fn narrowed(model: &Onnx, precision: Precision, inputs_and_outputs: bool) -> String {
    let half = HalfSettings { inputs_and_outputs, ..HalfSettings::default() };
    let compiled = model
        .compile_by(&Compiler::new(Settings { precision, half, ..Settings::default() }))
        .unwrap();
    printed(&compiled).replace("MatrixMultiply(None, None)", "MatMul")
}

#[test]
fn casts_are_only_where_the_type_must_change() {
    let model =
        with_numbers("16 32", &["a = MatMul x w", "b = Relu a", "c = MatMul b w", "y = Add c b"])
            .constant("w", sample_tensor(DType::Float32, &[32, 32], 1));
    assert_eq!(
        narrowed(&model, Precision::Bf16, false),
        "Cast(BFloat16) MatMul Relu MatMul Sum Cast(Float32)"
    );
    assert_eq!(narrowed(&model, Precision::Bf16, true), "MatMul Relu MatMul Sum");
}

#[test]
fn what_would_overflow_or_lose_integers_stays_in_float32() {
    let half = |nodes: &[&str]| {
        narrowed(
            &weighted(nodes)
                .attribute(0, int_attribute("to", 7))
                .attribute(1, int_attribute("to", 1)),
            Precision::Fp16,
            false,
        )
    };
    let positions = ["i = Cast x", "f = Cast i", "a = MatMul f w", "y = Sin a"];
    assert_eq!(half(&positions), "Cast(Int64) Cast(Float32) MatMul Sin");

    let after_product = |rest: &[&str]| {
        narrowed(&weighted(&[&["a = MatMul x w"], rest].concat()), Precision::Fp16, false)
    };
    assert_eq!(
        after_product(&["b = Add a -1e12", "y = Softmax b"]),
        "Cast(Float16) MatMul Cast(Float32) Sum SoftMax"
    );
    assert_eq!(
        after_product(&["b = Mul a a", "y = ReduceSum b"]),
        "Cast(Float16) MatMul Cast(Float32) Prod Reduce"
    );
    assert_eq!(after_product(&["y = Add a 1e-12"]), "Cast(Float16) MatMul Cast(Float32) Sum");
    assert_eq!(after_product(&["y = Round a"]), "MatMul Round");
}

/// `y` is finite and right, and this is the share of the matmuls that is in 16 bits.
#[track_caller]
pub fn checked_share(folder: &Folder, options: &str) -> f64 {
    folder.run(RUN).succeeds();
    let expected = folder.output().1;
    folder.run(&format!("{RUN} --precision {options}")).succeeds();
    let difference =
        Tolerance::of(&Model::default(), DType::Float16).compare(&folder.output().1, &expected);
    assert!(
        matches!(difference, Difference::Floats { .. }) && difference.is_tolerated(),
        "{difference}"
    );
    let report =
        folder.run(&format!("check model.onnx --json --precision {options}")).succeeds().json();
    let [half, all] =
        ["in_16_bits", "all"].map(|key| report["product_flops"][key].as_f64().unwrap());
    half / all
}

pub fn filled(number: f32) -> Tensor {
    Tensor::from_f32(DType::Float32, &[2, 8], vec![number; 16])
}

#[test]
fn no_samples_are_needed_to_avoid_an_overflow() {
    let folder = Folder::with(&weighted(&["a = MatMul x w", "b = Mul a 30000", "y = Div b 30000"]));
    folder.input("x", &filled(100.0));
    assert_eq!(checked_share(&folder, "fp16"), 1.0);
    assert_eq!(checked_share(&folder, "fp16 --fp32-node a"), 0.0);
    assert_eq!(checked_share(&folder, "fp16 --fp32-op MatMul"), 0.0);
    folder.run("check model.onnx --calibrate in").fails_with("need --precision fp16");
    folder.run("check model.onnx --precision fp16 --fp32-node c").fails_with("no node `c`");
}

#[test]
fn what_is_assumed_of_an_input_is_said_and_samples_raise_it() {
    let folder = Folder::with(&weighted(&["y = MatMul x w"]));
    folder.input("x", &filled(100.0));
    let stderr = folder.run(&format!("{RUN} --precision fp16")).succeeds().stderr;
    assert!(
        stderr.contains("Assumed: these inputs stay within ±256") && stderr.contains("`x`"),
        "{stderr}"
    );
    folder.input("x", &filled(1e5));
    assert_eq!(checked_share(&folder, "fp16 --calibrate in"), 1.0);
    let stdout = folder.run("check model.onnx --precision fp16 --calibrate in").succeeds().stdout;
    assert!(stdout.contains("stay within ±400000"), "{stdout}");

    let bounded = Folder::with(&weighted(&["t = Tanh x", "y = MatMul t w"]));
    let report = bounded.run("check model.onnx --json --precision fp16").succeeds().json();
    assert_eq!(report["assumptions"], json!([]));
}

#[test]
fn calibration_lets_in_what_has_no_bound() {
    let folder = Folder::with(&weighted(&["t = Tanh x", "e = Tan t", "y = MatMul e w"]));
    folder.input("x", &filled(0.5));
    assert_eq!(checked_share(&folder, "fp16"), 0.0);
    assert_eq!(checked_share(&folder, "fp16 --calibrate in"), 1.0);
}

#[test]
fn samples_measure_a_matmul_before_a_small_factor_is_folded_into_it() {
    let model = with_numbers("2 8", &["e = Exp x", "p = MatMul e w", "y = Mul p 0.001"]);
    let folder = Folder::with(&model.constant("w", Tensor::new(&[8, 8], vec![4f32; 64])));
    // Each sum is 95,000, and the result only 95.
    folder.input("x", &filled(8.0));
    assert_eq!(checked_share(&folder, "fp16 --calibrate in"), 0.0);
}

#[test]
fn a_deep_stack_is_in_16_bits_only_while_its_estimated_size_leaves_room() {
    let share_with = |gain: &str| {
        let layer =
            |n: usize| [format!("p{n} = MatMul h{n} w"), format!("h{} = Mul p{n} {gain}", n + 1)];
        let lines: Vec<_> = (0..40).flat_map(layer).collect();
        let nodes: Vec<_> = ["h0 = Identity x"]
            .into_iter()
            .chain(lines.iter().map(String::as_str))
            .chain(["y = Neg h40"])
            .collect();
        // Orthogonal, so it keeps a vector's norm, and its intervals grow 2.8 times in each layer.
        let hadamard = (0..64u32).map(
            |at| if ((at / 8) & (at % 8)).count_ones() % 2 == 0 { 1.0 } else { -1.0 } / 8f32.sqrt(),
        );
        let folder = Folder::with(
            &with_numbers("2 8", &nodes).constant("w", Tensor::new(&[8, 8], hadamard.collect())),
        );
        folder.input("x", &sample_tensor(DType::Float32, &[2, 8], 3));
        checked_share(&folder, "fp16")
    };
    assert_eq!(share_with("1"), 1.0);
    assert!(share_with("2") < 0.5);
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn nothing_is_assumed_of_a_tensor_from_outside_tensorrt() {
    let folder = Folder::with(&weighted(&["e = Exp x", "y = MatMul e w"]));
    folder.input("x", &filled(20.0));
    assert_eq!(checked_share(&folder, "fp16 --fallback --keep-out-op Exp"), 0.0);
}
