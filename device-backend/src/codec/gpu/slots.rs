//! Small pieces of pinned and device memory for launches. The pool grows by pages and never frees them,
//! since a free would wait for every kernel on the device.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, Weak},
};

use super::arguments::TURNS;
use crate::{Device, DeviceMemory, DevicePtr, PinnedMemory, Result, Stream, StreamId, sync::lock};

/// Pinned slots have a power of two of bytes, from a cache line to a page.
const SMALLEST: usize = 64;
const PINNED_PAGE: usize = 2 << 20;
const SIZES: usize = (PINNED_PAGE / SMALLEST).ilog2() as usize + 1;
const DEVICE_PAGE: usize = 1024 * TURNS;

/// A page, and an offset in it.
type Place<T> = (Arc<T>, usize);

/// One device's idle slots. No lock is held while it grows, since allocating takes the driver lock.
#[derive(Debug)]
pub(crate) struct Slots {
    device: Device,
    /// By size, the smallest first.
    pinned: Mutex<[Vec<Place<PinnedMemory>>; SIZES]>,
    /// Each with whether it has been cleared.
    turns: Mutex<Vec<(Place<DeviceMemory>, bool)>>,
    by_stream: Mutex<HashMap<StreamId, Weak<TurnsSlot>>>,
}

impl Slots {
    pub(crate) fn new(device: &Device) -> Arc<Self> {
        Arc::new(Self {
            device: device.clone(),
            pinned: Mutex::default(),
            turns: Mutex::default(),
            by_stream: Mutex::default(),
        })
    }

    /// `len` bytes of pinned memory, at most a page, which all hold `byte`.
    pub(crate) fn pinned(self: &Arc<Self>, len: usize, byte: u8) -> Result<PinnedSlot> {
        assert!(len <= PINNED_PAGE, "a slot of {len} bytes doesn't fit in a page");
        let size = len.div_ceil(SMALLEST).next_power_of_two().ilog2() as usize;
        let idle =
            (size..SIZES).find_map(|larger| Some((lock(&self.pinned)[larger].pop()?, larger)));
        let ((page, offset), found) = match idle {
            Some(idle) => idle,
            None => ((Arc::new(self.device.pinned(PINNED_PAGE)?), 0), SIZES - 1),
        };
        // A larger one is halved until it fits.
        for half in size..found {
            lock(&self.pinned)[half].push((page.clone(), offset + (SMALLEST << half)));
        }
        let mut slot = PinnedSlot { home: self.clone(), page, offset, size, len };
        slot.bytes().fill(byte);
        Ok(slot)
    }

    /// The slot for expansions that are queued on `stream` from now on. They run one after another,
    /// so they share one, and any number of them takes no more of the device's memory.
    ///
    /// # Safety
    ///
    /// The slot must be kept until the stream, which is this device's, has passed.
    pub(super) unsafe fn turns(self: &Arc<Self>, stream: &Stream) -> Result<Arc<TurnsSlot>> {
        let in_use = lock(&self.by_stream).get(&stream.id()).and_then(Weak::upgrade);
        if let Some(slot) = in_use {
            return Ok(slot);
        }
        let mut slot = self.idle_turns()?;
        if !slot.is_clear {
            // SAFETY: the range is this slot's alone, and the caller keeps that.
            unsafe { stream.fill_raw(slot.ptr(), 0, TURNS) }?;
            slot.is_clear = true;
        }
        let (slot, mut by_stream) = (Arc::new(slot), lock(&self.by_stream));
        by_stream.retain(|_, it| it.strong_count() > 0);
        by_stream.insert(stream.id(), Arc::downgrade(&slot));
        Ok(slot)
    }

    pub(super) fn idle_turns(self: &Arc<Self>) -> Result<TurnsSlot> {
        let idle = lock(&self.turns).pop();
        let ((page, offset), is_clear) = match idle {
            Some(idle) => idle,
            None => {
                let page = Arc::new(self.device.alloc(DEVICE_PAGE)?);
                let others = (TURNS..DEVICE_PAGE).step_by(TURNS);
                lock(&self.turns).extend(others.map(|offset| ((page.clone(), offset), false)));
                ((page, 0), false)
            }
        };
        Ok(TurnsSlot { home: self.clone(), page, offset, is_clear })
    }
}

