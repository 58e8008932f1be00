//! The files that the driver reads and writes for its caller.

mod claims;
mod output;
mod scratch;
mod tensors;

pub use claims::FileClaims;
pub(crate) use claims::IS_READ;
pub use output::OutputFile;
pub use scratch::ScratchFolder;
pub(crate) use scratch::open_lock;
pub(crate) use tensors::read_assigned;
pub use tensors::{TensorFiles, TensorFormat, read_inputs, read_outputs};

/// The contents of a cache, which are none before its first use.
#[cfg(feature = "tensorrt")]
pub(crate) fn read_if_present(path: &std::path::Path) -> crate::Result<Vec<u8>> {
    match std::fs::read(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(Vec::new()),
        read => read.map_err(|error| {
            crate::ReadError { path: path.into(), problem: error.to_string() }.into()
        }),
    }
}

/// Makes a path absolute, so that it names the same file after the working directory has changed.
pub(crate) fn pin(path: &mut std::path::PathBuf) {
    if let Ok(absolute) = std::path::absolute(&path) {
        *path = absolute;
    }
}

/// Opens `/dev/null` for each of stdin, stdout and stderr that is closed, as Rust does before `main`
/// and a host such as Python does not. Otherwise our next file would take that place, and get all that
/// is printed.
pub(crate) fn occupy_standard_descriptors() -> std::io::Result<()> {
    use std::os::fd::AsRawFd;
    loop {
        let null = std::fs::File::options().read(true).write(true).open("/dev/null")?;
        if null.as_raw_fd() > libc::STDERR_FILENO {
            return Ok(());
        }
        std::mem::forget(null);
    }
}
