//! CUPTI and the cost measurements, on work that needs no TensorRT.

#![expect(unsafe_code)]

use std::ffi::CStr;
use std::time::Duration;

use anyhow::{Context as _, Result};
use trtforge::cuda::DeviceBuffer;
use trtforge::cuda::cudarc::driver::result;
use trtforge::profiler::cost::{Context, Costs, Request};
use trtforge::profiler::{Factories, Flow, Options, Run, now};

/// Each thread writes its own number to `numbers`.
const KERNEL: &CStr = c"
    .version 6.3
    .target sm_75
    .address_size 64
    .visible .entry count_up(.param .u64 numbers) {
        .reg .u32 %index;
        .reg .u64 %address, %offset;
        ld.param.u64 %address, [numbers];
        mov.u32 %index, %tid.x;
        mul.wide.u32 %offset, %index, 4;
        add.u64 %address, %address, %offset;
        st.u32 [%address], %index;
        ret;
    }";

pub fn sees_a_known_kernel_and_copy() -> Result<()> {
    let gpu = super::gpu()?;
    let (stream, buffer, mut numbers) =
        (gpu.new_stream()?, DeviceBuffer::new(&gpu, 256)?, [0u32; 64]);
    // SAFETY: the text is a C string, and the module is never unloaded.
    let kernel = unsafe {
        result::module::get_function(
            result::module::load_data(KERNEL.as_ptr().cast())?,
            c"count_up".into(),
        )
    }?;

    let (run, request, before) =
        (Run::start(Factories::global(), &Options::default())?, Request::default(), now());
    request.measure(
        Costs::global(),
        &["wall", "gpu", "kernel"].map(String::from),
        &Context { stream: Some(stream.clone()) },
        || {
            let (mut address, raw) = (buffer.address(), stream.cu_stream());
            // SAFETY: 64 threads write 256 bytes, and the stream is waited for while both buffers live.
            unsafe {
                result::memset_d8_async(address, 0xff, 256, raw)?;
                result::launch_kernel(
                    kernel,
                    (1, 1, 1),
                    (64, 1, 1),
                    0,
                    raw,
                    &mut [(&raw mut address).cast()],
                )?;
                result::memcpy_dtoh_async(&mut numbers, address, raw)?;
            }
            stream.synchronize()
        },
    )?;
    let (after, report) = (now(), run.finish());
    assert!(numbers.into_iter().eq(0..64));

    let events = &report.timeline.events;
    for name in ["memset", "count_up", "copy device to host"] {
        let event = events
            .iter()
            .find(|event| event.name == name)
            .with_context(|| format!("no `{name}` in {report:?}"))?;
        let Some(Flow::To(number)) = event.flow else { panic!("`{name}` has no correlation") };
        assert!(
            events.iter().any(|call| call.flow == Some(Flow::From(number))),
            "`{name}` has no launch"
        );
        // CUPTI maps the GPU's clock onto the CPU's only approximately.
        let slack = Duration::from_millis(2);
        assert!(
            event.start + slack >= before && event.start <= after + slack,
            "`{name}` is on another clock"
        );
        assert!(name == "count_up" || event.details["bytes"] == 256);
    }
    assert!(
        report.timeline.notes.is_empty() && request.problems().is_empty(),
        "{report:?} {request:?}"
    );
    let totals = request.totals();
    assert!(
        Duration::ZERO < totals["kernel"]
            && totals["kernel"] <= totals["gpu"]
            && totals["gpu"] <= totals["wall"],
        "{totals:?}"
    );
    Ok(())
}
