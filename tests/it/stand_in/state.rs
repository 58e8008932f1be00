//! State that stays on the GPU.

use serde_json::json;

use super::Gpu;
use crate::generate::{expected, write_chat_model};
use crate::state::running_sum;
use crate::support::{Folder, floats};

fn chat() -> Gpu {
    let gpu = Gpu { folder: Folder::new(), product: "rtx" };
    write_chat_model(&gpu.folder);
    gpu
}

/// The sizes of the last command's copies in one direction.
fn copies(gpu: &Gpu, direction: &str) -> Vec<usize> {
    let log = String::from_utf8(gpu.folder.read("log")).unwrap();
    log.lines().filter_map(|line| line.strip_prefix(direction)?.trim().parse().ok()).collect()
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask test`"]
fn a_built_decoder_replays_one_graph_and_gives_back_only_tokens() {
    let gpu = chat();
    gpu.run("build chat --context 24 -o built").succeeds();
    std::fs::remove_dir_all(gpu.folder.path("chat")).unwrap();
    let result =
        gpu.run("generate built --raw --prompt w7 --max-new-tokens 12 --json").succeeds().json();
    assert_eq!(result["tokens"], json!(expected()));
    assert_eq!((gpu.logged("graph"), gpu.logged("new shapes or addresses")), (12, 1));
    assert_eq!((copies(&gpu, "downloaded"), gpu.logged("copied on the GPU")), (vec![4; 12], 0));
    // The largest input is the mask.
    assert_eq!(copies(&gpu, "uploaded").into_iter().max(), Some(24 * 8));
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask test`"]
fn verify_and_bench_take_steps_on_the_gpu() {
    let gpu = chat();
    gpu.run("verify chat --context 24 --device gpu").succeeds();
    gpu.run("bench chat --context 24 --json times --rounds 1 --iterations 20 --warm-up 0")
        .succeeds();
    let timings = gpu.json("times")["timings"].take();
    assert!(
        timings["latency_first_token"].is_object() && timings["latency_next_token"].is_object(),
        "{timings}"
    );
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask test`"]
fn a_saved_engine_knows_its_state_and_its_first_value() {
    let gpu = Gpu::with(&running_sum().constant("sum", floats(&[10.0, 20.0])));
    gpu.folder.input("x", &floats(&[1.0, 2.0]));
    gpu.run("build model.onnx --state next=sum -o engine").succeeds();
    gpu.run("run engine --device gpu --inputs in --outputs out").succeeds();
    assert_eq!(gpu.folder.output(), ("y".into(), floats(&[22.0, 44.0])));
    assert_eq!((copies(&gpu, "downloaded"), gpu.logged("copied on the GPU")), (vec![8], 1));
    gpu.run("exec --loadEngine=engine --iterations=2 --duration=0 --warmUp=0").succeeds();
}
