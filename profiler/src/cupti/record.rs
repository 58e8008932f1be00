//! Decodes activity records.
//!
//! Each version of CUPTI appends fields to its records and moves none. So only their common
//! beginnings are read, and CUPTI itself finds where the next record starts.

use std::ffi::c_char;

use super::library::{Cupti, string_from};

const MEMCPY: u32 = 1;
const MEMSET: u32 = 2;
const DRIVER: u32 = 4;
const RUNTIME: u32 = 5;
const CONCURRENT_KERNEL: u32 = 10;

/// The members of `CUpti_ActivityKind` that are recorded.
pub(super) const KINDS: [u32; 5] = [MEMCPY, MEMSET, DRIVER, RUNTIME, CONCURRENT_KERNEL];

/// `CUPTI_ERROR_MAX_LIMIT_REACHED`, with which a buffer ends.
const END_OF_BUFFER: u32 = 12;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Activity {
    /// A call of CUDA's driver or runtime.
    Call {
        name: String,
        thread: u32,
    },
    /// `place` is the device and the stream.
    Kernel {
        name: String,
        place: (u32, u32),
        grid: [i32; 3],
        block: [i32; 3],
    },
    Copy {
        direction: &'static str,
        place: (u32, u32),
        bytes: u64,
    },
    Memset {
        place: (u32, u32),
        bytes: u64,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub activity: Activity,
    /// Shared by a call and the work that it launched.
    pub correlation: u32,
    /// In nanoseconds, on CUPTI's clock.
    pub start: u64,
    pub end: u64,
}

impl Cupti {
    /// The records in a buffer, and how many were incomplete.
    ///
    /// # Safety
    /// The buffer is aligned to 8 bytes and holds this CUPTI's records, whose names are still valid.
    pub(super) unsafe fn decode(&self, buffer: &mut [u8]) -> (Vec<Record>, usize) {
        let (mut records, mut incomplete, mut next) = (Vec::new(), 0, std::ptr::null_mut());
        loop {
            // SAFETY: the caller promises valid records, and CUPTI points `next` to a whole one.
            match unsafe {
                ((self.next_record)(buffer.as_mut_ptr(), buffer.len(), &mut next), next)
            } {
                // SAFETY: as above.
                (0, record) => records.extend(unsafe { self.record(record) }),
                (END_OF_BUFFER, _) => break,
                _ => break incomplete += 1,
            }
        }
        // CUPTI gives work that it could not time the times zero.
        let untimed = records.extract_if(.., |record| record.start == 0 || record.end == 0).count();
        (records, incomplete + untimed)
    }

    /// # Safety
    /// `start` points to a whole record.
    unsafe fn record(&self, start: *const u8) -> Option<Record> {
        macro_rules! at {
            ($offset:literal) => {
                // SAFETY: each offset is within every version of the record of this kind.
                unsafe { std::ptr::read_unaligned(start.add($offset).cast()) }
            };
        }
        let kind: u32 = at!(0);
        let (activity, correlation, [start, end]): (Activity, u32, [u64; 2]) = match kind {
            CONCURRENT_KERNEL => {
                let name: *const c_char = at!(104);
                // SAFETY: a kernel's name is a C string or null.
                let name = unsafe { string_from(|text| *text = name) }.unwrap_or_default();
                (
                    Activity::Kernel {
                        name,
                        place: (at!(40), at!(48)),
                        grid: at!(52),
                        block: at!(64),
                    },
                    at!(92),
                    at!(16),
                )
            }
            MEMCPY => (
                Activity::Copy {
                    direction: direction(at!(4)),
                    place: (at!(32), at!(40)),
                    bytes: at!(8),
                },
                at!(44),
                at!(16),
            ),
            MEMSET => {
                (Activity::Memset { place: (at!(32), at!(40)), bytes: at!(8) }, at!(44), at!(16))
            }
            DRIVER | RUNTIME => {
                let (domain, function): (u32, u32) = (if kind == DRIVER { 1 } else { 2 }, at!(4));
                // SAFETY: the function writes a pointer to a static string, or nothing.
                let name =
                    unsafe { string_from(|text| (self.callback_name)(domain, function, text)) };
                (
                    Activity::Call {
                        name: name.unwrap_or_else(|| format!("call {function}")),
                        thread: at!(28),
                    },
                    at!(32),
                    at!(8),
                )
            }
            _ => return None,
        };
        Some(Record { activity, correlation, start, end })
    }
}

/// From `CUpti_ActivityMemcpyKind`. Arrays count as device memory.
fn direction(kind: u8) -> &'static str {
    match kind {
        1 | 3 => "host to device",
        2 | 4 => "device to host",
        5..=8 => "device to device",
        9 => "host to host",
        10 => "peer to peer",
        _ => "of unknown direction",
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    /// Fills one record of each kind, with NVIDIA's own structures, in a library of its own.
    const SOURCE: &str = r#"
        #include <cupti_activity.h>
        #include <cupti_driver_cbid.h>
        #include <cstring>
        template <typename Record> unsigned char* put(unsigned char* to, CUpti_ActivityKind kind, Record& r, unsigned n) {
            r.kind = kind; r.start = 100 * n; r.end = 100 * n + 7; r.correlationId = n;
            return static_cast<unsigned char*>(std::memcpy(to, &r, sizeof r)) + sizeof r;
        }
        template <typename Record> Record on_gpu() { Record r{}; r.deviceId = 3; r.contextId = 4; r.streamId = 5; return r; }
        extern "C" size_t fill(unsigned char* buffer) {
            auto kernel = on_gpu<KERNEL>();
            kernel.name = "saxpy";
            kernel.gridX = 11; kernel.gridY = 12; kernel.gridZ = 13; kernel.blockX = 21; kernel.blockY = 22; kernel.blockZ = 23;
            auto copy = on_gpu<MEMCPY>();
            copy.copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_DTOH; copy.bytes = 1ull << 33;
            auto set = on_gpu<MEMSET>();
            set.bytes = 64;
            CUpti_ActivityAPI call{};
            call.cbid = CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel; call.processId = 8; call.threadId = 9;
            auto end = put(buffer, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, kernel, 1);
            end = put(end, CUPTI_ACTIVITY_KIND_MEMCPY, copy, 2);
            end = put(end, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, kernel, 0);
            end = put(end, CUPTI_ACTIVITY_KIND_MEMSET, set, 3);
            return put(end, CUPTI_ACTIVITY_KIND_DRIVER, call, 4) - buffer;
        }
    "#;

    #[test]
    #[ignore = "needs the wheels of CUPTI 12 and 13; run `cargo xtask test`"]
    fn records_in_the_layouts_of_nvidias_headers_decode() {
        let versions = Cupti::both_versions();
        let cuda_headers =
            versions[0].path.ancestors().nth(3).unwrap().join("cuda_runtime/include");
        for (cupti, [kernel, copy, set]) in versions.iter().zip([[9, 6, 4], [11, 6, 4]]) {
            let folder = tempfile::tempdir().unwrap();
            std::fs::write(folder.path().join("fill.cpp"), SOURCE).unwrap();
            // The real one needs the CUDA compiler's headers, and no record uses it.
            std::fs::write(folder.path().join("builtin_types.h"), "").unwrap();
            let mut compiler = Command::new("g++");
            compiler.current_dir(&folder).args([
                "-shared",
                "-fPIC",
                "-ofill.so",
                "fill.cpp",
                "-I.",
            ]);
            compiler
                .arg("-I")
                .arg(cupti.path.ancestors().nth(2).unwrap().join("include"))
                .arg("-I")
                .arg(&cuda_headers);
            compiler.arg(format!("-DKERNEL=CUpti_ActivityKernel{kernel}"));
            compiler.args([
                format!("-DMEMCPY=CUpti_ActivityMemcpy{copy}"),
                format!("-DMEMSET=CUpti_ActivityMemset{set}"),
            ]);
            assert!(compiler.status().unwrap().success());

            let mut buffer = vec![0u64; 1024];
            // SAFETY: the library is the one above, the buffer has room, and the library outlives the decoding.
            let (records, incomplete) = unsafe {
                let library = libloading::Library::new(folder.path().join("fill.so")).unwrap();
                let size = library.get::<extern "C" fn(*mut u64) -> usize>("fill").unwrap()(
                    buffer.as_mut_ptr(),
                );
                cupti.decode(std::slice::from_raw_parts_mut(buffer.as_mut_ptr().cast(), size))
            };
            let activities = [
                Activity::Kernel {
                    name: "saxpy".into(),
                    place: (3, 5),
                    grid: [11, 12, 13],
                    block: [21, 22, 23],
                },
                Activity::Copy { direction: "device to host", place: (3, 5), bytes: 1 << 33 },
                Activity::Memset { place: (3, 5), bytes: 64 },
                Activity::Call { name: "cuLaunchKernel".into(), thread: 9 },
            ];
            let expected = activities.into_iter().zip(1u32..).map(|(activity, n)| Record {
                activity,
                correlation: n,
                start: (100 * n).into(),
                end: (100 * n + 7).into(),
            });
            assert_eq!((records, incomplete), (expected.collect(), 1), "{}", cupti.path.display());
        }
    }
}
