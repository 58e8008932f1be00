//! The commands with a quantized precision.

use trtforge::Tensor;
use trtforge_formats::onnx::encode_tensor;

use super::{Task, WIDTH, linear, perceptron, random, rows, weights};
use crate::support::{Folder, Onnx, RUN};

const INT8: &str = "--precision int8 --calibrate samples";
const CALIBRATING: &str = "note: calibrating on 24 samples, with 8 more set aside";

#[test]
fn commands_share_one_calibration_until_a_sample_changes() {
    let Task { folder, .. } = Task::new(perceptron(), rows);
    let run = |options: &str| {
        (folder.run(&format!("{RUN} {INT8}{options}")).succeeds().stderr, folder.output().1)
    };
    let (notes, first) = run("");
    assert!(notes.contains(CALIBRATING) && notes.contains("100% int8"), "{notes}");
    for command in ["export model.onnx -o portable.onnx", "check model.onnx --dim n=1"] {
        let finished = folder.run(&format!("{command} {INT8}")).succeeds();
        assert!((finished.stderr + &finished.stdout).contains("from the cache"), "{command}");
    }
    let ((cached_notes, cached), (fresh_notes, fresh)) = (run(""), run(" --no-cache"));
    assert!(!cached_notes.contains(CALIBRATING) && fresh_notes.contains(CALIBRATING));
    assert!(cached == first && fresh == first);
    assert!(run(" --max-error 0.1").0.contains(CALIBRATING));
    folder.write("samples/100/input_0.pb", encode_tensor("x", &rows(7)));
    assert!(run("").0.contains(CALIBRATING));
}

#[test]
fn one_file_of_samples_is_split_only_along_a_batch() {
    let check = |model: &Onnx| {
        let folder = Folder::with(model);
        folder.write("all.pb", encode_tensor("x", &random(&[100, WIDTH], 5, |_, x| x)));
        folder.run("check model.onnx --precision int8 --calibrate all.pb")
    };
    assert!(check(&perceptron()).succeeds().stderr.contains("on 6 samples, with 1 more"));
    let over_rows =
        Onnx::new("n 64", &["p = MatMul x w", "y = CumSum p axis"]).constant("w", weights(1));
    check(&over_rows.constant("axis", Tensor::scalar(0i64))).fails_with("needs at least two");
}

