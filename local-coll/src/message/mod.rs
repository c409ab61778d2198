//! What a channel's message is, on any route.

mod spec;

use std::ops::Range;

pub(crate) use spec::MAX_DIMS;
pub use spec::TensorSpec;

use crate::{Device, DevicePtr, Result, memory::span::Span};

/// The most bytes of a key.
pub(crate) const MAX_KEY: usize = 1024;

/// The caller's side of a transfer.
pub(crate) enum Bytes<'a, D, const IS_WRITABLE: bool> {
    Host(Span<'a, IS_WRITABLE>),
    Device(&'a mut D),
}

/// The caller's device memory.
pub(crate) trait DeviceBytes {
    fn device(&self) -> &Device;
    /// The address of a range of it.
    fn at(&self, range: &Range<usize>) -> DevicePtr;
    /// Whether the caller's earlier work and the last copy have ended.
    fn is_idle(&mut self) -> Result<bool>;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Progress {
    Done,
    Moved,
    /// It waits for the peer, which rings the doorbell.
    Stuck,
    /// It waits for its turn, or for the connection, and either rings the doorbell.
    Queued,
    /// It waits for a device, and nothing rings.
    Polling,
}

/// What tells a channel from a rank's others.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Name {
    pub(crate) peer: usize,
    /// The receiver's rank, whether it is the reverse of a channel, and the key.
    pub(crate) bytes: Box<[u8]>,
}

impl Name {
    pub(crate) fn new(peer: usize, receiver: usize, is_reverse: bool, key: &str) -> Self {
        Self {
            peer,
            bytes: [
                &[u8::try_from(receiver).unwrap_or(u8::MAX), is_reverse.into()],
                key.as_bytes(),
            ]
            .concat()
            .into(),
        }
    }

    pub(crate) fn is_reverse(&self) -> bool {
        self.bytes[1] != 0
    }

    /// What both ends know it by, given that they know who they are.
    pub(crate) fn on_wire(&self) -> &[u8] {
        &self.bytes[1..]
    }

    /// For messages.
    pub(crate) fn describe(on_wire: &[u8]) -> String {
        let (&is_reverse, key) = on_wire.split_first().unwrap_or((&0, &[]));
        String::from_utf8_lossy(key).into_owned() + if is_reverse == 0 { "" } else { " (reverse)" }
    }

    pub(crate) fn key(&self) -> &str {
        str::from_utf8(&self.bytes[2..]).unwrap_or_default()
    }
}
