//! `trtforge verify`.

use trtforge::internals::sample_tensor;
use trtforge::internals::{Generated, Generator};
use trtforge::onnx_runtime::{OrtModel, Purpose};
use trtforge::{DType, Tensor};

use crate::patterns::with_numbers;
use crate::support::{Finished, Folder, Onnx, example, floats, int_attribute, value};

fn model() -> Onnx {
    Onnx::new("n 4", &["a = Mul x w", "b = Neg a", "c = Softsign b", "y = Add c x"])
        .constant("w", Tensor::scalar(3f32))
}

/// Runs the command line of `programs/wrong_converter.rs`.
fn planted(folder: &Folder, arguments: &str) -> Finished {
    Finished::of(&mut folder.command_of(example("wrong_converter"), arguments))
}

/// `verify` passes the model, and names this node once its converter is wrong. The repro then fails
/// with the command that is printed for it, and only because of that converter.
#[track_caller]
fn finds(node: &str, model: &Onnx, options: &str) -> Folder {
    let (folder, verify) = (Folder::with(model), format!("verify model.onnx {options}"));
    folder.run(verify.trim()).succeeds();
    let found = planted(&folder, &format!("{} --repro repro", verify.trim()));
    let named = format!("first node that diverges is `{node}`");
    assert!(
        found.status == Some(4) && found.stdout.contains(&named),
        "{}{}",
        found.stdout,
        found.stderr
    );
    let again = found.stdout.lines().last().unwrap().trim().strip_prefix("trtforge ").unwrap();
    assert_eq!(planted(&folder, again).status, Some(4), "{again}");
    folder.run(again).succeeds();
    folder
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn a_right_model_agrees_at_both_ends_of_its_range() {
    let folder = Folder::with(&model());
    let stdout = folder.run("verify model.onnx --dim n=1:2:9 --repro repro").succeeds().stdout;
    assert!(
        stdout.contains("x[1, 4]")
            && stdout.contains("x[9, 4]")
            && stdout.contains("y: relative error"),
        "{stdout}"
    );
    assert!(!folder.path("repro").exists());
    folder.run("verify model.onnx").fails_with("--dim n=MIN:OPT:MAX");
    folder.run("verify model.onnx --dim n=2 --repro .").fails_with("new or empty folder");
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn a_planted_wrong_converter_is_named_with_a_repro() {
    let folder = finds("c", &model(), "--dim n=1:2:9");
    let repro = trtforge::read_model(&folder.path("repro/model.onnx")).unwrap();
    assert_eq!(repro.graph.nodes.len(), 1);
    planted(&folder, "verify model.onnx --dim n=1:2:9 --fallback --keep-out-node c").succeeds();
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn a_repro_keeps_the_options_that_the_fault_needs() {
    let folder = finds("y", &Onnx::new("n 4", &["y = Cos x"]), "--dim n=1:2:3");
    assert_eq!(folder.read("repro/options.txt"), b"--shape x=1x4:2x4:3x4\n");
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn a_mask_hides_no_fault() {
    for fill in [-1e9, -1e4] {
        let model = Onnx::new("8 4", &["e = Elu x", "y = Add e mask"])
            .constant("mask", floats(&[fill, fill, fill, 0.0]));
        finds("e", &model, "");
        finds("e", &model, "--precision fp16");
    }
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn a_comparison_of_nothing_is_no_pass() {
    let all_nan = with_numbers("8", &["e = Elu x", "low = Sub e 5", "y = Sqrt low"]);
    let empty = Onnx::new("8", &["e = Elu x", "y = Slice e zero zero"])
        .constant("zero", Tensor::vector(vec![0i64]));
    for (model, why) in [(all_nan, "all NaN"), (empty, "empty")] {
        let finished = planted(&Folder::with(&model), "verify model.onnx");
        assert!(
            finished.stdout.contains("unproven") && finished.stdout.contains(why),
            "{}",
            finished.stdout
        );
        finished.fails_with("proved nothing of `y`");
    }
    let masked = with_numbers("8", &["e = Elu x", "low = Sub e 50", "y = Relu low"]);
    planted(&Folder::with(&masked), "verify model.onnx").fails_with("no finite value but 0");
    // Inputs of both signs give NaN here, and positive ones do not.
    finds("e", &Onnx::new("8", &["e = Elu x", "root = Sqrt e", "y = ReduceSum root"]), "");
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn a_length_in_samples_is_made_long_enough_to_unmask_the_frames() {
    let nodes = [
        "frames = Div samples hop",
        "valid = Less at frames",
        "e = Elu x",
        "y = Where valid e zero",
    ];
    let mut model = Onnx::new("8 4", &nodes)
        .constant("hop", Tensor::scalar(160i64))
        .constant("at", Tensor::new(&[8, 1], (0..8i64).collect()))
        .constant("zero", Tensor::scalar(0f32));
    model.graph.input.push(value("samples", DType::Int64, "1"));
    finds("e", &model, "");
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn the_search_passes_values_in_float64() {
    let nodes =
        ["wide = Cast x", "turned = Transpose wide", "narrow = Cast turned", "y = Elu narrow"];
    let model = Onnx::new("8 4", &nodes)
        .attribute(0, int_attribute("to", 11))
        .attribute(2, int_attribute("to", 1));
    finds("y", &model, "");
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn integers_take_other_values_than_one() {
    for shape in ["", "6"] {
        let mut model = Onnx::new("", &["y = Sign x"]);
        model.graph.input = vec![value("x", DType::Int64, shape)];
        finds("y", &model, "");
    }
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn the_ends_of_two_dimensions_are_mixed() {
    let model =
        Onnx::new("n m", &["y = ReduceMean x last"]).constant("last", Tensor::vector(vec![1i64]));
    finds("y", &model, "--dim n=2:3:5 --dim m=2:3:5");
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn a_total_length_is_past_plus_new_whatever_its_name() {
    for [past, new, total] in
        [["p", "n", "p+n"], ["past_n", "n", "total_n"], ["p", "n", "p+1"], ["a", "b", "c"]]
    {
        let mut model = Onnx::new("", &["all = Concat past new", "y = PRelu all mask"])
            .attribute(0, int_attribute("axis", 0));
        model.graph.input = [("past", past), ("new", new), ("mask", total)]
            .map(|(name, length)| value(name, DType::Float32, length))
            .into();
        let dims = format!("--dim {past}=0:4:8 --dim {new}=2:2:4 --dim {total}=2:6:10");
        let stdout =
            Folder::with(&model).run(&format!("verify model.onnx {dims}")).succeeds().stdout;
        for shapes in [
            "past[0] new[2] mask[2]",
            "past[0] new[4] mask[4]",
            "past[8] new[2] mask[10]",
            "past[6] new[4] mask[10]",
        ] {
            assert!(stdout.contains(shapes) && !stdout.contains("Skipped"), "{total}: {stdout}");
        }
    }
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn rounding_near_zero_passes_and_a_small_wrong_result_does_not() {
    let nodes = [
        "sum = ReduceSum x last",
        "mean = Div sum 256",
        "centred = Sub x mean",
        "y = ReduceSum centred last",
    ];
    let cancelling = with_numbers("16 256", &nodes).constant("last", Tensor::vector(vec![1i64]));
    let stdout = Folder::with(&cancelling).run("verify model.onnx").succeeds().stdout;
    assert!(stdout.contains("rounding near zero"), "{stdout}");
    assert_eq!(Folder::with(&cancelling).run("verify model.onnx --tolerance 1e-3").status, Some(4));
    finds("e", &with_numbers("64", &["e = Elu x", "y = Mul e 1e-4"]), "");
}

/// Each layer magnifies what the quantizations before it rounded differently.
fn deep_quantized(last: &str) -> Onnx {
    const LAYERS: usize = 40;
    let layer = |n: usize| {
        [
            format!("q{n} s{n} z{n} = DynamicQuantizeLinear h{n}"),
            format!("d{n} = DequantizeLinear q{n} s{n} z{n}"),
            format!("p{n} = MatMul d{n} w"),
            format!("h{} = Tanh p{n}", n + 1),
        ]
    };
    let (first, last) = ("h0 = Identity x".to_owned(), format!("y = {last} h{LAYERS}"));
    let lines: Vec<_> =
        [first].into_iter().chain((0..LAYERS).flat_map(layer)).chain([last]).collect();
    let weights =
        sample_tensor(DType::Float32, &[128, 128], 1).to_f32().iter().map(|w| w * 0.3).collect();
    Onnx::new("512 128", &lines.iter().map(String::as_str).collect::<Vec<_>>())
        .constant("w", Tensor::new::<f32>(&[128, 128], weights))
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn rounding_that_adds_up_in_a_quantized_model_passes_and_hides_no_fault() {
    let stdout = Folder::with(&deep_quantized("Neg")).run("verify model.onnx").succeeds().stdout;
    assert!(stdout.contains("rounding that adds up"), "{stdout}");
    finds("y", &deep_quantized("Elu"), "");
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn generated_ids_fit_their_table_and_masks_pad() {
    let mut onnx = Onnx::new("", &["same = Identity ids", "y = Gather table same"])
        .constant("table", sample_tensor(DType::Float32, &[7, 2], 0));
    onnx.graph.input =
        ["ids", "attention_mask"].map(|name| value(name, DType::Int64, "8 50")).into();
    let (model, profile) = (onnx.try_read().unwrap(), onnx.compile(&[]).profiles.span);
    let mut reference = OrtModel::of(&model, Purpose::Reference).unwrap();
    let generated = Generator::new(&model, &profile, &mut |inputs| reference.run(inputs), 0).next();
    let Some(Generated::Accepted { inputs, .. }) = generated else {
        panic!("the inputs are rejected")
    };
    let (ids, mask) = (inputs[0].to_i64(), inputs[1].to_i64());
    assert_eq!((ids.iter().min(), ids.iter().max()), (Some(&0), Some(&6)));
    let kept = |row: &[i64]| row.iter().take_while(|&&value| value == 1).count();
    let rows: Vec<_> = mask
        .chunks(50)
        .map(|row| (kept(row), row.iter().filter(|&&value| value == 0).count()))
        .collect();
    assert!(rows.iter().all(|&(ones, zeros)| ones > 0 && ones + zeros == 50), "{rows:?}");
    assert!(rows[0].1 == 0 && rows.iter().any(|&(_, zeros)| zeros > 0), "{rows:?}");
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn the_search_after_a_mismatch_holds_only_some_results_at_a_time() {
    // Together the results take 1.3 GB on each side.
    let chain: Vec<_> = (0..160).map(|n| format!("v{} = Neg v{n}", n + 1)).collect();
    let nodes: Vec<_> = ["v0 = Elu x"]
        .into_iter()
        .chain(chain.iter().map(String::as_str))
        .chain(["y = Neg v160"])
        .collect();
    let folder = Folder::with(&Onnx::new("2048 1024", &nodes));
    let mut shell = folder.command_of("sh", "-c");
    let found = Finished::of(
        shell
            .arg("ulimit -d 1500000 && exec \"$0\" verify model.onnx")
            .arg(example("wrong_converter")),
    );
    assert!(
        found.status == Some(4) && found.stdout.contains("diverges is `v0`"),
        "{}{}",
        found.stdout,
        found.stderr
    );
}
