//! Making a segment.

use std::{
    fs::File,
    io::{self, ErrorKind},
    mem,
    os::{
        fd::{AsRawFd, FromRawFd},
        unix::fs::{OpenOptionsExt, PermissionsExt},
    },
};

use device_backend::Device;

use crate::{
    Error, Result, Segment,
    error::{check, failed},
    header::{Header, LONGEST, UNLIMITED},
    name::{DIR, Name},
    segment::Inner,
};

/// How much is reserved in one call. A signal undoes the call that it interrupts.
const STEP: usize = 64 << 20;

/// The settings of a new [`Segment`].
#[derive(Debug, Clone)]
#[must_use = "a builder does nothing until `create` is called"]
pub struct SegmentBuilder {
    len: usize,
    naming: Naming,
    peers: Option<u32>,
    huge_pages: bool,
}

#[derive(Debug, Clone)]
enum Naming {
    Generated,
    Given(String),
    Anonymous,
}

impl SegmentBuilder {
    pub(crate) fn new(len: usize) -> Self {
        Self { len, naming: Naming::Generated, peers: None, huge_pages: false }
    }

    /// The name that peers attach by: up to 247 bytes, with no slash or NUL. The default is the
    /// segment's [id](Segment::id), as 32 hexadecimal digits.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.naming = Naming::Given(name.into());
        self
    }

    /// Gives the segment no name. Peers get its descriptor, and call [`Segment::from_fd`].
    ///
    /// It doesn't count against `/dev/shm`, and is sealed, so no peer can shrink it.
    pub fn anonymous(mut self) -> Self {
        self.naming = Naming::Anonymous;
        self
    }

    /// Admits this many peers by name. The last of them removes it.
    pub fn expect_peers(mut self, count: u32) -> Self {
        self.peers = Some(count);
        self
    }

    /// Whether to ask for pages of 2 MiB. See [`Segment::has_huge_pages`].
    pub fn huge_pages(mut self, enabled: bool) -> Self {
        self.huge_pages = enabled;
        self
    }

    /// Reserves the pages, which read as zeros, and only then gives the segment its name.
    ///
    /// A name whose holders are all dead is reclaimed first.
    ///
    /// # Errors
    ///
    /// [`Error::Exists`] if the name has a live holder, [`Error::NoSpace`] if the pages can't be
    /// reserved, and [`Error::Invalid`] for a name or a setting that can't be used.
    pub fn create(self) -> Result<Segment> {
        let Self { len, naming, peers, huge_pages } = self;
        if len > LONGEST {
            return Err(Error::Invalid(format!(
                "a segment holds at most {LONGEST} bytes, not {len}"
            )));
        }
        let header = Header { len, huge_pages, id: random_id().map_err(failed("make an id"))? };
        let name = match naming {
            Naming::Generated => Some(Name::new(&format!("{:032x}", header.id))?),
            Naming::Given(name) => Some(Name::new(&name)?),
            Naming::Anonymous => None,
        };
        let expected = match (peers, &name) {
            (None, _) => UNLIMITED,
            (Some(count), Some(_)) if (1..UNLIMITED).contains(&count) => count,
            (Some(count), _) => {
                return Err(Error::Invalid(format!(
                    "can't expect {count} peers: only a named segment counts them, from 1 to {}",
                    UNLIMITED - 1
                )));
            }
        };
        // Before the pages are taken: a live name fails at once, and a dead one gives its own back.
        name.iter().try_for_each(Name::vacate)?;

        let file = if name.is_some() { nameless_file() } else { memfd() }?;
        reserve(&file, &header)?;
        header.write(&file, expected).map_err(failed("write a segment's header"))?;
        if name.is_none() {
            let seals = libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | libc::F_SEAL_SEAL;
            // SAFETY: the call takes no pointer.
            check(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_ADD_SEALS, seals) })
                .map_err(failed("seal a segment"))?;
        }
        let mut inner = Inner::hold(file, header, name)?.ok_or(device_backend::Error::Panicked)?;
        if let Some(name) = &inner.name {
            name.give(&inner.file)?;
            inner.is_creator = true;
        }
        Ok(Segment::new(inner))
    }
}

