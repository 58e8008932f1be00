//! Compiles the shim once for each supported TensorRT.

use trtforge_trt_headers::{INCLUDE_VARIABLE, SUPPORTED};

fn main() -> Result<(), String> {
    println!("cargo::rerun-if-changed=shim");
    println!("cargo::rerun-if-env-changed={INCLUDE_VARIABLE}");
    for headers in SUPPORTED {
        let (tag, folder) = (headers.tag, headers.find()?);
        cc::Build::new()
            .cpp(true)
            .std("c++17")
            .file("shim/api.cpp")
            .include("shim/cuda")
            .flag("-isystem")
            .flag(folder)
            // Without a namespace for each, the linker would merge the two versions' inline methods.
            .define("nvinfer1", format!("nvinfer1_{tag}").as_str())
            .define("TRTFORGE_API", format!("trtforge_api_{tag}").as_str())
            .define("TRTFORGE_ORACLE", if cfg!(feature = "oracle") { "1" } else { "0" })
            .out_dir(
                std::path::Path::new(&std::env::var_os("OUT_DIR").ok_or("OUT_DIR is unset")?)
                    .join(tag),
            )
            .compile(&format!("trtforge_shim_{tag}"));
    }
    Ok(())
}
