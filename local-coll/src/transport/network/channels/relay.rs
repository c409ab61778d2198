//! A message's way over a [`Connection`]: a header, the data in chunks, and a handshake.
//!
//! The library has no tags, so the header names the key. Nothing here blocks.

use std::{ops::Range, time::Duration};

use device_backend::{DevicePtr, Operation};

use super::connection::{Connection, ConnectionEnd, Uplink};
use crate::{
    Error, Result, TensorSpec,
    error::require,
    kernels::Stores,
    memory::{
        Memory,
        span::{Source, Target},
    },
    message::{Bytes, DeviceBytes, MAX_DIMS, MAX_KEY, Name, Progress},
    transport::network::{Deadline, NetworkGroup},
};

/// Host memory is staged this much at a time. The other end's kind of memory isn't known, so device
/// memory is cut alike.
const CHUNK: usize = 16 << 20;
const CHUNKS_A_LAUNCH: usize = 64;

/// The mark, the type, the number of dimensions and the name's length. The shape and the name follow.
const WORDS: usize = 4;
const NAME_AT: usize = (WORDS + MAX_DIMS) * size_of::<u64>();
const HEADER_LEN: usize = (NAME_AT + 1 + MAX_KEY).next_multiple_of(size_of::<u64>());

/// The transfer's own deadline ends the network group, and with it the job.
fn unhurried() -> Deadline {
    Deadline::after(Duration::MAX)
}

/// One end of a connection, and how far the message at the front of its line has come.
#[derive(Debug, Default)]
pub(crate) struct Relay {
    connection: Option<Connection>,
    stage: Stage,
    /// The next message's name and spec, once the receiver has its header.
    next: Option<(Box<[u8]>, TensorSpec)>,
}

/// What holds once the connection's job has ended.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
enum Stage {
    #[default]
    Between,
    /// A header is in the receiver's staging.
    Heard,
    /// That many bytes have crossed, of which the last `staged` are in the receiver's staging.
    Moved {
        bytes: usize,
        staged: usize,
    },
    /// The same, and the job works on the caller's device memory.
    Lent {
        bytes: usize,
    },
    Shaken,
}

impl Relay {
    pub(crate) fn send(
        &mut self,
        (uplink, name): (&Uplink, &Name),
        spec: &TensorSpec,
        mut data: Bytes<'_, impl DeviceBytes, false>,
    ) -> Result<Progress> {
        if self.stage == Stage::Between && !is_ready(&mut data, &uplink.network)? {
            return Ok(Progress::Polling);
        }
        let Some(connection) = idle_connection(&mut self.connection, uplink, name, true)? else {
            return Ok(Progress::Queued);
        };
        let total = spec.bytes();
        self.stage = match self.stage {
            Stage::Between | Stage::Heard => {
                let (name, spec, staging) =
                    (name.on_wire().to_vec(), spec.clone(), staging_for(&data, total));
                connection.start(move |end| {
                    end.wire.reserve(staging)?;
                    let mark = end.network.mark(!end.handshakes);
                    write_header(&mut end.wire.host()[..HEADER_LEN], mark, &name, &spec);
                    end.send_staged(HEADER_LEN)
                });
                Stage::Moved { bytes: 0, staged: 0 }
            }
            Stage::Moved { bytes, .. } | Stage::Lent { bytes } if bytes == total => {
                shake(connection, name)
            }
            Stage::Moved { bytes, .. } | Stage::Lent { bytes } => match data {
                Bytes::Device(data) => lend(connection, data, bytes..total, |src, len, peer| {
                    Operation::Send { src, len, peer }
                }),
                Bytes::Host(data) => {
                    require!(data.len() == total, "a buffer changed its length while it was sent");
                    let chunk = data.part(bytes, CHUNK);
                    connection
                        .with(|end| Target::new(end.wire.host()).fill(chunk, Stores::Cached))?;
                    let len = chunk.len();
                    connection.start(move |end| end.send_staged(len));
                    Stage::Moved { bytes: bytes + len, staged: 0 }
                }
            },
            Stage::Shaken => Stage::Between,
        };
        Ok(self.progress())
    }

