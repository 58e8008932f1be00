//! `trtforge exec`. Timing an engine is in `stand_in/exec.rs`.

use crate::profiles::cut;
use crate::support::{Folder, Onnx};

const BUILD: &str = "exec --onnx=model.onnx --saveEngine=engine --skipInference";

fn folder() -> Folder {
    let mut model = Onnx::new("n 8", &["y = MatMul in:0 w"])
        .constant("w", trtforge::Tensor::new(&[8, 2], vec![0.5f32; 16]));
    model.graph.input[0].name = "in:0".into();
    Folder::with(&model)
}

#[test]
#[ignore = "needs TensorRT; run `cargo xtask test`"]
fn it_builds_what_build_does_with_the_same_settings() {
    let (folder, range) =
        (folder(), "--minShapes='in:0':1x8 --optShapes=in:0:2x8 --maxShapes=in*:4x8");
    let same = [
        (format!("{range} --explicitBatch"), "--shape in:0=1x8:2x8:4x8 --precision tf32"),
        ("--noTF32 --shapes=in:0:3x8 --buildOnly".into(), "--dim n=3"),
        ("--noTF32 --optShapes=in:0:3x8 --fp16".into(), "--dim n=3 --precision fp16"),
        ("--noTF32 --maxShapes=in:0:3x8 --cpuOnly".into(), "--dim n=3"),
        ("--noTF32 --minShapes=in:0:1x8 --maxShapes=in:0:4x8".into(), "--dim n=1:4:4"),
        ("--noTF32 --bf16".into(), "--dim n=1 --precision bf16"),
        ("--noTF32 --memPoolSize=workspace:1G".into(), "--dim n=1 --workspace 1024"),
        (
            "--noTF32 --workspace=16 --builderOptimizationLevel=1".into(),
            "--dim n=1 --workspace 16 --optimization-level 1",
        ),
        (
            "--noTF32 --profile=0 --optShapes=in:0:1x8 --profile=1 --optShapes=in:0:5x8".into(),
            "--dim n=1/5",
        ),
    ];
    // The cache's key is the network with all the builder's options.
    for (theirs, ours) in same {
        assert!(folder.run(&format!("{BUILD} {theirs}")).succeeds().stdout.contains("&&&& PASSED"));
        let built = folder.run(&format!("build model.onnx -o other {ours}")).succeeds();
        assert!(
            built.stdout.contains("from the cache")
                && folder.read("engine") == folder.read("other"),
            "{theirs}"
        );
    }
    // Eight engines, and a check of each 16-bit type.
    assert_eq!(folder.path("cache/trtforge").read_dir().unwrap().count(), 10);
    assert!(folder.run(&format!("{BUILD} --verbose")).succeeds().stderr.contains("DEBUG"));
}

#[test]
#[ignore = "needs TensorRT; run `cargo xtask test`"]
fn numbers_for_an_input_that_decides_shapes_are_its_values() {
    let folder = Folder::with(&cut());
    folder
        .run(&format!(
            "{BUILD} --noTF32 --minShapes=x:4,size:1 --optShapes=x:6,size:2 --maxShapes=x:8,size:4"
        ))
        .succeeds();
    let built =
        folder.run("build model.onnx -o other --dim n=4:6:8 --values size=1:2:4").succeeds();
    assert!(built.stdout.contains("from the cache"));
}

#[test]
fn what_cannot_be_honoured_is_an_error() {
    let folder = folder();
    for options in [
        "--allowWeightStreaming",
        "--memPoolSize=dlaSRAM:1",
        "--loadEngine=engine",
        "--builderOptimizationLevel=6",
        "--shapes=in",
    ] {
        assert_eq!(folder.run(&format!("{BUILD} {options}")).status, Some(2), "{options}");
    }
    for (options, cause) in [
        ("--shapes=other:1x8", "a shape is given for `other`"),
        ("--optShapes=in:0:1x8 --optShapes=in:0:2x8", "once for each --profile"),
        ("--shapes=in:0:1x9", "axis 1 is fixed at 8"),
    ] {
        folder.run(&format!("{BUILD} {options}")).fails_with(cause);
    }
    let mut without_gpu = folder.command("exec --onnx=model.onnx");
    crate::support::Finished::of(without_gpu.env("CUDA_VISIBLE_DEVICES", ""))
        .fails_with("--skipInference");
    folder.run("exec --loadEngine=model.onnx").fails_with("not a TensorRT engine");
    assert!(!folder.path("engine").exists());
}

