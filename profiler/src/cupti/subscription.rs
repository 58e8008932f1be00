//! CUPTI has one set of callbacks for the process. Its records are copied to every subscriber,
//! so that a trace and a cost measurement can run at once.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::Mutex;

use super::library::{Cupti, CuptiError};
use super::record::{KINDS, Record};
use crate::{lock, now};

const BUFFER: Layout = Layout::new::<[u64; 1 << 19]>();
/// `CUPTI_ACTIVITY_FLAG_FLUSH_FORCED`: also hands over buffers that hold an incomplete record.
const FORCED: u32 = 1;

#[derive(Debug, Default)]
pub struct Recorded {
    pub records: Vec<Record>,
    /// Records that CUPTI had no room for, or could not complete.
    pub dropped: usize,
    /// What CUPTI's clock is ahead of [`now`], in nanoseconds.
    pub clock_offset: u64,
}

/// The next subscriber's number. It is held while CUPTI is switched on or off, which calls back
/// and so cannot be done under the other lock.
static CONTROL: Mutex<u64> = Mutex::new(0);
static SUBSCRIBERS: Mutex<BTreeMap<u64, Recorded>> = Mutex::new(BTreeMap::new());

unsafe extern "C" fn requested(buffer: *mut *mut u8, size: *mut usize, max_records: *mut usize) {
    // SAFETY: CUPTI passes three places to write to. It takes a null buffer as "drop the records".
    unsafe { (*buffer, *size, *max_records) = (alloc::alloc_zeroed(BUFFER), BUFFER.size(), 0) };
}

unsafe extern "C" fn completed(
    context: *mut c_void,
    stream: u32,
    buffer: *mut u8,
    _size: usize,
    valid: usize,
) {
    let (Ok(cupti), false) = (Cupti::load(), buffer.is_null()) else { return };
    let mut dropped = 0;
    // SAFETY: the buffer is one from `requested`, which CUPTI has filled this far and gives back.
    let (records, incomplete) = unsafe {
        let decoded = cupti.decode(std::slice::from_raw_parts_mut(buffer, valid));
        alloc::dealloc(buffer, BUFFER);
        (cupti.dropped_records)(context, stream, &mut dropped);
        decoded
    };
    for recorded in lock(&SUBSCRIBERS).values_mut() {
        recorded.records.extend_from_slice(&records);
        recorded.dropped += dropped + incomplete;
    }
}

/// Receives activity records until it is finished or dropped.
pub struct Subscription {
    cupti: &'static Cupti,
    number: u64,
}

impl Subscription {
    pub fn start() -> Result<Self, CuptiError> {
        let (cupti, mut control, mut timestamp) = (Cupti::load()?, lock(&CONTROL), 0);
        let is_first = lock(&SUBSCRIBERS).is_empty();
        // SAFETY: the callbacks have CUPTI's signatures, and the other arguments are plain values.
        let started = unsafe {
            let switched_on = match is_first {
                true => {
                    (cupti.check((cupti.register_callbacks)(requested, completed))).and_then(|()| {
                        KINDS.iter().try_for_each(|&kind| cupti.check((cupti.enable)(kind)))
                    })
                }
                // What is already recorded belongs to the earlier subscribers alone.
                false => cupti.check((cupti.flush_all)(FORCED)),
            };
            switched_on.and_then(|()| cupti.check((cupti.timestamp)(&mut timestamp)))
        };
        let clock_offset = timestamp.saturating_sub(now().as_nanos() as u64);
        *control += 1;
        let subscription = Self { cupti, number: *control };
        lock(&SUBSCRIBERS)
            .insert(subscription.number, Recorded { clock_offset, ..Recorded::default() });
        drop(control);
        // After a failure, dropping it switches off whatever was switched on.
        started.map(|()| subscription)
    }

    /// Work that is still running is not in the result, so wait for the GPU first.
    pub fn finish(self) -> Result<Recorded, CuptiError> {
        // SAFETY: the argument is a plain flag.
        self.cupti.check(unsafe { (self.cupti.flush_all)(FORCED) })?;
        Ok(lock(&SUBSCRIBERS).get_mut(&self.number).map(std::mem::take).unwrap_or_default())
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let _control = lock(&CONTROL);
        lock(&SUBSCRIBERS).remove(&self.number);
        if lock(&SUBSCRIBERS).is_empty() {
            // SAFETY: the arguments are plain values. The flush keeps leftovers from the next subscriber.
            unsafe {
                KINDS.iter().for_each(|&kind| _ = (self.cupti.disable)(kind));
                (self.cupti.flush_all)(FORCED);
            }
        }
    }
}
