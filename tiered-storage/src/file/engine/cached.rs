//! An engine around another, which gives the calls that only copy memory to the store's cores.
//!
//! io_uring would make such a copy on the thread that submits it, and neither engine could take a
//! checksum while the bytes are still in that core's cache.

use std::sync::{Arc, Mutex};

use device_backend::process::contain;

use super::{Completion, Engine, Op, Way};
use crate::{cores::Cores, file::mailbox::Bell, lock};

pub(super) struct Cached {
    disk: Box<dyn Engine>,
    cores: Arc<Cores>,
    shared: Arc<Shared>,
}

struct Shared {
    ended: Mutex<Vec<Completion>>,
    bell: Bell,
}

impl Cached {
    pub(super) fn around(disk: Box<dyn Engine>, cores: &Arc<Cores>, bell: &Bell) -> Self {
        let shared = Arc::new(Shared { ended: Mutex::default(), bell: bell.clone() });
        Self { disk, cores: Arc::clone(cores), shared }
    }
}

impl Shared {
    /// Makes the call, and returns whether it is the first to end since the last poll.
    fn perform(&self, mut op: Op) -> bool {
        let result = contain(|| op.copy_in_cache());
        let result = result.unwrap_or_else(|| Err(std::io::Error::other("a thread panicked")));
        let mut ended = lock(&self.ended);
        ended.push((op, result));
        ended.len() == 1
    }
}

impl Engine for Cached {
    fn push(&mut self, op: Op) {
        match op.way {
            Way::Disk => self.disk.push(op),
            Way::Cache if op.flight.is_tiny() => _ = self.shared.perform(op),
            Way::Cache => {
                let shared = Arc::clone(&self.shared);
                self.cores.spawn_first(move || {
                    if shared.perform(op) {
                        shared.bell.ring();
                    }
                });
            }
        }
    }

    fn poll(&mut self, wait: bool, ended: &mut Vec<Completion>) {
        let wait = wait && lock(&self.shared.ended).is_empty();
        self.disk.poll(wait, ended);
        ended.append(&mut lock(&self.shared.ended));
    }
}
