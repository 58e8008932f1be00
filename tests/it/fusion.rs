//! Each rewrite for fewer kernels fires, leaves a near miss alone, and changes no result.

use trtforge::internals::{Tolerance, sample_tensor};
use trtforge::onnx_runtime::{OrtModel, Purpose};
use trtforge::{Compiler, DType, Precision, Segment, Settings, Tensor};
use trtforge_formats::onnx::proto::ValueInfo;
use trtforge_layers::{ElementWiseOperation, Layer, LayerKind};

use crate::patterns::{printed, with_numbers};
use crate::support::{Onnx, int_attribute, ints_attribute, value, with_dims};

const CHANNELS: usize = 64;

fn small(shape: &[usize], seed: u64) -> Tensor {
    let numbers = sample_tensor(DType::Float32, shape, seed)
        .to_f32()
        .iter()
        .map(|number| number / 8.0)
        .collect();
    Tensor::from_f32(DType::Float32, shape, numbers)
}

/// Self-attention with two heads on a normalized `x` of 2 by `tokens` by 64. `changes` replace the
/// nodes with their outputs, or are added.
pub fn block(tokens: &str, changes: &[&str]) -> Onnx {
    let mut lines: Vec<String> = [
        "n = LayerNormalization x gain shift",
        "s = MatMul Q K",
        "d = Div s 4",
        "m = Identity d",
        "p = Softmax m",
        "y = MatMul p V",
    ]
    .map(Into::into)
    .into();
    for (name, heads) in [("q", "Q"), ("k", "K"), ("v", "V")] {
        lines.extend([
            format!("{name}_product = MatMul n {name}_weights"),
            format!("{name} = Add {name}_product {name}_bias"),
            format!("{name}_split = Reshape {name} heads"),
            format!("{heads} = Transpose {name}_split"),
        ]);
    }
    let output = |line: &str| line.split(' ').next().unwrap().to_owned();
    lines.retain(|line| changes.iter().all(|change| output(change) != output(line)));
    let lines: Vec<_> = lines.iter().map(String::as_str).chain(changes.iter().copied()).collect();
    let mut model = with_numbers(&format!("2 {tokens} {CHANNELS}"), &lines)
        .constant("heads", Tensor::vector(vec![0i64, 0, 2, 32]))
        .constant("gain", sample_tensor(DType::Float32, &[CHANNELS], 1))
        .constant("shift", small(&[CHANNELS], 2));
    for (name, seed) in ["q", "k", "v"].into_iter().zip(3..) {
        model = model.constant(&format!("{name}_weights"), small(&[CHANNELS; 2], seed));
        model = model.constant(&format!("{name}_bias"), small(&[CHANNELS], seed + 3));
    }
    for node in model.graph.node.iter_mut().filter(|node| node.op_type == "Transpose") {
        let order = if node.output == ["K"] { [0, 2, 3, 1] } else { [0, 2, 1, 3] };
        node.attribute.push(ints_attribute("perm", &order));
    }
    model
}

