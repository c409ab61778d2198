//! Where a group meets: a socket with an abstract name, or a socket file in a directory.

use std::{
    io,
    os::fd::{AsFd, AsRawFd},
    path::{Path, PathBuf},
};

use device_backend::process::Unshared;
use rustix::{
    fs::{self, AtFlags, FileType, FlockOperation, Mode, OFlags},
    io::Errno,
    net::{self, SocketAddrUnix, SocketType},
    process::geteuid,
};

use super::socket::Socket;
use crate::{Error, MAX_RANKS, Result, error::failed, names::digest};

#[derive(Debug)]
pub(super) struct GroupAddress {
    name: String,
    /// Stands for the user, the directory and the name, in abstract names.
    key: String,
    address: SocketAddrUnix,
    file: Option<SocketFile>,
}

#[derive(Debug)]
struct SocketFile {
    dir: Unshared,
    name: String,
    /// For messages.
    path: PathBuf,
}

pub(super) enum Role<'a> {
    Host(Listener<'a>),
    Guest(Socket),
}

pub(super) struct Listener<'a> {
    pub(super) socket: Socket,
    file: Option<&'a SocketFile>,
}

impl Drop for Listener<'_> {
    /// The socket still listens, so no other rank has taken the file for stale and replaced it.
    fn drop(&mut self) {
        if let Some(file) = self.file {
            let _ = fs::unlinkat(&file.dir, &file.name, AtFlags::empty());
        }
    }
}

impl GroupAddress {
    pub(super) fn new(name: &str, dir: Option<&Path>) -> Result<Self> {
        let (digest, user) = (digest(name), geteuid().as_raw());
        let Some(dir) = dir else {
            let key = format!("memlane/{user}/{digest}");
            let address = SocketAddrUnix::new_abstract_name(key.as_bytes())
                .map_err(failed("name a socket"))?;
            return Ok(Self { name: name.into(), key, address, file: None });
        };
        let open = || {
            let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
            let fd = Unshared::open(|| Ok(fs::open(dir, flags, Mode::empty())?))?;
            let (status, file) = (fs::fstat(&fd)?, format!("memlane-{digest}.sock"));
            let key = format!("memlane/{user}/{:x}.{:x}/{digest}", status.st_dev, status.st_ino);
            // The directory's own path may be too long for an address.
            let address = format!("/proc/thread-self/fd/{}/{file}", fd.as_fd().as_raw_fd());
            let file = Some(SocketFile { dir: fd, path: dir.join(&file), name: file });
            io::Result::Ok(Self {
                name: name.into(),
                key,
                address: SocketAddrUnix::new(address)?,
                file,
            })
        };
        open().map_err(failed(format_args!("open the directory {dir:?}")))
    }

    /// The name of the sign that a rank of a formed group holds.
    pub(super) fn rank_sign(&self, size: usize, rank: usize) -> String {
        format!("{}/{size}/{rank}", self.key)
    }

    /// The name of the sign that the host holds.
    pub(super) fn badge(&self, rank: usize) -> String {
        format!("{}/host/{rank}", self.key)
    }

    /// Connects to the host's socket, or becomes the host. Returns `None` if it lost a race with
    /// another rank.
    pub(super) fn enter(&self) -> Result<Option<Role<'_>>> {
        let enter = || {
            let socket = Socket::new(SocketType::SEQPACKET)?;
            match net::connect(&socket, &self.address) {
                Ok(()) => Ok(Some((Some(socket.peer_user()?), Role::Guest(socket)))),
                Err(Errno::CONNREFUSED | Errno::NOENT) => {
                    Ok(self.listen(socket)?.map(|listener| (None, Role::Host(listener))))
                }
                Err(Errno::AGAIN) => Ok(None),
                Err(error) => Err(io::Error::from(error)),
            }
        };
        match (enter(), &self.file) {
            (Ok(None), _) => Ok(None),
            (Ok(Some((owner, role))), _) => self.check_owner(owner).map(|()| Some(role)),
            (Err(error), None) => Err(failed("meet at a Unix socket")(error)),
            (Err(error), Some(file)) => {
                self.check_owner(file.status().ok().map(|status| status.st_uid))?;
                Err(failed(format_args!("meet at {:?}", file.path))(error))
            }
        }
    }

    fn check_owner(&self, owner: Option<u32>) -> Result<()> {
        let user = geteuid().as_raw();
        match owner {
            Some(owner) if owner != user => {
                Err(Error::NotOurs { name: self.name.clone(), owner, user })
            }
            _ => Ok(()),
        }
    }

    fn listen(&self, socket: Socket) -> io::Result<Option<Listener<'_>>> {
        let listen = || {
            match net::bind(&socket, &self.address) {
                Err(Errno::ADDRINUSE) => return Ok(None),
                bound => bound?,
            }
            let listener = Listener { socket, file: self.file.as_ref() };
            net::listen(&listener.socket, i32::try_from(2 * MAX_RANKS).unwrap_or(i32::MAX))?;
            Ok(Some(listener))
        };
        let Some(file) = &self.file else { return listen() };
        // Socket files are created under this lock. So a socket that refuses a connection while we hold
        // it was left by a dead host.
        match fs::flock(&file.dir, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::WOULDBLOCK) => return Ok(None),
            locked => locked?,
        }
        let listening = self.remove_if_stale(file).and_then(|()| listen());
        fs::flock(&file.dir, FlockOperation::Unlock)?;
        listening
    }

    fn remove_if_stale(&self, file: &SocketFile) -> io::Result<()> {
        let Ok(status) = file.status() else { return Ok(()) };
        if FileType::from_raw_mode(status.st_mode) != FileType::Socket {
            return Err(io::Error::new(
                io::ErrorKind::AlreadyExists,
                "the path exists, and isn't a socket",
            ));
        }
        if net::connect(Socket::new(SocketType::SEQPACKET)?, &self.address)
            != Err(Errno::CONNREFUSED)
        {
            return Ok(());
        }
        match fs::unlinkat(&file.dir, &file.name, AtFlags::empty()) {
            Err(Errno::NOENT) => Ok(()),
            removed => Ok(removed?),
        }
    }
}

impl SocketFile {
    fn status(&self) -> rustix::io::Result<fs::Stat> {
        fs::statat(&self.dir, &self.name, AtFlags::SYMLINK_NOFOLLOW)
    }
}
