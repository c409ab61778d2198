//! Becoming a holder of a segment that another process made.

use std::{
    fs::File,
    os::fd::{AsRawFd, OwnedFd},
    sync::atomic::Ordering::{AcqRel, Acquire},
    thread,
    time::Duration,
};

use crate::{
    Error, Pending, Result, Segment,
    error::{check, failed},
    header::{EXPECTED, Header, UNLIMITED},
    holder::{self, Life},
    name::{Name, retry},
    segment::Inner,
};

impl Segment {
    /// Attaches to this user's segment of that name, waiting up to `timeout` for it to appear.
    ///
    /// A segment whose holders are all dead is ignored, and the call waits for a new segment of that
    /// name. A failed attach leaves the count of expected peers as it was.
    ///
    /// # Errors
    ///
    /// [`Error::NotFound`] once `timeout` has passed, [`Error::NotOurs`] if the name is another
    /// user's, and [`Error::Foreign`] if its file is no segment of this version.
    pub fn attach(name: &str, timeout: Duration) -> Result<Self> {
        let checked = Name::new(name)?;
        let found = retry(timeout, || try_attach(&checked))?;
        found.map(Self::new).ok_or_else(|| Error::NotFound { name: name.into(), waited: timeout })
    }

    /// [`attach`](Self::attach), without blocking. Dropping the handle ends the wait.
    pub fn attach_async(name: &str, timeout: Duration) -> Pending<Self> {
        let start = || {
            let (name, (pending, completer)) = (Name::new(name)?, Pending::channel());
            let wait = move || {
                let missing = || Error::NotFound { name: name.as_str().into(), waited: timeout };
                let found = retry(timeout, || {
                    if completer.is_detached() { Err(missing()) } else { try_attach(&name) }
                });
                completer
                    .complete(found.and_then(|found| found.map(Self::new).ok_or_else(missing)));
            };
            let thread = thread::Builder::new().name("memlane-attach".into());
            thread.spawn(wait).map(|_| pending).map_err(failed("start a thread"))
        };
        start().unwrap_or_else(|error| Pending::ready(Err(error)))
    }

    /// Attaches to the [anonymous](crate::SegmentBuilder::anonymous) segment whose descriptor was
    /// received or inherited.
    pub fn from_fd(fd: OwnedFd) -> Result<Self> {
        let (what, file) = (format!("descriptor {}", fd.as_raw_fd()), File::from(fd));
        let refuse = |reason: &str| Error::Foreign { what: what.clone(), reason: reason.into() };
        // Check the seal first, since only a sealed file can't shrink after its length has been read.
        // SAFETY: the call takes no pointer.
        let seals = check(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GET_SEALS) }).unwrap_or(0);
        if seals & libc::F_SEAL_SHRINK == 0 {
            return Err(refuse("it isn't sealed, as an anonymous segment is"));
        }
        let header = Header::read(&file, &what)?;
        // SAFETY: as above.
        check(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETFD, libc::FD_CLOEXEC) })
            .map_err(failed("keep a descriptor"))?;
        Inner::hold(file, header, None)?
            .map(Self::new)
            .ok_or_else(|| refuse("another program has locked it"))
    }

    /// Makes a new holder of this segment, with a mapping of its own. A forked child calls this on an
    /// inherited handle to be counted among the [holders](Self::holders).
    ///
    /// It needs no name, and doesn't count as an [expected peer](crate::SegmentBuilder::expect_peers).
    ///
    /// # Errors
    ///
    /// [`Error::NotFound`] if all holders are dead and another process is reclaiming the name.
    pub fn attach_again(&self) -> Result<Self> {
        let file = self.0.file.try_clone().map_err(failed("duplicate a segment's descriptor"))?;
        let held = Inner::hold(file, self.0.header, self.0.name.clone())?;
        held.map(Self::new).ok_or_else(|| Error::NotFound {
            name: self.name().unwrap_or_default().into(),
            waited: Duration::ZERO,
        })
    }
}

fn try_attach(name: &Name) -> Result<Option<Inner>> {
    let Some((file, header)) = name.open()? else { return Ok(None) };
    // Check for holders before becoming one, or two attachers would take each other for live holders.
    if holder::life(&file).map_err(failed("look for a segment's holders"))? != Life::Held {
        return Ok(None);
    }
    let Some(inner) = Inner::hold(file, header, Some(name.clone()))? else { return Ok(None) };
    if !name.is_of(&inner.file).map_err(failed("inspect a segment"))? {
        return Ok(None);
    }
    // Count this peer last, so that no failure above has to undo the count.
    let expected = inner.mapping.field::<EXPECTED>();
    match expected
        .fetch_update(AcqRel, Acquire, |count| count.checked_sub(u32::from(count != UNLIMITED)))
    {
        Err(_) => return Ok(None),
        Ok(1) => inner.remove_name().inspect_err(|_| _ = expected.fetch_add(1, AcqRel))?,
        Ok(_) => {}
    }
    Ok(Some(inner))
}
