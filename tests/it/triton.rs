//! What `trtforge triton` decides. `tests/python/triton` runs the results on the real server.

use std::fs::File;
use std::time::Duration;

use trtforge::internals::TritonConfig;
use trtforge::report::{PortReport, ReportedDim};
use trtforge::{DType, TritonBackend};

use crate::support::{BINARY, Finished, Folder, Onnx, files_under};

/// TensorRT 11's builder cannot run without a GPU, so its configuration is tested apart.
#[test]
fn a_plan_lists_its_profiles_and_flags_its_shape_tensors() {
    let port = |name: &str, dtype, rank| PortReport {
        name: name.into(),
        dtype,
        shape: vec![ReportedDim::Dynamic("n".into()); rank],
    };
    let mut config = TritonConfig {
        name: "plan".into(),
        backend: TritonBackend::TensorrtPlan,
        is_on_gpu: true,
        max_batch_size: 8,
        inputs: vec![port("ids:0", DType::Int64, 2)],
        outputs: vec![port("score", DType::BFloat16, 1)],
        shape_tensors: Vec::new(),
        profiles: 2,
    };
    assert_eq!(config.text().unwrap(), include_str!("data/triton-plan.pbtxt"));
    (config.max_batch_size, config.shape_tensors) = (0, vec!["ids:0".into()]);
    assert!(config.text().unwrap().contains("dims: [-1, -1] is_shape_tensor: true"));
    config.outputs[0].shape.clear();
    assert!(config.text().unwrap_err().to_string().contains("`score` is a scalar"));
}

#[test]
fn requests_are_batched_only_if_a_profile_takes_every_sum() {
    let folder = Folder::with(&Onnx::new("n t", &["y = Relu x"]));
    let write = |options: &str| {
        folder.run(&format!("triton model.onnx -o repository --device cpu {options}"))
    };
    for (ranges, words) in [
        ("--dim n=1:2:4/5:6:9 --dim t=3", "up to 9 rows"),
        ("--dim n=1:2:4/6:6:9 --dim t=3", "request of 5 rows"),
        ("--dim n=1:2:4/5:6:9 --dim t=1:2:8/1:2:4", "request of 5 rows"),
        ("--dim n=2:2:4 --dim t=3", "request of 1 rows"),
        ("--dim n=4 --dim t=3", "one dynamic dimension"),
    ] {
        let printed = write(ranges).succeeds().stdout;
        assert!(printed.contains(words), "{ranges}: {printed}");
    }
    write("--dim n=1 --dim t=1 --name ../outside").fails_with("no name for a model");
    write("--name unbounded").fails_with("needs bounds");
    assert_eq!(folder.path("repository").read_dir().unwrap().count(), 1);
}

#[test]
fn a_run_that_is_interrupted_or_killed_leaves_no_weights_for_good() {
    let folder = Folder::with(&Onnx::new("2", &["y = Relu x"]));
    let (triton, model) = ("triton model.onnx -o repository --device cpu", "repository/model");
    let has_weights = || files_under(&folder.path(model)).iter().any(|it| it.ends_with("model.py"));
    // While this is held, a run waits with its version written and not yet in place.
    let lock = File::open(folder.write(&format!("{model}/.lock"), "")).unwrap();
    lock.lock().unwrap();
    for (signal, is_left) in [("-INT", false), ("-TERM", false), ("-KILL", true)] {
        let mut command = folder.command_of("env", "--default-signal");
        let mut child = command.arg(BINARY).args(triton.split(' ')).spawn().unwrap();
        while !has_weights() {
            assert!(child.try_wait().unwrap().is_none());
            std::thread::sleep(Duration::from_millis(20));
        }
        Finished::of(folder.command_of("sh", "-c").arg(format!("kill {signal} {}", child.id())))
            .succeeds();
        child.wait().unwrap();
        assert_eq!(has_weights(), is_left, "{signal}");
    }
    drop(lock);
    folder.run(triton).succeeds();
    let files = files_under(&folder.path(model));
    assert!(files.iter().all(|file| !file.to_string_lossy().contains("scratch")), "{files:?}");
}
