//! *Signs*: abstract socket names that a process binds so that others can see it. The kernel removes
//! them when the process ends.
//!
//! Signs only improve errors. They aren't visible across network namespaces, and there a join times out
//! instead of being refused.

use rustix::net::{self, SocketAddrUnix, SocketType};

use super::socket::Socket;

#[derive(Debug)]
pub(crate) struct Sign {
    _socket: Socket,
}

impl Sign {
    pub(super) fn put_up(name: &str) -> Option<Self> {
        let (_socket, address) = socket_for(name)?;
        net::bind(&_socket, &address).ok().map(|()| Self { _socket })
    }

    pub(super) fn is_up(name: &str) -> bool {
        socket_for(name).is_some_and(|(socket, address)| net::connect(&socket, &address).is_ok())
    }
}

fn socket_for(name: &str) -> Option<(Socket, SocketAddrUnix)> {
    Socket::new(SocketType::DGRAM).ok().zip(SocketAddrUnix::new_abstract_name(name.as_bytes()).ok())
}
