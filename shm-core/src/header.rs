//! The first page of a segment's file.
//!
//! | Offset | Bytes | Holds |
//! |---|---|---|
//! | 0 | 8 | The magic number |
//! | 8 | 4 | The version of this layout and of the locking rules |
//! | 12 | 4 | 1 if huge pages were asked for |
//! | 16 | 8 | The data's length |
//! | 24 | 16 | The id |
//! | 64 | 4 | The peers still expected; atomic |
//! | 68 | 4 | Where the next holder looks for a free slot; atomic |
//!
//! The data starts at [`DATA`]. Numbers are in the machine's byte order.

use std::{fs::File, io, os::unix::fs::FileExt};

use crate::{Error, Result, error::failed};

const MAGIC: [u8; 8] = *b"memlane\x01";
const VERSION: u32 = 1;
const FIXED: usize = 40;

pub(crate) const EXPECTED: usize = 64;
pub(crate) const NEXT_SLOT: usize = 68;
pub(crate) const DATA: usize = 4096;

/// The value at [`EXPECTED`] when any number of peers may come.
pub(crate) const UNLIMITED: u32 = u32::MAX;

/// The longest segment: more than any machine has, and short enough that sums don't overflow.
pub(crate) const LONGEST: usize = 1 << 56;

const HUGE_PAGE: usize = 2 << 20;

/// The part that never changes. It is copied out once, and checked.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Header {
    pub(crate) len: usize,
    pub(crate) huge_pages: bool,
    pub(crate) id: u128,
}

impl Header {
    /// What the file's length and the mapping's address are multiples of.
    pub(crate) fn alignment(&self) -> usize {
        if self.huge_pages { HUGE_PAGE } else { 1 }
    }

    pub(crate) fn file_len(&self) -> usize {
        (DATA + self.len).next_multiple_of(self.alignment())
    }

    pub(crate) fn write(&self, file: &File, expected: u32) -> io::Result<()> {
        let fields: [&[u8]; 5] = [
            &MAGIC,
            &VERSION.to_ne_bytes(),
            &u32::from(self.huge_pages).to_ne_bytes(),
            &(self.len as u64).to_ne_bytes(),
            &self.id.to_ne_bytes(),
        ];
        file.write_all_at(&fields.concat(), 0)?;
        file.write_all_at(&expected.to_ne_bytes(), EXPECTED as u64)
    }

    /// Reads and checks the header. `what` names the file in errors.
    pub(crate) fn read(file: &File, what: &str) -> Result<Self> {
        let refuse = |reason: String| Err(Error::Foreign { what: what.into(), reason });
        let about = file.metadata().map_err(failed(format_args!("inspect {what}")))?;
        if !about.is_file() {
            return refuse("it isn't a regular file".into());
        }
        let mut bytes = [0; FIXED];
        if about.len() < FIXED as u64 {
            return refuse(format!("it has only {} bytes", about.len()));
        }
        file.read_exact_at(&mut bytes, 0).map_err(failed(format_args!("read {what}")))?;
        let version = u32::from_ne_bytes(field(&bytes, 8));
        if field(&bytes, 0) != MAGIC {
            return refuse("another program made it".into());
        }
        if version != VERSION {
            return refuse(format!("it has version {version}, and this program reads {VERSION}"));
        }
        let header = Self {
            huge_pages: u32::from_ne_bytes(field(&bytes, 12)) == 1,
            len: usize::from_ne_bytes(field(&bytes, 16)),
            id: u128::from_ne_bytes(field(&bytes, 24)),
        };
        if header.len > LONGEST || about.len() < header.file_len() as u64 {
            return refuse(format!(
                "it is cut short: {} bytes can't hold {} of data",
                about.len(),
                header.len
            ));
        }
        Ok(header)
    }
}

fn field<const N: usize>(bytes: &[u8; FIXED], at: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[at + index])
}

#[cfg(test)]
mod tests {
    use std::os::fd::{AsFd, AsRawFd, FromRawFd};

    use device_backend::testing::fuzz;

    use super::*;
    use crate::{Segment, error::check};

    const FIELDS: usize = NEXT_SLOT + 4;
    const LEN: usize = 5000;

    fn sealed_file(start: &[u8]) -> File {
        // SAFETY: the name is a C string, and the new descriptor has no other owner.
        let file = unsafe {
            let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
            File::from_raw_fd(check(libc::memfd_create(c"fuzz".as_ptr(), flags)).unwrap())
        };
        file.write_all_at(start, 0).unwrap();
        if start.len() >= FIELDS {
            file.set_len((DATA + LEN) as u64).unwrap();
        }
        // SAFETY: the call takes no pointer.
        check(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_ADD_SEALS, libc::F_SEAL_SHRINK) })
            .unwrap();
        file
    }

    #[test]
    fn a_mutated_header_is_refused_or_describes_memory_that_is_there() {
        let (model, mut sample) =
            (Segment::builder(LEN).anonymous().create().unwrap(), [0; FIELDS]);
        let file = File::from(model.as_fd().try_clone_to_owned().unwrap());
        file.read_exact_at(&mut sample, 0).unwrap();
        fuzz::bytes(&[sample], |bytes| {
            let segment = match Segment::from_fd(sealed_file(bytes).into()) {
                Err(Error::Foreign { .. }) => return false,
                other => other.unwrap(),
            };
            assert!(segment.len() <= LEN);
            segment.write(0, &vec![1; segment.len()]).unwrap();
            assert_eq!(segment.holders().unwrap(), 1);
            true
        });
    }
}
