//! Noticing that a file which we only read has been overwritten.
//!
//! A writer can put the size and the modification time back, but not the status time (`ctime`).
//! Renames, links and `chmod` move that time too, and they harm nothing. A [`Watch`] tells them from
//! writes. Where it can't, a new status time counts as a write.

mod watch;
mod writers;

use std::{
    fs::{File, Metadata},
    io,
    os::unix::fs::MetadataExt,
    sync::Mutex,
    thread,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use self::watch::{Counts, Watch};
use super::syscalls;
use crate::lock;

/// The longest tick of the clock that stamps files, twice over.
const TICK: Duration = Duration::from_millis(20);
/// For how many ticks a watch may lag behind the status time that it explains.
const LAG: u32 = 10;

/// What a file was like before any of it was read.
#[derive(Debug)]
pub(crate) struct Baseline {
    size: u64,
    watch: io::Result<Watch>,
    /// Whether every write goes through this kernel, and so reaches the watch.
    is_local: bool,
    /// The last look that found the bytes unchanged, or how they changed.
    last: Mutex<Result<Look, String>>,
}

#[derive(Debug)]
struct Look {
    status: Metadata,
    counts: Counts,
}

enum Verdict {
    Same,
    /// The status time has moved, and the bytes haven't.
    Harmless,
    /// The status time has moved, and this machine may not have moved it.
    Unexplained,
    Changed(String),
}

impl Baseline {
    pub(crate) fn take(file: &File) -> io::Result<Self> {
        let watch = Watch::new(file);
        let counts = watch.as_ref().map(Watch::counts).unwrap_or_default();
        let status = file.metadata()?;
        let is_local = syscalls::file_system(file).is_ok_and(|system| system.is_local);
        if watch.is_err() || !is_local {
            outwait_tick(&status);
        }
        let size = status.len();
        Ok(Self { size, watch, is_local, last: Mutex::new(Ok(Look { status, counts })) })
    }

    pub(crate) fn size(&self) -> u64 {
        self.size
    }

    pub(super) fn why_unwatched(&self) -> Option<&io::Error> {
        self.watch.as_ref().err()
    }

    /// How the file has changed, if it has. Ask after a read, to learn whether to trust it.
    pub(super) fn change(&self, file: &File) -> io::Result<Option<String>> {
        let mut last = lock(&self.last);
        let mut waits = 0;
        loop {
            let before = match &mut *last {
                Ok(before) => before,
                Err(change) => return Ok(Some(change.clone())),
            };
            // In this order: a write's event is queued before its writer can put the time back.
            let status = file.metadata()?;
            // A writer that has gone by now has left its event too.
            let stamp = |it: &Metadata| (it.ctime(), it.ctime_nsec());
            let has_writer =
                self.is_local && stamp(&status) != stamp(&before.status) && writers::has_any(file);
            let counts = self.watch.as_ref().map(Watch::counts).unwrap_or_default();
            let now = Look { status, counts };
            match self.judge(before, &now, has_writer) {
                Verdict::Same => {
                    // The other counts are kept for the status time that they may yet explain.
                    before.counts.losses = now.counts.losses;
                    return Ok(None);
                }
                Verdict::Harmless => {
                    *before = now;
                    return Ok(None);
                }
                Verdict::Unexplained if waits < LAG => {
                    waits += 1;
                    thread::sleep(TICK);
                }
                Verdict::Unexplained => {
                    *last = Err("another machine wrote to it, or changed its status".into());
                }
                Verdict::Changed(change) => *last = Err(change),
            }
        }
    }

    fn judge(&self, before: &Look, now: &Look, has_writer: bool) -> Verdict {
        let (old, new) = (&before.status, &now.status);
        let saw = |count: fn(&Counts) -> u64| count(&before.counts) != count(&now.counts);
        let times = |it: &Metadata| [(it.mtime(), it.mtime_nsec()), (it.ctime(), it.ctime_nsec())];
        let ([was, old_stamp], [is, new_stamp]) = (times(old), times(new));
        let attributes = |it: &Metadata| (it.nlink(), it.mode(), it.uid(), it.gid());
        let has_reason = attributes(old) != attributes(new) || saw(|it| it.renames);

        Verdict::Changed(if new.len() != old.len() {
            format!("its size went from {} to {} bytes", old.len(), new.len())
        } else if is != was {
            format!(
                "its modification time went from {}.{:09} to {}.{:09}",
                was.0, was.1, is.0, is.1
            )
        } else if saw(|it| it.writes) {
            "it was written to".into()
        } else if new_stamp == old_stamp {
            return Verdict::Same;
        } else if self.watch.is_err() || saw(|it| it.losses) {
            "its status changed while inotify wasn't watching, so it may have been written to"
                .into()
        } else if (has_writer || saw(|it| it.closes)) && !has_reason {
            // This is all that shows of a write through a mapping.
            "it was opened for writing, and its times were set".into()
        } else if self.is_local || saw(|it| it.attributes) || saw(|it| it.renames) {
            return Verdict::Harmless;
        } else {
            return Verdict::Unexplained;
        })
    }
}

/// Waits, if the file is that new, until a write would get another status time than it has.
fn outwait_tick(status: &Metadata) {
    let (Ok(seconds), Ok(nanos)) = (status.ctime().try_into(), status.ctime_nsec().try_into())
    else {
        return;
    };
    // Some file systems keep whole seconds.
    let grain = TICK + Duration::from_secs((nanos == 0).into());
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    // A server's clock may be ahead of ours by any amount.
    thread::sleep((Duration::new(seconds, nanos) + grain).saturating_sub(now).min(grain));
}

#[cfg(test)]
mod tests {
    use std::{
        fs::{self, Permissions},
        os::unix::fs::PermissionsExt,
    };

    use super::*;

    #[test]
    fn on_a_network_only_what_this_machine_did_is_harmless() -> io::Result<()> {
        let (file, other) = (tempfile::NamedTempFile::new()?, tempfile::tempfile()?);
        let take =
            || io::Result::Ok(Baseline { is_local: false, ..Baseline::take(file.as_file())? });
        let (here, mut elsewhere) = (take()?, take()?);
        // A watch of another file hears nothing, as ours would of another machine.
        let deaf = Watch::new(&other)?;
        elsewhere.last =
            Mutex::new(Ok(Look { status: file.as_file().metadata()?, counts: deaf.counts() }));
        elsewhere.watch = Ok(deaf);
        outwait_tick(&file.as_file().metadata()?);
        fs::set_permissions(&file, Permissions::from_mode(0o400))?;
        assert_eq!(here.change(file.as_file())?, None);
        assert!(elsewhere.change(file.as_file())?.is_some_and(|it| it.contains("another machine")));
        Ok(())
    }
}
