//! `trtforge doctor`. What is missing is a finding, not a failure.

use std::sync::Arc;

use anyhow::Result;
use trtforge_logger::Logger;

use super::Status;
use super::terminal::say;

pub fn run(logger: Arc<dyn Logger>) -> Result<Status> {
    say(format_args!("trtforge {}", env!("CARGO_PKG_VERSION")))?;
    let (builder, gpus) = (tensorrt(logger), gpus());
    for (subject, finding) in [("TensorRT", &builder), ("GPU", &gpus)] {
        match finding {
            Ok(found) => say(format_args!("{subject:9} found    {found}"))?,
            Err(problem) => say(format_args!("{subject:9} missing  {problem:#}"))?,
        }
    }
    let build = if builder.is_ok() { "`build`, " } else { "" };
    say(format_args!("Ready: {build}`check` and `run --device cpu`."))?;
    Ok(Status::Done)
}

#[cfg(feature = "tensorrt")]
fn tensorrt(logger: Arc<dyn Logger>) -> Result<String> {
    use anyhow::Context;

    let library = trtforge_tensorrt::Library::load()?;
    let place = match library.path.is_absolute() {
        true => format!("at {}", library.path.display()),
        false => format!("as {}, by the system's loader", library.path.display()),
    };
    trtforge_tensorrt::Session::new(logger).with_context(|| format!("found {place}"))?;
    Ok(format!("{} {place}", library.version))
}

#[cfg(not(feature = "tensorrt"))]
fn tensorrt(_: Arc<dyn Logger>) -> Result<String> {
    anyhow::bail!("this trtforge cannot use it; compile it with `--features tensorrt`")
}

#[cfg(feature = "cuda")]
fn gpus() -> Result<String> {
    let driver = trtforge_cuda::Driver::load()?;
    let describe = |gpu: trtforge_cuda::Gpu| {
        let (major, minor) = gpu.compute_capability;
        format!("{} (SM {major}{minor}, {} GiB)", gpu.name, gpu.memory_bytes >> 30)
    };
    let gpus: Vec<String> = driver.gpus()?.into_iter().map(describe).collect();
    anyhow::ensure!(!gpus.is_empty(), "NVIDIA's driver sees no GPU; check CUDA_VISIBLE_DEVICES");
    Ok(format!("{}, with a driver for CUDA {}", gpus.join(", "), driver.cuda_version()))
}

#[cfg(not(feature = "cuda"))]
fn gpus() -> Result<String> {
    anyhow::bail!("this trtforge cannot use one; compile it with `--features cuda`")
}
