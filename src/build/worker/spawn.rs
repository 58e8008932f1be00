//! Starts the builder's process.
//!
//! It is a new run of this program. A plain fork could not use CUDA once its parent has, and would
//! inherit the locks of the parent's other threads.

#![expect(unsafe_code)]

use std::ffi::{CStr, OsStr, c_void};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use trtforge_tensorrt::Library;

use super::child::ENTRY;
use super::protocol::WORKER_VARIABLE;

/// The shared object that this code is in, unless it is in the executable.
fn shared_object() -> io::Result<Option<File>> {
    let object_at = |address: *const c_void| {
        // SAFETY: all zeros are a valid `Dl_info`, which `dladdr` fills in.
        unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            (libc::dladdr(address, &mut info) != 0).then_some(info)
        }
    };
    // SAFETY: it reads one of the numbers that the kernel gave the process.
    let executable = object_at(unsafe { libc::getauxval(libc::AT_PHDR) } as _);
    let ours = object_at((&raw const ENTRY).cast());
    let Some(ours) =
        ours.filter(|ours| Some(ours.dli_fbase) != executable.map(|info| info.dli_fbase))
    else {
        return Ok(None);
    };
    // SAFETY: the name is a C string that lives as long as the object is loaded.
    File::open(OsStr::from_bytes(unsafe { CStr::from_ptr(ours.dli_fname) }.to_bytes())).map(Some)
}

/// What the process prints goes to `output`. It inherits the descriptors in `inherited`.
pub fn spawn(
    library: &Library,
    gpu: usize,
    socket: UnixStream,
    output: &File,
    mut inherited: Vec<RawFd>,
) -> io::Result<Child> {
    let (mut command, object) = (Command::new("/proc/self/exe"), shared_object()?);
    command.arg0("trtforge-builder").env(WORKER_VARIABLE, "1");
    command.env("GLIBC_TUNABLES", crate::allocator::tunables_for_builder());
    command.stdin(OwnedFd::from(socket)).stdout(output.try_clone()?).stderr(output.try_clone()?);
    if let Some(folder) = library.path.parent().filter(|folder| folder.is_absolute()) {
        command.env(trtforge_locate::PATH_VARIABLE, folder);
    }
    // TensorRT builds for the first GPU that the process sees.
    if gpu > 0 {
        const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";
        let visible =
            std::env::var(VISIBLE).map(|list| list.split(',').nth(gpu).unwrap_or("").into());
        command.env(VISIBLE, visible.unwrap_or(gpu.to_string()));
    }
    // A host such as Python has not loaded this code when it starts.
    if let Some(object) = &object {
        let mut preloaded = std::env::var_os("LD_PRELOAD").unwrap_or_default();
        preloaded.push(format!(" /proc/self/fd/{}", object.as_raw_fd()));
        command.env("LD_PRELOAD", preloaded);
        inherited.push(object.as_raw_fd());
    }
    let prepare = move || {
        // SAFETY: these calls are safe between a fork and an exec, and allocate nothing.
        unsafe {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            // Ctrl-C reaches the driver too, which decides what it means. A file that grows too
            // large is to be a failed write, not a crash.
            libc::signal(libc::SIGINT, libc::SIG_IGN);
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
            match inherited.iter().all(|&descriptor| libc::fcntl(descriptor, libc::F_SETFD, 0) == 0)
            {
                true => Ok(()),
                false => Err(io::Error::last_os_error()),
            }
        }
    };
    // SAFETY: see `prepare`.
    unsafe { command.pre_exec(prepare) }.spawn()
}
