//! A server's tensors, divided into a slot of 64 scattered pieces for each page.

use std::mem;

use device_backend::{Address, Device, DeviceMemory, DevicePtr, Stream};

use crate::{
    Result,
    pattern::{PIECE as TENSOR_LEN, Pattern},
    tiers::kv_pages::{PAGE_LEN, PIECE_LEN},
};

type Slot = Vec<DeviceMemory>;

pub(super) struct Slots {
    /// By page. Together they keep the tensors.
    slots: Vec<Slot>,
    /// The page of each piece, through the tensors, which repeats after one for each page.
    pages: Vec<usize>,
    tensors: Vec<DevicePtr>,
    pattern: Pattern,
    stream: Stream,
}

impl Slots {
    /// They hold `size` random bytes.
    pub(super) fn new(device: &Device, size: usize) -> Result<Self> {
        let (stream, pattern, count) = (device.stream()?, Pattern::new(), size / PAGE_LEN);
        let mut pages: Vec<_> = (0..count).collect();
        fastrand::shuffle(&mut pages);
        let (mut slots, mut tensors) = (Vec::new(), Vec::new());
        slots.resize_with(count, Slot::new);
        let mut next_pages = pages.iter().cycle();
        for number in 0..size / TENSOR_LEN {
            let mut tensor = device.alloc(TENSOR_LEN)?;
            stream.write(&mut tensor, pattern.piece(number))?;
            tensors.push(tensor.ptr());
            for (piece, &page) in tensor.split(PIECE_LEN)?.into_iter().zip(&mut next_pages) {
                slots[page].push(piece);
            }
        }
        Ok(Self { slots, pages, tensors, pattern, stream })
    }

    pub(super) fn len(&self) -> usize {
        self.pages.len()
    }

    /// `work` must give every slot back. If it fails, the tensors are gone.
    pub(super) fn lend(
        &mut self,
        work: impl FnOnce(Vec<Slot>, &Stream) -> Result<Vec<Slot>>,
    ) -> Result {
        let tensors = mem::take(&mut self.tensors);
        self.slots = work(mem::take(&mut self.slots), &self.stream)?;
        self.tensors = tensors;
        Ok(())
    }

    /// Zeroes them, so that an earlier round's bytes can't pass for the next's.
    pub(super) fn wipe(&self) -> Result {
        // SAFETY: the slots keep the tensors, and nothing else uses those until the wait below.
        let fill = |&tensor| unsafe { self.stream.fill_raw(tensor, 0, TENSOR_LEN) };
        let queued = self.tensors.iter().try_for_each(fill);
        Ok(self.stream.synchronize().and(queued)?)
    }

    /// Checks that the slots of the chosen pages hold what they did at first.
    pub(super) fn verify(&self, is_chosen: impl Fn(usize) -> bool) -> Result {
        let found = self.stream.device().pinned(TENSOR_LEN)?;
        let mut pages = self.pages.iter().cycle();
        for (number, &tensor) in self.tensors.iter().enumerate() {
            let (to, from) = (Address::Host(found.host_ptr()), Address::Device(tensor));
            // SAFETY: both have that length, and outlive the wait.
            let queued = unsafe { self.stream.copy_raw(to, from, TENSOR_LEN) };
            self.stream.synchronize().and(queued)?;
            let pieces = found.chunks(PIECE_LEN).zip(self.pattern.piece(number).chunks(PIECE_LEN));
            for ((found, expected), &page) in pieces.zip(&mut pages) {
                if is_chosen(page) && found != expected {
                    return Err(format!("page {page} holds the wrong bytes").into());
                }
            }
        }
        Ok(())
    }
}
