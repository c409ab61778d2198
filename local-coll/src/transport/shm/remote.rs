//! Single-copy reads: the kernel copies from a peer's private memory into ours.
//!
//! Seccomp, Yama and PID namespaces may each rule them out, at any time and for any pair of ranks.
//! So every rank reports how its reads went, and one failure turns them off for the whole group.

use std::{
    io, ptr,
    sync::atomic::{
        Ordering::{Relaxed, SeqCst},
        fence,
    },
};

use super::link::{Link, Tray};
use crate::{
    FallbackKind,
    memory::{Memory, span::Target},
    transport::shm::HostMember,
};

/// The failure codes that a rank can report besides `errno` values. Zero means success.
const TURNED_OFF: usize = 1 << 16;
const OTHER_NAMESPACE: usize = TURNED_OFF + 1;
const PEER_GONE: usize = TURNED_OFF + 2;

#[derive(Debug)]
pub(super) struct Remote {
    pub(super) is_on: bool,
    /// Zero, or the code of this rank's failed read.
    failure: usize,
    pids: Vec<u32>,
    namespace: u64,
    /// A value that peers read at the address in this rank's record, to check that the process id is this
    /// rank's.
    _token: Box<[u128; 1]>,
}

impl Remote {
    pub(super) fn new(member: &HostMember) -> Self {
        let token = Box::new([token(member, member.rank)]);
        let namespace = rustix::fs::stat("/proc/self/ns/pid").map_or(0, |status| status.st_ino);
        let record = member.control.record(member.rank);
        record.pid.store(std::process::id(), Relaxed);
        record.namespace.store(namespace, Relaxed);
        record.token.store(token.as_ptr().expose_provenance(), Relaxed);
        let failure = if member.settings.single_copy { 0 } else { TURNED_OFF };
        Self { is_on: true, failure, pids: Vec::new(), namespace, _token: token }
    }

    /// Tries a read from every peer, and reports the outcome in the next step.
    pub(super) fn probe(&mut self, link: &Link) {
        self.pids =
            (0..link.size()).map(|rank| link.control.record(rank).pid.load(Relaxed)).collect();
        for rank in link.peers() {
            let (record, mut found) = (link.control.record(rank), [0u128]);
            if self.failure == 0 && record.namespace.load(Relaxed) != self.namespace {
                self.failure = OTHER_NAMESPACE;
            }
            self.read(link, rank, record.token.load(Relaxed), Target::new(&mut found));
            if self.failure == 0 && found != [token(&link.member, rank)] {
                self.failure = OTHER_NAMESPACE;
            }
        }
        self.report(link);
    }

    /// Fills `target` from `address` in that rank, or remembers the failure.
    pub(super) fn read(&mut self, link: &Link, rank: usize, address: usize, target: Target<'_>) {
        let run = |address, len| libc::iovec {
            iov_base: ptr::with_exposed_provenance_mut(address),
            iov_len: len,
        };
        let mut done = 0;
        while self.failure == 0 && done < target.len() {
            let len = target.len() - done;
            let to = run(target.addresses().start + done, len);
            let from = run(address.wrapping_add(done), len);
            let pid = self.pids[rank].cast_signed();
            // SAFETY: the kernel writes only inside the target, and checks the peer's address.
            match unsafe { libc::process_vm_readv(pid, &raw const to, 1, &raw const from, 1, 0) } {
                count @ 1.. => done += count.cast_unsigned(),
                _ => {
                    let code = io::Error::last_os_error().raw_os_error().filter(|&code| code > 0);
                    self.failure = code.unwrap_or(libc::EFAULT).cast_unsigned() as usize;
                }
            }
        }
        // If the rank has gone, its process id may now belong to another process.
        fence(SeqCst);
        if !link.control.is_alive(rank) {
            self.failure = PEER_GONE;
        }
    }

    /// Writes the outcome of this rank's reads, for the peers to see after the next step.
    pub(super) fn report(&self, link: &Link) {
        link.outbox(Tray::Line).set_word(0, self.failure);
    }

    /// Returns whether all ranks reported success in the last step. If not, turns single-copy reads off for
    /// good.
    pub(super) fn agree(&mut self, link: &Link) -> bool {
        let reported = |rank| match rank == link.rank {
            true => (rank, self.failure),
            false => (rank, link.inbox(Tray::Line, rank).word(0)),
        };
        if let Some((rank, failure)) = (0..link.size()).map(reported).find(|report| report.1 != 0) {
            self.turn_off(link, rank, failure);
        }
        self.is_on
    }

    #[cold]
    fn turn_off(&mut self, link: &Link, rank: usize, failure: usize) {
        self.is_on = false;
        let reason = match failure {
            TURNED_OFF => format!("rank {rank} turned them off"),
            OTHER_NAMESPACE => "the ranks are in different PID namespaces".into(),
            PEER_GONE => "a rank has gone".into(),
            code => {
                let error = io::Error::from_raw_os_error(code.try_into().unwrap_or(libc::EFAULT));
                format!("process_vm_readv failed for rank {rank}: {error}")
            }
        };
        let fallbacks = &link.member.counters.fallbacks;
        match failure {
            TURNED_OFF | PEER_GONE => fallbacks.note_quietly(FallbackKind::Staging, reason),
            _ => fallbacks.note(FallbackKind::Staging, reason),
        }
    }
}

fn token(member: &HostMember, rank: usize) -> u128 {
    member.control.id() ^ rank as u128
}
