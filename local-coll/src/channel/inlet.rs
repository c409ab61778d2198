//! The receiving end of a ring. It never blocks: each call does what can be done now.

use std::sync::{
    Arc,
    atomic::{
        Ordering::{Relaxed, SeqCst},
        fence,
    },
};

use device_backend::{Address, Imported};

use super::{
    TensorSpec,
    devices::{Background, note_no_ipc},
    memory::{Bytes, Incoming, OnDevice},
    port::{End, Transfer},
    ring::{Cursor, Frame, Ring, nonsense},
    rings::{RingId, Rings},
};
use crate::{
    Error, Result,
    error::require,
    memory::Memory,
    message::{DeviceBytes, Name, Progress},
    transport::{
        network::{Relay, Uplink},
        shm::tuning,
    },
};

#[derive(Debug, Default)]
pub(super) struct Inlet {
    ring_id: Option<RingId>,
    /// For [`Rings::attach`].
    seen: usize,
    taken: Cursor,
    /// The bytes that have been taken of a message that has begun.
    received: Option<usize>,
    /// Taken once the device has copied that many bytes of it.
    copying: Option<(Frame, usize)>,
    /// The sender's memory, if this message comes through it.
    import: Option<Arc<Background<Imported>>>,
    /// Used instead of the fields above on the network route.
    relay: Relay,
}

pub(super) struct Receiving<M> {
    expected: Option<Arc<TensorSpec>>,
    /// The message's type and shape, set once `memory` has room for it.
    spec: Option<TensorSpec>,
    pub(super) memory: M,
}

impl<M: Incoming> Receiving<M> {
    #[inline]
    pub(super) fn new(expected: Option<Arc<TensorSpec>>, memory: M) -> Self {
        Self { expected, spec: None, memory }
    }

    /// Returns the message's type and shape, or the transfer's error.
    #[inline]
    pub(super) fn outcome(&mut self, result: Result<()>) -> Result<TensorSpec> {
        result.and_then(|()| self.spec.take().ok_or_else(nonsense))
    }

    #[inline]
    fn accept(&mut self, name: &Name, found: TensorSpec) -> Result<()> {
        let fit = match &self.expected {
            Some(expected) if **expected != found => Err(expected.to_string()),
            _ => self.memory.make_room(&found)?,
        };
        match fit {
            Ok(()) => self.spec = Some(found),
            Err(expected) => {
                return Err(Error::Unexpected {
                    key: name.key().into(),
                    expected,
                    found: found.into(),
                });
            }
        }
        Ok(())
    }
}

impl<M: Incoming> Transfer for Receiving<M> {
    type End = Inlet;

    #[inline]
    fn advance(&mut self, rings: &Rings, name: &Name, inlet: &mut Inlet) -> Result<Progress> {
        if inlet.ring_id.is_none() {
            inlet.ring_id = rings.attach(name.peer, &name.bytes, &mut inlet.seen)?;
            inlet.taken =
                inlet.ring_id.map(|ring_id| rings.ring(ring_id).taken()).unwrap_or_default();
        }
        let Some(ring_id) = inlet.ring_id else { return Ok(Progress::Stuck) };
        let ring = rings.ring(ring_id);
        // Read this flag before the frame, so that everything which the sender pushed before it gave up
        // is still received.
        let is_broken = ring.is_broken();
        let Some((frame, first)) = ring.frame(inlet.taken)? else {
            return if is_broken {
                Err(Error::PeerFailed { rank: name.peer })
            } else {
                Ok(Progress::Stuck)
            };
        };
        match (first, inlet.received) {
            (Some(found), None) if self.spec.is_none() => self.accept(name, found)?,
            (Some(_), None) | (None, Some(_)) => {}
            _ => return Err(nonsense()),
        }
        let (Some(spec), Some(bytes)) = (&self.spec, self.memory.bytes()) else {
            return Ok(Progress::Done);
        };

        let context = InletContext { rings, ring_id, ring, peer: name.peer, total: spec.bytes() };
        let done = inlet.received.unwrap_or(0);
        let (start, len) = match frame {
            Frame::Inline => match inlet.taken.next_inline(spec.shape().len()) {
                (start, room) if inlet.received.is_none() && context.total <= room => {
                    (start, context.total)
                }
                _ => return Err(nonsense()),
            },
            Frame::Data(len) => (inlet.taken.next_data().0, len),
            Frame::Offer => (0, 0),
            Frame::Ipc { offset, len } => (offset, len),
        };
        if len > context.total - done {
            return Err(nonsense());
        }
        match (bytes, frame) {
            (Bytes::Device(data), _) => {
                return inlet.receive_on_device(&context, data, frame, start, len);
            }
            (Bytes::Host(_), Frame::Ipc { .. }) => return Err(nonsense()),
            (Bytes::Host(_), Frame::Offer) => ring.answer(false),
            (Bytes::Host(data), _) => {
                require!(data.len() >= context.total, "a buffer shrank while it was received into");
                let stores = tuning::stores(context.total, false);
                data.part(done, len).fill(ring.0.part(start, len).source(), stores);
            }
        }
        Ok(inlet.take(&context, frame, len))
    }

