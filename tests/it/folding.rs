//! What is resolved while converting, and so costs no layer.

use trtforge::Tensor;

use crate::support::{Onnx, floats, int_attribute};

fn kinds(model: &Onnx, dims: &[&str]) -> Vec<&'static str> {
    model.compile(dims).network.layers.iter().map(|layer| layer.kind.name()).collect()
}

#[test]
fn a_chain_of_shape_operators_becomes_one_shuffle() {
    let nodes = [
        "s = Shape x",
        "n = Gather s first",
        "t = Concat n rest",
        "heads = Reshape x t",
        "y = Transpose heads",
    ];
    let model = Onnx::new("batch 6", &nodes)
        .attribute(2, int_attribute("axis", 0))
        .constant("first", Tensor::vector(vec![0i64]))
        .constant("rest", Tensor::vector(vec![2i64, -1]));
    let expected = r#"%0: float32[batch, 6] = input "x"
%1: float32[3, 2, batch] = Shuffle(Shuffle { first: None, reshape: To([0, 2, 3]), zero_is_placeholder: true, second: Some([2, 1, 0]) }) %0  # "y"
output "y" = %1
"#;
    assert_eq!(model.compile(&["batch=1:2:8"]).network.to_string(), expected);
}

#[test]
fn constants_fold_and_dead_nodes_go() {
    let nodes = [
        "root = Sqrt w",
        "twice = Add root root",
        "unused = com.example::Unknown x",
        "y = Mul x twice",
    ];
    let model = Onnx::new("2", &nodes).constant("w", floats(&[4.0, 9.0]));
    assert_eq!(kinds(&model, &[]), ["Constant", "ElementWise"]);
    assert_eq!(
        model.compile(&[]).run_on_cpu(&[floats(&[1.0, 10.0])]).unwrap(),
        [floats(&[4.0, 60.0])]
    );
}

#[test]
fn equal_nodes_share_their_layers() {
    assert_eq!(
        kinds(&Onnx::new("2", &["a = Exp x", "b = Exp x", "y = Add a b"]), &[]),
        ["Unary", "ElementWise"]
    );
}

#[test]
fn a_huge_broadcast_is_left_to_the_engine() {
    let model = Onnx::new("1", &["zeros = ConstantOfShape shape", "y = Add x zeros"])
        .constant("shape", Tensor::vector(vec![1i64 << 30]));
    assert_eq!(kinds(&model, &[]), ["Constant", "ElementWise", "Slice"]);
}

#[test]
fn the_ranges_decide_whether_a_slice_is_needed() {
    let model = Onnx::new("n", &["head = Slice x start end", "y = Neg head"])
        .constant("start", Tensor::vector(vec![0i64]))
        .constant("end", Tensor::vector(vec![2i64]));
    assert_eq!(kinds(&model, &["n=1:2:2"]), ["Unary"]);
    assert_eq!(
        model.compile(&["n=1:2:3"]).run_on_cpu(&[floats(&[1.0, 2.0, 3.0])]).unwrap(),
        [floats(&[-1.0, -2.0])]
    );
}

#[test]
fn a_long_chain_needs_no_deep_stack() {
    let lines: Vec<String> = (0..50_000).map(|n| format!("v{} = Neg v{n}", n + 1)).collect();
    let nodes: Vec<&str> = ["v0 = Neg x"]
        .into_iter()
        .chain(lines.iter().map(String::as_str))
        .chain(["y = Relu v50000"])
        .collect();
    assert_eq!(
        Onnx::new("1", &nodes).compile(&[]).run_on_cpu(&[floats(&[-3.0])]).unwrap(),
        [floats(&[3.0])]
    );
}
