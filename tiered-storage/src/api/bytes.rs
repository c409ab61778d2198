//! Copies between a buffer and ordinary memory, which take no lease.

use std::{ops::Range, sync::Arc};

use crate::{
    Buffer, Error, Pending, Result, Tier,
    copy::{BufferCopy, Space},
    file::Urgency,
    runtime::{Runtime, reply_to},
    scheduler::{Command, Via},
    space::footprint,
    state::Goal,
    transfer::{
        borrow::Borrowed, exchange::Exchange, on_cpu, on_disk::memory_of, spread::Joint, trace,
    },
};

/// A coded copy is read in parts of this size, since each part from disk needs a temporary buffer.
const WINDOW: usize = 64 << 20;
/// The calling thread copies up to this many bytes itself, which is quicker than waking another.
const SMALL: usize = 1 << 20;

/// # Ordinary memory
///
/// Both calls block, and work whatever the budgets are.
impl Buffer {
    /// Fills `out` with the bytes from `offset` on, from the fastest tier that has them. It takes no
    /// room in any budget, and leaves the buffer where it is.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the buffer ends before `out` is full, [`Error::Empty`] if it holds no
    /// data, [`Error::Leased`] if a write lease outlasts the timeout, or the error of a failed
    /// read. `out` then holds unspecified bytes.
    pub fn read_into(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        let len = out.len();
        if offset.checked_add(len).is_none_or(|end| end > self.len()) {
            let (id, total) = (self.id(), self.len());
            return Err(Error::Invalid(format!(
                "can't read {len} bytes from byte {offset} of {id}, which has {total}"
            )));
        }
        let borrowed = self.wait_to_borrow()?;
        borrowed.read_into(&borrowed.copies[0], offset, out)
    }

    /// Replaces the contents with `bytes`. They go to the host if its budget has that much free, and
    /// else straight to the spill. Without a spill directory, the host makes room as for a lease.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the lengths differ, [`Error::Leased`] if a lease outlasts the timeout,
    /// or the error of a failed move to the host or the spill. The buffer then holds its old bytes
    /// or no data.
    pub fn write_from(&self, bytes: &[u8]) -> Result<()> {
        let (runtime, id, len) = (self.runtime(), self.id(), self.len());
        if bytes.len() != len {
            let given = bytes.len();
            return Err(Error::Invalid(format!("can't fill {id} of {len} bytes with {given}")));
        }
        let buffers = runtime.ids([self])?;
        let (pending, completer) = Pending::channel();
        let source = BufferCopy::of_host(bytes.as_ptr(), len);
        let exchange = Exchange::from_host(source, |outcome| completer.complete(outcome));
        let via = Some(Via::Spans(exchange.clone()));
        let reply =
            reply_to(move |_, outcome| outcome.err().into_iter().for_each(|it| exchange.fail(it)));
        runtime.update(|scheduler| {
            let has_room = footprint(len as u64) <= scheduler.host_room_for(id);
            let tier = if has_room || !runtime.disk.can_spill() { Tier::Host } else { Tier::File };
            scheduler.submit(Command { goal: Goal::Fill(tier), buffers, via, reply });
        });
        // The exchange ends only once nothing can read the bytes.
        pending.wait()
    }
}

impl Borrowed {
    /// Fills `out` with the plain bytes from `offset` on. `copy` must be that of a buffer which
    /// hasn't been returned.
    pub(crate) fn read_into(&self, copy: &BufferCopy, offset: usize, out: &mut [u8]) -> Result<()> {
        let (runtime, len) = (self.runtime(), out.len());
        let _span = trace::span(Some(copy.tier()), Tier::Host, len, 1, "read");
        let window = if copy.code.is_some() { WINDOW } else { len.max(1) };
        for (out, at) in out.chunks_mut(window).zip((offset..).step_by(window)) {
            let (pending, completer) = Pending::channel();
            let joint = Joint::new(true, |outcome| completer.complete(outcome));
            let target = BufferCopy::of_host(out.as_mut_ptr(), out.len());
            // SAFETY: the borrow and `out` are held until the wait, which is for the joint's end.
            unsafe { runtime.read_part(copy, at..at + out.len(), target, joint) };
            pending.wait()?;
        }
        if copy.tier() != Tier::Host {
            runtime.lock().count_moved(copy.tier(), Tier::Host, len, len);
        }
        Ok(())
    }
}

impl Runtime {
    /// Writes `part` of a copy's plain bytes to `out`.
    ///
    /// # Safety
    ///
    /// The copy must be borrowed until the joint has ended. `out` must be host memory of the part's
    /// length, which nothing else touches until then.
    pub(super) unsafe fn read_part(
        self: &Arc<Self>,
        copy: &BufferCopy,
        part: Range<usize>,
        out: BufferCopy,
        joint: Arc<Joint>,
    ) {
        // SAFETY: the caller's promise. Whatever does the work holds the joint until it has ended.
        unsafe {
            match (&copy.space, copy.tier()) {
                _ if copy.code.is_some() => {
                    self.decode_part(copy, part, out, Urgency::demand(), &joint);
                }
                (Space::File(file), _) => {
                    let items = vec![(file.part(part), memory_of(&out))];
                    self.disk.load(items, Urgency::demand(), Box::new(move |it| joint.note(it)));
                }
                (_, Tier::Device) => {
                    let (stream, source) = (&self.streams.down, copy.part(part));
                    let queued = self.queue_copies(stream, [(Some(&source), &out)].into_iter());
                    stream.after(move |it| joint.note(queued.and(it).map_err(Into::into)));
                }
                _ if part.len() <= SMALL => on_cpu::copy(Some(&copy.part(part)), &out),
                _ => on_cpu::fill(&self.disk.cores, &joint, Some(&copy.part(part)), &out),
            }
        }
    }
}
