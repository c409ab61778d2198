//! Tests each device's row kernels on a known pattern before they are used.

use std::sync::{Arc, Mutex};

use super::{Fetching, Gather, IndexType, Mishap, Shape, Slots, Table};
use crate::{
    Device, DeviceMemory, DevicePtr, Error, Result,
    backend::RowKernels,
    codec::{
        Recipe,
        gpu::{slots::Slots as Pool, trial::pattern},
    },
    contract::ability::ROWS,
    sync::lock,
};

/// A device that has been tried. It keeps the trial's memory, since a free would wait for kernels.
struct Tried {
    books: DeviceMemory,
    verdict: Result<Arc<Pool>>,
}

static TRIED: Mutex<Vec<Tried>> = Mutex::new(Vec::new());

const ROWS_TRIED: usize = 6;
const SLOTS: usize = 2;
/// The indices of each call, with its hits and misses. They have repeats, too few slots, an eviction
/// of the right row, a skipped index and a bad one.
const CALLS: [(&[i64], [u64; 2]); 3] =
    [(&[0, 3, 5, 0, 1, -1], [0, 4]), (&[3, 2, 4, 9, 4], [1, 2]), (&[2, 3], [2, 0])];

/// Tests the device's `kernels`, once, and returns the pinned memory through which they report.
pub(super) fn pool_if_trusted(device: &Device, kernels: &dyn RowKernels) -> Result<Arc<Pool>> {
    let wrapped = kernels.wrapped().map(Device::row_fetching).transpose()?;
    if let Some(pool) = wrapped.and_then(|it| it.pool) {
        return Ok(pool);
    }
    if let Some(tried) = lock(&TRIED).iter().find(|it| it.books.device() == device) {
        return tried.verdict.clone();
    }
    // `TRIED` isn't locked here, since pinning takes the driver lock. Threads that race only repeat the
    // test.
    let (pool, plain) = (Pool::new(device), pattern());
    let shape = Shape::new(ROWS_TRIED, plain.len() / ROWS_TRIED)?;
    let books = device.alloc(shape.books_len())?;
    let verdict = match passes(&pool, &books, shape, &plain[..ROWS_TRIED * shape.row_len])? {
        true => Ok(pool),
        false => {
            let reason = format!("it got a known pattern wrong on {}", device.description());
            Err(Error::Unsupported { ability: ROWS, reason })
        }
    };
    lock(&TRIED).push(Tried { books, verdict: verdict.clone() });
    verdict
}

fn passes(pool: &Arc<Pool>, books: &DeviceMemory, shape: Shape, plain: &[u8]) -> Result<bool> {
    let (device, recipe, len) = (books.device(), Recipe::survey(plain), shape.row_len);
    let (stream, layout) = (device.stream()?, recipe.layout());
    let mut stored = pool.pinned(layout.stored_len(), 0)?;
    recipe.encode(plain, 0..layout.stored_len(), stored.bytes())?;
    let (host, cut) = (DevicePtr::of_host(stored.host_ptr()).addr(), 4096);
    let extents = vec![(host, cut), (host + cut as u64, layout.stored_len() - cut)];
    let table = Table { extents, layout: Some(layout.clone()) };
    let fetching = Fetching { device: device.clone(), pool: Some(pool.clone()) };
    // SAFETY: both outlive the waits below, and a slot of the pool is a multiple of 16 bytes.
    let fetcher = unsafe { fetching.start(&stream, shape, table, books.ptr()) }?;
    let (memory, mishaps) = (pool.pinned(shape.slots_len(SLOTS), 0)?, fetcher.mishaps()?);
    let slots = Slots { memory: memory.device_ptr(), count: SLOTS, generation: 0 };

    for (indices, counts) in CALLS {
        let (mut named, mut out) =
            (pool.pinned(8 * indices.len(), 0)?, pool.pinned(len * indices.len(), 0xa5)?);
        named
            .bytes()
            .copy_from_slice(&Vec::from_iter(indices.iter().flat_map(|it| it.to_ne_bytes())));
        let gather =
            Gather::new(named.device_ptr(), IndexType::I64, indices.len(), out.device_ptr());
        // SAFETY: all of it lies apart, and outlives the wait.
        let queued =
            unsafe { fetcher.gather(stream.raw(), &gather.skip_negative(true), slots, &mishaps) };
        stream.synchronize().and(queued)?;

        let row_of = |index: i64| plain.chunks(len).nth(usize::try_from(index).ok()?);
        let is_right = |(found, &index): (&[u8], &i64)| match row_of(index) {
            Some(row) => found == row,
            None => found.iter().all(|&byte| byte == if index == -1 { 0xa5 } else { 0 }),
        };
        let bad = indices.iter().find(|&&it| it != -1 && row_of(it).is_none());
        let stats = fetcher.tally().read();
        if !out.bytes().chunks(len).zip(indices).all(is_right)
            || [stats.last_hits, stats.last_misses] != counts
            || mishaps.take() != bad.copied().map(Mishap::BadIndex)
        {
            return Ok(false);
        }
    }
    Ok(true)
}
