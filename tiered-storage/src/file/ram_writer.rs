//! Writes to a file on a tmpfs, by many cores at once.
//!
//! `pwrite` holds the inode's lock while it copies, so only one core at a time uses it. The others
//! have the kernel copy into a mapping, which takes each of them longer but needs no lock.

use std::{
    fs::File,
    io,
    os::unix::fs::FileExt,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use memmap2::UncheckedAdvice;

use super::{syscalls, windows::Windows};

#[derive(Debug)]
pub(super) struct RamWriter {
    in_pwrite: Mutex<()>,
    windows: Windows,
    is_refused: AtomicBool,
}

impl RamWriter {
    pub(super) fn new() -> Self {
        let (in_pwrite, windows) = (Mutex::new(()), Windows::new(true));
        Self { in_pwrite, windows, is_refused: false.into() }
    }

    /// Whether more than one core can write. If not, the others would only wait for the lock.
    pub(super) fn scales(&self) -> bool {
        !self.is_refused.load(Relaxed)
    }

    /// As `pwrite`.
    pub(super) fn write(&self, file: &File, bytes: &[u8], offset: u64) -> io::Result<usize> {
        match self.in_pwrite.try_lock() {
            Ok(_turn) => file.write_at(bytes, offset),
            // A page that can't be had gives only `EFAULT` there, and `pwrite` says why.
            Err(_) => self.write_mapped(file, bytes, offset).or_else(|error| {
                self.is_refused.fetch_or(error.raw_os_error() != Some(libc::EFAULT), Relaxed);
                file.write_at(bytes, offset)
            }),
        }
    }

    fn write_mapped(&self, file: &File, bytes: &[u8], offset: u64) -> io::Result<usize> {
        let (window, at) = self.windows.around(file, offset)?;
        let bytes = &bytes[..bytes.len().min(window.len() - at)];
        // SAFETY: the range lies in the window, to which no reference is ever made.
        let written = unsafe { syscalls::copy_by_kernel(bytes, window.as_mut_ptr().add(at)) };
        // Mapped pages would count as this process's memory.
        // SAFETY: the mapping is shared, so its pages keep their bytes in the file.
        let _ =
            unsafe { window.unchecked_advise_range(UncheckedAdvice::DontNeed, at, bytes.len()) };
        written
    }
}

#[cfg(test)]
mod tests {
    use device_backend::testing::{pattern, skip};

    use super::*;
    use crate::file::windows::WINDOW;

    #[test]
    fn a_second_writer_ends_at_its_window_and_survives_a_file_that_has_shrunk() {
        let (writer, bytes) = (RamWriter::new(), pattern(3 << 16, 1));
        let Ok(file) = tempfile::tempfile_in("/dev/shm") else { return skip("no /dev/shm") };
        file.set_len(2 * WINDOW).unwrap();
        let (_first, offset) = (writer.in_pwrite.lock().unwrap(), WINDOW - (2 << 16));
        let written = writer.write(&file, &bytes, offset).unwrap();
        if !writer.scales() {
            return skip("process_vm_writev is refused");
        }
        let mut found = vec![0; written];
        file.read_exact_at(&mut found, offset).unwrap();
        assert!(found == bytes[..2 << 16]);

        file.set_len(0).unwrap();
        assert_eq!(writer.write(&file, &bytes, 0).unwrap(), bytes.len());
        assert!(writer.scales() && file.metadata().unwrap().len() == bytes.len() as u64);
    }
}
