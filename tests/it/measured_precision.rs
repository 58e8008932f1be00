//! The check of 16 bits beside float32, and the assumptions that a run enforces.

use serde_json::Value;
use trtforge::internals::sample_tensor;
use trtforge::{DType, Tensor};

use crate::half_precision::{checked_share, filled, weighted};
use crate::patterns::with_numbers;
use crate::support::{Folder, Onnx, RUN, int_attribute, node, subgraph, value};

fn report(folder: &Folder, options: &str) -> Value {
    folder.run(&format!("check model.onnx --json --precision {options}")).succeeds().json()
}

fn second_input(folder: &Folder, name: &str, tensor: &Tensor) {
    folder.write("in/input_1.pb", trtforge_formats::onnx::encode_tensor(name, tensor));
}

fn scaled(shape: &[usize], seed: u64, factor: f32) -> Tensor {
    let values = sample_tensor(DType::Float32, shape, seed);
    Tensor::new(shape, values.to_f32().iter().map(|x| x * factor).collect())
}

fn with_close_weights(model: Onnx) -> Onnx {
    let (u, small) = (scaled(&[8, 8], 2, 1.0), scaled(&[8, 8], 3, 0.004));
    let v =
        Tensor::new(&[8, 8], u.to_f32().iter().zip(&*small.to_f32()).map(|(a, b)| a + b).collect());
    model.constant("u", u).constant("v", v)
}

/// `p` and `q` nearly cancel, which no bound shows. The matmuls before and after them are harmless.
fn cancelling() -> Folder {
    let nodes =
        ["a = MatMul x w", "p = MatMul a u", "q = MatMul a v", "d = Sub p q", "y = MatMul d w"];
    let folder = Folder::with(&with_close_weights(weighted(&nodes)));
    folder.input("x", &scaled(&[2, 8], 4, 1.0));
    folder
}

#[test]
fn the_nodes_at_fault_are_widened_and_no_others() {
    let folder = cancelling();
    for (options, on) in [("fp16", "generated_inputs"), ("fp16 --calibrate in", "samples")] {
        assert_eq!(checked_share(&folder, options), 0.5);
        let measured = &report(&folder, options)["measured"];
        let widened = measured["widened"].as_array().unwrap();
        assert!(["p", "q"].iter().all(|node| widened.contains(&(*node).into())), "{measured}");
        assert_eq!((&measured["on"], &measured["cached"]), (&on.into(), &true.into()));
    }
    let stdout = folder.run("check model.onnx --precision fp16").succeeds().stdout;
    assert!(
        stdout.contains("Measured beside float32 on generated inputs")
            && stdout.contains("Widened")
    );
}

#[test]
fn a_large_model_is_measured_with_both_values_of_a_flag() {
    let cancels = ["p = MatMul x u", "q = MatMul x v", "d = Sub p q"].map(node);
    let mut model = with_close_weights(Onnx::new("300000 8", &["y = If flag"]))
        .attribute(0, subgraph("then_branch", "", cancels.into(), "d"))
        .attribute(0, subgraph("else_branch", "", vec![node("e = MatMul x u")], "e"));
    model.graph.input.push(value("flag", DType::Bool, "1"));
    let measured = &report(&Folder::with(&model), "fp16")["measured"];
    assert_eq!(measured["sets"], 2);
    assert!(measured["widened"].as_array().unwrap().contains(&"q".into()), "{measured}");
}

#[test]
fn it_is_an_error_if_float32_layers_do_not_help() {
    let folder = Folder::with(&with_numbers("2 8", &["y = Mul x 1e-9"]));
    folder
        .run("check model.onnx --precision fp16 --half-io")
        .fails_with("even with every layer in float32");
}

#[test]
fn a_model_that_runs_on_no_generated_inputs_says_so() {
    let folder =
        Folder::with(&weighted(&["a = MatMul x w", "b = Abs a", "c = Sub -1 b", "y = Sqrt c"]));
    let report = report(&folder, "fp16");
    assert!(report["measured"].is_null() && report["not_measured"].is_string(), "{report}");
}