pub fn also_gives(mut model: Onnx, name: &str) -> Onnx {
    model.graph.output.push(ValueInfo { name: name.into(), r#type: None });
    model
}

/// The converted model, once its results are found to be ONNX Runtime's.
fn checked(onnx: &Onnx, precision: Precision) -> Segment {
    let is_dynamic = onnx.try_compile(&[]).is_err();
    let settings = Settings { precision, ..with_dims(if is_dynamic { &["t=1:5:9"] } else { &[] }) };
    let (model, compiled) =
        (onnx.try_read().unwrap(), onnx.compile_by(&Compiler::new(settings)).unwrap());
    let inputs =
        [sample_tensor(DType::Float32, &compiled.profiles.span.inputs[0].range().opt.0, 1)];
    let expected = OrtModel::of(&model, Purpose::Reference).unwrap().run(&inputs).unwrap();
    let tolerance = Tolerance::of(
        &model,
        if precision == Precision::Fp16 { DType::Float16 } else { DType::Float32 },
    );
    for (actual, expected) in compiled.run_on_cpu(&inputs).unwrap().iter().zip(expected) {
        let difference = tolerance.compare(actual, &expected.unwrap());
        assert!(difference.is_tolerated(), "{difference}");
    }
    compiled
}

fn matmuls(segment: &Segment) -> impl Iterator<Item = &Layer> {
    segment
        .network
        .layers
        .iter()
        .filter(|layer| matches!(layer.kind, LayerKind::MatrixMultiply(..)))
}

/// The columns of each matmul that has weights, and whether a bias is added to it.
fn projections(onnx: &Onnx, precision: Precision) -> Vec<(i64, bool)> {
    let segment = checked(onnx, precision);
    let (network, producers) = (&segment.network, segment.network.producers());
    let has_weights = |layer: &&Layer| {
        producers[layer.inputs[1].unwrap().index()]
            .is_some_and(|at| matches!(network.layers[at].kind, LayerKind::Constant(_)))
    };
    let describe = |matmul: &Layer| {
        let result = matmul.outputs[0];
        let is_bias = |layer: &Layer| {
            layer.kind == LayerKind::ElementWise(ElementWiseOperation::Sum)
                && layer.inputs.contains(&Some(result))
        };
        (network[result].shape.last().unwrap().fixed().unwrap(), network.layers.iter().any(is_bias))
    };
    let mut found: Vec<_> = matmuls(&segment).filter(has_weights).map(describe).collect();
    found.sort();
    found
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn the_projections_of_one_tensor_become_one_matmul() {
    for tokens in ["5", "t"] {
        assert_eq!(projections(&block(tokens, &[]), Precision::Fp32), [(192, true)]);
    }
    let other_source = block("t", &["v_product = MatMul x v_weights"]);
    assert_eq!(projections(&other_source, Precision::Fp32), [(64, true), (128, true)]);
    let needed_apart = also_gives(block("t", &[]), "q");
    assert_eq!(projections(&needed_apart, Precision::Fp32), [(64, true), (128, true)]);
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn a_normalization_supplies_the_biases_at_fixed_shapes() {
    assert_eq!(projections(&block("5", &[]), Precision::Fp16), [(64, false); 3]);
    let residual = checked(&also_gives(block("5", &[]), "n"), Precision::Fp16);
    assert_eq!(
        (printed(&residual).matches("Normalization").count(), matmuls(&residual).count()),
        (1, 5)
    );
    assert_eq!(projections(&block("t", &[]), Precision::Fp16), [(192, true)]);
    assert_eq!(projections(&block("5", &["n = Tanh x"]), Precision::Fp16), [(192, true)]);
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn keys_lose_a_bias_that_is_the_same_for_all() {
    let apart = ["q_product = MatMul a q_weights", "a = Abs x", "v_product = MatMul x v_weights"];
    let biases = |model: &Onnx| {
        projections(model, Precision::Fp32).iter().filter(|(_, has_bias)| *has_bias).count()
    };
    assert_eq!(biases(&block("5", &apart)), 2);
    assert_eq!(biases(&also_gives(block("5", &apart), "K")), 3);
    let for_each_key = block("5", &[&apart[..], &["k = Add k_product positions"]].concat());
    assert_eq!(biases(&for_each_key.constant("positions", small(&[5, CHANNELS], 9))), 3);
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn a_mask_is_not_repeated_for_each_query() {
    let mask_shape = |numbers: &dyn Fn(usize) -> f32| {
        let mask = Tensor::from_f32(DType::Float32, &[5, 5], (0..25).map(numbers).collect());
        let network =
            checked(&block("5", &["m = Add d mask"]).constant("mask", mask), Precision::Fp32)
                .network;
        let softmax = network
            .layers
            .iter()
            .position(|layer| matches!(layer.kind, LayerKind::SoftMax { .. }))
            .unwrap();
        let before = &network.layers
            [network.producers()[network.layers[softmax].inputs[0].unwrap().index()].unwrap()];
        let is_masked = before.kind == LayerKind::ElementWise(ElementWiseOperation::Sum);
        is_masked.then(|| {
            network[before.inputs[1].unwrap()]
                .shape
                .iter()
                .map(|dim| dim.fixed().unwrap())
                .collect::<Vec<_>>()
        })
    };
    assert_eq!(mask_shape(&|_| 0.0), None);
    assert_eq!(mask_shape(&|at| -((at % 5) as f32)), Some(vec![1, 1, 1, 5]));
    assert_eq!(mask_shape(&|at| -((at % 5 + at / 24) as f32)), Some(vec![1, 1, 5, 5]));
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn a_factor_folds_into_weights_that_can_take_it() {
    let dense = Onnx::new("3 8", &["p = MatMul x w", "b = Add p bias", "y = Mul b factors"]);
    let dense = dense
        .constant("w", small(&[8, 4], 1))
        .constant("bias", small(&[4], 2))
        .constant("factors", small(&[4], 3));
    assert!(!printed(&checked(&dense, Precision::Fp32)).contains("Prod"));
    assert!(printed(&checked(&also_gives(dense, "b"), Precision::Fp32)).contains("Prod"));

    let convolution = |factor: f32| {
        let model = Onnx::new("1 2 4 4", &["c = Conv x w", "s = Mul c factors", "y = Add s terms"]);
        let model =
            model.constant("w", small(&[2, 2, 3, 3], 1)).constant("terms", small(&[2, 1, 1], 2));
        printed(&checked(
            &model.constant("factors", Tensor::new(&[2, 1, 1], vec![2f32, factor])),
            Precision::Fp16,
        ))
    };
    assert_eq!(convolution(0.5), "Cast(Float16) Convolution Cast(Float32)");
    assert_eq!(convolution(1e-4), "Cast(Float16) Convolution Cast(Float32)");

    // These weights would be subnormal, and no term hides that.
    let half = |tensor: Tensor| tensor.cast(DType::Float16);
    let mut model = Onnx::new("", &["c = Conv x w", "y = Mul c factors"])
        .constant("w", half(small(&[2, 2, 3, 3], 1)))
        .constant("factors", half(Tensor::new(&[2, 1, 1], vec![2f32, 1e-4])));
    model.graph.input = vec![value("x", DType::Float16, "1 2 4 4")];
    assert!(printed(&model.compile(&[])).contains("Prod"));
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn only_a_causal_attention_stays_a_layer() {
    let layers = |is_causal| {
        let model = Onnx::new("1 2 5 8", &["y = Attention x x x"])
            .attribute(0, int_attribute("is_causal", is_causal));
        printed(&checked(&Onnx { opset: 23, ..model }, Precision::Fp32))
    };
    assert!(layers(1).ends_with("Attention"));
    assert!(layers(0).ends_with("SoftMax MatrixMultiply(None, None)"));
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn positions_added_to_a_normalization_keep_attention_in_16_bits() {
    let scores_type = |positions| {
        let changes = [
            "z = LayerNormalization x gain shift",
            "w = Sin x",
            positions,
            "n = Add z e",
            "d = Mul s 2",
        ];
        let segment = checked(&block("5", &changes), Precision::Fp16);
        segment.network[matmuls(&segment).last().unwrap().outputs[0]].dtype
    };
    assert_eq!(scores_type("e = Mul w 0.5"), DType::Float16);
    assert_eq!(scores_type("e = Mul w 100"), DType::Float32);
}