fn random_id() -> io::Result<u128> {
    let mut id = [0u8; 16];
    // SAFETY: the buffer has that length. So short a read is never cut short.
    match unsafe { libc::getrandom(id.as_mut_ptr().cast(), id.len(), 0) } {
        16 => Ok(u128::from_ne_bytes(id)),
        _ => Err(io::Error::last_os_error()),
    }
}

fn nameless_file() -> Result<File> {
    let file =
        File::options().read(true).write(true).mode(0o600).custom_flags(libc::O_TMPFILE).open(DIR);
    // The umask may have taken bits that our own peers need.
    let private =
        |file: File| file.set_permissions(PermissionsExt::from_mode(0o600)).map(|()| file);
    file.and_then(private).map_err(failed(format_args!("create a file in {DIR}")))
}

fn memfd() -> Result<File> {
    let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
    // SAFETY: the name is a C string.
    let fd = check(unsafe { libc::memfd_create(c"memlane".as_ptr(), flags) });
    // SAFETY: the descriptor is new, and has no other owner.
    fd.map(|fd| unsafe { File::from_raw_fd(fd) }).map_err(failed("create a memfd"))
}

fn reserve(file: &File, header: &Header) -> Result<()> {
    let (needed, mut done) = (header.file_len(), 0);
    // Asking anyway would fill the memory for everyone else, or have the kernel kill a process.
    if let Some(shortage) = shortage(file, header) {
        return Err(shortage);
    }
    while done < needed {
        let len = STEP.min(needed - done);
        let [at, by] = [done, len].map(|bytes| (bytes as u64).cast_signed());
        // SAFETY: the call takes no pointer.
        match check(unsafe { libc::fallocate(file.as_raw_fd(), 0, at, by) }) {
            Ok(_) => done += len,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => {
                // Another process has taken the room since. The figures are without our own part.
                let _ = file.set_len(0);
                let place = if error.kind() == ErrorKind::StorageFull {
                    mount(file, header, true)
                } else {
                    None
                };
                return Err(
                    place.unwrap_or_else(|| failed(format_args!("reserve {needed} bytes"))(error))
                );
            }
        }
    }
    Ok(())
}

/// The first thing that is too small for the segment.
fn shortage(file: &File, header: &Header) -> Option<Error> {
    let short = |place, free, total, remedy| {
        (free < header.file_len() as u64).then_some(Error::NoSpace {
            asked: header.len as u64,
            place,
            free,
            total,
            remedy,
        })
    };
    let mut limit = libc::rlimit { rlim_cur: u64::MAX, rlim_max: u64::MAX };
    // SAFETY: `limit` is writable. A failure leaves it at "no limit".
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &raw mut limit) };
    let memory = Device::host().memory_info().ok().filter(|memory| memory.total > 0);
    mount(file, header, false)
        .or_else(|| short("the host's memory", memory?.free, memory?.total, "ask for less"))
        .or_else(|| {
            short("the limit on a file's size", limit.rlim_cur, limit.rlim_cur, "raise `ulimit -f`")
        })
}

/// The error for a mount that is too small, or that `was_full` whatever it has now.
fn mount(file: &File, header: &Header, was_full: bool) -> Option<Error> {
    // SAFETY: `statvfs` holds only integers, and is writable.
    let status = unsafe {
        let mut status: libc::statvfs = mem::zeroed();
        check(libc::fstatvfs(file.as_raw_fd(), &raw mut status)).ok().map(|_| status)?
    };
    let [free, total] =
        [status.f_bavail, status.f_blocks].map(|blocks| blocks.saturating_mul(status.f_frsize));
    let remedy = "enlarge it (Docker's --shm-size), or use an anonymous segment";
    (total > 0 && (was_full || free < header.file_len() as u64)).then_some(Error::NoSpace {
        asked: header.len as u64,
        place: DIR,
        free,
        total,
        remedy,
    })
}