#[test]
fn the_scores_before_a_choice_are_checked_even_if_nothing_is_chosen() {
    let nodes = [
        "p = MatMul x u",
        "q = MatMul x v",
        "d = Sub p q",
        "e = MatMul d w",
        "g = Greater e 100",
        "y = NonZero g",
    ];
    let v =
        Tensor::new(&[8, 8], scaled(&[8, 8], 2, 1.0).to_f32().iter().map(|x| x * 1.001).collect());
    let folder =
        Folder::with(&weighted(&nodes).constant("u", scaled(&[8, 8], 2, 1.0)).constant("v", v));
    assert!(!report(&folder, "fp16")["measured"]["widened"].as_array().unwrap().is_empty());
}

#[test]
fn a_run_that_breaks_an_assumption_is_an_error() {
    let (folder, run) =
        (Folder::with(&weighted(&["y = MatMul x w"])), format!("{RUN} --precision fp16"));
    for (input, cause) in
        [(1e5, "`x` holds 100000"), (f32::NEG_INFINITY, "`x` holds -inf"), (1e-7, "too small")]
    {
        folder.input("x", &filled(input));
        folder.run(&run).ends_with_error(cause);
    }
    for input in [0.0, 256.0, f32::NAN] {
        folder.input("x", &filled(input));
        folder.run(&run).succeeds();
    }
    folder.input("x", &scaled(&[2, 8], 1, 1e-7));
    assert_eq!(checked_share(&folder, "fp16 --calibrate in"), 1.0);
}

#[test]
fn an_overflow_beyond_the_samples_is_an_error() {
    let folder = Folder::with(&weighted(&["e = Exp x", "y = MatMul e w"]));
    folder.write("sample.npy", trtforge_formats::encode_npy(&filled(1.0)).unwrap());
    folder.input("x", &filled(20.0));
    folder
        .run(&format!("{RUN} --precision fp16 --calibrate sample.npy"))
        .ends_with_error("`y` is not finite");
}

/// `n` is an int64 input that multiplies `x`.
fn counted() -> Onnx {
    let nodes = ["f = Cast n", "s = Mul x f", "a = MatMul s w", "b = MatMul a w", "y = MatMul b w"];
    let mut model = weighted(&nodes).attribute(0, int_attribute("to", 1));
    model.graph.input.push(value("n", DType::Int64, "2 1"));
    model
}

#[test]
fn an_integer_input_has_no_bound_unless_its_range_is_declared() {
    let folder = Folder::with(&counted());
    folder.input("x", &scaled(&[2, 8], 1, 1.0));
    second_input(&folder, "n", &Tensor::new(&[2, 1], vec![1i64, 3_000_000]));
    assert_eq!(checked_share(&folder, "fp16"), 0.0);
    let declared = "fp16 --input-range n=0:1";
    folder.run(&format!("{RUN} --precision {declared}")).ends_with_error("`n` holds 3000000");
    folder
        .run(&format!("check model.onnx --calibrate in --precision {declared}"))
        .fails_with("declared as 0 to 1");
    second_input(&folder, "n", &Tensor::new(&[2, 1], vec![1i64, 0]));
    assert_eq!(checked_share(&folder, declared), 1.0);
    for (range, cause) in
        [("m=0:1", "no input `m`"), ("n=1:0", "the lower first"), ("n=0:inf", "finite")]
    {
        folder
            .run(&format!("check model.onnx --precision fp16 --input-range {range}"))
            .fails_with(cause);
    }
}

#[test]
fn a_mask_before_log_softmax_may_hold_anything() {
    let mut model = weighted(&[
        "a = MatMul x w",
        "s = Add a bias",
        "l = LogSoftmax s",
        "p = Exp l",
        "y = Mul p l",
    ]);
    model.graph.input.push(value("bias", DType::Float32, "2 8"));
    let folder = Folder::with(&model);
    folder.input("x", &scaled(&[2, 8], 1, 1.0));
    second_input(&folder, "bias", &Tensor::new(&[2, 8], [0.0, -1e9f32].repeat(8)));
    assert_eq!(checked_share(&folder, "fp16 --input-range x=-1:1"), 1.0);
}

