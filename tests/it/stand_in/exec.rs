//! `exec`'s timing, inputs and reports.

use serde_json::json;
use trtforge::{DType, Tensor};
use trtforge_formats::encode_npy;

use super::{Gpu, microseconds};
use crate::support::{Onnx, int_attribute, subgraph, value};

const QUICK: &str = "exec --warmUp=0 --duration=0 --iterations=4";
const RANGES: &str = "--minShapes=x:1x2 --optShapes=x:2x2 --maxShapes=x:4x2";

#[test]
#[ignore = "needs the stand-in; run `cargo xtask test`"]
fn times_lie_between_events_that_are_recorded_before_the_wait() {
    let gpu = Gpu::built();
    gpu.run(&format!("build model.onnx -o reported --report report.json {}", super::RANGE))
        .succeeds();
    for (options, expected) in [
        (format!("--onnx=model.onnx {RANGES}"), [5.0, 20.0, 5.0]),
        (format!("--onnx=model.onnx {RANGES} --profilingVerbosity=detailed"), [5.0, 27.0, 5.0]),
        ("--loadEngine=reported".into(), [5.0, 20.0, 5.0]),
        ("--loadEngine=whole --noDataTransfers --useSpinWait".into(), [0.0, 20.0, 0.0]),
        (
            "--loadEngine=whole --noDataTransfers --includeDataTransfers --noSpinWait".into(),
            [5.0, 20.0, 5.0],
        ),
        ("--loadEngine=split".into(), [10.0, 40.0, 10.0]),
    ] {
        let stdout = gpu
            .run(&format!("{QUICK} {options} --exportTimes=times.json --avgRuns=2"))
            .succeeds()
            .stdout;
        let (times, compute) = (gpu.json("times.json"), format!("{:.5} ms", expected[1] / 1e3));
        assert_eq!(
            ["h2dMs", "computeMs", "d2hMs"].map(|field| microseconds(&times[3][field], 1e3)),
            expected,
            "{options}"
        );
        assert!(
            stdout.contains(&format!("[I] GPU Compute Time: min = {compute}, max = {compute}")),
            "{stdout}"
        );
        assert_eq!(
            stdout.matches(&format!("Average on 2 runs - GPU latency: {compute}")).count(),
            2
        );
        assert_eq!(gpu.logged("slept"), if options.contains("noSpinWait") { 4 } else { 0 });
    }
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask test`"]
fn tensorrt_11_gets_a_graph_after_the_first_call_unless_it_has_control_flow() {
    let gpu = Gpu { product: "enterprise", ..Gpu::built() };
    for (option, launches) in [("--useCudaGraph", 4), ("--useCudaGraph --noCudaGraph", 0), ("", 0)]
    {
        gpu.run(&format!("{QUICK} --loadEngine=whole {option}")).succeeds();
        assert_eq!(gpu.logged("graph"), launches);
    }
    let branch = |name, line| subgraph(name, "", vec![crate::support::node(line)], "r");
    let mut model = Onnx::new("2", &["y = If c"])
        .attribute(0, branch("then_branch", "r = Neg x"))
        .attribute(0, branch("else_branch", "r = Abs x"));
    model.graph.input.push(value("c", DType::Bool, ""));
    let gpu = Gpu::with(&model);
    gpu.run("build model.onnx -o engine").succeeds();
    let gpu = Gpu { product: "enterprise", ..gpu };
    let finished = gpu.run(&format!("{QUICK} --loadEngine=engine --useCudaGraph")).succeeds();
    assert!(
        gpu.logged("graph") == 0 && finished.stdout.contains("GPU Compute Time: min = 0.02000 ms")
    );
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask test`"]
fn inputs_are_loaded_and_outputs_exported() {
    let (gpu, x) = (Gpu::built(), Tensor::new(&[3, 2], vec![0.05f32, -1.0, 2.0, 3.0, 4.0, 5.0]));
    gpu.folder.write("x.bin", x.bytes());
    gpu.folder.write("x.npy", encode_npy(&x.cast(DType::Float64)).unwrap());
    let expected = json!([{ "name": "y", "dimensions": "3x2", "values": [-0.1, 0.0, -4.0, -6.0, -8.0, -10.0] }]);
    for options in [
        "whole --loadInputs='x':x.bin --shapes=x:3x2 --noDataTransfers",
        "split --loadInputs=x:x.npy",
    ] {
        let finished = gpu
            .run(&format!("{QUICK} --exportOutput=y.json --dumpOutput --loadEngine={options}"))
            .succeeds();
        assert!(
            gpu.json("y.json") == expected && finished.stdout.contains("[I] y: (3x2)"),
            "{}",
            finished.stdout
        );
    }
    for (options, cause) in [
        (
            "--loadInputs=x:x.bin",
            "x.bin has 24 bytes, and input `x` is float32[2, 2], which has 16",
        ),
        ("--loadInputs=z:x.bin", "a file is given for `z`"),
        ("--loadInputs=x:x.bin --exportOutput=x.bin", "one of the files that are being read"),
    ] {
        gpu.run(&format!("{QUICK} --loadEngine=whole {options}")).fails_with(cause);
    }
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask test`"]
fn io_formats_give_the_engine_its_types() {
    let mut model = Onnx::new("1 2", &["a = Cast ids", "b = Add a x", "y = MatMul b w"])
        .attribute(0, int_attribute("to", 1))
        .constant("w", Tensor::new(&[2, 1], vec![1f32, 10.0]));
    model.graph.input.push(value("ids", DType::Int64, "1 2"));
    let gpu = Gpu::with(&model);
    for (options, types) in [
        ("--inputIOFormats=chw", [DType::Float32, DType::Int64]),
        (
            "--inputIOFormats=fp16:chw --outputIOFormats=fp16:chw --fp16",
            [DType::Float16, DType::Int64],
        ),
        (
            "--inputIOFormats=uint8:chw+hwc,int32:chw --outputIOFormats=bf16:chw",
            [DType::UInt8, DType::Int32],
        ),
    ] {
        for (name, dtype) in ["x", "ids"].into_iter().zip(types) {
            gpu.folder.write(name, Tensor::vector(vec![1f32, 2.0]).cast(dtype).bytes());
        }
        gpu.run(&format!("{QUICK} --onnx=model.onnx --saveEngine=engine --loadInputs=x:x,ids:ids --exportOutput=y.json {options}")).succeeds();
        assert_eq!(gpu.json("y.json")[0]["values"], json!([42.0]), "{options}");
    }
    gpu.folder.write("in/x.npy", encode_npy(&Tensor::new(&[1, 2], vec![1i64, 2])).unwrap());
    gpu.folder.write("in/ids.npy", gpu.folder.read("in/x.npy"));
    gpu.run("run engine --device gpu --inputs in --outputs out").succeeds();
    assert_eq!(gpu.folder.output().1.dtype(), DType::BFloat16);
    let build = "exec --onnx=model.onnx --skipInference --inputIOFormats";
    gpu.run(&format!("{build}=fp16:chw,fp16:chw"))
        .fails_with("`ids` is int64, and cannot be float16");
    gpu.run(&format!("{build}=chw,chw,chw"))
        .fails_with("has 3 formats, and the model has 2 inputs");
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask test`"]
fn layers_are_described_and_timed() {
    let gpu = Gpu::built();
    let reports = "--dumpProfile --separateProfileRun --exportProfile=profile.json --dumpLayerInfo --exportLayerInfo=layers.json";
    let stdout = gpu.run(&format!("{QUICK} --loadEngine=whole {reports}")).succeeds().stdout;
    assert!(
        stdout.contains("Layer Information:") && stdout.contains("0.0150      75.0   second layer"),
        "{stdout}"
    );
    let profile = gpu.json("profile.json");
    assert_eq!((&profile[0], &profile[1]["name"]), (&json!({ "count": 4 }), &json!("first layer")));
    assert_eq!(
        ["timeMs", "averageMs", "medianMs", "percentage"]
            .map(|field| microseconds(&profile[1][field], 1e3)),
        [20.0, 5.0, 5.0, 25e3]
    );
    for (verbosity, first) in [
        ("none", json!(null)),
        ("layer_names_only", json!("first layer")),
        ("detailed", json!("[ONNX Layer: a]")),
    ] {
        gpu.run(&format!("exec --onnx=model.onnx --skipInference --exportLayerInfo=layers.json --profilingVerbosity={verbosity}")).succeeds();
        let layer = &gpu.json("layers.json")["Layers"][0];
        assert_eq!(*layer.get("Metadata").unwrap_or(layer), first);
    }
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask test`"]
fn the_device_is_built_for_and_run_on() {
    let (gpu, gpus) = (Gpu::new(), ("STAND_IN_GPUS", "89,86,120"));
    for (device, visible) in [(1, "0,1"), (0, "0,1"), (1, "1,2")] {
        let mut exec = gpu
            .command(&format!("{QUICK} --onnx=model.onnx --saveEngine=engine --device={device}"));
        crate::support::Finished::of(exec.envs([gpus, ("CUDA_VISIBLE_DEVICES", visible)]))
            .succeeds();
        assert_eq!((gpu.logged("built"), gpu.logged(&format!("loaded on GPU {device}"))), (1, 1));
    }
    gpu.run_with(gpus, &format!("{QUICK} --loadEngine=engine --device=2 --fp16")).succeeds();
    assert!(
        gpu.run_with(gpus, "exec --loadEngine=engine")
            .stderr
            .contains("it was not built for this GPU")
    );
    gpu.run_with(gpus, "exec --loadEngine=engine --device=3")
        .fails_with("there is no GPU number 3");
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask test`"]
fn tactic_sources_reach_the_builder() {
    let gpu = Gpu::new();
    for (changes, mask) in
        [("+JIT_CONVOLUTIONS", 3), ("-JIT_CONVOLUTIONS", 1), ("-edge_mask_convolutions,-CUDNN", 2)]
    {
        gpu.run(&format!("exec --onnx=model.onnx --skipInference --tacticSources={changes}"))
            .succeeds();
        assert_eq!(
            gpu.logged(&format!("built with tactics {mask}")),
            1,
            "{}",
            String::from_utf8_lossy(&gpu.folder.read("log"))
        );
    }
}
