//! What `trtforge triton` decides. `tests/python/triton` runs the results on the real server.

use trtforge::internals::TritonConfig;
use trtforge::report::{PortReport, ReportedDim};
use trtforge::{DType, TritonBackend};

use crate::support::{Folder, Onnx};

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
