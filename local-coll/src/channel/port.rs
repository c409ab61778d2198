//! One end of a channel, which all its handles share, and the order in which their transfers run.

use std::{
    borrow::Borrow,
    collections::VecDeque,
    sync::{Arc, Mutex},
    time::Duration,
};

use super::{connection::Uplink, hub::Hub, lock, post::Post, relay::Relay};
use crate::{DeviceError, Error, Result, board::byte};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Progress {
    Done,
    Moved,
    /// It waits for the peer, which rings the doorbell.
    Stuck,
    /// It waits for its turn, or for the connection, and either rings the doorbell.
    Queued,
    /// It waits for a device, and nothing rings.
    Polling,
}

/// One send or receive.
pub(super) trait Transfer {
    type End: End;

    fn advance(&mut self, post: &Post, name: &Name, end: &mut Self::End) -> Result<Progress>;
    /// [`advance`](Self::advance), on the network.
    fn relay(&mut self, uplink: &Uplink, name: &Name, relay: &mut Relay) -> Result<Progress>;
    /// Waits until no copy that it has started is under way.
    fn settle(&mut self);

    fn is_pointless(&self) -> bool {
        false
    }
}

pub(super) trait End: Default + Send + 'static {
    fn relay(&mut self) -> &mut Relay;
    /// Forgets a transfer that has failed. If that was in mid-message, it breaks the channel and
    /// says so.
    fn abandon(&mut self, post: &Post) -> bool;
    /// Lets go of the ring, unless that would lose something.
    fn release(&mut self, post: &Post, name: &Name) -> bool;

    /// Lets go of a ring that broke in mid-message, if the peer needs it no more to find that out.
    fn release_broken(&mut self, _: &Post, _: &Name) -> bool {
        false
    }

    /// The last handle has gone, and no transfer is under way.
    fn rest(&mut self, _: &Post) {}
}

/// What tells a channel from a rank's others.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct Name {
    pub(super) peer: usize,
    /// The receiver's rank, whether it is the reverse of a channel, and the key.
    pub(super) bytes: Box<[u8]>,
}

impl Name {
    pub(super) fn new(peer: usize, receiver: usize, is_reverse: bool, key: &str) -> Self {
        Self { peer, bytes: [&[byte(receiver), is_reverse.into()], key.as_bytes()].concat().into() }
    }

    pub(super) fn is_reverse(&self) -> bool {
        self.bytes[1] != 0
    }

    /// What both ends know it by, given that they know who they are.
    pub(super) fn on_wire(&self) -> &[u8] {
        &self.bytes[1..]
    }

    /// For messages.
    pub(super) fn describe(on_wire: &[u8]) -> String {
        let (&is_reverse, key) = on_wire.split_first().unwrap_or((&0, &[]));
        String::from_utf8_lossy(key).into_owned() + if is_reverse == 0 { "" } else { " (reverse)" }
    }

    pub(super) fn key(&self) -> &str {
        str::from_utf8(&self.bytes[2..]).unwrap_or_default()
    }
}

#[derive(Debug)]
pub(super) struct Port<E> {
    pub(super) name: Name,
    /// On the network, that of all the ports to one peer.
    state: Arc<Mutex<EndpointState<E>>>,
}

#[derive(Debug, Default)]
struct EndpointState<E> {
    end: E,
    /// The transfers' tickets. The first has its turn.
    line: VecDeque<u64>,
    tickets: u64,
    /// What ended a transfer in mid-message.
    broken: Option<Error>,
}

impl<E> EndpointState<E> {
    #[inline]
    fn end_turn(&mut self, hub: &Hub, ticket: &mut Option<u64>) {
        *ticket = None;
        self.line.pop_front();
        if !self.line.is_empty() {
            hub.notify();
        }
    }
}

impl<E: End> Port<E> {
    pub(super) fn new(name: Name) -> Self {
        Self { name, state: Arc::default() }
    }

    /// Another key in the same line.
    pub(super) fn beside(&self, name: Name) -> Self {
        Self { name, state: self.state.clone() }
    }

    /// For a port with no handle left. One that is broken has to stay so, though its ring can go.
    pub(super) fn release(&self, post: &Post) -> bool {
        let mut state = lock(&self.state);
        if state.end.release_broken(post, &self.name) {
            state.broken.get_or_insert(Error::PeerFailed { rank: self.name.peer });
        }
        state.broken.is_none() && state.end.release(post, &self.name)
    }
}

#[derive(Debug)]
pub(super) struct Endpoint<E: End> {
    pub(super) hub: Arc<Hub>,
    pub(super) port: Arc<Port<E>>,
    pub(super) timeout: Duration,
}

impl<E: End> Clone for Endpoint<E> {
    fn clone(&self) -> Self {
        Self { hub: self.hub.clone(), port: self.port.clone(), timeout: self.timeout }
    }
}

impl<E: End> Drop for Endpoint<E> {
    fn drop(&mut self) {
        // The hub's threads, locks and device memory are the parent's.
        if self.hub.is_inherited() {
            std::mem::forget(self.hub.clone());
        } else if Arc::strong_count(&self.port) == 2
            && let Ok(Some(post)) = self.hub.post()
        {
            // The other is the hub's.
            let mut state = lock(&self.port.state);
            if state.line.is_empty() {
                state.end.rest(post);
            }
        }
    }
}

