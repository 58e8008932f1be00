//! The CUDA driver, loaded at run time.
//!
//! `cudarc` panics when the driver is missing, so every use of it starts from a [`Driver`].

#![expect(unsafe_code)]

mod current;
mod event;
mod memory;
mod stream;

use std::fmt;
use std::sync::{Arc, LazyLock};

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::{DriverError, result, sys};

pub use cudarc;
pub use cudarc::driver::{CudaContext, CudaStream};
pub use current::{CallerContext, on_gpu};
pub use event::TimingEvent;
pub use memory::{DeviceBuffer, PinnedBuffer};
pub use stream::ForeignStream;

/// The oldest driver that has every function used here.
const OLDEST_VERSION: i32 = 12_000;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "there is no GPU to use: NVIDIA's driver (libcuda.so.1) was not found; in a container, pass `--gpus all`"
    )]
    NoDriver,
    #[error("NVIDIA's driver is for CUDA {0}, and CUDA 12 or newer is needed; update the driver")]
    OldDriver(String),
    #[error("there is no GPU number {0}; check CUDA_VISIBLE_DEVICES")]
    NoGpu(usize),
    #[error("the GPU, or the host's page-locked memory, is out of memory")]
    OutOfMemory,
    #[error("CUDA reports {0:?}")]
    Call(sys::CUresult),
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        match error.0 {
            sys::CUresult::CUDA_ERROR_NO_DEVICE => Error::NoGpu(0),
            sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => Error::OutOfMemory,
            other => Error::Call(other),
        }
    }
}

pub type Result<T> = std::result::Result<T, Error>;

/// Proof that the driver is loaded and initialised.
#[derive(Clone, Copy, Debug)]
pub struct Driver {
    version: i32,
}

#[derive(Clone, Debug)]
pub struct Gpu {
    pub name: String,
    pub compute_capability: (i32, i32),
    pub memory_bytes: usize,
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (major, minor) = self.compute_capability;
        write!(f, "{} (SM {major}{minor}, {} GiB)", self.name, self.memory_bytes >> 30)
    }
}

impl Driver {
    pub fn load() -> Result<Self> {
        static DRIVER: LazyLock<Result<Driver>> = LazyLock::new(|| {
            // SAFETY: this loads NVIDIA's driver by its name, from the system's folders.
            if !unsafe { sys::is_culib_present() } {
                return Err(Error::NoDriver);
            }
            let mut driver = Driver { version: 0 };
            // SAFETY: the pointer is to a live integer.
            unsafe { sys::cuDriverGetVersion(&mut driver.version) }.result()?;
            if driver.version < OLDEST_VERSION {
                return Err(Error::OldDriver(driver.cuda_version()));
            }
            result::init()?;
            Ok(driver)
        });
        DRIVER.clone()
    }

    /// The newest CUDA that the driver supports, such as `13.0`.
    pub fn cuda_version(self) -> String {
        format!("{}.{}", self.cuda_major(), self.cuda_minor())
    }

    pub fn cuda_major(self) -> i32 {
        self.version / 1000
    }

    pub fn cuda_minor(self) -> i32 {
        self.version % 1000 / 10
    }

    /// The primary context of a GPU, which is the one that TensorRT and other libraries use.
    /// It becomes the thread's current one; see [`on_gpu`].
    pub fn open(self, ordinal: usize) -> Result<Arc<CudaContext>> {
        if ordinal >= result::device::get_count()? as usize {
            return Err(Error::NoGpu(ordinal));
        }
        Ok(CudaContext::new(ordinal)?)
    }

    /// In the order of CUDA's device numbers.
    pub fn gpus(self) -> Result<Vec<Gpu>> {
        let describe = |ordinal| {
            let device = result::device::get(ordinal)?;
            // SAFETY: the driver has just given this device.
            unsafe {
                let major = result::device::get_attribute(
                    device,
                    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                )?;
                let minor = result::device::get_attribute(
                    device,
                    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                )?;
                let memory_bytes = result::device::total_mem(device)?;
                Ok(Gpu {
                    name: result::device::get_name(device)?,
                    compute_capability: (major, minor),
                    memory_bytes,
                })
            }
        };
        (0..result::device::get_count()?).map(describe).collect()
    }
}
