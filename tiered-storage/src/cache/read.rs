//! From disk to pages on the host. A read goes only to the cache's own memory, so a call can give up on
//! a disk that hangs.

use std::{
    io::ErrorKind,
    sync::{Arc, Mutex},
};

use super::{
    coding,
    directory::Files,
    host::{self, HostPage, Room},
    key::Hash,
    record::Record,
    shared::Shared,
};
use crate::{
    Error, Result, copy::BufferCopy, file::Urgency, lock, runtime::Runtime, space::in_memory,
    transfer::spread::Joint,
};

/// A page on disk, and the place of its key in a call.
pub(super) struct Wanted {
    pub(super) place: usize,
    pub(super) hash: Hash,
    pub(super) record: Record,
    pub(super) files: Arc<Files>,
}

impl Wanted {
    /// The length of its coded form, if it has one.
    pub(super) fn coded_len(&self) -> Option<usize> {
        Some(self.record.stored).filter(|&it| it != self.record.len)
    }

    /// The memory that reading it takes.
    pub(super) fn room(&self) -> usize {
        let coded = in_memory(self.coded_len().map_or(0, host::charge));
        self.record.len.saturating_add(coded)
    }
}

/// Whether a read's error means that the disk has other bytes than were written.
pub(super) fn is_damage(error: &Error) -> bool {
    match error {
        Error::Io { source, .. } => source.kind() == ErrorKind::UnexpectedEof,
        error => matches!(error, Error::Corrupt { .. } | Error::Invalid(_)),
    }
}

impl Shared {
    /// Reads each page into its room, and then calls `done` with their outcomes in order. The pages' rooms
    /// are followed by one for each coded form.
    pub(super) fn read(
        &self,
        batch: &[Wanted],
        mut rooms: Vec<Room>,
        done: impl FnOnce(Vec<Result<Arc<HostPage>>>) + Send + 'static,
    ) {
        let page = |(it, room): (&Wanted, _)| {
            let (stamp, label) = (it.record.stamp, it.record.label.clone().into());
            Arc::new(HostPage { hash: it.hash, stamp, label, room })
        };
        let mut for_coded = rooms.split_off(batch.len()).into_iter();
        let pages: Vec<_> = batch.iter().zip(rooms).map(page).collect();
        let copies: Vec<_> = pages.iter().map(|it| it.room.copy.clone()).collect();
        let unread = Err(device_backend::Error::Panicked.into());
        let outcomes = Arc::new(Mutex::new(vec![unread; batch.len()]));
        let all = outcomes.clone();
        let joint = Joint::new(true, move |_| {
            let outcomes = std::mem::take(&mut *lock(&all));
            done(outcomes.into_iter().zip(pages).map(|(it, page)| it.map(|()| page)).collect());
        });
        for (index, (wanted, plain)) in batch.iter().zip(copies).enumerate() {
            let (joint, outcomes) = (joint.clone(), outcomes.clone());
            let done = move |outcome| {
                lock(&outcomes)[index] = outcome;
                drop(joint);
            };
            let coded = wanted.coded_len().and_then(|_| for_coded.next());
            // SAFETY: the joint owns the room, which no one else has yet.
            unsafe { read(self.store.runtime(), wanted, plain, coded, done) };
        }
    }
}

/// # Safety
///
/// `plain` must be host memory that nothing else touches until `done` is called.
unsafe fn read(
    runtime: &Runtime,
    wanted: &Wanted,
    plain: BufferCopy,
    coded: Option<Room>,
    done: impl FnOnce(Result<()>) + Send + 'static,
) {
    let Some(coded) = coded else {
        // SAFETY: the caller's promise.
        return unsafe { read_stored(runtime, wanted, &plain, done) };
    };
    let (cores, target) = (runtime.disk.cores.clone(), coded.copy.clone());
    let decode = move |outcome| match outcome {
        // SAFETY: as above.
        Ok(()) => unsafe { coding::decode(&cores, coded, &plain, done) },
        Err(error) => done(Err(error)),
    };
    // SAFETY: the callback owns the room.
    unsafe { read_stored(runtime, wanted, &target, decode) };
}

/// Reads and checks a page's stored bytes.
pub(super) fn read_bytes(
    runtime: &Runtime,
    wanted: &Wanted,
    done: impl FnOnce(Result<Vec<u8>>) + Send + 'static,
) {
    let mut bytes = vec![0; wanted.record.stored];
    let target = BufferCopy::of_host(bytes.as_mut_ptr(), bytes.len());
    // SAFETY: the callback owns the bytes.
    unsafe { read_stored(runtime, wanted, &target, move |it| done(it.map(|()| bytes))) };
}

/// # Safety
///
/// As for [`read`].
unsafe fn read_stored(
    runtime: &Runtime,
    Wanted { record, files, .. }: &Wanted,
    target: &BufferCopy,
    done: impl FnOnce(Result<()>) + Send + 'static,
) {
    match files.items(&record.extents, &record.checksums, target) {
        // SAFETY: the caller's promise.
        Some(items) => unsafe { runtime.disk.load(items, Urgency::demand(), Box::new(done)) },
        None => done(Err(Error::io(
            "find the disk of a page in",
            files.disks[0].path(),
            ErrorKind::NotFound.into(),
        ))),
    }
}
