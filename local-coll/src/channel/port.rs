//! One end of a channel, which all its handles share, and the order in which their transfers run.

use std::{
    borrow::Borrow,
    collections::VecDeque,
    sync::{Arc, Mutex},
    time::Duration,
};

use device_backend::process::contain;

use super::{lock, rings::Rings, set::ChannelSet};
use crate::{
    DeviceError, Error, Result,
    message::{Name, Progress},
    transport::network::{Relay, Uplink},
    transport::shm::control::{Pace, Patience},
};

/// One send or receive.
pub(super) trait Transfer {
    type End: End;

    fn advance(&mut self, rings: &Rings, name: &Name, end: &mut Self::End) -> Result<Progress>;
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
    fn abandon(&mut self, rings: &Rings) -> bool;
    /// Lets go of the ring, unless that would lose something.
    fn release(&mut self, rings: &Rings, name: &Name) -> bool;

    /// Lets go of a ring that broke in mid-message, if the peer needs it no more to find that out.
    fn release_broken(&mut self, _: &Rings, _: &Name) -> bool {
        false
    }

    /// The last handle has gone, and no transfer is under way.
    fn rest(&mut self, _: &Rings) {}
}

#[derive(Debug)]
pub(super) struct Port<E> {
    pub(super) name: Name,
    /// On the network route, all ports to one peer share this state.
    state: Arc<Mutex<EndpointState<E>>>,
}

#[derive(Debug, Default)]
struct EndpointState<E> {
    end: E,
    /// The tickets of the queued transfers. The first is the one that may run.
    line: VecDeque<u64>,
    tickets: u64,
    /// What ended a transfer in mid-message.
    broken: Option<Error>,
}

impl<E> EndpointState<E> {
    #[inline]
    fn stand_in_line(&mut self) -> u64 {
        self.line.push_back(self.tickets);
        self.tickets += 1;
        self.tickets - 1
    }

    #[inline]
    fn end_turn(&mut self, channels: &ChannelSet, ticket: &mut Option<u64>) {
        *ticket = None;
        self.line.pop_front();
        if !self.line.is_empty() {
            channels.notify();
        }
    }
}

impl<E: End> Port<E> {
    pub(super) fn new(name: Name) -> Self {
        Self { name, state: Arc::default() }
    }

    /// Returns a port for another key that shares this port's queue.
    pub(super) fn beside(&self, name: Name) -> Self {
        Self { name, state: self.state.clone() }
    }

    /// Releases the ring of a port that has no handles left. A broken port must remain, so that it
    /// keeps its error.
    pub(super) fn release(&self, rings: &Rings) -> bool {
        let mut state = lock(&self.state);
        if state.end.release_broken(rings, &self.name) {
            state.broken.get_or_insert(Error::PeerFailed { rank: self.name.peer });
        }
        state.broken.is_none() && state.end.release(rings, &self.name)
    }
}

#[derive(Debug)]
pub(super) struct Endpoint<E: End> {
    pub(super) channels: Arc<ChannelSet>,
    pub(super) port: Arc<Port<E>>,
    pub(super) timeout: Duration,
}

impl<E: End> Endpoint<E> {
    /// Tries to complete a transfer under one lock and within one spin, if no other transfer is queued.
    /// That is enough for a small message. Any other transfer gets a ticket, and perhaps an error to
    /// [fail](Turn::fail) with.
    #[inline(always)]
    pub(super) fn try_at_once(
        &self,
        transfer: &mut impl Transfer<End = E>,
        patience: &mut Patience,
    ) -> Option<(u64, Option<Error>)> {
        /// The lock is held for no more frames than this.
        const FRAMES: usize = 8;
        let mut state = lock(&self.port.state);
        let is_free = state.line.is_empty() && state.broken.is_none();
        let rings = match self.channels.rings() {
            Ok(Some(rings)) if is_free && rings.member.control.aborter().is_none() => rings,
            _ => return Some((state.stand_in_line(), None)),
        };
        let (mut outcome, mut frames) = (Err(DeviceError::Panicked.into()), 0);
        let is_over = || loop {
            match transfer.advance(rings, &self.port.name, &mut state.end) {
                Ok(Progress::Moved) if frames < FRAMES => frames += 1,
                Ok(Progress::Stuck) => return false,
                other => {
                    outcome = other;
                    return true;
                }
            }
        };
        // It runs the caller's `as_ref` or `as_mut`, and perhaps a backend of theirs.
        let error = match (contain(|| patience.spin(is_over)), outcome) {
            (_, Ok(Progress::Done)) => return None,
            (Some(false), _) => None,
            // Its turn makes room, if it can.
            (_, Err(Error::Invalid(_))) if rings.is_full() => None,
            (_, outcome) => outcome.err(),
        };
        Some((state.stand_in_line(), error))
    }
}

impl<E: End> Clone for Endpoint<E> {
    fn clone(&self) -> Self {
        Self { channels: self.channels.clone(), port: self.port.clone(), timeout: self.timeout }
    }
}

