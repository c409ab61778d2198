//! The thread that ends a store's leases for DLPack's deleters, which must not wait.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

use device_backend::{Completer, Pending};
use pyo3::prelude::*;

use super::held::Ending;
use crate::{error::Result, wait};

/// The pause before a failed fence is recorded again. It doubles, since a GPU that has failed never
/// recovers.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

enum Job {
    End(Ending),
    Report(Completer<()>),
}

/// The handle to the thread. The thread ends with the store, which every lease keeps alive.
pub(crate) struct Reaper {
    queue: mpsc::Sender<Job>,
    queued: Arc<AtomicUsize>,
}

impl Reaper {
    pub(crate) fn start() -> Result<Self> {
        let ((queue, inbox), queued) = (mpsc::channel(), Arc::new(AtomicUsize::new(0)));
        let (thread, left) = (thread::Builder::new().name("memlane-reaper".into()), queued.clone());
        thread.spawn(move || run(&inbox, &left)).map_err(wait::no_thread)?;
        Ok(Self { queue, queued })
    }

    pub(super) fn take(&self, ending: Ending) {
        self.queued.fetch_add(1, SeqCst);
        if let Err(unsent) = self.queue.send(Job::End(ending)) {
            // Only a panic ends the thread early. Queued work may still use the memory.
            mem::forget(unsent);
        }
    }

    /// Waits until the leases whose tensors have been dropped have ended, so that they don't block a
    /// later call.
    pub(crate) fn settle(&self, py: Python<'_>) -> Result<()> {
        if self.queued.load(SeqCst) == 0 {
            return Ok(());
        }
        let (pending, completer) = Pending::channel();
        drop(self.queue.send(Job::Report(completer)));
        wait::for_gpus(py, pending)
    }
}

fn run(inbox: &mpsc::Receiver<Job>, queued: &AtomicUsize) {
    let (mut unfenced, mut pause, mut since) = (Vec::new(), FIRST_PAUSE, Instant::now());
    loop {
        let job = if unfenced.is_empty() {
            let job = inbox.recv().map_err(RecvTimeoutError::from);
            (pause, since) = (FIRST_PAUSE, Instant::now());
            job
        } else {
            inbox.recv_timeout(pause.saturating_sub(since.elapsed()))
        };
        match job {
            Ok(Job::End(ending)) => {
                unfenced.extend(ending.finish());
                queued.fetch_sub(1, SeqCst);
            }
            Ok(Job::Report(completer)) => completer.complete(Ok(())),
            Err(RecvTimeoutError::Timeout) => {
                unfenced =
                    unfenced.into_iter().filter_map(|it| it.fence_again().finish()).collect();
                (pause, since) = ((pause * 2).min(LONGEST_PAUSE), Instant::now());
            }
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}
