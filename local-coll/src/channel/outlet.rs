//! The sending end of a ring. It never blocks: each call does what can be done now.

use std::{
    borrow::Borrow,
    collections::VecDeque,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use device_backend::Address;
use pool_alloc::Extent;

use super::{
    TensorSpec,
    devices::{Copier, IPC_CHUNK, note_no_ipc},
    lock,
    memory::{Bytes, OnDevice, Outgoing},
    overwriting::Overwriter,
    port::{End, Transfer},
    ring::{Cursor, DATA_LEN, FRAMES, Frame, Ring},
    rings::{RingId, Rings},
};
use crate::{
    Error, Result,
    error::require,
    memory::{Memory, span::Source},
    message::{DeviceBytes, Name, Progress},
    transport::network::{Relay, Uplink},
};

/// A message is cut into this many frames, so that the receiver copies one while the next is
/// written, but within these lengths.
const PIPELINE: usize = 8;
const FRAME_LENS: [usize; 2] = [8 << 10, DATA_LEN / 4];

/// Each copy by a device costs some microseconds, so its frames are longer.
const DEVICE_FRAME_LEN: usize = DATA_LEN / 2;

#[derive(Debug, Default)]
pub(super) struct Outlet {
    ring_id: Option<RingId>,
    pushed: Cursor,
    /// How far the receiver had read when this end last checked.
    taken: Cursor,
    /// The bytes that have been pushed of a message that has begun.
    sent: Option<usize>,
    /// Pushed once the device has copied its data.
    copying: Option<Frame>,
    transport: Transport,
    overwriter: Overwriter,
    /// Used instead of the fields above on the network route.
    relay: Relay,
}

#[derive(Debug, Default)]
enum Transport {
    #[default]
    Ring,
    Offered,
    /// With each part of the staging memory that is in use, and the number of its frame.
    Ipc(Arc<Copier>, VecDeque<(usize, Extent)>),
}

pub(super) struct Sending<S, M> {
    pub(super) spec: S,
    pub(super) memory: M,
}

impl<S: Borrow<TensorSpec>, M: Outgoing> Transfer for Sending<S, M> {
    type End = Outlet;

    #[inline]
    fn advance(&mut self, rings: &Rings, name: &Name, outlet: &mut Outlet) -> Result<Progress> {
        let ring_id = match outlet.ring_id {
            Some(ring_id) => ring_id,
            None => *outlet.ring_id.insert(rings.open(&name.bytes)?),
        };
        let context = OutletContext {
            rings,
            ring_id,
            ring: rings.ring(ring_id),
            peer: name.peer,
            spec: self.spec.borrow(),
        };
        if context.ring.is_broken() {
            return Err(Error::PeerFailed { rank: name.peer });
        }
        // In the middle of a message, a receiver that has gone may still have received all of it.
        if outlet.sent.is_none() && rings.member.control.has_gone(name.peer) {
            return Err(rings.farewell(name.peer));
        }
        match self.memory.bytes() {
            Bytes::Host(data) => outlet.send_from_host(&context, data),
            Bytes::Device(data) => outlet.send_from_device(&context, data),
        }
    }

    fn relay(&mut self, uplink: &Uplink, name: &Name, relay: &mut Relay) -> Result<Progress> {
        relay.send((uplink, name), self.spec.borrow(), self.memory.bytes())
    }

    fn settle(&mut self) {
        if let Bytes::Device(data) = self.memory.bytes() {
            data.settle();
        }
    }
}

struct OutletContext<'a> {
    rings: &'a Rings,
    ring_id: RingId,
    ring: Ring<'a>,
    peer: usize,
    spec: &'a TensorSpec,
}

impl Outlet {
    #[inline]
    fn has_room(&mut self, ring: Ring<'_>, frame: Frame) -> bool {
        let after = self.pushed.after(frame);
        let fits = |taken: Cursor| {
            after.frames.wrapping_sub(taken.frames) <= FRAMES
                && after.bytes.wrapping_sub(taken.bytes) <= DATA_LEN
        };
        fits(self.taken) || {
            self.taken = ring.taken();
            fits(self.taken)
        }
    }

