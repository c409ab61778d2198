//! The numbers, strings and typed values of a GGUF header, read in turn.

use std::io::{BufReader, Read};

use super::{super::excerpt, Input, MAX_HEADER, Problem};
use crate::{Error, MetadataValue as Value, Result};

/// A large vocabulary, with its scores and merges, has under two million.
const MAX_VALUES: u64 = 8_000_000;
const MAX_NESTING: u64 = 16;

pub(super) struct Fields<'a> {
    input: Input<'a>,
    reader: BufReader<&'a std::fs::File>,
    position: u64,
    /// How many keys, tensors and items of arrays the header has announced.
    values: u64,
}

impl<'a> Fields<'a> {
    /// The file must be at its start.
    pub(super) fn new(input: Input<'a>) -> Self {
        let reader = BufReader::with_capacity(64 << 10, input.file);
        Self { input, reader, position: 0, values: 0 }
    }

    pub(super) fn position(&self) -> u64 {
        self.position
    }

    pub(super) fn bad(&self, reason: String) -> Error {
        Problem::BadGguf { reason }.at(self.input.path)
    }

    pub(super) fn over(&self, what: &'static str, limit: u64) -> Error {
        Problem::OverLimit { what, limit }.at(self.input.path)
    }

    /// Every length is checked here before it is allocated.
    fn check_room(&self, len: u64) -> Result<()> {
        let end = self.position.saturating_add(len);
        if end > MAX_HEADER {
            return Err(self.over("bytes of header", MAX_HEADER));
        }
        self.input.check_reaches(end)
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.check_room(bytes.len() as u64)?;
        self.position += bytes.len() as u64;
        self.reader.read_exact(bytes).map_err(|error| Error::io("read", self.input.path, error))
    }

    fn take<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    pub(super) fn u32(&mut self) -> Result<u32> {
        self.take().map(u32::from_le_bytes)
    }

    pub(super) fn u64(&mut self) -> Result<u64> {
        self.take().map(u64::from_le_bytes)
    }

    pub(super) fn usize(&mut self) -> Result<usize> {
        self.take().map(usize::from_le_bytes)
    }

    /// The number of keys, tensors or items that follow.
    pub(super) fn count(&mut self) -> Result<u64> {
        let count = self.u64()?;
        self.values = self.values.saturating_add(count);
        if self.values > MAX_VALUES {
            return Err(self.over("keys, tensors and items of arrays", MAX_VALUES));
        }
        self.check_room(count).map(|()| count)
    }

    fn string(&mut self) -> Result<Vec<u8>> {
        let len = self.usize()?;
        self.check_room(len as u64)?;
        let mut bytes = vec![0; len];
        self.fill(&mut bytes).map(|()| bytes)
    }

    pub(super) fn name(&mut self) -> Result<String> {
        String::from_utf8(self.string()?).map_err(|error| {
            self.bad(format!("the name {:?} isn't UTF-8", excerpt(error.as_bytes())))
        })
    }

    /// A type's number, and a value of that type.
    pub(super) fn typed_value(&mut self, key: &str) -> Result<Value> {
        let kind = self.u32()?;
        self.value(key, kind, 0)
    }

    fn value(&mut self, key: &str, kind: u32, depth: u64) -> Result<Value> {
        Ok(match kind {
            0 => Value::U8(u8::from_le_bytes(self.take()?)),
            1 => Value::I8(i8::from_le_bytes(self.take()?)),
            2 => Value::U16(u16::from_le_bytes(self.take()?)),
            3 => Value::I16(i16::from_le_bytes(self.take()?)),
            4 => Value::U32(self.u32()?),
            5 => Value::I32(i32::from_le_bytes(self.take()?)),
            6 => Value::F32(f32::from_le_bytes(self.take()?)),
            7 => Value::Bool(self.take()? != [0]),
            8 => Value::of_text(self.string()?),
            9 if depth == MAX_NESTING => return Err(self.over("levels of arrays", MAX_NESTING)),
            9 => {
                let (kind, count) = (self.u32()?, self.count()?);
                let items = (0..count).map(|_| self.value(key, kind, depth + 1));
                Value::Array(items.collect::<Result<_>>()?)
            }
            10 => Value::U64(self.u64()?),
            11 => Value::I64(i64::from_le_bytes(self.take()?)),
            12 => Value::F64(f64::from_le_bytes(self.take()?)),
            _ => {
                let key = excerpt(key.as_bytes());
                return Err(self.bad(format!("the key {key:?} has the unknown type {kind}")));
            }
        })
    }
}