#[test]
fn one_error_lists_every_option_that_cannot_be_honoured() {
    let refused = [
        ("--useDLACore=0", "use trtexec for the DLA"),
        ("--plugins=a.so", "`trtforge check`"),
        ("--inputIOFormats=fp16:chw16", "write `chw`"),
        ("--outputIOFormats=int8:chw", "needs a scale"),
        ("--memPoolSize=workspace:1,dlaSRAM:1", "workspace:1024"),
        ("--streams=2", "one at a time"),
        ("--fp61", "it is unknown"),
    ];
    let options = refused.map(|(option, _)| option).join(" ");
    let finished = folder().run(&format!("--cost wall {BUILD} --fp16 --useSpinWait {options}"));
    let lines: Vec<_> = finished.stderr.lines().skip(1).collect();
    assert_eq!((finished.status, lines.len()), (Some(2), refused.len()), "{}", finished.stderr);
    for (line, (option, way)) in lines.iter().zip(refused) {
        assert!(line.starts_with(&format!("  {option}: ")) && line.contains(way), "{line}");
    }
}

#[test]
#[ignore = "needs TensorRT; run `cargo xtask test`"]
fn options_without_effect_get_a_note() {
    let folder = folder();
    let options = "--shapes=in:0:1x8 --tacticSources=-cublasLt,+CUDNN --timingCacheFile=timings --noBuilderCache \
        --sparsity=disable --stronglyTyped --fp16 --bf16 --dumpProfile";
    let stderr = folder.run(&format!("{BUILD} {options}")).succeeds().stderr;
    for subject in
        ["cublasLt or CUDNN", "the timing cache", "--noBuilderCache", "--bf16", "--skipInference"]
    {
        assert!(
            stderr.lines().any(|line| line.starts_with("note: ") && line.contains(subject)),
            "{subject}: {stderr}"
        );
    }
    assert!(!folder.path("timings").exists());
    for options in [
        "--tacticSources=-JIT_CONVOLUTIONS",
        "--profilingVerbosity=none",
        "--inputIOFormats=uint8:chw",
    ] {
        folder.run(&format!("{BUILD} --shapes=in:0:1x8 {options}")).succeeds();
    }
    assert_eq!(folder.path("cache/trtforge").read_dir().unwrap().count(), 5);
}

#[test]
#[ignore = "needs TensorRT; run `cargo xtask test`"]
fn it_recommends_only_options_that_it_takes() {
    let help = Folder::new().run("exec --help").succeeds().stdout;
    let is_taken = |option: &str| {
        help.split("[alias")
            .skip(1)
            .any(|rest| rest.split([' ', ',', ']']).take(4).any(|word| word == option))
            || help.lines().any(|line| line.split_whitespace().take(2).any(|word| word == option))
    };
    let mut shapeless = Onnx::new("", &["y = Neg x"]);
    shapeless.graph.input[0].r#type.as_mut().unwrap().tensor_type.as_mut().unwrap().shape = None;
    let in_float64 = Onnx::new("2", &["a = Cast x", "y = Exp a"])
        .attribute(0, crate::support::int_attribute("to", 11));
    let mut texts = vec![
        help.clone(),
        folder().run("exec --onnx=a --fallback").stderr.replace("'--fallback'", ""),
    ];
    for model in
        [shapeless, in_float64, crate::profiles::transform(), Onnx::new("2", &["y = Unknown x"])]
    {
        let finished = Folder::with(&model).run(BUILD);
        assert!(
            finished.status != Some(0) && finished.stderr.contains(" --"),
            "{}",
            finished.stderr
        );
        texts.push(finished.stderr);
    }
    for text in texts {
        let words = text.split(|c: char| !c.is_alphanumeric() && c != '-');
        for option in words.filter(|word| word.starts_with("--") && *word != "--") {
            assert!(is_taken(option), "{option} in: {text}");
        }
    }
}

#[test]
#[ignore = "needs TensorRT; run `cargo xtask test`"]
fn with_no_gpu_the_layers_are_those_of_the_builders_log() {
    let folder = folder();
    let mut command = folder
        .command(&format!("{BUILD} --shapes=in:0:3x8 --dumpLayerInfo --exportLayerInfo=layers"));
    let printed =
        crate::support::Finished::of(command.env("CUDA_VISIBLE_DEVICES", "")).succeeds().stdout;
    assert!(printed.contains("float32[3, 8] -> float32[3, 2]"), "{printed}");
    let file: serde_json::Value = serde_json::from_slice(&folder.read("layers")).unwrap();
    assert_eq!(file["Layers"][0]["Metadata"], "[ONNX Layer: y]");
    assert_eq!(file["Bindings"], serde_json::json!(["in:0", "y"]));
}
