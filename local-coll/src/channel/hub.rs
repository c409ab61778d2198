//! All of a rank's channels.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, OnceLock, Weak, atomic::AtomicU32},
    time::Duration,
};

use device_backend::process::Birth;

use super::{
    connection::Uplink,
    driver::Driver,
    inlet::Inlet,
    lock,
    outlet::Outlet,
    port::{End, Endpoint, Name, Port},
    post::Post,
};
use crate::{
    DeviceError, Error, Group, Result,
    board::{Bell, Doorbell, Liveness, WAITER},
    member::Member,
};

/// A member's way to its hub.
#[derive(Debug, Default)]
pub(crate) struct Channels {
    liveness: OnceLock<Weak<Liveness>>,
    /// For this host and for the network. The first holds the member, until [`close`](Self::close).
    hubs: Mutex<[Option<Arc<Hub>>; 2]>,
}

impl Channels {
    pub(crate) fn set_liveness(&self, liveness: &Arc<Liveness>) {
        let _ = self.liveness.set(Arc::downgrade(liveness));
    }

    /// From now on only its endpoints keep a hub.
    pub(crate) fn close(&self) {
        let hubs = std::mem::take(&mut *lock(&self.hubs));
        drop(hubs);
    }
}

/// Keeps the rank in its group for as long as it lives.
fn post_of(member: &Arc<Member>) -> Result<Post> {
    let liveness = member.channels.liveness.get().and_then(Weak::upgrade);
    Ok(Post::new(member.clone(), liveness.ok_or(DeviceError::Panicked)?))
}

/// The peer's rank in this host's own group, if it is in that.
fn neighbour(member: &Member, peer: usize) -> Option<usize> {
    let fabric = member.fabric.get();
    fabric.map_or(Some(peer), |it| it.neighbours.iter().position(|&rank| rank == peer))
}

#[derive(Debug)]
pub(super) struct Hub {
    pub(super) rank: usize,
    pub(super) driver: Driver,
    /// A lone channel has none until its two processes have met.
    post: OnceLock<Result<Post>>,
    /// In its place, on the network. It is dropped before the ports, whose jobs that ends.
    uplink: OnceLock<Uplink>,
    /// The doorbell, where there is no post.
    bell: Arc<AtomicU32>,
    birth: Birth,
    outlets: Ports<Outlet>,
    inlets: Ports<Inlet>,
    /// A lone channel's, which keeps a second sender or receiver out.
    pub(super) own_group: Mutex<Option<Group>>,
}

impl Hub {
    pub(super) fn new(rank: usize) -> Arc<Self> {
        let (driver, post, uplink, bell, outlets, inlets, own_group) = Default::default();
        Arc::new(Self {
            rank,
            driver,
            post,
            uplink,
            bell,
            birth: Birth::now(),
            outlets,
            inlets,
            own_group,
        })
    }

    /// The hub that reaches `peer`, and the peer's number there.
    pub(super) fn of(member: &Arc<Member>, peer: usize) -> Result<(Arc<Self>, usize)> {
        let neighbour = neighbour(member, peer);
        let mut hubs = lock(&member.channels.hubs);
        let hub = match &mut hubs[usize::from(neighbour.is_none())] {
            Some(hub) => hub,
            none => {
                let hub =
                    Self::new(if neighbour.is_some() { member.rank } else { member.place().0 });
                hub.connect(member, peer)?;
                none.insert(hub)
            }
        };
        Ok((hub.clone(), neighbour.unwrap_or(peer)))
    }

    /// Takes the route to `peer`.
    pub(super) fn connect(&self, member: &Arc<Member>, peer: usize) -> Result<()> {
        match member.fabric.get().filter(|_| neighbour(member, peer).is_none()) {
            Some(fabric) => {
                _ = self.uplink.set(Uplink { fabric: fabric.clone(), bell: self.bell.clone() })
            }
            None => _ = self.post.set(Ok(post_of(member)?)),
        }
        Doorbell(&self.bell).ring_if(WAITER);
        Ok(())
    }

