//! One conversion for each command, weights as recipes, and the reasons of rules that decline.

use serde_json::json;
use trtforge::{Compiler, Precision, Settings, Tensor};

use crate::fusion::{also_gives, block};
use crate::support::Folder;

#[test]
#[ignore = "needs TensorRT; run `cargo xtask test`"]
fn a_command_converts_a_whole_model_once() {
    let folder = Folder::with(&block("5", &[]));
    folder.input("x", &Tensor::new(&[2, 5, 64], (0..640u16).map(|at| f32::from(at % 7)).collect()));
    for command in [
        "check model.onnx --json --html page.html",
        "build model.onnx -o engine --report report.json --precision fp16 --calibrate in",
        "inspect model.onnx --html page.html",
        "export model.onnx -o portable.onnx",
        "verify model.onnx",
        "triton model.onnx -o repository",
    ] {
        folder.run(&format!("{command} --trace trace.json")).succeeds();
        let trace = String::from_utf8(folder.read("trace.json")).unwrap();
        let count = |span| trace.matches(&format!("\"{span}\"")).count();
        assert_eq!([count("convert model"), count("partition model")], [1, 0], "{command}");
    }
}

#[test]
fn a_changed_weight_is_a_recipe_of_the_models_names() {
    let model = block("t", &[]).try_read().unwrap();
    let settings = Settings { precision: Precision::Fp16, ..Settings::default() };
    let report = Compiler::new(settings).check(&model).unwrap();
    let merged = report.segments()[0].network.weights().find(|weights| weights.len() == 64 * 192);
    assert_eq!(
        merged.and_then(Tensor::deferred).unwrap().to_string(),
        r#"Columns(Cast("k_weights"), Cast("v_weights"), ElementWise(Cast("q_weights"), _))"#
    );
}

#[test]
#[ignore = "needs TensorRT; run `cargo xtask test`"]
fn a_rule_that_declines_says_why() {
    let (folder, reason) = (
        Folder::with(&also_gives(block("5", &[]), "p")),
        "another layer reads its scores or weights",
    );
    let logged = folder.run("check model.onnx --log-level verbose").succeeds().stderr;
    assert!(
        logged.contains(&format!("did not recognise attention at \"y\": {reason}")),
        "{logged}"
    );
    assert_eq!(
        folder.run("inspect model.onnx --json").succeeds().json()["engines"][0]["declined"],
        json!([{ "rewrite": "recognise attention", "reason": reason, "nodes": ["y"] }])
    );
    assert!(folder.run("inspect model.onnx").succeeds().stdout.contains(reason));
}