#[test]
fn what_a_reader_needs_reaches_back_through_matmuls_tables_and_sums() {
    let float16_layers = |model: &Onnx| {
        let layers =
            Folder::with(model).run("check model.onnx --layers --precision fp16").succeeds().stdout;
        layers
            .lines()
            .filter(|line| line.starts_with('%') && line.contains(": float16"))
            .map(String::from)
            .collect::<Vec<_>>()
    };
    let after_two =
        |rest: &[&str]| weighted(&[&["a = MatMul x w", "b = MatMul a w"], rest].concat());
    assert!(
        float16_layers(&after_two(&["y = Cast b"]).attribute(2, int_attribute("to", 7))).is_empty()
    );
    assert!(float16_layers(&after_two(&["t = Tanh b", "y = Atanh t"])).is_empty());
    assert!(float16_layers(&after_two(&["s = Mul b 50", "y = Sin s"])).is_empty());
    let logarithm = float16_layers(&weighted(&[
        "a = MatMul x w",
        "p = Softmax a",
        "m = ReduceMean p",
        "y = Log m",
    ]));
    assert!(!logarithm.is_empty() && !logarithm.iter().any(|line| line.contains("SoftMax")));

    let table = Tensor::vector((0..5000u16).map(f32::from).collect());
    let mut lookup = Onnx::new("", &["g = Gather table x", "y = Cast g"])
        .attribute(1, int_attribute("to", 7))
        .constant("table", table);
    lookup.graph.input = vec![value("x", DType::Int64, "4")];
    assert!(float16_layers(&lookup).is_empty());
}

#[test]
fn a_model_in_one_16_bit_type_becomes_the_other() {
    for (from, precision, to) in
        [(DType::BFloat16, "fp16", "float16"), (DType::Float16, "bf16", "bfloat16")]
    {
        let mut model =
            Onnx::new("", &["y = MatMul x w"]).constant("w", sample_tensor(from, &[8, 8], 1));
        model.graph.input = vec![value("x", from, "2 8")];
        let check = |options: &str| {
            let command = format!("check model.onnx --layers --precision {precision}{options}");
            Folder::with(&model).run(&command).succeeds().stdout
        };
        let layers = check("");
        assert!(layers.contains(&format!(": {to}[2, 8] = MatrixMultiply")), "{layers}");
        assert!(layers.contains(&format!(": {from}[2, 8] = input")), "{layers}");
        assert!(precision == "bf16" || !check(" --target sm75").contains("bfloat16["));
    }
}

#[test]
#[ignore = "needs TensorRT; run `cargo xtask test`"]
fn float32_sums_are_asked_for_and_cost_no_kernel() {
    let nodes = [
        "a = Conv x k",
        "b = Relu a",
        "c = Conv b k",
        "d = Conv b k2",
        "e = Add c d",
        "y = MatMul e w",
    ];
    let kernel = |seed| scaled(&[16, 16, 1, 1], seed, 0.25);
    let model = Onnx::new("1 16 8 8", &nodes).constant("k", kernel(1)).constant("k2", kernel(2));
    let folder = Folder::with(&model.constant("w", scaled(&[8, 8], 3, 0.25)));
    let [asked, fast] = ["", " --fast-sums"].map(|option| {
        let totals = folder
            .run(&format!("inspect model.onnx --json --precision fp16{option}"))
            .succeeds()
            .json()["totals"]
            .take();
        folder.run(&format!("export model.onnx -o out.onnx --precision fp16{option}")).succeeds();
        let casts = folder.read("out.onnx").windows(4).filter(|word| word == b"Cast").count();
        (totals["launches"].clone(), totals["weight_bytes"].clone(), casts)
    });
    assert_eq!((&asked.0, &asked.1), (&fast.0, &fast.1));
    assert!(asked.2 > fast.2);
}

#[test]
fn a_comparison_keeps_its_digits_unless_it_masks_scores() {
    let share = |rest: &[&str]| {
        let nodes = [&["a = MatMul x w", "g = Greater a 0"], rest].concat();
        let folder = Folder::with(&weighted(&nodes));
        report(&folder, "fp16")["product_flops"]["in_16_bits"].as_f64().unwrap()
    };
    assert!(share(&["m = Where g x -1e9", "y = Softmax m"]) > 0.0);
    assert_eq!(share(&["y = Where g x -1e9"]), 0.0);
    // What may be large is not a mask's fill.
    assert_eq!(share(&["l = Log x", "m = Where g l 0", "y = Softmax m"]), 0.0);
}