    /// Fails every transfer, now and later.
    pub(super) fn refuse(&self, error: Error) {
        let _ = self.post.set(Err(error));
        Doorbell(&self.bell).ring_if(WAITER);
    }

    pub(super) fn uplink(&self) -> Option<&Uplink> {
        self.uplink.get()
    }

    /// The whole group's number for each of this hub's ranks, where they differ.
    fn ranks(&self) -> Option<&[usize]> {
        Some(&self.post().ok()??.member.fabric.get()?.neighbours)
    }

    pub(super) fn renumber(&self, error: Error) -> Error {
        error.renumbered(self.ranks().unwrap_or_default())
    }

    pub(super) fn number(&self, rank: usize) -> usize {
        self.ranks().map_or(rank, |ranks| ranks[rank])
    }

    #[inline]
    pub(super) fn post(&self) -> Result<Option<&Post>> {
        self.post.get().map(|post| post.as_ref().map_err(Clone::clone)).transpose()
    }

    /// It changes once, when a lone channel connects.
    #[inline]
    pub(super) fn doorbell(&self) -> Doorbell<'_> {
        match self.post.get() {
            Some(Ok(post)) => post.member.board.doorbell(self.rank),
            _ => Doorbell(&self.bell),
        }
    }

    /// Says whether that has freed a ring.
    pub(super) fn sweep_outlets(&self, post: &Post) -> bool {
        lock(&self.outlets.0).sweep(post);
        !post.is_full()
    }

    /// Wakes this rank's own transfers.
    pub(super) fn notify(&self) {
        self.doorbell().ring_if(WAITER);
    }

    #[inline]
    pub(super) fn is_inherited(&self) -> bool {
        self.birth.is_inherited()
    }

    pub(super) fn outlet(
        self: &Arc<Self>,
        peer: usize,
        is_reverse: bool,
        key: &str,
        timeout: Duration,
    ) -> Endpoint<Outlet> {
        let port = self.outlets.get(self, Name::new(peer, peer, is_reverse, key));
        Endpoint { hub: self.clone(), port, timeout }
    }

    pub(super) fn inlet(
        self: &Arc<Self>,
        peer: usize,
        is_reverse: bool,
        key: &str,
        timeout: Duration,
    ) -> Endpoint<Inlet> {
        let port = self.inlets.get(self, Name::new(peer, self.rank, is_reverse, key));
        Endpoint { hub: self.clone(), port, timeout }
    }
}

/// A port stays when its handles go, so that a key that is used again is still connected. Those
/// that can go are swept up whenever their number has grown by half.
#[derive(Debug, Default)]
struct Ports<E>(Mutex<Known<E>>);

#[derive(Debug, Default)]
struct Known<E> {
    ports: HashMap<Name, Arc<Port<E>>>,
    /// How many the last sweep left.
    kept: usize,
}

impl<E: End> Ports<E> {
    const ALWAYS_KEPT: usize = 64;
    const MOST_UNSWEPT: usize = 256;

    fn get(&self, hub: &Hub, name: Name) -> Arc<Port<E>> {
        // The lock may be held by a thread that isn't here. Every use of the port is refused.
        if hub.is_inherited() {
            return Arc::new(Port::new(name));
        }
        let mut known = lock(&self.0);
        if let Some(port) = known.ports.get(&name) {
            return port.clone();
        }
        if hub.uplink().is_some()
            && let Some(first) = known.ports.values().find(|port| port.name.peer == name.peer)
        {
            return Arc::new(first.beside(name));
        }
        let unswept = (known.kept / 2).clamp(Self::ALWAYS_KEPT, Self::MOST_UNSWEPT);
        if known.ports.len() >= known.kept + unswept
            && let Ok(Some(post)) = hub.post()
        {
            known.sweep(post);
        }
        known.ports.entry(name.clone()).or_insert(Arc::new(Port::new(name))).clone()
    }
}

impl<E: End> Known<E> {
    /// It locks only ports that nobody else holds, so a caller may have its own locked.
    fn sweep(&mut self, post: &Post) {
        self.ports.retain(|_, port| Arc::strong_count(port) > 1 || !port.release(post));
        self.kept = self.ports.len();
    }
}
