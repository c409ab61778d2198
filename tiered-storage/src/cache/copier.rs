//! Copies between rooms on the host and the caller's memory.

use std::sync::mpsc::{self, Receiver, Sender};

use crate::{
    Result, Tier,
    copy::BufferCopy,
    runtime::Runtime,
    transfer::{on_cpu, spread::Joint},
};

/// The caller's thread copies fewer bytes than this itself.
const WORTH_SPREADING: usize = 1 << 20;

/// Its drop waits until every copy has ended, so the caller's memory is at rest by then.
pub(super) struct Copier<'a> {
    runtime: &'a Runtime,
    /// Each copy holds a clone.
    running: Option<Sender<()>>,
    ended: Receiver<()>,
}

impl<'a> Copier<'a> {
    pub(super) fn new(runtime: &'a Runtime) -> Self {
        let (running, ended) = mpsc::channel();
        Self { runtime, running: Some(running), ended }
    }

    /// Copies each source to its target, and then calls `done`. All go the same way.
    ///
    /// # Safety
    ///
    /// The memory must stay valid until `done` is called or this is dropped. Meanwhile nothing else may
    /// write to a source or touch a target.
    pub(super) unsafe fn copy(
        &self,
        pairs: &[(BufferCopy, BufferCopy)],
        done: impl FnOnce(Result<()>) + Send + 'static,
    ) {
        let (runtime, running) = (self.runtime, self.running.clone());
        let done = move |outcome| {
            done(outcome);
            drop(running);
        };
        let stream = match pairs.first().map(|(from, to)| (from.tier(), to.tier())) {
            Some((Tier::Device, _)) => &runtime.streams.down,
            Some((_, Tier::Device)) => &runtime.streams.demand,
            _ if pairs.iter().map(|it| it.0.stored_len).sum::<usize>() < WORTH_SPREADING => {
                // SAFETY: the caller's promise.
                pairs.iter().for_each(|(from, to)| unsafe { on_cpu::copy(Some(from), to) });
                return done(Ok(()));
            }
            _ => {
                let joint = Joint::new(true, done);
                for (from, to) in pairs {
                    // SAFETY: as above.
                    unsafe { on_cpu::fill(&runtime.disk.cores, &joint, Some(from), to) };
                }
                return;
            }
        };
        let pairs = pairs.iter().map(|(from, to)| (Some(from), to));
        // SAFETY: as above.
        let queued = unsafe { runtime.queue_copies(stream, pairs) };
        stream.after(move |outcome| done(queued.and(outcome).map_err(Into::into)));
    }
}

impl Drop for Copier<'_> {
    fn drop(&mut self) {
        self.running = None;
        let _ = self.ended.recv();
    }
}
