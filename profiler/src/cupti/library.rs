//! The few functions of CUPTI that are used, which are the same in versions 12 and 13.

use std::ffi::{CStr, c_char, c_void};
use std::path::PathBuf;
use std::sync::LazyLock;

use trtforge_cuda::Driver;
use trtforge_locate::{LibraryFile, LoadError, Wanted};

const CUPTI_12: LibraryFile =
    LibraryFile { name: "libcupti.so.12", wheel_folder: "nvidia/cuda_cupti/lib" };
const CUPTI_13: LibraryFile =
    LibraryFile { name: "libcupti.so.13", wheel_folder: "nvidia/cu13/lib" };

#[derive(Clone, Debug, thiserror::Error)]
pub enum CuptiError {
    #[error(transparent)]
    Driver(#[from] trtforge_cuda::Error),
    #[error(transparent)]
    Load(#[from] LoadError),
    #[error("{} lacks the function {function}", .path.display())]
    Incomplete { path: PathBuf, function: &'static str },
    #[error("CUPTI reports {0}")]
    Call(String),
}

pub(super) type Status = u32;
pub(super) type BufferRequested = unsafe extern "C" fn(*mut *mut u8, *mut usize, *mut usize);
pub(super) type BufferCompleted = unsafe extern "C" fn(*mut c_void, u32, *mut u8, usize, usize);

macro_rules! functions {
    ($($field:ident = $symbol:literal ($($argument:ty),*);)*) => {
        /// The loaded library.
        pub struct Cupti {
            pub path: PathBuf,
            $(pub(super) $field: unsafe extern "C" fn($($argument),*) -> Status,)*
        }

        impl Cupti {
            fn open(files: &'static [LibraryFile], install: &'static str) -> Result<Self, CuptiError> {
                let loaded = Wanted { name: "CUPTI", files, install }.load()?;
                let lacks = |function| CuptiError::Incomplete { path: loaded.path.clone(), function };
                Ok(Self {
                    // SAFETY: these are the signatures in CUPTI's headers, and it is never unloaded.
                    $($field: *unsafe { loaded.library.get($symbol) }.map_err(|_| lacks($symbol))?,)*
                    path: loaded.path.clone(),
                })
            }
        }
    };
}

functions! {
    register_callbacks = "cuptiActivityRegisterCallbacks" (BufferRequested, BufferCompleted);
    enable = "cuptiActivityEnable" (u32);
    disable = "cuptiActivityDisable" (u32);
    flush_all = "cuptiActivityFlushAll" (u32);
    next_record = "cuptiActivityGetNextRecord" (*mut u8, usize, *mut *mut u8);
    dropped_records = "cuptiActivityGetNumDroppedRecords" (*mut c_void, u32, *mut usize);
    timestamp = "cuptiGetTimestamp" (*mut u64);
    callback_name = "cuptiGetCallbackName" (u32, u32, *mut *const c_char);
    result_string = "cuptiGetResultString" (Status, *mut *const c_char);
}

impl Cupti {
    /// Loads the CUPTI that suits the driver, once for the process.
    pub fn load() -> Result<&'static Self, CuptiError> {
        static CUPTI: LazyLock<Result<Cupti, CuptiError>> =
            LazyLock::new(|| match Driver::load()?.cuda_major() {
                // CUPTI works with drivers that are as new as itself, or newer.
                12 => Cupti::open(&[CUPTI_12], "pip install nvidia-cuda-cupti-cu12"),
                _ => Cupti::open(&[CUPTI_13, CUPTI_12], "pip install nvidia-cuda-cupti"),
            });
        CUPTI.as_ref().map_err(Clone::clone)
    }

    #[cfg(test)]
    pub(super) fn both_versions() -> [Self; 2] {
        [
            Self::open(&[CUPTI_12], "cargo xtask test").unwrap(),
            Self::open(&[CUPTI_13], "cargo xtask test").unwrap(),
        ]
    }

    pub(super) fn check(&self, status: Status) -> Result<(), CuptiError> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the function writes a pointer to a static string, or nothing.
        let name = unsafe { string_from(|text| (self.result_string)(status, text)) };
        Err(CuptiError::Call(name.unwrap_or_else(|| format!("error {status}"))))
    }
}

/// # Safety
/// `get` leaves the pointer null, or points it to a C string.
pub(super) unsafe fn string_from<T>(get: impl FnOnce(&mut *const c_char) -> T) -> Option<String> {
    let mut text = std::ptr::null();
    get(&mut text);
    // SAFETY: the caller promises a C string.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}
