//! `--precision fp16` and `bf16`.

use serde_json::json;
use trtforge::{DType, Tensor};
use trtforge_precision::Policy;
use trtforge_runtime::sample_tensor;

use crate::patterns::{printed, with_numbers};
use crate::support::{Folder, Onnx, RUN, int_attribute};

fn weighted(nodes: &[&str]) -> Onnx {
    with_numbers("2 8", nodes).constant("w", sample_tensor(DType::Float32, &[8, 8], 1))
}

fn narrowed(model: &Onnx, policy: &Policy) -> String {
    let mut compiled = model.compile(&[]);
    policy.apply(&mut compiled.network);
    printed(&compiled).replace("MatrixMultiply(None, None)", "MatMul")
}

#[test]
fn casts_are_only_where_the_type_must_change() {
    let model = weighted(&["a = MatMul x w", "b = Relu a", "c = MatMul b w", "y = Add c b"]);
    let policy = Policy::new(DType::BFloat16);
    assert_eq!(narrowed(&model, &policy), "Cast(BFloat16) MatMul Relu MatMul Sum Cast(Float32)");
    assert_eq!(
        narrowed(&model, &Policy { narrows_ports: true, ..policy }),
        "MatMul Relu MatMul Sum"
    );
}

#[test]
fn what_would_overflow_or_lose_integers_stays_in_float32() {
    let half = |nodes: &[&str]| {
        narrowed(
            &weighted(nodes)
                .attribute(0, int_attribute("to", 7))
                .attribute(1, int_attribute("to", 1)),
            &Policy::new(DType::Float16),
        )
    };
    let positions = ["i = Cast x", "f = Cast i", "a = MatMul f w", "y = Sin a"];
    assert_eq!(half(&positions), "Cast(Int64) Cast(Float32) MatMul Sin");

    let after_product = |rest: &[&str]| {
        narrowed(&weighted(&[&["a = MatMul x w"], rest].concat()), &Policy::new(DType::Float16))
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

#[test]
fn an_overflow_shows_on_the_cpu_and_calibrating_or_pinning_cures_it() {
    let folder = Folder::with(&weighted(&["a = MatMul x w", "b = Mul a 30000", "y = Div b 30000"]));
    folder.input("x", &Tensor::from_f32(DType::Float32, &[2, 8], vec![100.0; 16]));
    let is_finite = |options: &str| {
        folder.run(&format!("{RUN} --precision {options}")).succeeds();
        folder.output().1.to_f32().iter().all(|value| value.is_finite())
    };
    assert!(!is_finite("fp16"));
    for options in [
        "bf16",
        "fp16 --calibrate in",
        "fp16 --calibrate .",
        "fp16 --fp32-node b",
        "fp16 --fp32-op Binary",
    ] {
        std::fs::remove_dir_all(folder.path("out")).unwrap();
        assert!(is_finite(options), "{options}");
    }
    let kept = &folder
        .run("check model.onnx --json --precision fp16 --calibrate in")
        .succeeds()
        .json()["float32"][0];
    assert!(
        kept["reason"].as_str().unwrap().contains("beyond the 16-bit range")
            && kept["nodes"] == json!(["b", "y"]),
        "{kept}"
    );
    folder.run("check model.onnx --calibrate in").fails_with("need --precision fp16");
    folder.run("check model.onnx --precision fp16 --fp32-node c").fails_with("no node `c`");
}
