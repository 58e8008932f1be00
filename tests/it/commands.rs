//! The commands that need no TensorRT.

use serde_json::json;
use trtforge::{DType, Tensor};

use crate::support::{
    Finished, Folder, Onnx, RUN, example, float_attribute, floats, int_attribute, value,
};

#[test]
fn run_writes_outputs_with_the_models_names_and_types() {
    let model = Onnx::new("n", &["y = Cast x"]).attribute(0, int_attribute("to", 5));
    let folder = Folder::with(&model);
    folder.input("x", &floats(&[1.5, -300.0]));
    assert_eq!(folder.run(RUN).succeeds().stdout, "out/output_0.pb  y: int16[2]\n");
    assert_eq!(folder.output(), ("y".into(), Tensor::vector(vec![1i16, -300])));
}

#[test]
fn run_reads_npy_files() {
    let folder = Folder::with(&Onnx::new("n", &["y = Neg x"]));
    let header =
        b"\x93NUMPY\x01\x00\x3a\x00{'descr': '<f4', 'fortran_order': False, 'shape': (1,), }\n";
    folder.write("in/x.npy", [header.as_slice(), &2f32.to_le_bytes()].concat());
    folder.run(RUN).succeeds();
    assert_eq!(folder.output().1, floats(&[-2.0]));
}

#[test]
fn check_reports_symbolic_shapes() {
    let model = Onnx::new("batch 3", &["y = Concat x x"]).attribute(0, int_attribute("axis", 0));
    let report = Folder::with(&model).run("check model.onnx --json").succeeds().json();
    assert_eq!(report["converts"], true);
    assert_eq!(
        report["outputs"],
        json!([{ "name": "y", "type": "float32", "shape": ["2*batch", 3] }])
    );
}

#[test]
fn check_reports_static_costs_at_the_opt_shapes() {
    let model = Onnx::new("batch 3", &["product = MatMul x w", "y = Relu product"])
        .constant("w", floats(&[1.0; 15]).reshaped(&[3, 5]));
    let report =
        Folder::with(&model).run("check model.onnx --json --dim batch=1:4:9").succeeds().json();
    assert_eq!(
        (&report["flops"], &report["weight_bytes"]),
        (&json!(2 * 4 * 3 * 5 + 4 * 5), &json!(60))
    );
    assert_eq!(
        report["heaviest"][0],
        json!({ "node": "product", "flops": 120, "weight_bytes": 60 })
    );
}

#[test]
fn check_lists_every_node_that_does_not_convert() {
    let nodes = [
        "a = com.example::First x",
        "b = Relu a",
        "c = Tanh b",
        "d = Exp c",
        "y = com.example::Last d",
    ];
    let mut model = Onnx::new("2", &nodes).attribute(2, float_attribute("gain", 2.0));
    // With this, the nodes after `a` can be checked. Nothing gives the type of `c`.
    model.graph.value_info.push(value("a", DType::Float32, "2"));
    let folder = Folder::with(&model);

    let finished = folder.run("check model.onnx --json");
    assert_eq!(finished.status, Some(3));
    let refusals = &finished.json()["refusals"];
    let nodes: Vec<_> =
        refusals.as_array().unwrap().iter().map(|refusal| &refusal["node"]).collect();
    assert_eq!(nodes, ["a", "c", "y"]);
    assert_eq!(
        refusals[1],
        json!({ "node": "c", "op": "Tanh", "reasons": ["attribute `gain` is not supported"] })
    );
    assert_eq!(finished.json()["unchecked"], json!(["d"]));

    assert!(folder.run("check model.onnx").stdout.contains("com.example::Last: `y`"));
    folder.input("x", &floats(&[0.0, 0.0]));
    assert_eq!(folder.run(RUN).status, Some(3));
}

#[test]
fn control_characters_in_names_do_not_reach_the_terminal() {
    let mut model = Onnx::new("2", &["y = Unknown x"]);
    model.graph.node[0].name = "\x1b[2Jwiped".into();
    let stdout = Folder::with(&model).run("check model.onnx").stdout;
    assert!(stdout.contains("\\u{1b}[2Jwiped") && !stdout.contains('\x1b'), "{stdout}");
}

#[test]
fn ops_lists_operators_with_their_families() {
    let list = Folder::new().run("ops --json").succeeds().json();
    let row = |name: &str| list.as_array().unwrap().iter().find(|row| row["op"] == name).unwrap();
    assert_eq!(row("Relu")["families"], json!(["Elementwise", "Unary"]));
    assert_eq!(
        row("ReduceMean")["converters"],
        json!([{ "name": "built-in", "priority": 1, "first_opset": 1, "last_opset": null }])
    );
}

#[test]
fn an_unknown_logger_is_an_error() {
    Folder::new()
        .run("ops --logger syslog")
        .fails_with("no logger `syslog`; the registered ones are default, json");
}

#[test]
fn another_crate_adds_and_overrides_converters() {
    let model = Onnx::new(
        "2",
        &[
            "capped = Relu x",
            "plain = Relu x",
            "sum = Add capped plain",
            "y = com.example::Snake sum",
        ],
    );
    let folder = Folder::with(&model.attribute(3, float_attribute("frequency", 2.0)));
    folder.input("x", &floats(&[-1.0, 10.0]));
    assert_eq!(folder.run(RUN).status, Some(3));
    Finished::of(&mut folder.command_of(example("custom_converter"), RUN)).succeeds();
    assert_eq!(folder.output().1, floats(&[0.0, 16.0 + 32f32.sin().powi(2) / 2.0]));
}

#[test]
fn the_operator_page_is_current() {
    let page = Folder::new().run("ops --markdown").succeeds().stdout;
    assert!(
        page == include_str!("../../docs/operators.md"),
        "write `trtforge ops --markdown` to docs/operators.md"
    );
}
