//! Settings of the C library's allocator, for the builder's process.

/// By default, glibc comes to keep freed blocks of up to 32 MB, and the builder frees many of those.
#[cfg_attr(target_env = "gnu", expect(unsafe_code))]
pub(crate) fn return_large_blocks_at_once() {
    // SAFETY: it only sets a parameter of the allocator.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20)
    };
}

/// The value of `GLIBC_TUNABLES` for the builder's process, which spends a third of its time on page
/// faults. Its heap gets huge pages, and grows in steps that hold several. The user's settings prevail.
pub(crate) fn tunables_for_builder() -> std::ffi::OsString {
    let mut tunables =
        std::ffi::OsString::from("glibc.malloc.hugetlb=1:glibc.malloc.top_pad=33554432:");
    tunables.extend(std::env::var_os("GLIBC_TUNABLES"));
    tunables
}
