//! All of a rank's channels.

use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, Mutex, OnceLock, Weak, atomic::AtomicU32},
    time::Duration,
};

use device_backend::process::Birth;

use super::{
    driver::Driver,
    inlet::Inlet,
    lock,
    outlet::Outlet,
    port::{End, Endpoint, Port},
    rings::Rings,
};
use crate::{
    DeviceError, Error, Result,
    message::Name,
    transport::{
        network::{NetworkGroup, Uplink},
        shm::{
            HostMember,
            control::{Bell, Doorbell, Liveness, WAITER},
        },
    },
};

type Network<'a> = Option<&'a Arc<NetworkGroup>>;

/// A rank's channels within its host, and those to other hosts.
#[derive(Debug)]
pub(crate) struct ChannelSets {
    member: Arc<HostMember>,
    liveness: Weak<Liveness>,
    sets: Mutex<[Option<Arc<ChannelSet>>; 2]>,
}

impl ChannelSets {
    pub(crate) fn new(member: Arc<HostMember>, liveness: Weak<Liveness>) -> Self {
        Self { member, liveness, sets: Mutex::default() }
    }

    /// Whether any set may exist. It doesn't wait for the lock, which may never be released in a forked
    /// child.
    pub(crate) fn may_have_any(&self) -> bool {
        self.sets.try_lock().map_or(true, |sets| sets.iter().any(Option::is_some))
    }

    /// From now on only its endpoints keep a set.
    pub(crate) fn close(&self) {
        let sets = std::mem::take(&mut *lock(&self.sets));
        drop(sets);
    }

    /// The set that reaches `peer`, and the peer's number there.
    pub(crate) fn reaching(
        &self,
        peer: usize,
        network: Network<'_>,
    ) -> Result<(Arc<ChannelSet>, usize)> {
        let (neighbour, mut sets) = (neighbour(peer, network), lock(&self.sets));
        let set = match &mut sets[usize::from(neighbour.is_none())] {
            Some(set) => set,
            none => {
                let far = network.filter(|_| neighbour.is_none());
                let set = ChannelSet::new(far.map_or(self.member.rank, |it| it.rank));
                self.connect(&set, peer, network)?;
                none.insert(set)
            }
        };
        Ok((set.clone(), neighbour.unwrap_or(peer)))
    }

    /// Has `set` take the route to `peer`. Within the host, it then keeps the rank in its group.
    pub(crate) fn connect(
        &self,
        set: &ChannelSet,
        peer: usize,
        network: Network<'_>,
    ) -> Result<()> {
        if let Some(network) = network.filter(|_| neighbour(peer, network).is_none()) {
            let _ = set.uplink.set(Uplink { network: network.clone(), bell: set.bell.clone() });
        } else {
            let liveness = self.liveness.upgrade().ok_or(DeviceError::Panicked)?;
            let ranks = network.map(|it| it.neighbours.clone());
            let _ = set.rings.set(Ok(Rings::new(self.member.clone(), ranks, liveness)));
        }
        Doorbell(&set.bell).ring_if(WAITER);
        Ok(())
    }
}

/// The peer's rank in this host's own group, if it is in that.
fn neighbour(peer: usize, network: Network<'_>) -> Option<usize> {
    network.map_or(Some(peer), |it| it.neighbours.iter().position(|&rank| rank == peer))
}

/// The channels that take one route.
#[derive(Debug)]
pub(crate) struct ChannelSet {
    pub(super) rank: usize,
    pub(super) driver: Driver,
    /// A lone channel has none until its two processes have met.
    rings: OnceLock<Result<Rings>>,
    /// Used instead of the rings on the network route. It is dropped before the ports, because that
    /// ends their jobs.
    uplink: OnceLock<Uplink>,
    /// The doorbell, where there are no rings.
    bell: Arc<AtomicU32>,
    birth: Birth,
    outlets: Ports<Outlet>,
    inlets: Ports<Inlet>,
    /// The private group of a standalone channel. Holding it keeps a second sender or receiver out.
    pub(crate) own_group: Mutex<Option<Box<dyn fmt::Debug + Send>>>,
}

impl ChannelSet {
    pub(crate) fn new(rank: usize) -> Arc<Self> {
        let (driver, rings, uplink, bell, outlets, inlets, own_group) = Default::default();
        Arc::new(Self {
            rank,
            driver,
            rings,
            uplink,
            bell,
            birth: Birth::now(),
            outlets,
            inlets,
            own_group,
        })
    }

    /// Fails every transfer, now and later.
    pub(crate) fn refuse(&self, error: Error) {
        let _ = self.rings.set(Err(error));
        Doorbell(&self.bell).ring_if(WAITER);
    }

    pub(super) fn uplink(&self) -> Option<&Uplink> {
        self.uplink.get()
    }

    /// The whole group's number for each of this channel set's ranks, where they differ.
    fn ranks(&self) -> Option<&[usize]> {
        self.rings().ok()??.ranks.as_deref()
    }

    pub(super) fn renumber(&self, error: Error) -> Error {
        error.renumbered(self.ranks().unwrap_or_default())
    }

    pub(super) fn number(&self, rank: usize) -> usize {
        self.ranks().map_or(rank, |ranks| ranks[rank])
    }

    #[inline]
    pub(super) fn rings(&self) -> Result<Option<&Rings>> {
        self.rings.get().map(|rings| rings.as_ref().map_err(Clone::clone)).transpose()
    }

    /// It changes once, when a lone channel connects.
    #[inline]
    pub(super) fn doorbell(&self) -> Doorbell<'_> {
        match self.rings.get() {
            Some(Ok(rings)) => rings.member.control.doorbell(self.rank),
            _ => Doorbell(&self.bell),
        }
    }

    /// Says whether that has freed a ring.
    pub(super) fn sweep_outlets(&self, rings: &Rings) -> bool {
        lock(&self.outlets.0).sweep(rings);
        !rings.is_full()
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
        Endpoint { channels: self.clone(), port, timeout }
    }

    pub(super) fn inlet(
        self: &Arc<Self>,
        peer: usize,
        is_reverse: bool,
        key: &str,
        timeout: Duration,
    ) -> Endpoint<Inlet> {
        let port = self.inlets.get(self, Name::new(peer, self.rank, is_reverse, key));
        Endpoint { channels: self.clone(), port, timeout }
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

    fn get(&self, channels: &ChannelSet, name: Name) -> Arc<Port<E>> {
        // In a forked child, a thread of the parent may have held the lock. Every use of the port is
        // refused there.
        if channels.is_inherited() {
            return Arc::new(Port::new(name));
        }
        let mut known = lock(&self.0);
        if let Some(port) = known.ports.get(&name) {
            return port.clone();
        }
        if channels.uplink().is_some()
            && let Some(first) = known.ports.values().find(|port| port.name.peer == name.peer)
        {
            return Arc::new(first.beside(name));
        }
        let unswept = (known.kept / 2).clamp(Self::ALWAYS_KEPT, Self::MOST_UNSWEPT);
        if known.ports.len() >= known.kept + unswept
            && let Ok(Some(rings)) = channels.rings()
        {
            known.sweep(rings);
        }
        known.ports.entry(name.clone()).or_insert(Arc::new(Port::new(name))).clone()
    }
}

impl<E: End> Known<E> {
    /// It locks only ports that nobody else holds, so a caller may have its own locked.
    fn sweep(&mut self, rings: &Rings) {
        self.ports.retain(|_, port| Arc::strong_count(port) > 1 || !port.release(rings));
        self.kept = self.ports.len();
    }
}