    /// The next message, once its header has come.
    pub(crate) fn look(&mut self, uplink: &Uplink, name: &Name) -> Result<Option<&TensorSpec>> {
        while self.next.is_none() {
            let Some(connection) = idle_connection(&mut self.connection, uplink, name, false)?
            else {
                return Ok(None);
            };
            if self.stage == Stage::Between {
                connection.start(|end| end.receive_staged(HEADER_LEN));
                self.stage = Stage::Heard;
                continue;
            }
            self.next = Some(connection.with(|end| {
                let header =
                    read_header(&end.wire.host()[..HEADER_LEN], end.network.mark(!end.handshakes));
                header.ok_or_else(|| end.network.garbled(name.peer))
            })??);
        }
        match &self.next {
            Some((next, _)) if **next != *name.on_wire() => Err(Error::OutOfTurn {
                key: Name::describe(name.on_wire()),
                next: Name::describe(next),
                rank: name.peer,
            }),
            next => Ok(next.as_ref().map(|next| &next.1)),
        }
    }

    /// Takes the message that [`look`](Self::look) has shown, of `total` bytes.
    pub(crate) fn receive(
        &mut self,
        (uplink, name): (&Uplink, &Name),
        total: usize,
        mut data: Bytes<'_, impl DeviceBytes, true>,
    ) -> Result<Progress> {
        if self.stage == Stage::Heard && !is_ready(&mut data, &uplink.network)? {
            return Ok(Progress::Polling);
        }
        let Some(connection) = idle_connection(&mut self.connection, uplink, name, false)? else {
            return Ok(Progress::Queued);
        };
        let bytes = match (self.stage, &data) {
            (Stage::Shaken, _) => {
                (self.stage, self.next) = (Stage::Between, None);
                return Ok(Progress::Done);
            }
            (Stage::Moved { bytes, staged }, Bytes::Host(data)) => {
                require!(data.len() >= total, "a buffer shrank while it was received into");
                let chunk = data.part(bytes - staged, staged);
                connection.with(|end| chunk.fill(Source::new(end.wire.host()), Stores::Cached))?;
                bytes
            }
            (Stage::Moved { bytes, .. } | Stage::Lent { bytes }, _) => bytes,
            (Stage::Between | Stage::Heard, _) => 0,
        };
        self.stage = match data {
            _ if bytes == total => shake(connection, name),
            Bytes::Device(data) => lend(connection, data, bytes..total, |dst, len, peer| {
                Operation::Recv { dst, len, peer }
            }),
            Bytes::Host(_) => {
                let len = CHUNK.min(total - bytes);
                connection
                    .start(move |end| end.wire.reserve(len).and_then(|()| end.receive_staged(len)));
                Stage::Moved { bytes: bytes + len, staged: len }
            }
        };
        Ok(Progress::Moved)
    }

    fn progress(&self) -> Progress {
        if self.stage == Stage::Between { Progress::Done } else { Progress::Moved }
    }

    /// Whether the message has crossed, though its transfer may not have seen that yet.
    pub(crate) fn is_finishing(&self) -> bool {
        self.stage == Stage::Shaken
    }

    pub(crate) fn is_midway(&self) -> bool {
        !matches!(self.stage, Stage::Between | Stage::Heard)
    }

    /// The wait for a header goes on, with no call behind it.
    pub(crate) fn abandon(&self) {
        self.connection.iter().for_each(Connection::abandon);
    }

    /// Waits until the caller's memory is its own again. The network group has failed.
    pub(crate) fn settle(&mut self) {
        if let (Stage::Lent { .. }, Some(connection)) = (self.stage, &mut self.connection) {
            let _ = connection.settle();
        }
    }
}

fn idle_connection<'a>(
    connection: &'a mut Option<Connection>,
    uplink: &Uplink,
    name: &Name,
    is_sender: bool,
) -> Result<Option<&'a mut Connection>> {
    let connection = match connection {
        Some(connection) => connection,
        none => none.insert(Connection::open(uplink, name, is_sender)?),
    };
    Ok(connection.is_free()?.then_some(connection))
}

/// Whether the caller's earlier work on it has ended.
fn is_ready<const IS_WRITABLE: bool>(
    data: &mut Bytes<'_, impl DeviceBytes, IS_WRITABLE>,
    network: &NetworkGroup,
) -> Result<bool> {
    let Bytes::Device(data) = data else { return Ok(true) };
    let (ours, theirs) = (&network.device, data.device());
    require!(
        ours == theirs,
        "the channel reaches its peer through {ours:?}, and the memory is on {theirs:?}"
    );
    data.is_idle()
}

