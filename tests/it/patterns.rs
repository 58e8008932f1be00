//! Patterns become TensorRT's own layers, and near misses do not.

use trtforge::internals::Tolerance;
use trtforge::internals::sample_tensor;
use trtforge::onnx_runtime::{OrtModel, Purpose};
use trtforge::{Compiler, DType, Segment, Tensor};
use trtforge_layers::LayerKind;

use crate::support::{Onnx, int_attribute, ints_attribute};

/// The layers other than constants, as `check --layers` names them.
pub fn printed(compiled: &Segment) -> String {
    let name = |kind: &LayerKind| match kind {
        LayerKind::Constant(_) => None,
        LayerKind::Activation { function, .. } => Some(format!("{function:?}")),
        LayerKind::ElementWise(operation) => Some(format!("{operation:?}")),
        LayerKind::Unary(operation) => Some(format!("{operation:?}")),
        LayerKind::Cast(_) | LayerKind::MatrixMultiply(..) => Some(format!("{kind:?}")),
        _ => Some(kind.name().into()),
    };
    compiled
        .network
        .layers
        .iter()
        .filter_map(|layer| name(&layer.kind))
        .collect::<Vec<_>>()
        .join(" ")
}

/// The model's layers before any pass, once its results are found to be ONNX Runtime's.
fn layers(onnx: &Onnx) -> String {
    let (model, compiled) = (onnx.try_read().unwrap(), onnx.compile(&[]));
    let inputs =
        [sample_tensor(DType::Float32, &compiled.profiles.span.inputs[0].range().opt.0, 1)];
    let expected =
        OrtModel::of(&model, Purpose::Reference).unwrap().run(&inputs).unwrap().remove(0).unwrap();
    let mut tolerance = Tolerance::of(&model, DType::Float32);
    tolerance.limit = 2e-5;
    let difference = tolerance.compare(&compiled.run_on_cpu(&inputs).unwrap()[0], &expected);
    assert!(difference.is_tolerated(), "{difference}");
    printed(&Compiler::default().compile(&model).unwrap().recognised()[0])
}

/// A name that is a number stands for that number.
pub fn with_numbers(shape: &str, nodes: &[&str]) -> Onnx {
    let mut words: Vec<_> = nodes.iter().flat_map(|line| line.split(' ')).collect();
    words.sort_unstable();
    words.dedup();
    let numbers = words.into_iter().filter_map(|word| Some((word, word.parse::<f32>().ok()?)));
    numbers.fold(Onnx::new(shape, nodes), |model, (word, number)| {
        model.constant(word, Tensor::scalar(number))
    })
}

fn random(shape: &[usize], seed: u64) -> Tensor {
    sample_tensor(DType::Float32, shape, seed)
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn gelu() {
    let with = |scale: &str, last: [&str; 2]| {
        layers(&with_numbers("2 8", &[scale, "e = Erf s", "g = Add e 1", last[0], last[1]]))
    };
    for last in [
        ["p = Mul x g", "y = Mul p 0.5"],
        ["p = Mul 0.5 g", "y = Mul x p"],
        ["p = Mul x 0.5", "y = Mul p g"],
    ] {
        assert_eq!(with("s = Div x 1.4142135", last), "GeluErf");
        assert!(with("s = Div x 1.41", last).contains("Div Erf Sum"));
    }
    let by_tanh = |cube| {
        layers(&with_numbers(
            "2 8",
            &[
                cube,
                "d = Mul c 0.044715",
                "i = Add x d",
                "s = Mul i 0.7978846",
                "t = Tanh s",
                "g = Add t 1",
                "h = Mul x 0.5",
                "y = Mul h g",
            ],
        ))
    };
    assert_eq!(by_tanh("c = Pow x 3"), "GeluTanh");
    assert_eq!(by_tanh("c = Pow x 2"), "Prod Prod Sum Prod Tanh Sum Prod Prod");
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn layer_normalization() {
    let with = |square, last: [&str; 2]| {
        let nodes = [
            "m = ReduceMean x last",
            "d = Sub x m",
            square,
            "v = ReduceMean q last",
            "e = Add v 0.01",
            "r = Sqrt e",
            "n = Div d r",
            last[0],
            last[1],
        ];
        layers(
            &with_numbers("3 8", &nodes)
                .constant("last", Tensor::vector(vec![-1i64]))
                .constant("w", random(&[8], 2))
                .constant("b", random(&[8], 3)),
        )
    };
    assert_eq!(with("q = Pow d 2", ["s = Mul n w", "y = Add s b"]), "Normalization");
    assert_eq!(with("q = Mul d d", ["s = Add n b", "y = Mul s w"]), "Normalization Prod");
    assert_eq!(
        with("q = Pow x 2", ["s = Mul n w", "y = Add s b"]),
        "Reduce Sub Prod Reduce Sum Sqrt Div Prod Sum"
    );
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn attention() {
    let with = |axis, last: &[&str], hidden: f32| {
        let nodes =
            ["t = Transpose x", "p = Softmax m", "s = MatMul x t", "d = Div s 2", "m = Add d mask"];
        let mask = (0..9).map(|at| if at < 4 { hidden } else { 0.0 }).collect();
        let model = with_numbers("2 2 3 4", &[&nodes, last].concat())
            .constant("mask", Tensor::from_f32(DType::Float32, &[3, 3], mask));
        layers(
            &model
                .attribute(0, ints_attribute("perm", &[0, 1, 3, 2]))
                .attribute(1, int_attribute("axis", axis)),
        )
    };
    assert_eq!(with(3, &["y = MatMul p x"], -5.0), "Prod Attention");
    let also_read = ["o = MatMul p x", "r = ReduceSum s", "y = Add o r"];
    assert!(!with(3, &also_read, -5.0).contains("Attention"));
    let guarded = ["n = IsNaN p", "z = Where n 0 p", "y = MatMul z x"];
    assert_eq!(with(3, &guarded, f32::NEG_INFINITY), "Prod Attention");
    assert_eq!(with(3, &guarded, -5.0), "Prod Attention");
    assert_eq!(
        with(2, &["y = MatMul p x"], -5.0),
        "MatrixMultiply(None, Transpose) Div Sum SoftMax MatrixMultiply(None, None)"
    );
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn rotary_embedding() {
    let with = |angles| {
        let nodes = [
            "a b = Split x halves",
            "r = Concat n a",
            angles,
            "n = Neg b",
            "c = Cos w",
            "s = Sin w",
            "p = Mul x c",
            "q = Mul r s",
            "y = Add p q",
        ];
        let model = Onnx::new("2 2 3 4", &nodes).constant("halves", Tensor::vector(vec![2i64, 2]));
        let model =
            (0..3).fold(model, |model, node| model.attribute(node, int_attribute("axis", -1)));
        layers(&model.constant("f", random(&[3, 2], 2)).constant("g", random(&[3, 2], 3)))
    };
    assert_eq!(with("w = Concat f f"), "RotaryEmbedding");
    assert_eq!(with("w = Concat f g"), "Slice Slice Neg Concatenation Prod Prod Sum");
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn a_tied_matrix_is_transposed_by_its_product_and_not_copied() {
    let model = Onnx::new("2 1024", &["h = MatMul x w", "t = Transpose w", "y = MatMul h t"])
        .constant("w", random(&[1024, 1024], 2));
    assert_eq!(layers(&model), "MatrixMultiply(None, None) MatrixMultiply(None, Transpose)");
    assert_eq!(model.compile(&[]).static_costs().0.weight_bytes, 4 << 20);
}
