//! Compiles `tests/stand_in`, which takes the place of NVIDIA's driver and of TensorRT's runtime.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow};

use crate::python::Environment;
use crate::{root, run, scratch};

const INTERFACES: [&str; 9] = [
    "Builder",
    "CudaEngine",
    "EngineInspector",
    "ExecutionContext",
    "HostMemory",
    "Refitter",
    "Runtime",
    "RuntimeCache",
    "RuntimeConfig",
];

/// For each interface in `NvInferImpl.h`, a class that implements every method by ending the process.
fn refusing_classes(header: &str) -> String {
    let class = |name: &str| {
        let (body, _) =
            header.split_once(&format!("\nclass V{name} : public VRoot"))?.1.split_once("\n};")?;
        let body = body.replace("= 0;", "{ stand_in::violation(__PRETTY_FUNCTION__); }");
        Some(format!("class Refusing{name} : public apiv::V{name}{body}\n}};\n"))
    };
    format!(
        "namespace nvinfer1 {{\n{}}}\n",
        INTERFACES.into_iter().filter_map(class).collect::<String>()
    )
}

fn compiler(library: &Path, includes: &[PathBuf]) -> Command {
    let mut command = Command::new("g++");
    command.current_dir(root().join("tests/stand_in"));
    command.args(["-std=c++20", "-shared", "-fPIC", "-g", "-Wl,-z,nodelete", "-Wall", "-Wextra"]);
    command
        .args(["-Wno-missing-field-initializers", "-Wno-deprecated-declarations", "-Werror", "-o"])
        .arg(library);
    command.args(includes.iter().flat_map(|folder| [Path::new("-isystem"), folder]));
    command
}

/// Returns a folder with one folder of libraries for each TensorRT: `rtx` and `enterprise`.
/// `network` is the compiled `network.rs`.
pub fn compile(python: &Environment, network: &Path) -> Result<PathBuf> {
    let (folder, site) = (scratch().join("stand-in"), python.site_packages()?);
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;
    // CUPTI's headers include this one, which needs the CUDA compiler's, and use nothing of it.
    fs::write(folder.join("builtin_types.h"), "")?;
    let [cuda, cupti] =
        ["cuda_runtime", "cuda_cupti"].map(|wheel| site.join("nvidia").join(wheel).join("include"));
    let driver = folder.join("driver.so");
    run(compiler(&driver, &[folder.clone(), cuda.clone(), cupti]).arg("driver.cpp"))?;

    let mut real = OsString::from("-DREAL_TENSORRT=\"");
    real.extend([site.join("tensorrt_rtx_libs/libtensorrt_rtx.so.1").as_os_str(), "\"".as_ref()]);
    for headers in trtforge_trt_headers::SUPPORTED {
        let (product, includes) =
            (folder.join(headers.tag), headers.find().map_err(|problem| anyhow!(problem))?);
        fs::create_dir(&product)?;
        let interfaces =
            fs::read_to_string(includes.join("NvInferImpl.h")).context("NvInferImpl.h")?;
        fs::write(product.join("refusing.hpp"), refusing_classes(&interfaces))?;
        // Only TensorRT-RTX builds without a GPU, so the other stand-in runs the plans of this one.
        let (library, sources) = match headers.tag {
            "rtx" => ("libtensorrt_rtx.so.1", &["runtime.cpp", "builder.cpp"][..]),
            _ => ("libnvinfer.so.11", &["runtime.cpp"][..]),
        };
        let shim = root().join("trt-sys/shim");
        let includes = [shim.join("cuda"), shim, includes, cuda.clone(), product.clone()];
        run(compiler(&product.join(library), &includes)
            .arg(&real)
            .args(sources)
            .args([&driver, network]))?;
        // A machine's own driver may have either name.
        for name in ["libcuda.so", "libcuda.so.1", "libcupti.so.12"] {
            symlink(&driver, product.join(name))?;
        }
    }
    Ok(folder)
}
