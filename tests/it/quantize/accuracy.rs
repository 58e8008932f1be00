//! What each method gains, and what the budget does.

use trtforge::Precision::{Fp8, Int4, Int8, Nvfp4};
use trtforge::{Compiler, Error, Settings, Tensor};

use super::{Task, WIDTH, linear, perceptron, random, report, rows, schemes, weights};
use crate::patterns::printed;
use crate::support::{Onnx, int_attribute, ints_attribute, node, subgraph, value};

#[track_caller]
fn assert_below(error: f32, limit: f32) {
    assert!(error < limit, "{error} is not below {limit}");
}

#[test]
fn each_precision_quantizes_and_reports_its_true_error() {
    let task = Task::new(perceptron(), rows);
    for (precision, weights_only, scheme, limit) in [
        (Int8, false, "int8", 0.03),
        (Int8, true, "int8 weights", 0.015),
        (Fp8, false, "fp8", 0.07),
        (Fp8, true, "fp8 weights", 0.05),
        (Int4, false, "int4 weights", 0.18),
        (Nvfp4, false, "nvfp4", 0.25),
        (Nvfp4, true, "nvfp4 weights", 0.16),
    ] {
        let mut settings = task.settings(precision, Some(1.0));
        settings.quantization.weights_only = weights_only;
        let compiled = task.compile(settings);
        let (error, reported) = (task.error_of(&compiled), report(&compiled).error.unwrap() as f32);
        assert_eq!(schemes(&compiled), [scheme]);
        assert_below(error, limit);
        assert!((0.8..1.25).contains(&(error / reported)), "{scheme}: {error} and {reported}");
    }
}

#[test]
fn an_outlier_channel_moves_into_the_weights() {
    let mut matrix = weights(1).to_f32().into_owned();
    matrix[..WIDTH].iter_mut().for_each(|weight| *weight /= 100.0);
    let loud =
        |seed| random(&[16, WIDTH], seed, |column, x| if column == 0 { 100.0 * x } else { x });
    // With one scale for all, the other channels would get steps of 2.4, and an error of 0.7.
    let task = Task::new(linear(Tensor::new(&[WIDTH, WIDTH], matrix)), loud);
    assert_below(task.error_of(&task.narrowest(Int8)), 0.08);
}

#[test]
fn an_offset_costs_float8_no_digits() {
    let matrix = weights(1);
    let sums: Vec<f32> = (0..WIDTH)
        .map(|column| -20.0 * matrix.to_f32()[column..].iter().step_by(WIDTH).sum::<f32>())
        .collect();
    let model = Onnx::new("n 64", &["p = MatMul x w", "y = Add p bias"])
        .constant("w", matrix)
        .constant("bias", Tensor::vector(sums));
    // Float8 has steps of 2 near 20, which would give an error of 0.6.
    let task = Task::new(model, |seed| random(&[16, WIDTH], seed, |_, x| x + 20.0));
    let compiled = task.narrowest(Fp8);
    assert_below(task.error_of(&compiled), 0.06);
    assert_eq!(printed(&compiled.segments()[0]).matches("Sum").count(), 1);
}

#[test]
fn error_feedback_beats_rounding_to_the_nearest() {
    let correlated = |seed| {
        let (shared, own) = (random(&[16, 4], seed, |_, x| x), rows(seed + 1000));
        let element =
            |at: usize| shared.to_f32()[at / WIDTH * 4 + at % 4] + own.to_f32()[at] / 10.0;
        Tensor::new(&[16, WIDTH], (0..16 * WIDTH).map(element).collect())
    };
    let task = Task::new(linear(weights(1)), correlated);
    let nearest = task.compile(Settings { calibration: None, ..task.settings(Int4, None) });
    assert_eq!(report(&nearest).error, None);
    assert_below(task.error_of(&task.narrowest(Int4)), task.error_of(&nearest) / 2.0);
}

#[test]
fn a_bias_makes_up_for_the_mean_error_of_the_weights() {
    // Beside the first weight of each filter, all others round to 0.
    let kernel =
        (0..16 * 16).map(|at| if at % 16 == 0 { 1.0 } else { 0.0035 }).collect::<Vec<f32>>();
    let model = Onnx::new("n 16 4 4", &["y = Conv x k b"])
        .constant("k", Tensor::new(&[16, 16, 1, 1], kernel))
        .constant("b", Tensor::vector(vec![-10f32; 16]));
    let task = Task::new(model, |seed| random(&[16, 16, 4, 4], seed, |_, x| x + 10.0));
    let mut settings = task.settings(Int8, Some(1.0));
    settings.quantization.weights_only = true;
    assert_below(task.error_of(&task.compile(settings.clone())), 0.03);
    (settings.calibration, settings.quantization.max_error) = (None, None);
    assert!(task.error_of(&task.compile(settings)) > 0.4);
}

