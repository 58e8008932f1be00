//! Engines that get their weights when they are loaded.

use super::Gpu;
use crate::refit::{layer, layer_with, row};

const BRIEFLY: &str = "--iterations=1 --duration=0 --warmUp=0";

#[test]
#[ignore = "needs the stand-in; run `cargo xtask test`"]
fn a_stripped_engine_runs_only_with_all_its_weights() {
    let (gpu, run) = (Gpu::with(&layer()), "run engine --device gpu --inputs in --outputs out");
    gpu.folder.input("x", &row([1.0, 1.0]));
    gpu.run("build model.onnx --strip-weights -o engine").succeeds();
    gpu.run(run).succeeds();
    assert_eq!((gpu.logged("refitted"), gpu.logged("built")), (1, 0));
    assert_eq!(gpu.folder.output().1, row([4.0, 6.0]));
    gpu.run_with(("STAND_IN_FAIL", "refitCudaEngine"), run).ends_with_error("memory");
    gpu.run(&format!("exec --loadEngine=engine --refitFromOnnx=model.onnx {BRIEFLY}")).succeeds();
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask test`"]
fn exec_refits_from_another_model() {
    let gpu = Gpu::with(&layer());
    gpu.folder.write("other.onnx", layer_with([2.0; 4]).bytes());
    gpu.folder.write("x", row([1.0, 1.0]).bytes());
    gpu.run("exec --onnx=model.onnx --refit --saveEngine=engine --skipInference").succeeds();
    let options = "--refitFromOnnx=other.onnx --loadInputs=x:x --exportOutput=y.json";
    gpu.run(&format!("exec --loadEngine=engine {options} {BRIEFLY}")).succeeds();
    assert_eq!(gpu.logged("built"), 0);
    assert_eq!(gpu.json("y.json")[0]["values"], serde_json::json!([4.0, 4.0]));
}
