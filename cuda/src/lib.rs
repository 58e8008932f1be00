//! The CUDA driver, loaded at run time.
//!
//! `cudarc` panics when the driver is missing, so every use of it starts from a [`Driver`].

#![expect(unsafe_code)]

use std::sync::LazyLock;

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::{DriverError, result, sys};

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
    #[error("CUDA reports {0:?}")]
    Call(sys::CUresult),
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Error::Call(error.0)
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
        format!("{}.{}", self.version / 1000, self.version % 1000 / 10)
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
