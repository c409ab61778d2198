//! What a process holds, and whether that has grown.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    fs,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use memlane_cli::ram;
use serde::{Deserialize, Serialize};

use crate::Result;

/// Each measure, with the growth that warming up explains. The C library keeps freed memory, and
/// the stacks and arenas of threads that have ended. SQLite keeps two descriptors of a cache
/// that was closed while another had the directory open.
const MEASURES: [(&str, u64); 5] = [
    ("resident KiB", 32 << 10),
    ("heap KiB", 256),
    ("descriptors", 5),
    ("threads", 4),
    ("mappings", 64),
];

/// With fewer samples, a quarter of them could all be high by chance.
pub(crate) const LEAST_SAMPLES: usize = 32;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Footprint([u64; MEASURES.len()]);

impl Footprint {
    pub(crate) fn now() -> Result<Self> {
        // The kernel starts and ends io_uring's workers as it sees fit.
        let is_ours = |task: &fs::DirEntry| {
            fs::read(task.path().join("comm")).is_ok_and(|name| !name.starts_with(b"iou-"))
        };
        Ok(Self([
            ram::resident().ok_or("the kernel doesn't say what is resident")? >> 10,
            HEAP.0.load(Relaxed) as u64 >> 10,
            fs::read_dir("/proc/self/fd")?.count() as u64,
            fs::read_dir("/proc/self/task")?.flatten().filter(is_ours).count() as u64,
            fs::read_to_string("/proc/self/maps")?.lines().count() as u64,
        ]))
    }
}

/// Holds the least of the last quarter against the median of the first half, so that neither
/// warming up nor what comes and goes looks like growth. Returns a line for each measure.
pub(crate) fn judge(samples: &[Footprint]) -> Result<String> {
    let (early, late) = (&samples[..samples.len() / 2], &samples[samples.len() * 3 / 4..]);
    let mut lines = Vec::new();
    for (index, (name, slack)) in MEASURES.into_iter().enumerate() {
        let [(_, at_first), (least, at_last)] = [early, late].map(|samples| {
            let mut values: Vec<_> = samples.iter().map(|sample| sample.0[index]).collect();
            values.sort_unstable();
            (values[0], values[values.len() / 2])
        });
        let line = format!("{name}: a median of {at_first} at first, and {at_last} at last");
        if least > at_first + slack {
            return Err(format!("growth in {line}").into());
        }
        lines.push(line);
    }
    Ok(lines.join("\n"))
}

/// Counts the bytes in use, which shows a leak long before resident memory does.
struct Counting(AtomicUsize);

#[global_allocator]
static HEAP: Counting = Counting(AtomicUsize::new(0));

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        self.0.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(ptr, layout) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steady_rise_is_growth_and_spikes_are_not() {
        for (index, (name, slack)) in MEASURES.into_iter().enumerate() {
            let run = |value: &dyn Fn(u64) -> u64| {
                let sample = |n| std::array::from_fn(|at| if at == index { value(n) } else { 0 });
                judge(&(0..32).map(sample).map(Footprint).collect::<Vec<_>>())
            };
            assert!(run(&|n| n * slack / 4).unwrap_err().to_string().contains(name));
            assert!(run(&|n| n % 2 * n * slack).is_ok());
        }
    }
}
