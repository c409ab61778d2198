//! The format since PyTorch 1.6: a zip archive of one folder, with the pickle as `data.pkl` and
//! each storage under `data/`, none of them compressed.

use std::{collections::HashMap, fs::File, io, os::unix::fs::FileExt};

use rawzip::{
    CompressionMethod, ErrorKind, ReaderAt, ZipArchive, ZipArchiveEntryWayfinder, ZipLocator,
};

use super::{
    super::excerpt, Contents, Input, MAX_HEADER, Problem, bad, pickle::Pickle, place, too_long,
    walk::walk,
};
use crate::{Error, Result};

/// The directory's last record, with the longest comment that it can have.
const SEARCHED: u64 = 22 + u16::MAX as u64;

pub(in super::super) fn read(input: Input<'_>) -> Result<Contents> {
    let (archive, path) = (Archive::open(input)?, input.path);
    if archive.entries.contains_key(&b"byteorder"[..]) && archive.read(b"byteorder")? != b"little" {
        let what = "it was saved on a big-endian machine".into();
        let remedy = "load it with `torch.load` here, and save it again";
        return Err(Problem::Unsupported { what, remedy }.at(path));
    }
    let bytes = archive.read(b"data.pkl")?;
    let pickle = Pickle::parse(&bytes).map_err(|problem| match problem {
        Problem::Truncated { .. } => bad("its pickle has no end".into()).at(path),
        problem => problem.at(path),
    })?;
    place(walk(&pickle).map_err(|problem| problem.at(path))?, input, |storage| {
        let name = [b"data/", storage.key].concat();
        let (start, len, _) = archive.find(&name)?;
        if len != storage.len as u64 {
            let (name, wanted) = (excerpt(&name), storage.len);
            return Err(bad(format!("{name:?} has {len} bytes, and should have {wanted}")).at(path));
        }
        Ok(start)
    })
}

struct Archive<'a> {
    input: Input<'a>,
    zip: ZipArchive<Borrowed<'a>>,
    /// By their names inside the folder.
    entries: HashMap<Vec<u8>, Entry>,
}

struct Entry {
    place: ZipArchiveEntryWayfinder,
    is_plain: bool,
    checksum: u32,
}

impl<'a> Archive<'a> {
    fn open(input: Input<'a>) -> Result<Self> {
        let mut buffer = vec![0; rawzip::MAX_CENTRAL_DIRECTORY_RECORD_SIZE];
        let zip = (ZipLocator::new().max_search_space(SEARCHED))
            .locate_in_reader(Borrowed(input.file), &mut buffer, input.len)
            .map_err(|(_, error)| failed(error, input))?;
        if zip.eocd_offset().saturating_sub(zip.directory_offset()) > MAX_HEADER {
            return Err(too_long("bytes in its zip directory").at(input.path));
        }
        let (mut records, mut entries, mut folder) =
            (zip.entries(&mut buffer), HashMap::new(), None);
        while let Some(record) = records.next_entry().map_err(|error| failed(error, input))? {
            let path = record.file_path().as_bytes();
            let Some(slash) = path.iter().position(|&byte| byte == b'/') else { continue };
            let (above, name) = path.split_at(slash + 1);
            // As for PyTorch, the first entry tells the folder.
            if folder.get_or_insert_with(|| above.to_vec()) != above {
                continue;
            }
            let is_plain = record.compression_method() == CompressionMethod::STORE
                && record.compressed_size_hint() == record.uncompressed_size_hint();
            let entry = Entry { place: record.wayfinder(), is_plain, checksum: record.crc32() };
            if entries.insert(name.to_vec(), entry).is_some() {
                return Err(bad(format!("it has {:?} twice", excerpt(name))).at(input.path));
            }
        }
        Ok(Self { input, zip, entries })
    }

    /// Where an entry's bytes start, how many they are, and their checksum.
    fn find(&self, name: &[u8]) -> Result<(u64, u64, u32)> {
        let Some(entry) = self.entries.get(name) else {
            let reason = format!("it is a zip archive without {:?}", excerpt(name));
            return Err(bad(reason).at(self.input.path));
        };
        if !entry.is_plain {
            let what = format!("its entry {:?} is compressed or encrypted", excerpt(name));
            let remedy =
                "load it with `torch.load` and save it again, so that it can be read in place";
            return Err(Problem::Unsupported { what, remedy }.at(self.input.path));
        }
        let found = self.zip.get_entry(entry.place).map_err(|error| failed(error, self.input))?;
        let (start, end) = found.compressed_data_range();
        Ok((start, end - start, entry.checksum))
    }

    fn read(&self, name: &[u8]) -> Result<Vec<u8>> {
        let (start, len, checksum) = self.find(name)?;
        if len > MAX_HEADER {
            return Err(too_long("bytes of pickle").at(self.input.path));
        }
        let bytes = self.input.read(start, len)?;
        // PyTorch can be told to take no checksums, and then writes zeros.
        if checksum != 0 && checksum != crc32fast::hash(&bytes) {
            let reason = format!("{:?} fails its checksum; download it again", excerpt(name));
            return Err(bad(reason).at(self.input.path));
        }
        Ok(bytes)
    }
}

fn failed(error: rawzip::Error, input: Input<'_>) -> Error {
    let reason = format!("its zip archive is damaged: {error}");
    match error.into_kind() {
        ErrorKind::IO(error) if error.raw_os_error().is_some() => {
            Error::io("read", input.path, error)
        }
        ErrorKind::MissingEndOfCentralDirectory => {
            bad("its zip archive has no end, so it is truncated; download it again".into())
                .at(input.path)
        }
        _ => bad(reason).at(input.path),
    }
}

/// The crate's own reader would take the file from us.
struct Borrowed<'a>(&'a File);

impl ReaderAt for Borrowed<'_> {
    fn read_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<usize> {
        // The kernel calls so large an offset invalid, and it is only past the end.
        if offset >= 1 << 62 { Ok(0) } else { FileExt::read_at(self.0, bytes, offset) }
    }
}