    fn relay(&mut self, uplink: &Uplink, name: &Name, relay: &mut Relay) -> Result<Progress> {
        if self.spec.is_none() {
            let Some(found) = relay.look(uplink, name)? else { return Ok(Progress::Queued) };
            self.accept(name, found.clone())?;
        }
        match (&self.spec, self.memory.bytes()) {
            (Some(spec), Some(bytes)) => relay.receive((uplink, name), spec.bytes(), bytes),
            _ => Ok(Progress::Done),
        }
    }

    fn is_pointless(&self) -> bool {
        self.memory.is_pointless()
    }

    fn settle(&mut self) {
        if let Some(Bytes::Device(data)) = self.memory.bytes() {
            data.settle();
        }
    }
}

struct InletContext<'a> {
    rings: &'a Rings,
    ring_id: RingId,
    ring: Ring<'a>,
    peer: usize,
    total: usize,
}

impl Inlet {
    /// Gives the frame's room back to the sender.
    #[inline]
    fn take(&mut self, context: &InletContext<'_>, frame: Frame, len: usize) -> Progress {
        self.taken = self.taken.after(frame);
        context.ring.set_taken(self.taken);
        context.rings.notify(context.peer);
        if *self.received.insert(self.received.unwrap_or(0) + len) < context.total {
            return Progress::Moved;
        }
        self.received = None;
        if self.import.take().is_some() {
            context.rings.member.counters.ipc_messages.fetch_add(1, Relaxed);
        }
        Progress::Done
    }

    /// `start` is an offset in the ring, or for [`Frame::Ipc`] in the sender's memory.
    fn receive_on_device(
        &mut self,
        context: &InletContext<'_>,
        data: &mut OnDevice,
        frame: Frame,
        start: usize,
        len: usize,
    ) -> Result<Progress> {
        let InletContext { rings, ring_id, ring, peer, .. } = *context;
        if !data.is_idle()? {
            return Ok(Progress::Polling);
        }
        if let Some((frame, len)) = self.copying.take() {
            // A sender that has given up or gone may have reused or lost its memory.
            fence(SeqCst);
            return match frame {
                Frame::Ipc { .. } if ring.is_broken() => Err(Error::PeerFailed { rank: peer }),
                Frame::Ipc { .. } if rings.member.control.has_gone(peer) => {
                    Err(rings.farewell(peer))
                }
                _ => Ok(self.take(context, frame, len)),
            };
        }
        let source = match frame {
            // Its memory must not be touched then.
            Frame::Offer | Frame::Ipc { .. } if rings.member.control.has_gone(peer) => {
                return Ok(Progress::Stuck);
            }
            Frame::Offer => {
                let import = data.copier(rings)?.import(peer, ring.handle());
                let Some(outcome) = import.result() else { return Ok(Progress::Polling) };
                if rings.member.control.has_gone(peer) {
                    return Ok(Progress::Stuck);
                }
                let is_imported = outcome.inspect_err(|error| note_no_ipc(rings, error)).is_ok();
                ring.answer(is_imported);
                self.import = is_imported.then_some(import);
                return Ok(self.take(context, frame, 0));
            }
            Frame::Ipc { .. } => {
                let memory = self.import.as_ref().and_then(|import| import.result()?.ok());
                let is_inside =
                    |memory: &&Imported| start <= memory.len() && len <= memory.len() - start;
                Address::Device(memory.filter(is_inside).ok_or_else(nonsense)?.ptr().add(start))
            }
            _ if len == 0 => return Ok(self.take(context, frame, 0)),
            _ => match data.copier(rings)?.pinned(rings, ring_id, start)? {
                Some(pinned) => pinned,
                None => return Ok(Progress::Polling),
            },
        };
        // SAFETY: the source has been checked to have that length. It stays pinned or imported
        // while a transfer holds this end.
        unsafe { data.start_copy(rings, true, self.received.unwrap_or(0), source, len) }?;
        self.copying = Some((frame, len));
        Ok(Progress::Moved)
    }
}

impl End for Inlet {
    fn relay(&mut self) -> &mut Relay {
        &mut self.relay
    }

    fn abandon(&mut self, rings: &Rings) -> bool {
        (self.copying, self.import) = (None, None);
        let ring_id = self.ring_id.filter(|_| self.received.is_some());
        ring_id.inspect(|&ring_id| rings.ring(ring_id).mark_broken(true)).is_some()
    }

    fn release(&mut self, rings: &Rings, _: &Name) -> bool {
        self.rest(rings);
        true
    }

    /// Lets the sender take the ring back. The next transfer looks for it again.
    fn rest(&mut self, rings: &Rings) {
        if let Some(ring_id) = self.ring_id.take() {
            rings.detach(ring_id);
            self.seen = 0;
        }
    }
}
