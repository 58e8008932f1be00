//! The engine cache.

use std::fs;
use std::io::Write;

use trtforge::Tensor;
use trtforge_runtime::{CacheKey, EngineCache};

use crate::support::{Folder, Onnx};

fn model(last_weight: f32) -> Onnx {
    let weights =
        (0..5000).map(|at| if at == 4321 { last_weight } else { 1.0 }).collect::<Vec<f32>>();
    Onnx::new("n 5000", &["y = Mul x w"]).constant("w", Tensor::vector(weights))
}

fn key(builder: &str) -> CacheKey {
    CacheKey::new(&model(0.0).compile(&["n=1:2:3"]).network, builder)
}

const PLAN: &[u8; 8] = b"ftrt one";

fn store(cache: &EngineCache, key: CacheKey) {
    let mut output = Vec::new();
    let mut recorder = cache.record(key, &mut output);
    recorder.write_all(PLAN).unwrap();
    recorder.finish().unwrap();
    assert_eq!(output, PLAN);
}

#[test]
fn a_damaged_or_unfinished_entry_is_never_served() {
    let folder = Folder::new();
    let cache = EngineCache { folder: folder.path("cache"), largest_bytes: 1000 };
    cache.record(key(""), Vec::new()).write_all(PLAN).unwrap();
    assert_eq!(cache.folder.read_dir().unwrap().count(), 0);

    store(&cache, key(""));
    let path = cache.folder.read_dir().unwrap().next().unwrap().unwrap().path();
    let whole = fs::read(&path).unwrap();
    assert_eq!(cache.get(key("")).unwrap(), PLAN[..]);
    for at in 0..whole.len() {
        let mut flipped = whole.clone();
        flipped[at] ^= 1;
        for damaged in [&flipped[..], &whole[..at]] {
            fs::write(&path, damaged).unwrap();
            assert_eq!(cache.get(key("")), None);
        }
    }
}

#[test]
fn the_entry_used_longest_ago_goes_first() {
    let folder = Folder::new();
    let cache = EngineCache { folder: folder.path("cache"), largest_bytes: 2 * (8 + 32) };
    // File times are coarse.
    let pause = || std::thread::sleep(std::time::Duration::from_millis(30));
    for name in ["a", "b", "c"] {
        store(&cache, key(name));
        pause();
        assert!(cache.get(key("a")).is_some());
        pause();
    }
    assert!(cache.get(key("b")).is_none() && cache.get(key("c")).is_some());
}

#[test]
fn concurrent_builds_see_a_whole_entry() {
    let folder = Folder::new();
    let (cache, key) = (EngineCache { folder: folder.path("cache"), largest_bytes: 1000 }, key(""));
    let work = || {
        (0..10).for_each(|_| {
            store(&cache, key);
            assert_eq!(cache.get(key).unwrap(), PLAN[..]);
        })
    };
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(work))));
}

#[cfg(feature = "tensorrt")]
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
