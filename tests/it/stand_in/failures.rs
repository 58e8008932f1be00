//! Lack of memory, in each call that can have it.

use trtforge::Tensor;
use trtforge_formats::onnx::encode_tensor;

use super::Gpu;
use crate::profiles::cut;
use crate::support::floats;

const CALLS: [&str; 12] = [
    "cuDevicePrimaryCtxRetain",
    "cuStreamCreate",
    "cuMemAlloc",
    "cuMemHostAlloc",
    "cuMemcpyHtoDAsync",
    "cuMemcpyDtoHAsync",
    "cuEventCreate",
    "cuStreamBeginCapture",
    "cuGraphInstantiateWithFlags",
    "deserializeCudaEngine",
    "createExecutionContext",
    "enqueueV3",
];

/// The stand-in itself ends a process that leaks, or that frees what queued work uses.
#[test]
#[ignore = "needs the stand-in; run `cargo xtask test`"]
fn every_failure_is_an_error_that_leaves_nothing_behind() {
    let gpu = Gpu { product: "enterprise", ..Gpu::built() };
    let exec = "exec --loadEngine=split --warmUp=0 --duration=0 --iterations=1 --useCudaGraph --exportOutput=out.json";
    for call in CALLS {
        for number in 1.. {
            let finished = gpu.run_with(("STAND_IN_FAIL", &format!("{call}:{number}")), exec);
            if gpu.logged("failed") == 0 {
                assert!(number > 1, "{call} is never called");
                break;
            }
            // Without a graph, it can go on.
            match finished.status {
                Some(0) => {
                    assert_eq!(gpu.json("out.json")[0]["values"].as_array().unwrap().len(), 4)
                }
                status => assert!(
                    status == Some(1) && finished.stderr.contains("out of memory"),
                    "{call}:{number}: {}",
                    finished.stderr
                ),
            }
            assert!(
                finished.status == Some(1)
                    || ["cuGraphInstantiateWithFlags", "enqueueV3"].contains(&call)
            );
        }
    }
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask test`"]
fn an_input_that_decides_shapes_is_bound_at_an_aligned_address() {
    let gpu = Gpu::with(&cut());
    gpu.folder.input("x", &floats(&[5.0, 6.0, 7.0]));
    gpu.folder.write("in/input_1.pb", encode_tensor("size", &Tensor::vector(vec![2i64])));
    gpu.run("run model.onnx --device gpu --inputs in --outputs out --values size=1:2:3").succeeds();
    assert_eq!(gpu.folder.output().1, floats(&[5.0, 6.0]));
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask test`"]
fn a_saved_engine_keeps_what_its_16_bits_assume() {
    let gpu = Gpu::with(&crate::half_precision::weighted(&["y = MatMul x w"]));
    gpu.run("build model.onnx -o engine --precision fp16").succeeds();
    for model in ["engine", "model.onnx --precision fp16"] {
        let run = format!("run {model} --device gpu --inputs in --outputs out");
        gpu.folder.input("x", &crate::half_precision::filled(1e5));
        gpu.run(&run).ends_with_error("`x` holds 100000");
        gpu.folder.input("x", &crate::half_precision::filled(1.0));
        gpu.run(&run).succeeds();
    }
}