fn staging_for(data: &Bytes<'_, impl DeviceBytes, false>, total: usize) -> usize {
    if matches!(data, Bytes::Host(_)) { total.min(CHUNK) } else { 0 }
}

fn shake(connection: &mut Connection, name: &Name) -> Stage {
    let peer = name.peer;
    connection.start(move |end| end.shake_hands(peer, unhurried()));
    Stage::Shaken
}

/// Starts to move a range of the caller's device memory, or as much of it as one launch takes.
fn lend(
    connection: &mut Connection,
    data: &impl DeviceBytes,
    range: Range<usize>,
    operation: fn(DevicePtr, usize, usize) -> Operation,
) -> Stage {
    let (start, bytes) = (data.at(&range), range.end.min(range.start + CHUNKS_A_LAUNCH * CHUNK));
    let len = bytes - range.start;
    connection.start(move |end| {
        let chunk = |at| operation(start.add(at), CHUNK.min(len - at), end.rank_there);
        let chunks: Vec<_> = (0..len).step_by(CHUNK).map(chunk).collect();
        // SAFETY: the transfer holds the memory until the job has ended or been settled. The
        // header has told both ends the length.
        unsafe { end.wire.run(&chunks, unhurried()) }
    });
    Stage::Lent { bytes }
}

impl ConnectionEnd {
    fn send_staged(&mut self, len: usize) -> Result<()> {
        let (src, peer) = (self.wire.upload(0..len)?, self.rank_there);
        // SAFETY: it is staging, and the other end is at the same point of the message.
        unsafe { self.wire.run(&[Operation::Send { src, len, peer }], unhurried()) }
    }

    fn receive_staged(&mut self, len: usize) -> Result<()> {
        let (dst, peer) = (self.wire.staged(&(0..len)), self.rank_there);
        // SAFETY: as above.
        unsafe { self.wire.run(&[Operation::Recv { dst, len, peer }], unhurried()) }?;
        self.wire.download(0..len).map(drop)
    }
}

fn write_header(header: &mut [u8], mark: u64, name: &[u8], spec: &TensorSpec) {
    let sizes = [spec.code().into(), spec.shape().len(), name.len()];
    let sizes = sizes.iter().chain(spec.shape()).map(|&size| size as u64);
    for (place, word) in header.as_chunks_mut().0.iter_mut().zip([mark].into_iter().chain(sizes)) {
        *place = word.to_le_bytes();
    }
    header[NAME_AT..][..name.len()].copy_from_slice(name);
}

fn read_header(header: &[u8], mark: u64) -> Option<(Box<[u8]>, TensorSpec)> {
    let mut words = header[..NAME_AT].as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
    words.next().filter(|&found| found == mark)?;
    let mut size = || usize::try_from(words.next()?).ok();
    let (code, dims, name_len) = (size()?.try_into().ok()?, size()?, size()?);
    let shape = (0..dims.min(MAX_DIMS + 1)).map(|_| size()).collect::<Option<_>>()?;
    Some((header[NAME_AT..].get(..name_len)?.into(), TensorSpec::from_code(code, shape)?))
}

#[cfg(test)]
mod tests {
    use device_backend::testing::fuzz;

    use super::*;
    use crate::DType;

    const MARK: u64 = 0x1234_5678_9abc_def0;

    fn header(name: &[u8], spec: &TensorSpec) -> [u8; HEADER_LEN] {
        let mut header = [0; HEADER_LEN];
        write_header(&mut header, MARK, name, spec);
        header
    }

    #[test]
    fn a_mutated_header_is_refused_or_is_what_a_sender_would_write() {
        let samples = [&[][..], &[3, 0], &[7, 1 << 20, 5], &[1; MAX_DIMS]].map(|shape| {
            let spec = TensorSpec::new(DType::BF16, shape).unwrap();
            // The rest is zeros, in which most mutations would be lost.
            header(b"\0key", &spec)[..NAME_AT + 8].to_vec()
        });
        fuzz::bytes(&samples, |bytes| {
            let Some((name, spec)) = read_header(&fuzz::fitted::<HEADER_LEN>(bytes), MARK) else {
                return false;
            };
            assert_eq!(TensorSpec::new(spec.dtype(), spec.shape()).unwrap(), spec);
            assert!(Name::describe(&name).len() <= 4 * MAX_KEY);
            assert_eq!(read_header(&header(&name, &spec), MARK), Some((name, spec)));
            true
        });
    }
}