    /// Pushes a frame that has `len` bytes of the message, and says whether that was the last of them.
    #[inline]
    fn push(&mut self, context: &OutletContext<'_>, frame: Frame, len: usize) -> bool {
        context.ring.push(self.pushed, frame, self.sent.is_none().then_some(context.spec));
        self.pushed = self.pushed.after(frame);
        context.rings.notify(context.peer);
        *self.sent.insert(self.sent.unwrap_or(0) + len) == context.spec.bytes()
    }

    #[inline]
    fn conclude(&mut self, context: &OutletContext<'_>, is_done: bool) -> Progress {
        if !is_done {
            return Progress::Moved;
        }
        self.sent = None;
        if let Transport::Ipc(..) = std::mem::take(&mut self.transport) {
            context.rings.member.counters.ipc_messages.fetch_add(1, Relaxed);
        }
        Progress::Done
    }

    #[inline]
    fn send_from_host(
        &mut self,
        context: &OutletContext<'_>,
        data: Source<'_>,
    ) -> Result<Progress> {
        let (total, sent) = (context.spec.bytes(), self.sent.unwrap_or(0));
        require!(data.len() == total, "a buffer changed its length while it was sent");
        let (frame, start, len) = match self.pushed.next_inline(context.spec.shape().len()) {
            (start, room) if total <= room => (Frame::Inline, start, total),
            _ => {
                let (start, room) = self.pushed.next_data();
                let usual =
                    (total / PIPELINE).next_multiple_of(64).clamp(FRAME_LENS[0], FRAME_LENS[1]);
                let len = usual.min(room).min(total - sent);
                (Frame::Data(len), start, len)
            }
        };
        if !self.has_room(context.ring, frame) {
            return Ok(Progress::Stuck);
        }
        self.overwriter.fill(
            context.ring.0.part(start, len),
            data.part(sent, len),
            context.rings.is_amd,
        );
        let is_done = self.push(context, frame, len);
        Ok(self.conclude(context, is_done))
    }

    fn send_from_device(
        &mut self,
        context: &OutletContext<'_>,
        data: &mut OnDevice,
    ) -> Result<Progress> {
        if !data.is_idle()? {
            return Ok(Progress::Polling);
        }
        let OutletContext { rings, ring_id, ring, spec, .. } = *context;
        match (self.copying.take(), &self.transport) {
            (Some(frame @ Frame::Data(len)), _) => {
                let is_done = self.push(context, frame, len);
                return Ok(self.conclude(context, is_done));
            }
            (Some(frame @ Frame::Ipc { len, .. }), _) => {
                self.push(context, frame, len);
                return Ok(Progress::Moved);
            }
            (_, Transport::Ipc(..)) => {
                if let Some(progress) = self.send_through_ipc(context, data)? {
                    return Ok(progress);
                }
            }
            (_, Transport::Offered) if ring.taken().frames != self.pushed.frames => {
                return Ok(Progress::Stuck);
            }
            (_, Transport::Offered) => {
                let ipc = Transport::Ipc(data.copier(rings)?, VecDeque::new());
                self.transport = if ring.wants_ipc() { ipc } else { Transport::Ring };
                return Ok(Progress::Moved);
            }
            (_, Transport::Ring) => {}
        }
        if spec.bytes() == 0 {
            return self.send_from_host(context, Source::EMPTY);
        }
        // What the ring can hold needn't wait for its receiver, and is no slower through the host.
        if self.sent.is_none() && spec.bytes() > DATA_LEN {
            match data.copier(rings)?.staging() {
                None => return Ok(Progress::Polling),
                Some(Err(error)) => note_no_ipc(rings, &error),
                Some(Ok(_)) if !self.has_room(ring, Frame::Offer) => return Ok(Progress::Stuck),
                Some(Ok(staging)) => {
                    ring.set_handle(&staging.handle);
                    self.push(context, Frame::Offer, 0);
                    self.transport = Transport::Offered;
                    return Ok(Progress::Moved);
                }
            }
        }

        let ((start, room), sent) = (self.pushed.next_data(), self.sent.unwrap_or(0));
        let len = DEVICE_FRAME_LEN.min(room).min(spec.bytes() - sent);
        if !self.has_room(ring, Frame::Data(len)) {
            return Ok(Progress::Stuck);
        }
        let Some(pinned) = data.copier(rings)?.pinned(rings, ring_id, start)? else {
            return Ok(Progress::Polling);
        };
        // SAFETY: the ring has that room, and stays pinned while `data` holds the copier.
        unsafe { data.start_copy(rings, false, sent, pinned, len) }?;
        self.copying = Some(Frame::Data(len));
        Ok(Progress::Moved)
    }

