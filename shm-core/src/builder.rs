//! Making a segment.

use std::{io, os::fd::AsRawFd};

use crate::{
    Error, Result, Segment,
    error::{check, failed},
    file::{memfd, nameless_file, reserve},
    header::{Header, LONGEST, UNLIMITED},
    name::Name,
    segment::Inner,
};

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

    /// Lets only this many peers attach by name. The last of them removes the name.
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
        // Check the name before reserving pages: a live segment fails the call at once, and reclaiming
        // a dead one frees its pages.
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