/// A sum of twelve matmuls, of which the one named `loud` decides the result.
fn one_loud_branch() -> Task {
    let names: Vec<_> =
        (0..12).map(|at| if at == 7 { "loud".into() } else { format!("quiet{at}") }).collect();
    let branches = names.iter().flat_map(|name| {
        [format!("{name}_x = Mul x {name}_f"), format!("{name} = MatMul {name}_x {name}_w")]
    });
    let lines: Vec<_> = branches.chain([format!("y = Sum {}", names.join(" "))]).collect();
    let mut model = Onnx::new("n 64", &lines.iter().map(String::as_str).collect::<Vec<_>>());
    for (seed, name) in (1..).zip(&names) {
        let factor = if name == "loud" { 2.0 } else { 0.02 + seed as f32 / 1000.0 };
        model = model
            .constant(&format!("{name}_f"), Tensor::scalar(factor))
            .constant(&format!("{name}_w"), weights(seed));
    }
    Task::new(model, rows)
}

#[test]
fn the_most_harmful_layer_is_kept_wider_until_the_budget_is_met() {
    let task = one_loud_branch();
    assert!(report(&task.narrowest(Fp8)).kept_wide.is_empty());
    for (precision, budget, kind) in
        [(Fp8, Some(0.01), "floats"), (Fp8, None, "floats"), (Int4, Some(0.02), "int8 weights")]
    {
        let compiled = task.compile(task.settings(precision, budget));
        let [kept] = &report(&compiled).kept_wide[..] else { panic!("{:?}", report(&compiled)) };
        assert_eq!((&*kept.kind, kept.nodes.join(" ")), (kind, "loud".into()));
        assert_below(task.error_of(&compiled), budget.unwrap_or(0.01) as f32);
    }
    let impossible =
        Compiler::new(task.settings(Fp8, Some(1e-5))).compile(&task.model.try_read().unwrap());
    assert!(
        matches!(impossible, Err(Error::TooInaccurate { least, .. }) if least > 1e-5 && least < 0.01)
    );
}

#[test]
fn values_that_float16_holds_scaled_are_quantized_rightly() {
    for (before, weight) in [(1e-6, 1.0), (1e4, 1.0), (1.0, 1e-6), (1.0, 1e5)] {
        let nodes = ["t = Tanh x", "s = Mul t f", "p = MatMul s w", "y = Add p bias"];
        let model = Onnx::new("n 64", &nodes)
            .constant("f", Tensor::scalar(before))
            .constant("w", random(&[WIDTH, WIDTH], 1, |_, x| x * weight));
        let model = model.constant("bias", random(&[WIDTH], 2, |_, x| x * weight * before));
        let task = Task::new(model, |seed| random(&[16, WIDTH], seed, |_, x| x + 0.7));
        for precision in [Int8, Fp8] {
            let compiled = task.narrowest(precision);
            assert_eq!(schemes(&compiled), [precision.to_string()], "{before} {weight}");
            assert_below(task.error_of(&compiled), 0.05);
        }
    }
}

#[test]
fn a_table_and_the_matmul_tied_to_it_are_stored_once() {
    let mut model = Onnx::new(
        "",
        &["e = Gather table x", "h = MatMul e w", "t = Transpose table", "y = MatMul h t"],
    );
    model.graph.input = vec![value("x", trtforge::DType::Int64, "n 3")];
    let model =
        model.constant("table", random(&[1024, WIDTH], 4, |_, x| x)).constant("w", weights(1));
    let ids = |seed| random(&[16, 3], seed, |_, x| 512.0 + 170.0 * x).cast(trtforge::DType::Int64);
    let task = Task::new(model, ids);
    let compiled = task.narrowest(Int4);
    assert_eq!(schemes(&compiled), ["int4 weights", "int8 weights"]);
    assert_eq!(report(&compiled).weight_bytes["int8"], 1024 * WIDTH as u64);
    assert_below(task.error_of(&compiled), 0.13);
}

pub fn residual_block() -> Task {
    let nodes = ["a = Conv x k bias", "b = Relu a", "c = Conv b l", "y = Add c x"];
    let kernel = |seed, loud: f32| {
        let scaled =
            random(
                &[16 * 16 * 9],
                seed,
                |at, x| if at < 16 * 9 { x * loud / 12.0 } else { x / 12.0 },
            );
        scaled.reshaped(&[16, 16, 3, 3])
    };
    let pads = || ints_attribute("pads", &[1; 4]);
    let model = Onnx::new("n 16 6 6", &nodes).attribute(0, pads()).attribute(2, pads());
    let model = model
        .constant("k", kernel(1, 12.0))
        .constant("l", kernel(2, 1.0))
        .constant("bias", random(&[16], 3, |_, x| x));
    Task::new(model, |seed| random(&[4, 16, 6, 6], seed, |_, x| x))
}

