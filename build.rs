//! Names the features that running an engine needs as one cfg, `gpu`.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(gpu)");
    if cfg!(all(feature = "cuda", feature = "tensorrt")) {
        println!("cargo::rustc-cfg=gpu");
    }
}
