//! The driver survives TensorRT's builder when it fails, crashes or lacks memory.

use trtforge::internals::sample_tensor;
use trtforge::{DType, Tensor};

use crate::patterns::with_numbers;
use crate::support::{BINARY, Finished, Folder, Onnx};

/// Raises a signal in the builder's process as soon as that logs a word.
const SABOTEUR: &str = r#"
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <sys/syscall.h>
#include <unistd.h>
static void watch(const void* bytes, size_t size) {
    const char* word = getenv("WORD");
    if (getenv("TRTFORGE_BUILDER_PROCESS") && memmem(bytes, size, word, strlen(word))) raise(atoi(getenv("SIGNAL")));
}
extern "C" ssize_t send(int to, const void* bytes, size_t size, int flags) {
    watch(bytes, size);
    return syscall(SYS_sendto, to, bytes, size, flags, nullptr, 0);
}
"#;

fn sabotaged(folder: &Folder, word: &str, signal: i32, options: &str) -> Finished {
    folder.write("saboteur.cpp", SABOTEUR);
    Finished::of(&mut folder.command_of("g++", "-shared -fPIC saboteur.cpp -o saboteur.so"))
        .succeeds();
    let mut command = folder.command_of("sh", "-c");
    command
        .arg(format!("ulimit -c 0; exec \"$0\" build model.onnx -o out --report report {options}"))
        .arg(BINARY);
    Finished::of(
        command
            .env("LD_PRELOAD", folder.path("saboteur.so"))
            .env("WORD", word)
            .env("SIGNAL", signal.to_string()),
    )
}

fn report(folder: &Folder) -> serde_json::Value {
    serde_json::from_slice(&folder.read("report")).unwrap()
}

fn with_poison() -> Onnx {
    let nodes =
        ["a = MatMul x w", "b = Tanh a", "poison = Softmax b", "c = MatMul poison w", "y = Neg c"];
    Onnx::new("64 256", &nodes).constant("w", sample_tensor(DType::Float32, &[256, 256], 0))
}

#[test]
#[ignore = "needs TensorRT; run `cargo xtask test`"]
fn a_crash_is_followed_by_the_plainest_lowering() {
    let gelu = ["s = Div x 1.4142135", "e = Erf s", "p = Add e 1", "h = Mul x 0.5", "y = Mul h p"];
    let folder = Folder::with(&with_numbers("2 8", &gelu));
    sabotaged(&folder, "no such word", libc::SIGSEGV, "--no-cache").succeeds();
    assert!(report(&folder)["plain_lowering"] == false && report(&folder)["layers"] == 1);
    // Only the network with the one GELU layer has this name.
    let stderr = sabotaged(&folder, "y #0", libc::SIGSEGV, "").succeeds().stderr;
    assert!(
        stderr.contains("tries again with the plainest lowering: it crashed with signal: 11"),
        "{stderr}"
    );
    assert!(report(&folder)["plain_lowering"] == true && folder.read("out")[1..4] == *b"trt");
}

#[test]
#[ignore = "needs TensorRT and ONNX Runtime; run `cargo xtask test`"]
fn a_node_that_always_crashes_it_is_named_or_moved_out() {
    let folder = Folder::with(&with_poison());
    let failed = sabotaged(&folder, "poison #", libc::SIGABRT, "");
    let error = failed.stderr.lines().last().unwrap();
    assert!(
        failed.status == Some(1) && error.contains("fails at node `poison`: it crashed"),
        "{}",
        failed.stderr
    );
    assert!(error.contains("with --fallback") && !folder.path("out").exists());

    sabotaged(&folder, "poison #", libc::SIGABRT, "--fallback").succeeds();
    let report = report(&folder);
    let outside = &report["split"]["outside"][0];
    assert!(
        outside["cause"] == "rejected" && outside["nodes"] == serde_json::json!(["poison"]),
        "{report}"
    );
    assert_eq!(report["plain_lowering"], false);
}

#[test]
#[ignore = "needs TensorRT and ONNX Runtime; run `cargo xtask test`"]
fn a_lack_of_memory_or_workspace_is_no_nodes_fault() {
    let folder = Folder::with(&with_poison());
    sabotaged(&folder, "poison #", libc::SIGKILL, "--fallback").fails_with("ran out of memory");
    let finished = folder.run("build model.onnx -o out --fallback --workspace 0");
    let error = finished.stderr.lines().last().unwrap();
    assert!(
        error.contains("needs a larger workspace")
            && error.ends_with("raise --workspace, or leave it out"),
        "{error}"
    );
    assert!(
        !finished.stderr.contains("driver version") && !finished.stderr.contains("tries again")
    );
    assert!(finished.status == Some(1) && !folder.path("out").exists());
}

#[test]
fn a_type_that_the_target_lacks_is_no_nodes_fault() {
    let folder = Folder::with(&with_poison());
    folder
        .run("check model.onnx --precision bf16 --target sm75,sm89")
        .fails_with("sm75 has no bfloat16");
    folder.run("check model.onnx --precision bf16 --target sm80").succeeds();
    folder.run("check model.onnx --target sm75").fails_with("use the precision fp16");
    folder.run("check model.onnx --target sm75 --precision fp16").succeeds();
}

#[test]
#[ignore = "needs TensorRT; run `cargo xtask test`"]
fn a_transposed_convolution_builds_in_bfloat16() {
    for (shape, kernel) in [("n 8 9", &[8, 4, 3][..]), ("n 8 9 9", &[8, 4, 3, 3])] {
        let model = Onnx::new(shape, &["y = ConvTranspose x w"])
            .constant("w", sample_tensor(DType::Float32, kernel, 0));
        let folder = Folder::with(&model);
        folder
            .run("build model.onnx -o out --precision bf16 --dim n=1:2:3 --report report")
            .succeeds();
        assert_eq!(report(&folder)["plain_lowering"], false);
    }
}

#[test]
#[ignore = "needs TensorRT and ONNX Runtime; run `cargo xtask test`"]
fn a_fallback_model_has_an_engine_and_loads() {
    let mut in_float64 = Onnx::new("4", &["y = Exp x"]);
    in_float64.graph.input = vec![crate::support::value("x", trtforge::DType::Float64, "4")];
    let folder = Folder::with(&in_float64);
    let finished = folder.run("build model.onnx -o out --fallback");
    assert!(
        finished.status == Some(3) && finished.stderr.contains("no engine to build"),
        "{}",
        finished.stderr
    );
    assert_eq!(folder.run("check model.onnx --fallback").status, Some(3));

    let custom = Onnx::new("4", &["a = Add x one", "y = com.example::Mine a"])
        .constant("one", Tensor::scalar(1f32));
    folder.write("model.onnx", custom.bytes());
    folder
        .run("build model.onnx -o out --fallback")
        .fails_with("ONNX Runtime cannot load the nodes");
    assert!(!folder.path("out").exists());
}

#[test]
#[ignore = "needs TensorRT; run `cargo xtask test`"]
fn the_builder_starts_from_a_shared_object_too() {
    let folder = Folder::with(&with_poison());
    let program = "import ctypes, sys; sys.exit(ctypes.CDLL(sys.argv[1]).build_model())";
    let object = crate::support::example("libembedded.so");
    Finished::of(folder.command_of("python3", "-c").arg(program).arg(object)).succeeds();
    assert_eq!(&folder.read("engine")[1..4], b"trt");
}