    /// The send ends only when the receiver has copied it all, since exported memory goes with its
    /// process. `None` while other keys have all of that memory: the next frame takes the ring.
    fn send_through_ipc(
        &mut self,
        context: &OutletContext<'_>,
        data: &mut OnDevice,
    ) -> Result<Option<Progress>> {
        let (sent, pushed) = (self.sent.unwrap_or(0), self.pushed.frames);
        let (len, taken) =
            (IPC_CHUNK.min(context.spec.bytes() - sent), context.ring.taken().frames);
        let Transport::Ipc(copier, parts) = &mut self.transport else {
            return Ok(Some(Progress::Moved));
        };
        let Some(staging) = copier.staging().transpose()? else { return Ok(None) };
        while let Some((_, part)) = parts.pop_front_if(|(frame, _)| *frame < taken) {
            lock(&staging.ranges).free(part);
        }
        if len == 0 && parts.is_empty() {
            return Ok(Some(self.conclude(context, true)));
        }
        let part = if len == 0 { None } else { lock(&staging.ranges).alloc(len as u64).ok() };
        let Some(part) = part else {
            return Ok((!parts.is_empty()).then_some(Progress::Stuck));
        };
        let offset = usize::try_from(part.offset()).unwrap_or(usize::MAX);
        parts.push_back((pushed, part));
        let target = Address::Device(staging.memory.ptr().add(offset));
        // SAFETY: the part is this message's, until the copy has ended and its frame has been taken.
        unsafe { data.start_copy(context.rings, false, sent, target, len) }?;
        self.copying = Some(Frame::Ipc { offset, len });
        Ok(Some(Progress::Moved))
    }
}

impl End for Outlet {
    fn relay(&mut self) -> &mut Relay {
        &mut self.relay
    }

    fn abandon(&mut self, rings: &Rings) -> bool {
        self.copying = None;
        let Some(ring_id) = self.ring_id.filter(|_| self.sent.is_some()) else { return false };
        rings.ring(ring_id).mark_broken(false);
        if let Transport::Ipc(copier, parts) = std::mem::take(&mut self.transport)
            && let Some(Ok(staging)) = copier.staging()
        {
            parts.into_iter().for_each(|(_, part)| _ = lock(&staging.ranges).free(part));
        }
        true
    }

    fn release_broken(&mut self, rings: &Rings, name: &Name) -> bool {
        let is_closed = |&mut ring_id: &mut RingId| {
            let ring = rings.ring(ring_id);
            (ring.is_given_up() || ring.is_broken() && rings.member.control.has_gone(name.peer))
                && rings.close(ring_id, &name.bytes, name.peer)
        };
        self.ring_id.take_if(is_closed).is_some()
    }

    fn release(&mut self, rings: &Rings, name: &Name) -> bool {
        self.ring_id.is_none_or(|ring_id| {
            let is_over = rings.ring(ring_id).taken() == self.pushed
                || rings.member.control.has_gone(name.peer);
            is_over && rings.close(ring_id, &name.bytes, name.peer)
        })
    }
}
