//! Unix sockets that never block, and that a forked child doesn't keep open.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    time::Duration,
};

use device_backend::process::Unshared;
use rustix::{
    event::{self, PollFd, PollFlags, Timespec},
    io::Errno,
    net::{
        self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
        SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
    },
};

use super::message::{self, Message};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const FDS_ROOM: usize = rustix::cmsg_space!(ScmRights(2));

#[derive(Debug)]
pub(super) struct Socket(Unshared);

pub(super) enum Heard {
    Nothing,
    Closed,
    Nonsense,
    Message(Message, Vec<OwnedFd>),
}

impl Socket {
    pub(super) fn new(kind: SocketType) -> io::Result<Self> {
        Unshared::open(|| Ok(net::socket_with(AddressFamily::UNIX, kind, FLAGS, None)?)).map(Self)
    }

    pub(super) fn accept(&self) -> io::Result<Option<Self>> {
        match Unshared::open(|| Ok(net::accept_with(self, FLAGS)?)) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            accepted => accepted.map(|socket| Some(Self(socket))),
        }
    }

    /// The effective user id of the other end's process.
    pub(super) fn peer_user(&self) -> io::Result<u32> {
        peer(self.as_fd()).map(|peer| peer.uid)
    }

    /// Sends a message. A closed peer isn't an error here: the next [`hear`](Self::hear) reports it.
    pub(super) fn say(&self, message: Message, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut room = [MaybeUninit::uninit(); FDS_ROOM];
        let mut control = SendAncillaryBuffer::new(&mut room);
        if !fds.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(fds));
        }
        let bytes = message.encode();
        match net::sendmsg(self, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL) {
            Ok(_) | Err(Errno::PIPE | Errno::CONNRESET) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    pub(super) fn hear(&self) -> io::Result<Heard> {
        let (mut bytes, mut room) = ([0; message::LEN + 1], [MaybeUninit::uninit(); FDS_ROOM]);
        let mut control = RecvAncillaryBuffer::new(&mut room);
        let into = &mut [IoSliceMut::new(&mut bytes)];
        let received = match net::recvmsg(self, into, &mut control, RecvFlags::CMSG_CLOEXEC) {
            // A reset is reported once, and ahead of what the other end sent before it closed.
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNRESET) => return Ok(Heard::Nothing),
            Ok(received) if received.bytes == 0 => return Ok(Heard::Closed),
            other => other?,
        };
        let mut fds = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                fds.extend(rights);
            }
        }
        if received.flags.contains(ReturnFlags::CTRUNC) && fds.len() < 2 {
            return Err(Errno::MFILE.into());
        }
        let message = Message::decode(&bytes[..received.bytes]);
        Ok(message.map_or(Heard::Nonsense, |message| Heard::Message(message, fds)))
    }
}

/// Who is at the other end.
pub(super) fn peer(socket: BorrowedFd<'_>) -> io::Result<libc::ucred> {
    // rustix takes the process id for nonzero, which it isn't from another PID namespace.
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let mut len = libc::socklen_t::try_from(size_of_val(&peer)).unwrap_or(0);
    let (fd, at) = (socket.as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: `peer` is what this option takes, and has that length.
    match unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, at, &raw mut len) } {
        0 => Ok(peer),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Waits until one of them has something to hear or to accept, or for `limit`.
pub(super) fn wait<'a>(sockets: impl IntoIterator<Item = &'a Socket>, limit: Duration) {
    let mut fds: Vec<_> =
        sockets.into_iter().map(|socket| PollFd::new(socket, PollFlags::IN)).collect();
    let _ = event::poll(&mut fds, Some(&Timespec::try_from(limit).unwrap_or_default()));
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