/// A transfer, and its place in the line. `P` is an endpoint, or borrows one.
pub(super) struct Turn<P: Borrow<Endpoint<T::End>>, T: Transfer> {
    pub(super) endpoint: P,
    pub(super) transfer: T,
    /// `None` once it has ended.
    ticket: Option<u64>,
    /// Whether it last waited for this rank's own device.
    is_polling: bool,
}

impl<P: Borrow<Endpoint<T::End>>, T: Transfer> Turn<P, T> {
    /// It must be polled until it is done, or else [fail](Self::fail).
    #[inline]
    pub(super) fn new(endpoint: P, transfer: T) -> Self {
        let mut state = lock(&endpoint.borrow().port.state);
        let ticket = state.tickets;
        state.tickets += 1;
        state.line.push_back(ticket);
        drop(state);
        Self { endpoint, transfer, ticket: Some(ticket), is_polling: false }
    }

    /// Does what can be done now. After `Done` or an error, it has left the line.
    #[inline]
    pub(super) fn poll(&mut self) -> Result<Progress> {
        // It runs the caller's `as_ref` or `as_mut`, and perhaps a backend of theirs.
        let advanced = device_backend::process::contain(|| self.advance());
        advanced
            .unwrap_or_else(|| Err(DeviceError::Panicked.into()))
            .map_err(|error| self.fail(error))
    }

    #[inline]
    fn advance(&mut self) -> Result<Progress> {
        let Endpoint { hub, port, .. } = self.endpoint.borrow();
        let Some(post) = hub.post()? else { return self.relay() };
        if let Some(rank) = post.member.board.aborter() {
            return Err(Error::Aborted { rank });
        }
        let mut state = lock(&port.state);
        if state.line.front() != self.ticket.as_ref() {
            return Ok(Progress::Queued);
        }
        if let Some(cause) = &state.broken {
            return Err(Error::Ended { cause: cause.clone().into() });
        }
        // In this order: all that the peer did before it went is seen.
        let has_gone = post.member.board.has_gone(port.name.peer);
        let progress = match self.transfer.advance(post, &port.name, &mut state.end) {
            Err(Error::Invalid(_)) if post.is_full() && hub.sweep_outlets(post) => Progress::Moved,
            advanced => advanced?,
        };
        self.is_polling = progress == Progress::Polling;
        if progress == Progress::Stuck && has_gone {
            return Err(post.farewell(port.name.peer));
        }
        if progress == Progress::Done {
            state.end_turn(hub, &mut self.ticket);
        }
        Ok(progress)
    }

    /// [`advance`](Self::advance) on the network, or while a lone channel's route isn't known.
    #[inline(never)]
    fn relay(&mut self) -> Result<Progress> {
        let Endpoint { hub, port, .. } = self.endpoint.borrow();
        let Some(uplink) = hub.uplink() else { return Ok(Progress::Queued) };
        let mut state = lock(&port.state);
        if state.line.front() != self.ticket.as_ref() {
            return Ok(Progress::Queued);
        }
        // A message that has crossed stands, even if the peer has failed since.
        if !(state.broken.is_none() && state.end.relay().is_finishing()) {
            uplink.fabric.check()?;
        }
        let progress = self.transfer.relay(uplink, &port.name, state.end.relay())?;
        self.is_polling = progress == Progress::Polling;
        if progress == Progress::Done {
            state.end_turn(hub, &mut self.ticket);
        }
        Ok(progress)
    }

    #[cold]
    pub(super) fn time_out(&mut self, waited: Duration) -> Error {
        let Endpoint { hub, port, .. } = self.endpoint.borrow();
        let missing = vec![if self.is_polling { hub.rank } else { port.name.peer }];
        let error = Error::Timeout { missing, waited };
        // Only an abort takes back what has been launched.
        let error = match hub.uplink().filter(|_| !self.transfer.is_pointless()) {
            Some(uplink) => uplink.fabric.fail(error),
            None => error,
        };
        self.fail(error)
    }

    #[cold]
    pub(super) fn fail(&mut self, error: Error) -> Error {
        let Some(ticket) = self.ticket.take() else { return error };
        // The rest happens even if the holder of a caller's slice panics again.
        device_backend::process::contain(|| self.transfer.settle());
        let Endpoint { hub, port, .. } = self.endpoint.borrow();
        let mut state = lock(&port.state);
        let has_turn = state.line.front() == Some(&ticket);
        if has_turn && self.transfer.is_pointless() {
            state.end.relay().abandon();
        }
        if has_turn
            && let Some(uplink) = hub.uplink()
            && state.end.relay().is_midway()
        {
            state.broken = Some(uplink.fabric.fail(error.clone()));
            state.end.relay().settle();
        }
        if has_turn
            && let Ok(Some(post)) = hub.post()
            && state.broken.is_none()
            && state.end.abandon(post)
        {
            state.broken = Some(error.clone());
            post.notify(port.name.peer);
        }
        state.line.retain(|&other| other != ticket);
        hub.notify();
        hub.renumber(error)
    }
}
