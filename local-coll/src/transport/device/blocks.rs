//! Every rank's staging block, at this rank's addresses, and how the ranks hand them round.

use std::{
    ptr::{self, NonNull},
    sync::Arc,
};

use device_backend::{Address, Device, DevicePtr, Stream};

use super::{
    ipc,
    packed_handle::PackedHandle,
    probe::{self, Means},
};
use crate::{
    DeviceError, Error, GroupBuffer, Result,
    memory::{Memory, region::Writable, span::Source},
    transport::shm::{Link, Tray, heap::Windows},
};

/// Processes that share a GPU take turns on it, so a round costs some 100 µs whatever its size.
const HALF_ON_GPU: usize = 16 << 20;
/// Small enough for the CPU to find in a cache what a peer has just written.
const HALF_ON_HOST: usize = 2 << 20;

/// Dropping them takes the driver lock, and may wait for every kernel on the device.
pub(super) struct Blocks {
    starts: Vec<Address>,
    half_len: usize,
    _owners: Vec<Box<dyn Send + Sync>>,
}

impl Blocks {
    pub(super) fn half_len(&self) -> usize {
        self.half_len
    }

    /// Whether they are shared host memory, and not the devices'.
    pub(super) fn is_on_host(&self) -> bool {
        matches!(self.starts[0], Address::Host(_))
    }

    /// What a rank stages in for that round.
    pub(super) fn half(&self, rank: usize, round: usize) -> Writable<'_> {
        // SAFETY: both constructors check that each block has two halves, which its owner keeps.
        let block = unsafe { Writable::from_raw(self.starts[rank], 2 * self.half_len) };
        block.nth(round % 2, self.half_len)
    }

    /// Blocks in device memory, or else why some rank can't have them. All ranks find the same.
    pub(super) fn exported(link: &mut Link, device: &Device) -> Result<Result<Self, String>> {
        let half_len = if device.is_host() { HALF_ON_HOST } else { HALF_ON_GPU };
        let allowed = ipc::require(link.member.settings.device_ipc);
        let own = allowed.and_then(|()| device.alloc_exported(2 * half_len)).and_then(|own| {
            PackedHandle::new(&own.handle().to_bytes())?.write(link.outbox(Tray::Slot));
            Ok(own)
        });
        let own = match link.agree(own.map_err(|error| error.to_string()), "export memory")? {
            Ok(own) => own,
            Err(reason) => return Ok(Err(reason)),
        };

        let mut starts = vec![Address::Device(own.ptr()); link.size()];
        let mut owners: Vec<Box<dyn Send + Sync>> = vec![Box::new(own)];
        let imported = link.peers().try_for_each(|peer| {
            let handle = PackedHandle::read(link.inbox(Tray::Slot, peer));
            let block = handle.unpack().and_then(|handle| device.import(&handle));
            let block = block.map_err(|error| format!("importing from rank {peer}: {error}"))?;
            if block.len() != 2 * half_len {
                return Err(format!(
                    "rank {peer} stages {} bytes, not {}",
                    block.len(),
                    2 * half_len
                ));
            }
            starts[peer] = Address::Device(block.ptr());
            owners.push(Box::new(block));
            Ok(())
        });
        let imported = link.agree(imported, "import its peers' memory")?;
        Ok(imported.map(|()| Self { starts, half_len, _owners: owners }))
    }

    /// Whether every rank reads the right bytes from each peer's exported block, by all those means.
    pub(super) fn probe(
        &self,
        link: &mut Link,
        stream: &Stream,
        means: &[Means],
    ) -> Result<Result<(), String>> {
        if link.size() == 1 {
            return Ok(Ok(()));
        }
        let half = |rank, round| -> DevicePtr {
            self.half(rank, round).readable().device_ptr().expect("the blocks are exported")
        };
        // SAFETY: a half is longer than a pattern, and no round has begun.
        unsafe { probe::write(stream, half(link.rank, 0)) }?;
        link.step()?;
        let mut outcome = Ok(());
        'peers: for peer in link.peers() {
            for &means in means {
                link.check_trouble()?;
                // SAFETY: as above. The peers read only this rank's other half.
                match unsafe { probe::check(stream, half(peer, 0), half(link.rank, 1), means) } {
                    Err(error @ DeviceError::Unsupported { .. }) => {
                        outcome = Err(format!("reading from rank {peer}: {error}"));
                        break 'peers;
                    }
                    checked => checked?,
                }
            }
        }
        link.agree(outcome, "read a test pattern from its peers' memory")
    }

    /// Blocks in group buffers, which every rank registers with its device.
    pub(super) fn shared(link: &mut Link, device: &Device) -> Result<Self> {
        let (heap, len) = (link.member.heap.clone(), 2 * HALF_ON_HOST);
        let own = GroupBuffer::<u8>::new(&heap, len)?;
        let offset = heap.locate(&Source::new(&own).addresses());
        let offset = offset.expect("a group buffer lies in its heap");
        link.outbox(Tray::Slot).set_word(0, offset);
        link.step()?;

        let mut offsets = vec![offset; link.size()];
        link.peers().for_each(|peer| offsets[peer] = link.inbox(Tray::Slot, peer).word(0));
        let mut windows = Windows::new(&heap, link.size());
        for (rank, &offset) in offsets.iter().enumerate() {
            if !offset.is_multiple_of(256) {
                return Err(Error::Corrupt {
                    reason: format!("rank {rank} stages at byte {offset}"),
                });
            }
            windows.reach(rank, offset, len)?;
        }
        let memory = Arc::new((windows, own));
        let (mut starts, mut owners) = (Vec::new(), Vec::<Box<dyn Send + Sync>>::new());
        for (rank, offset) in offsets.into_iter().enumerate() {
            let start = memory.0.share(rank).part(offset, len).addresses().start;
            let start = ptr::with_exposed_provenance_mut(start);
            let range = NonNull::new(ptr::slice_from_raw_parts_mut(start, len));
            let range = range.expect("a mapping isn't at null");
            // SAFETY: the window reaches that far, and the owner keeps it as it is.
            owners.push(Box::new(unsafe { device.register_raw(range, memory.clone()) }?));
            starts.push(Address::Host(start));
        }
        Ok(Self { starts, half_len: HALF_ON_HOST, _owners: owners })
    }
}
