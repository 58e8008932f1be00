//! `trtforge inspect`, and the totals in reports and baselines.

use serde_json::{Value, json};
use trtforge::internals::sample_tensor;
use trtforge::{DType, Tensor};

use crate::fusion::block;
use crate::support::{Finished, Folder, Onnx};

fn inspected(model: &Onnx, options: &str) -> Value {
    Folder::with(model)
        .run(format!("inspect model.onnx --json {options}").trim_end())
        .succeeds()
        .json()
}

fn found(report: &Value) -> Vec<&str> {
    report["engines"][0]["findings"]
        .as_array()
        .unwrap()
        .iter()
        .map(|finding| finding["kind"].as_str().unwrap())
        .collect()
}

fn kinds(report: &Value) -> Vec<&str> {
    report["engines"][0]["kernels"]
        .as_array()
        .unwrap()
        .iter()
        .map(|kernel| kernel["kind"].as_str().unwrap())
        .collect()
}

#[test]
#[ignore = "needs TensorRT; run `cargo xtask test`"]
fn a_kernel_has_its_nodes_types_and_bytes() {
    let report = inspected(&Onnx::new("2 3", &["a = Relu x", "y = Neg a"]), "--target sm86");
    let (engine, tensor) = (&report["engines"][0], json!([{ "type": "float32", "shape": [2, 3] }]));
    assert_eq!((&engine["gpus"], &engine["inputs"][0]["name"]), (&json!(["sm86"]), &json!("x")));
    let kernel = &engine["kernels"][0];
    assert_eq!(
        [&kernel["nodes"], &kernel["inputs"], &kernel["outputs"]],
        [&json!(["a", "y"]), &tensor, &tensor]
    );
    assert_eq!(
        report["totals"],
        json!({ "launches": 1, "traffic_bytes": 48, "activation_bytes": 0, "weight_bytes": 0 })
    );
    assert!(found(&report).is_empty());
}

#[test]
#[ignore = "needs TensorRT; run `cargo xtask test`"]
fn what_costs_speed_is_pointed_out() {
    let exact = inspected(&block("t", &[]), "--dim t=1:16:32");
    assert_eq!(found(&exact), ["unfused_attention", "float32_matmul", "only_moves"]);
    assert_eq!(exact["engines"][0]["profiles"][0][0]["shape"]["max"], json!([2, 32, 64]));
    assert!(exact["totals"]["traffic_bytes"].is_null());

    let half = inspected(&block("16", &[]), "--precision fp16");
    assert_eq!(kinds(&half)[..3], ["normalization", "matmul", "attention"]);
    assert!(
        !found(&half).contains(&"unfused_attention") && !found(&half).contains(&"float32_matmul")
    );

    let data_decides = inspected(&Onnx::new("8", &["i = NonZero x", "y = Neg i"]), "");
    assert_eq!(found(&data_decides)[0], "host_wait");
}