/// A piece of pinned memory. Dropping it returns it to the idle slots.
#[derive(Debug)]
pub(crate) struct PinnedSlot {
    home: Arc<Slots>,
    page: Arc<PinnedMemory>,
    offset: usize,
    size: usize,
    len: usize,
}

impl PinnedSlot {
    pub(crate) fn device_ptr(&self) -> DevicePtr {
        self.page.device_ptr().add(self.offset)
    }

    /// Whether its first word, which a running kernel may be setting, is other than zero.
    pub(in crate::codec) fn is_raised(&self) -> bool {
        // SAFETY: every slot has an aligned word, and only `&mut self` gives a reference to it.
        unsafe { self.page.host_ptr().add(self.offset).cast::<u32>().read_volatile() != 0 }
    }

    pub(crate) fn host_ptr(&self) -> *mut u8 {
        self.page.host_ptr().wrapping_add(self.offset)
    }

    /// The slot's bytes. Don't call this while a kernel may be using them.
    pub(crate) fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the range lies in the page, and no other slot overlaps it.
        unsafe { std::slice::from_raw_parts_mut(self.page.host_ptr().add(self.offset), self.len) }
    }
}

impl Drop for PinnedSlot {
    fn drop(&mut self) {
        lock(&self.home.pinned)[self.size].push((self.page.clone(), self.offset));
    }
}

/// Device memory for one stream's expansions. Each finds it all zeros and leaves it so, and one
/// that fails to launch hasn't touched it. It goes back to the idle ones when it is dropped.
pub(in crate::codec) struct TurnsSlot {
    home: Arc<Slots>,
    page: Arc<DeviceMemory>,
    offset: usize,
    is_clear: bool,
}

impl TurnsSlot {
    pub(super) fn ptr(&self) -> DevicePtr {
        self.page.ptr().add(self.offset)
    }
}

impl Drop for TurnsSlot {
    fn drop(&mut self) {
        lock(&self.home.turns).push(((self.page.clone(), self.offset), self.is_clear));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Call, Faults};

    #[test]
    fn slots_in_use_lie_apart_and_are_used_again() -> Result<()> {
        let (device, faults) = Faults::wrap(&Device::host());
        let slots = Slots::new(&device);
        let mut pages = Vec::new();
        for _round in 0..3 {
            let take = |byte: u8| slots.pinned(usize::from(byte).pow(2) / 2 + 1, byte);
            let mut pinned = (0..=255).map(take).collect::<Result<Vec<_>>>()?;
            for (slot, byte) in pinned.iter_mut().zip(0..=255) {
                assert!(slot.bytes().iter().all(|&it| it == byte));
                assert!(slot.device_ptr().addr().is_multiple_of(64));
            }
            let turns = (0..1500).map(|_| slots.idle_turns()).collect::<Result<Vec<_>>>()?;
            let places = turns.iter().map(TurnsSlot::ptr);
            assert_eq!(places.collect::<std::collections::HashSet<_>>().len(), 1500);
            pages.push([Call::Register, Call::Alloc].map(|call| faults.calls(call)));
        }
        assert_eq!(pages, [[2, 2]; 3]);
        Ok(())
    }

    #[test]
    fn a_streams_expansions_share_a_slot_with_no_other_streams() -> Result<()> {
        let device = Device::host();
        let (slots, streams) = (Slots::new(&device), [device.stream()?, device.stream()?]);
        // SAFETY: the slots are kept until both streams have passed.
        let [first, other, again] =
            [0, 1, 0].map(|at| unsafe { slots.turns(&streams[at]) }.unwrap());
        streams.iter().try_for_each(Stream::synchronize)?;
        assert!(first.ptr() == again.ptr() && first.ptr() != other.ptr());
        Ok(())
    }
}