#[test]
fn what_cannot_be_quantized_is_an_error_that_says_why() {
    let Task { folder, .. } = Task::new(perceptron(), rows);
    folder.write("narrow.onnx", linear(random(&[WIDTH, 2], 1, |_, x| x)).bytes());
    folder.write("nan/0/input_0.pb", encode_tensor("x", &random(&[1, WIDTH], 1, |_, _| f32::NAN)));
    folder.write("short/0/input_0.pb", encode_tensor("x", &random(&[1, 3], 1, |_, x| x)));
    for (options, cause) in [
        (
            "model.onnx --precision int8",
            "need real samples; give a folder of inputs with --calibrate",
        ),
        ("model.onnx --precision int4 --max-error 0.1", "needs samples"),
        ("model.onnx --precision int4 --max-error -1 --calibrate samples", "must be above 0"),
        ("model.onnx --precision fp16 --weights-only", "fp16 quantizes nothing"),
        (
            "model.onnx --precision fp8 --calibrate samples --target sm86,sm89",
            "sm86 has no fp8, which needs sm89",
        ),
        ("model.onnx --precision nvfp4 --calibrate samples", "needs TensorRT 10.8"),
        ("model.onnx --precision int8 --calibrate nan", "nan/0: input `x` holds NaN"),
        ("model.onnx --precision int8 --calibrate short", "short/0: input `x` has the shape"),
        ("narrow.onnx --precision int4", "no layer to quantize to int4"),
    ] {
        folder.run(&format!("export {options} -o out.onnx")).fails_with(cause);
    }
    let strict = folder.run(&format!("export model.onnx {INT8} --max-error 1e-6 -o out.onnx"));
    assert!(strict.status == Some(1) && strict.stderr.contains("allow more with --max-error"));
    assert!(!folder.path("out.onnx").exists());
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn verify_takes_the_samples_set_aside_and_the_budget() {
    let Task { folder, .. } = Task::new(perceptron(), rows);
    let verify = |options: &str| folder.run(&format!("verify model.onnx {INT8} {options}"));
    assert_eq!(verify("--dim n=1:1:2").succeeds().stdout.matches("x[2, 64]").count(), 8);
    verify("--inputs in").succeeds();
    folder.input("x", &random(&[16, WIDTH], 1, |_, x| 30.0 * x));
    assert_eq!(verify("--inputs in").status, Some(4));
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn each_segment_of_a_split_model_is_quantized() {
    let task = Task::new(perceptron(), rows);
    let options =
        "--dim n=1:8:16 --fallback --keep-out-op Tanh --min-segment-size 1 --max-error 0.0115";
    let notes = task.folder.run(&format!("verify model.onnx {INT8} {options}")).succeeds().stderr;
    assert!(
        notes.contains("% int8") && notes.contains("Kept in floats") && notes.contains("Tanh"),
        "{notes}"
    );
}

#[cfg(feature = "tensorrt")]
mod built {
    use std::sync::Arc;

    use trtforge::{Compiler, Precision};

    use super::super::accuracy::{attention_scores, residual_block, untaken_branch};
    use super::*;
    use crate::support::{node, subgraph};

    #[test]
    #[ignore = "needs TensorRT; run `cargo xtask test`"]
    fn tensorrt_fuses_every_scheme_and_warns_of_nothing() {
        let all = [
            "int8",
            "fp8",
            "int4",
            "nvfp4",
            "int8 --weights-only",
            "fp8 --weights-only",
            "nvfp4 --weights-only",
        ];
        let tasks = [
            (Task::new(perceptron(), rows), &all[..]),
            (attention_scores(), &all),
            (untaken_branch(), &all[..4]),
            (residual_block(), &["int8", "fp8", "int8 --weights-only"]),
        ];
        for (task, precisions) in tasks {
            for precision in precisions {
                let options = format!(
                    "--dim n=1:8:16 --calibrate samples --max-error 1 --precision {precision}"
                );
                let finished =
                    task.folder.run(&format!("inspect model.onnx --json {options}")).succeeds();
                assert!(
                    !finished.stderr.contains("WARN") && !finished.stderr.contains("plainest"),
                    "{}",
                    finished.stderr
                );
                let engine = &finished.json()["engines"][0];
                assert!(
                    !engine["findings"].to_string().contains("unfused_quantization"),
                    "{precision}"
                );
                let oldest = match &precision[..3] {
                    "fp8" => "sm89",
                    "nvf" => "sm120",
                    _ => "sm80",
                };
                assert_eq!(engine["gpus"][0], oldest);
            }
        }
    }

    #[test]
    #[ignore = "needs TensorRT; run `cargo xtask test`"]
    fn the_parser_builds_an_export_and_computes_the_same() {
        use Precision::{Fp8, Int4, Int8, Nvfp4};
        for (task, precisions) in
            [(attention_scores(), &[Int8, Fp8, Int4, Nvfp4][..]), (residual_block(), &[Int8, Fp8])]
        {
            for &precision in precisions {
                let (settings, path) =
                    (task.settings(precision, Some(1.0)), task.folder.path("out.onnx"));
                let exported = Compiler::new(settings.clone())
                    .export(&task.model.try_read().unwrap(), "rtx-1.7".parse().unwrap())
                    .unwrap();
                exported.save(&path).unwrap();
                let segment = &exported.compiled().segments()[0];
                let builder =
                    trtforge::tensorrt::EngineBuilder::new(Arc::new(|_, _: &str| {})).unwrap();
                let (parsed, inputs) =
                    (builder.parse_with_nvidia(&path).unwrap(), std::slice::from_ref(&task.unseen));
                let theirs = trtforge_eval::run(&parsed.read_back().unwrap(), inputs).unwrap();
                assert!(theirs == segment.run_on_cpu(inputs).unwrap(), "{precision}");
                parsed.build(&segment.build_options(&settings), &(), &mut std::io::sink()).unwrap();
            }
        }
    }

    #[test]
    #[ignore = "needs TensorRT; run `cargo xtask test`"]
    fn two_matmuls_of_a_loops_state_build_with_quantized_weights() {
        let body = [
            "a = MatMul state u",
            "b = MatMul state v",
            "g = Sigmoid a",
            "t = Tanh b",
            "next = Mul g t",
            "again = Identity goes",
        ];
        let body = subgraph("body", "step goes state", body.map(node).into(), "again next");
        let model = Onnx::new("n 64", &["y = Loop count yes x"])
            .attribute(0, body)
            .constant("count", Tensor::scalar(3i64));
        let model = model
            .constant("yes", Tensor::from_bools(&[], [true]))
            .constant("u", weights(1))
            .constant("v", weights(2));
        let folder = Folder::with(&model);
        for precision in ["int4", "int8 --weights-only"] {
            let notes = folder
                .run(&format!("build model.onnx --dim n=1:2:4 -o engine --precision {precision}"))
                .succeeds()
                .stderr;
            assert!(!notes.contains("plainest"), "{notes}");
            assert!(notes.contains(&format!("100% {} weights", &precision[..4])), "{notes}");
        }
    }

    #[test]
    #[ignore = "needs TensorRT; run `cargo xtask test`"]
    fn exec_quantizes_by_samples_and_explains_the_rest() {
        let Task { folder, .. } = Task::new(perceptron(), rows);
        let exec =
            |options: &str| folder.run(&format!("exec --skipInference --shapes=x:8x64 {options}"));
        assert!(
            exec("--onnx=model.onnx --int8 --fp16 --calib=samples")
                .succeeds()
                .stderr
                .contains("100% int8")
        );
        exec("--onnx=model.onnx --fp8").fails_with("give real inputs with --calib=DIR");
        exec("--onnx=model.onnx --fp8 --int8 --calib=samples").fails_with("just one of");
        folder.write("table.cache", "TRT-8601-EntropyCalibration2\nx: 3c010a14\n");
        exec("--onnx=model.onnx --int8 --calib=table.cache").fails_with("is a calibration cache");
        folder.run(&format!("export model.onnx {INT8} -o qdq.onnx")).succeeds();
        assert!(exec("--onnx=qdq.onnx --int8").succeeds().stderr.contains("quantized already"));
    }
}
