//! The engine cache.

use std::fs;
use std::os::unix::fs::MetadataExt;

use trtforge::Tensor;

use crate::support::{Folder, Onnx, files_under};

fn model(last_weight: f32) -> Onnx {
    let weights =
        (0..5000).map(|at| if at == 4321 { last_weight } else { 1.0 }).collect::<Vec<f32>>();
    Onnx::new("n 5000", &["y = Mul x w"]).constant("w", Tensor::vector(weights))
}

#[test]
#[ignore = "needs TensorRT; run `cargo xtask test`"]
fn only_the_same_engine_is_reused() {
    let folder = Folder::with(&model(0.0));
    let is_cached = |options: &str| {
        folder
            .run(&format!("build model.onnx -o engine {options}"))
            .succeeds()
            .stdout
            .contains("from the cache")
    };
    assert!(!is_cached("--dim n=1:2:3"));
    let built = folder.read("engine");
    assert!(is_cached("--dim n=1:2:3") && folder.read("engine") == built);
    for options in ["1:3:3", "1:2:3 --no-cache", "1:2:3 --precision tf32", "1:2:3 --target sm86"] {
        assert!(!is_cached(&format!("--dim n={options}")), "{options}");
    }
    folder.write("model.onnx", model(2.0).bytes());
    assert!(!is_cached("--dim n=1:2:3"));

    fs::remove_dir_all(folder.path("cache")).unwrap();
    folder.write("cache", "not a folder");
    assert!(
        folder.run("build model.onnx -o engine --dim n=1").succeeds().stderr.contains("not cached")
    );
}

#[test]
#[ignore = "needs TensorRT; run `cargo xtask test`"]
fn an_output_that_holds_the_engine_is_left_alone() {
    let folder = Folder::with(&model(0.0));
    let inode_after_build = || {
        folder.run("build model.onnx -o engine --dim n=2").succeeds();
        folder.path("engine").metadata().unwrap().ino()
    };
    let (first, built) = (inode_after_build(), folder.read("engine"));
    assert_eq!(inode_after_build(), first);
    let mut damaged = built.clone();
    *damaged.last_mut().unwrap() ^= 1;
    for other in [damaged, [&built[..], b"more"].concat()] {
        folder.write("engine", other);
        inode_after_build();
        assert!(folder.read("engine") == built);
    }
}

#[test]
#[ignore = "needs TensorRT; run `cargo xtask test`"]
fn entries_are_private_in_an_open_folder_and_only_a_whole_plan_is_reused() {
    let folder = Folder::with(&model(0.0));
    fs::create_dir_all(folder.path("cache/trtforge")).unwrap();
    let build = || folder.run("build model.onnx -o engine --dim n=2").succeeds();
    build();
    let (built, entries) = (folder.read("engine"), files_under(&folder.path("cache")));
    assert!(entries.iter().any(|entry| entry.metadata().unwrap().len() >= built.len() as u64));
    for entry in entries {
        assert_eq!(entry.metadata().unwrap().mode() & 0o077, 0, "{entry:?}");
        fs::write(entry, "").unwrap();
    }
    assert!(!build().stdout.contains("from the cache"));
    assert_eq!(folder.read("engine").len(), built.len());
}