impl<E: End> Drop for Endpoint<E> {
    fn drop(&mut self) {
        // The channel set's threads, locks and device memory are the parent's.
        if self.channels.is_inherited() {
            std::mem::forget(self.channels.clone());
        } else if Arc::strong_count(&self.port) == 2
            && let Ok(Some(rings)) = self.channels.rings()
        {
            // The channel set holds the other reference.
            let mut state = lock(&self.port.state);
            if state.line.is_empty() {
                state.end.rest(rings);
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
    pub(super) fn new(endpoint: P, transfer: T) -> Self {
        let ticket = Some(lock(&endpoint.borrow().port.state).stand_in_line());
        Self { endpoint, transfer, ticket, is_polling: false }
    }

    /// The same, for a transfer that has a ticket.
    #[inline]
    pub(super) fn resumed(endpoint: P, transfer: T, ticket: u64) -> Self {
        Self { endpoint, transfer, ticket: Some(ticket), is_polling: false }
    }

    /// Does what can be done now. After `Done` or an error, it has left the line.
    #[inline]
    pub(super) fn poll(&mut self) -> Result<Progress> {
        // It runs the caller's `as_ref` or `as_mut`, and perhaps a backend of theirs.
        let advanced = contain(|| self.advance());
        advanced
            .unwrap_or_else(|| Err(DeviceError::Panicked.into()))
            .map_err(|error| self.fail(error))
    }

    #[inline]
    fn advance(&mut self) -> Result<Progress> {
        let Endpoint { channels, port, .. } = self.endpoint.borrow();
        let Some(rings) = channels.rings()? else { return self.relay() };
        if let Some(rank) = rings.member.control.aborter() {
            return Err(Error::Aborted { rank });
        }
        let mut state = lock(&port.state);
        if state.line.front() != self.ticket.as_ref() {
            return Ok(Progress::Queued);
        }
        if let Some(cause) = &state.broken {
            return Err(Error::Ended { cause: cause.clone().into() });
        }
        // Read this before advancing, so that everything which the peer did before it went is visible.
        let has_gone = rings.member.control.has_gone(port.name.peer);
        let progress = match self.transfer.advance(rings, &port.name, &mut state.end) {
            Err(Error::Invalid(_)) if rings.is_full() && channels.sweep_outlets(rings) => {
                Progress::Moved
            }
            advanced => advanced?,
        };
        self.is_polling = progress == Progress::Polling;
        if progress == Progress::Stuck && has_gone {
            return Err(rings.farewell(port.name.peer));
        }
        if progress == Progress::Done {
            state.end_turn(channels, &mut self.ticket);
        }
        Ok(progress)
    }

    /// [`advance`](Self::advance) on the network, or while a lone channel's route isn't known.
    #[inline(never)]
    fn relay(&mut self) -> Result<Progress> {
        let Endpoint { channels, port, .. } = self.endpoint.borrow();
        let Some(uplink) = channels.uplink() else { return Ok(Progress::Queued) };
        let mut state = lock(&port.state);
        if state.line.front() != self.ticket.as_ref() {
            return Ok(Progress::Queued);
        }
        // A message that has crossed stands, even if the peer has failed since.
        if !(state.broken.is_none() && state.end.relay().is_finishing()) {
            uplink.network.check()?;
        }
        let progress = self.transfer.relay(uplink, &port.name, state.end.relay())?;
        self.is_polling = progress == Progress::Polling;
        if progress == Progress::Done {
            state.end_turn(channels, &mut self.ticket);
        }
        Ok(progress)
    }

    #[cold]
    pub(super) fn time_out(&mut self, waited: Duration) -> Error {
        let Endpoint { channels, port, .. } = self.endpoint.borrow();
        let missing = vec![if self.is_polling { channels.rank } else { port.name.peer }];
        let error = Error::Timeout { missing, waited };
        // Only an abort can cancel an operation that has been launched.
        let error = match channels.uplink().filter(|_| !self.transfer.is_pointless()) {
            Some(uplink) => uplink.network.fail(error),
            None => error,
        };
        self.fail(error)
    }

    #[cold]
    pub(super) fn fail(&mut self, error: Error) -> Error {
        let Some(ticket) = self.ticket.take() else { return error };
        // The cleanup below must run even if the caller's `as_ref` or `as_mut` panics again.
        contain(|| self.transfer.settle());
        let Endpoint { channels, port, .. } = self.endpoint.borrow();
        let mut state = lock(&port.state);
        let has_turn = state.line.front() == Some(&ticket);
        if has_turn && self.transfer.is_pointless() {
            state.end.relay().abandon();
        }
        if has_turn
            && let Some(uplink) = channels.uplink()
            && state.end.relay().is_midway()
        {
            state.broken = Some(uplink.network.fail(error.clone()));
            state.end.relay().settle();
        }
        if has_turn
            && let Ok(Some(rings)) = channels.rings()
            && state.broken.is_none()
            && state.end.abandon(rings)
        {
            state.broken = Some(error.clone());
            rings.notify(port.name.peer);
        }
        state.line.retain(|&other| other != ticket);
        channels.notify();
        channels.renumber(error)
    }
}
