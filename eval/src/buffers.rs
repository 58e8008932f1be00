//! Memory for results. While a network runs, what one layer frees serves the next, since fresh pages
//! cost more than most layers' arithmetic.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytemuck::Pod;
use bytes::Bytes;
use memmap2::MmapMut;
use trtforge_tensor::{DType, Tensor};

pub const CACHE_LINE: usize = 64;
/// The allocator reuses smaller blocks well.
const SMALLEST_REUSED: usize = 32 << 10;
const HUGE_PAGE: usize = 2 << 20;
const MOST_FREE: usize = 32;
/// A result may take a buffer of up to this many times its size.
const MOST_SLACK: usize = 2;

static RUNS: AtomicUsize = AtomicUsize::new(0);
/// From the least recently freed. Nobody waits for it, as a fork may have copied it locked.
static FREE: Mutex<Vec<Memory>> = Mutex::new(Vec::new());

/// Buffers are reused while one of these lives, and given back to the system when the last one ends.
/// Each run has one. Hold another across a series of runs.
pub struct Reuse(());

impl Reuse {
    pub fn start() -> Self {
        RUNS.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for Reuse {
    fn drop(&mut self) {
        if RUNS.fetch_sub(1, Relaxed) == 1 {
            drop(FREE.try_lock().map(|mut free| std::mem::take(&mut *free)));
        }
    }
}

enum Memory {
    Heap(Vec<u8>),
    Pages(MmapMut),
}

impl Memory {
    /// Huge pages, which are resident as a whole, hold the first `huge` bytes.
    fn new(size: usize, huge: usize) -> Self {
        let pages = (huge > 0).then(|| MmapMut::map_anon(size.next_multiple_of(HUGE_PAGE)));
        let Some(Ok(pages)) = pages else { return Self::Heap(vec![0; size]) };
        #[cfg(target_os = "linux")]
        let _ = pages.advise_range(memmap2::Advice::HugePage, 0, huge);
        Self::Pages(pages)
    }

    fn reused(size: usize) -> Option<Self> {
        let mut free = FREE.try_lock().ok()?;
        let fits = |memory: &Self| (size..=size * MOST_SLACK).contains(&memory.bytes().len());
        let found = free.iter().rposition(fits).map(|at| free.remove(at));
        if found.is_none() {
            // A tensor that grows in a loop would leave one buffer of each size.
            free.retain(|memory| !(size / MOST_SLACK..size).contains(&memory.bytes().len()));
        }
        found
    }

    fn bytes(&self) -> &[u8] {
        match self {
            Self::Heap(bytes) => bytes,
            Self::Pages(pages) => pages,
        }
    }
}

/// Starts at a cache line, and holds whatever was there before.
pub struct Buffer {
    memory: Memory,
    start: usize,
    size: usize,
}

impl Buffer {
    pub fn of<T>(count: usize) -> Self {
        let size = count * size_of::<T>();
        let padded = size + CACHE_LINE;
        let reused = (padded >= SMALLEST_REUSED).then(|| Memory::reused(padded)).flatten();
        let huge = if padded >= HUGE_PAGE / 2 { padded.next_multiple_of(HUGE_PAGE) } else { 0 };
        Self::within(reused.unwrap_or_else(|| Memory::new(padded, huge)), size)
    }

    /// A copy for keeping, which holds no more memory than it needs.
    pub fn tight_copy(x: &Tensor) -> Tensor {
        let (size, huge) = (x.size(), x.size() / HUGE_PAGE * HUGE_PAGE);
        let mut copy = Self::within(Memory::new(size + CACHE_LINE, huge), size);
        copy.elements().copy_from_slice(x.bytes());
        copy.into_tensor(x.dtype(), x.shape())
    }

    fn within(memory: Memory, size: usize) -> Self {
        Self { start: memory.bytes().as_ptr().addr().wrapping_neg() % CACHE_LINE, memory, size }
    }

    pub fn elements<T: Pod>(&mut self) -> &mut [T] {
        let bytes: &mut [u8] = match &mut self.memory {
            Memory::Heap(bytes) => bytes,
            Memory::Pages(pages) => pages,
        };
        bytemuck::cast_slice_mut(&mut bytes[self.start..][..self.size])
    }

    pub fn into_tensor(self, dtype: DType, shape: &[usize]) -> Tensor {
        Tensor::from_bytes(dtype, shape.to_vec(), Bytes::from_owner(self))
            .expect("the buffer fills the shape")
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.memory.bytes()[self.start..][..self.size]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.memory.bytes().len() >= SMALLEST_REUSED
            && RUNS.load(Relaxed) > 0
            && let Ok(mut free) = FREE.try_lock()
        {
            if free.len() == MOST_FREE {
                free.remove(0);
            }
            free.push(std::mem::replace(&mut self.memory, Memory::Heap(Vec::new())));
        }
    }
}
