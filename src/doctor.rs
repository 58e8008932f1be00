//! Which libraries and GPUs there are. What is missing is a finding, not a failure.

use anyhow::Result;

use crate::Observer;
use crate::onnx_runtime::OnnxRuntime;

/// The lines that `trtforge doctor` prints.
pub fn diagnose(observer: &dyn Observer) -> Vec<String> {
    let mut lines = vec![format!("trtforge {}", env!("CARGO_PKG_VERSION"))];
    let (builder, gpus) = (tensorrt(observer), gpus());
    let onnx_runtime = OnnxRuntime::load()
        .map(|library| format!("at {}", library.path.display()))
        .map_err(Into::into);
    for (subject, finding) in [
        ("TensorRT", &builder),
        ("GPU", &gpus),
        ("CUPTI", &cupti()),
        ("ONNX Runtime", &onnx_runtime),
    ] {
        lines.push(match finding {
            Ok(found) => format!("{subject:12} found    {found}"),
            Err(problem) => format!("{subject:12} missing  {problem:#}"),
        });
    }
    let unmet = unmet_requirements();
    for (number, problem) in unmet.iter().enumerate() {
        lines.extend(
            problem
                .iter()
                .map(|problem| format!("{:12} unfit    {problem}", format!("GPU {number}"))),
        );
    }
    let ready = match (builder.is_ok(), gpus.is_ok()) {
        (true, true) if matches!(unmet[..], [Some(_), ..]) => {
            "every command, but this TensorRT does not support GPU 0"
        }
        (true, true) => "every command",
        (true, false) => "every command, but nothing runs on a GPU",
        (false, _) => "`check`, `ops` and `run --device cpu`",
    };
    let limit =
        if onnx_runtime.is_ok() { "" } else { " `verify` and `--fallback` need ONNX Runtime." };
    lines.push(format!("Ready: {ready}.{limit}"));
    lines
}

/// For each GPU.
fn unmet_requirements() -> Vec<Option<String>> {
    #[cfg(gpu)]
    if let Ok(gpus) = trtforge_cuda::Driver::load().and_then(|driver| driver.gpus()) {
        return (0..gpus.len()).map(crate::requirements::unmet).collect();
    }
    Vec::new()
}

#[cfg(feature = "tensorrt")]
fn tensorrt(observer: &dyn Observer) -> Result<String> {
    use anyhow::Context;

    let library = trtforge_tensorrt::Library::load()?;
    let place = match library.path.is_absolute() {
        true => format!("at {}", library.path.display()),
        false => format!("as {}, by the system's loader", library.path.display()),
    };
    trtforge_tensorrt::EngineBuilder::new(observer.logger())
        .with_context(|| format!("found {place}"))?;
    Ok(format!("{} {place}", library.version))
}

#[cfg(not(feature = "tensorrt"))]
fn tensorrt(_: &dyn Observer) -> Result<String> {
    Err(crate::Error::no_tensorrt().into())
}

#[cfg(feature = "cuda")]
fn gpus() -> Result<String> {
    let driver = trtforge_cuda::Driver::load()?;
    let gpus: Vec<String> = driver.gpus()?.iter().map(ToString::to_string).collect();
    anyhow::ensure!(!gpus.is_empty(), "NVIDIA's driver sees no GPU; check CUDA_VISIBLE_DEVICES");
    Ok(format!("{}, with a driver for CUDA {}", gpus.join(", "), driver.cuda_version()))
}

#[cfg(feature = "cuda")]
fn cupti() -> Result<String> {
    anyhow::ensure!(trtforge_cuda::Driver::load().is_ok(), "it serves only to profile a GPU");
    Ok(format!("at {}", trtforge_profiler::cupti::Cupti::load()?.path.display()))
}

#[cfg(not(feature = "cuda"))]
fn gpus() -> Result<String> {
    Err(crate::Error::no_gpu().into())
}

#[cfg(not(feature = "cuda"))]
use gpus as cupti;