#[test]
fn a_residual_block_has_nothing_between_its_fused_layers() {
    let task = residual_block();
    let compiled = task.narrowest(Int8);
    let network = &compiled.segments()[0].network;
    let layers = printed(&compiled.segments()[0]);
    assert!(
        layers.contains("Convolution Relu Quantize") && layers.contains("Convolution Sum"),
        "{layers}"
    );
    let skip =
        network.layers.iter().rfind(|layer| layer.kind.name() == "ElementWise").unwrap().inputs[1];
    assert_eq!(
        network.layers[network.producers()[skip.unwrap().index()].unwrap()].kind.name(),
        "Dequantize"
    );
    assert_below(task.error_of(&compiled), 0.04);
}

/// Two projections of one tensor, split into heads.
pub fn attention_scores() -> Task {
    let nodes = [
        "q = MatMul x u",
        "k = MatMul x v",
        "qr = Reshape q heads",
        "kr = Reshape k heads",
        "qt = Transpose qr",
        "kt = Transpose kr",
        "qs = Mul qt quarter",
        "y = MatMul qs kt",
    ];
    let model = Onnx::new("n 5 64", &nodes)
        .attribute(4, ints_attribute("perm", &[0, 2, 1, 3]))
        .attribute(5, ints_attribute("perm", &[0, 2, 3, 1]));
    let model = model
        .constant("heads", Tensor::vector(vec![0i64, 5, 4, 16]))
        .constant("quarter", Tensor::scalar(0.25f32));
    Task::new(model.constant("u", weights(1)).constant("v", weights(2)), |seed| {
        random(&[8, 5, WIDTH], seed, |_, x| x)
    })
}

#[test]
fn quantized_projections_still_share_one_matmul() {
    let task = attention_scores();
    for (precision, limit) in [(Int8, 0.03), (Fp8, 0.07), (Int4, 0.18)] {
        let compiled = task.narrowest(precision);
        assert_eq!(printed(&compiled.segments()[0]).matches("MatrixMultiply").count(), 2);
        assert_below(task.error_of(&compiled), limit);
    }
}

pub fn untaken_branch() -> Task {
    let nodes = ["m = ReduceMax x", "c = Less m limit", "y = If c"];
    let branch = |name: &str, line: &str| {
        subgraph(name, "", vec![node(line)], line.split(' ').next().unwrap())
    };
    let model = Onnx::new("n 64", &nodes).attribute(0, int_attribute("keepdims", 0));
    let model = model
        .attribute(2, branch("then_branch", "usual = MatMul x u"))
        .attribute(2, branch("else_branch", "rare = MatMul x v"));
    Task::new(
        model
            .constant("limit", Tensor::scalar(10f32))
            .constant("u", weights(1))
            .constant("v", weights(2)),
        rows,
    )
}

#[test]
fn layers_that_are_pinned_or_never_reached_stay_in_floats() {
    let task = untaken_branch();
    let compiled = task.narrowest(Int8);
    let [kept] = &report(&compiled).kept_wide[..] else { panic!("{:?}", report(&compiled)) };
    assert!(kept.reason.contains("no sample") && kept.nodes == ["rare"], "{kept:?}");
    assert_below(task.error_of(&compiled), 0.02);

    let task = Task::new(perceptron(), rows);
    let mut settings = task.settings(Int8, None);
    settings.half.float32.names.insert("d".into());
    assert_eq!(schemes(&task.compile(settings)), ["float32", "int8"]);
}

#[test]
fn matmuls_that_share_weights_each_get_a_scale() {
    let nodes = [
        "loud = MatMul x w",
        "s = Mul x small",
        "quiet = MatMul s w",
        "r = Div quiet small",
        "y = Add loud r",
    ];
    let model = Onnx::new("n 64", &nodes)
        .constant("w", weights(1))
        .constant("small", Tensor::scalar(1f32 / 256.0));
    let task = Task::new(model, rows);
    let compiled = task.narrowest(Int8);
    assert_eq!(schemes(&compiled), ["int8"]);
    assert!(task.error_of(&compiled) < 0.03, "{}", task.error_of(&compiled));
}

#[test]
fn a_matmul_that_the_samples_never_ran_is_not_quantized() {
    // At the samples' one shape, the second matmul is folded into a constant.
    let nodes = [
        "s = Shape x",
        "p = Slice table zeros s",
        "a = MatMul x w",
        "b = MatMul p w",
        "y = Add a b",
    ];
    let model = Onnx::new("n 64", &nodes)
        .constant("w", weights(1))
        .constant("zeros", Tensor::vector(vec![0i64; 2]));
    let task = Task::new(model.constant("table", random(&[16, WIDTH], 5, |_, x| x * 20.0)), rows);
    let compiled = task.narrowest(Int8);
    assert_eq!(schemes(&compiled), ["float16", "int8"]);
    assert!(task.error_of(&compiled) < 0.01, "{}", task.error_of(&compiled));
}