#[test]
fn a_softmax_of_large_scores_keeps_their_digits_whatever_makes_them_large() {
    let stdout = |nodes: &[&str]| {
        Folder::with(&weighted(nodes)).run("check model.onnx --precision bf16").succeeds().stdout
    };
    let large = ["t = Tanh x", "a = MatMul t w", "b = Mul a 4", "e = Exp b", "y = Softmax e"];
    assert!(stdout(&large).contains("steep function"));
    // These are as low as a mask's fill, and no mask is applied to them.
    let low = [
        "t = Tanh x",
        "a = MatMul t w",
        "s = Sigmoid a",
        "e = Exp s",
        "b = Mul e -1e4",
        "y = Softmax b",
    ];
    assert!(stdout(&low).contains("steep function"));
    let masked =
        ["t = Tanh x", "a = MatMul t w", "g = Less x 0", "m = Where g a -1e9", "y = Softmax m"];
    assert!(!stdout(&masked).contains("steep function"));
}

#[test]
fn a_tanh_or_sigmoid_of_large_numbers_keeps_their_digits() {
    let is_steep = |factor: &str, last: &str| {
        let model = weighted(&["a = MatMul x w", &format!("b = Mul a {factor}"), last]);
        let checked = Folder::with(&model).run("check model.onnx --precision bf16").succeeds();
        checked.stdout.contains("steep function")
    };
    for last in ["y = Tanh b", "y = Sigmoid b"] {
        assert!(is_steep("5000", last) && !is_steep("2", last), "{last}");
    }
}

#[test]
fn softmaxes_of_one_tensor_are_measured_along_their_own_axes() {
    // The second row's scores are all low, and every column has a score near 0.
    let is_steep = |first, second| {
        let scores = ["t = Tanh x", "a = MatMul t w", "b = Add a offsets"];
        let nodes = [&scores[..], &["p = Softmax b", "q = Softmax b", "y = Add p q"]].concat();
        let model = weighted(&nodes)
            .constant("offsets", Tensor::new(&[2, 1], vec![0f32, -500.0]))
            .attribute(3, int_attribute("axis", first))
            .attribute(4, int_attribute("axis", second));
        let checked = Folder::with(&model).run("check model.onnx --precision bf16").succeeds();
        checked.stdout.contains("steep function")
    };
    assert!(is_steep(0, 1) && is_steep(1, 0) && !is_steep(0, 0));
}

#[test]
fn a_batch_normalization_is_folded_before_it_is_rounded() {
    let by_channel = |values: [f32; 2]| Tensor::new(&[1, 2, 1, 1], values.into());
    // The first channel's mean cancels, and the second channel is dead.
    let model =
        Onnx::new("1 1 4 4", &["c = Conv x w bias", "s = Mul c factors", "y = Add s terms"])
            .constant("w", Tensor::new(&[2, 1, 1, 1], vec![0.7f32, 0.3]))
            .constant("bias", Tensor::vector(vec![60.01f32, 0.0]))
            .constant("factors", by_channel([1.3, 1e-9]))
            .constant("terms", by_channel([-78.0, 0.5]));
    let folder = Folder::with(&model);
    folder.input("x", &scaled(&[1, 1, 4, 4], 1, 1.0));
    assert_eq!(checked_share(&folder, "fp16"), 1.0);
    let layers = |options: &str| {
        folder.run(&format!("check model.onnx --layers --precision {options}")).succeeds().stdout
    };
    assert!(!layers("fp16").contains("= ElementWise"));
    assert!(layers("fp16 --fp32-node s").contains("= ElementWise(Prod)"));

    // A channel whose folded weights underflow is an output of its own here, which the check sees.
    let model = Onnx::new("1 1 4 4", &["c = Conv x w", "y = Mul c factors"])
        .constant("w", Tensor::new(&[2, 1, 1, 1], vec![0.7f32, 0.3]))
        .constant("factors", by_channel([1.3, 1e-7]));
    let folder = Folder::with(&model);
    folder.input("x", &scaled(&[1, 1, 4, 4], 1, 1.0));
    checked_share(&folder, "fp16");
}

#[test]
fn a_search_for_the_nearest_code_keeps_only_its_own_matmul_in_float32() {
    let distances = ["s = Mul a a", "n = ReduceSum s last", "p = MatMul a codes", "d = Sub n p"];
    let nodes = [&["a = MatMul x w"], &distances[..], &["y = ArgMin d"]].concat();
    let model = weighted(&nodes)
        .attribute(5, int_attribute("axis", 1))
        .constant("last", Tensor::vector(vec![1i64]))
        .constant("codes", scaled(&[8, 8], 2, 1.0));
    let flops = &report(&Folder::with(&model), "fp16")["product_flops"];
    assert_eq!(flops["in_16_bits"].as_f64().unwrap() * 2.0, flops["all"].as_f64().unwrap());
}
