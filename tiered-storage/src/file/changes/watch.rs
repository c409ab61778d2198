//! Counts what the kernel says has happened to a file.
//!
//! A user gets few inotify instances, so a process has one for all its stores. No thread waits on
//! it: whoever asks for a file's counts first takes in the events that are queued.

use std::{
    collections::HashMap,
    fs::File,
    io,
    mem::MaybeUninit,
    os::fd::{AsRawFd, OwnedFd},
    sync::{
        Mutex,
        atomic::{AtomicPtr, Ordering},
    },
};

use device_backend::process::Birth;
use rustix::{
    fs::inotify::{self, CreateFlags, ReadFlags, Reader, WatchFlags},
    io::Errno,
};

use crate::lock;

/// How often each thing has happened. Only whether a count has changed means anything.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Counts {
    pub writes: u64,
    /// Of a descriptor that was open for writing, or of the last mapping of one.
    pub closes: u64,
    pub renames: u64,
    /// Changes of its links, mode, owner or times.
    pub attributes: u64,
    /// The times that events may have been lost.
    pub losses: u64,
}

/// One file, under whatever names it has or none.
#[derive(Debug)]
pub(super) struct Watch {
    watcher: &'static Watcher,
    id: i32,
}

impl Watch {
    pub(super) fn new(file: &File) -> io::Result<Self> {
        let watcher = Watcher::get()?;
        let events = WatchFlags::MODIFY
            | WatchFlags::CLOSE_WRITE
            | WatchFlags::MOVE_SELF
            | WatchFlags::ATTRIB;
        let mut files = lock(&watcher.files);
        let link = format!("/proc/self/fd/{}", file.as_raw_fd());
        let id = inotify::add_watch(&watcher.queue, link, events)?;
        files.entry(id).or_default().users += 1;
        Ok(Self { watcher, id })
    }

    pub(super) fn counts(&self) -> Counts {
        let mut files = lock(&self.watcher.files);
        self.watcher.take_events(&mut files);
        files[&self.id].counts
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        // A forked child shares the instance, and would end its parent's watch.
        if self.watcher.birth.is_inherited() {
            return;
        }
        let mut files = lock(&self.watcher.files);
        let file = files.entry(self.id).or_default();
        file.users -= 1;
        if file.users == 0 {
            files.remove(&self.id);
            let _ = inotify::remove_watch(&self.watcher.queue, self.id);
            // Each removal queues an event, and a full queue loses those of other files.
            self.watcher.take_events(&mut files);
        }
    }
}

#[derive(Debug)]
struct Watcher {
    queue: OwnedFd,
    birth: Birth,
    /// The kernel gives every watch of one file the same id.
    files: Mutex<HashMap<i32, Watched>>,
}

#[derive(Debug, Default)]
struct Watched {
    users: usize,
    counts: Counts,
}

impl Watcher {
    /// This process's own. It takes no lock, since a forked child could inherit that one held.
    fn get() -> io::Result<&'static Self> {
        static CURRENT: AtomicPtr<Watcher> = AtomicPtr::new(std::ptr::null_mut());
        loop {
            let old = CURRENT.load(Ordering::Acquire);
            // SAFETY: a watcher that has been published is never freed.
            if let Some(watcher) = unsafe { old.as_ref() }.filter(|it| !it.birth.is_inherited()) {
                return Ok(watcher);
            }
            let queue = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
            let new = Self { queue, birth: Birth::now(), files: Mutex::default() };
            let new = Box::into_raw(Box::new(new));
            if CURRENT.compare_exchange(old, new, Ordering::Release, Ordering::Relaxed).is_err() {
                // SAFETY: it came from a box, and no other thread has seen it.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }

    fn take_events(&self, files: &mut HashMap<i32, Watched>) {
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut reader = Reader::new(&self.queue, &mut buffer);
        let lose = |files: &mut HashMap<_, Watched>| {
            files.values_mut().for_each(|file| file.counts.losses += 1);
        };
        loop {
            let (id, events) = match reader.next() {
                Ok(event) => (event.wd(), event.events()),
                Err(Errno::AGAIN) => return,
                Err(Errno::INTR) => continue,
                Err(_) => return lose(files),
            };
            if events.contains(ReadFlags::QUEUE_OVERFLOW) {
                lose(files);
            } else if let Some(Watched { counts, .. }) = files.get_mut(&id) {
                counts.writes += u64::from(events.contains(ReadFlags::MODIFY));
                counts.closes += u64::from(events.contains(ReadFlags::CLOSE_WRITE));
                counts.renames += u64::from(events.contains(ReadFlags::MOVE_SELF));
                counts.attributes += u64::from(events.contains(ReadFlags::ATTRIB));
            }
        }
    }
}