#[test]
#[ignore = "needs TensorRT; run `cargo xtask test`"]
fn names_stay_text_on_the_terminal_and_in_the_page() {
    let mut model = Onnx::new("4", &["y = Neg x"]);
    model.graph.node[0].name = "</script>, Outputs: [\u{1b}[2J\nName: b".into();
    let folder = Folder::with(&model);
    let printed = folder.run("inspect model.onnx --html page.html").succeeds().stdout;
    assert!(printed.contains("Total: 1 launches") && !printed.contains('\u{1b}'), "{printed}");
    let page = String::from_utf8(folder.read("page.html")).unwrap();
    let data = page.split_once(r#"application/json">"#).unwrap().1.split_once('<').unwrap().0;
    let nodes = &serde_json::from_str::<Value>(data).unwrap()["kernels"][0]["nodes"];
    assert!(nodes[0].as_str().unwrap().starts_with("</script>"), "{nodes}");
}

#[test]
#[ignore = "needs TensorRT; run `cargo xtask test`"]
fn a_report_has_the_totals_of_its_one_build() {
    let folder = Folder::with(&block("16", &[]));
    let build = || {
        folder.run("build model.onnx -o engine --report report.json").succeeds();
        serde_json::from_slice::<Value>(&folder.read("report.json")).unwrap()
    };
    let (cold, cached) = (build(), build());
    assert_eq!((&cold["cached"], &cached["cached"]), (&json!(false), &json!(true)));
    let totals = &folder.run("inspect model.onnx --json").succeeds().json()["totals"];
    assert!(totals["launches"].as_u64().unwrap() > 3);
    assert_eq!([&cold["totals"], &cached["totals"]], [totals; 2]);
    let logged =
        folder.run("build model.onnx -o engine --report report.json --no-cache --log-level info");
    assert_eq!(logged.succeeds().stderr.matches("Engine generation completed").count(), 1);
}

#[test]
#[ignore = "needs TensorRT; run `cargo xtask test`"]
fn a_baseline_catches_a_worse_engine() {
    let folder = Folder::with(&block("16", &[]));
    let bench = |options: &str| {
        let arguments = format!("bench model.onnx --rounds 1 --threshold 100000 {options}");
        Finished::of(folder.command(&arguments).env("CUDA_VISIBLE_DEVICES", ""))
    };
    bench("--precision fp16 --json baseline.json").succeeds();
    assert!(
        bench("--precision fp16 --baseline baseline.json")
            .succeeds()
            .stdout
            .contains("ok          launches")
    );
    let worse = bench("--baseline baseline.json");
    assert!(
        worse.status == Some(4) && worse.stdout.contains("REGRESSION  launches"),
        "{}",
        worse.stdout
    );
}

#[test]
#[ignore = "needs TensorRT; run `cargo xtask test`"]
fn weights_that_are_expanded_or_stored_twice_can_be_denied() {
    let weights = |dtype| sample_tensor(dtype, &[512, 512], 1);
    let floats = Onnx::new("n 512", &["y = MatMul x w"]).constant("w", weights(DType::Float32));
    // TensorRT's layers take no zero point.
    let codes = Onnx::new("n 512", &["w = DequantizeLinear codes scale zero", "y = MatMul x w"])
        .constant("codes", weights(DType::UInt8))
        .constant("scale", Tensor::scalar(0.1f32))
        .constant("zero", Tensor::scalar(3u8));
    for (model, ranges, denied) in [
        (&floats, "n=64", None),
        (&floats, "n=1/2:64:64 --precision fp16", Some("Copies of the weights")),
        (&codes, "n=64", Some("Weights that are expanded")),
    ] {
        let options = format!("--deny expanded_weights,repeated_weights --dim {ranges}");
        let finished = Folder::with(model).run(&format!("inspect model.onnx {options}"));
        assert_eq!(finished.status, Some(denied.map_or(0, |_| 4)), "{ranges}: {}", finished.stdout);
        assert!(
            finished.stdout.starts_with("Total: ")
                && finished.stderr.contains(denied.unwrap_or(""))
        );
    }
}

#[test]
#[ignore = "needs TensorRT; run `cargo xtask test`"]
fn check_and_inspect_name_the_same_waits() {
    let weights = || sample_tensor(DType::Float32, &[1, 4, 4], 1);
    let folder = Folder::with(
        &Onnx::new("t 1 4", &["y = RNN x w r"]).constant("w", weights()).constant("r", weights()),
    );
    for (steps, expected) in [("20", json!([])), ("1:20:40", json!(["y"]))] {
        let report = |command: &str| {
            folder.run(&format!("{command} model.onnx --json --dim t={steps}")).succeeds().json()
        };
        let inspected = report("inspect");
        let waits = found(&inspected)
            .contains(&"host_wait")
            .then(|| &inspected["engines"][0]["findings"][0]["nodes"]);
        assert_eq!(
            [&report("check")["data_conditions"], waits.unwrap_or(&json!([]))],
            [&expected; 2]
        );
    }
}
