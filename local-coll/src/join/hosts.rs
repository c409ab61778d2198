//! Joining through a rendezvous: which ranks share a host, and what connects the rest.

use std::{env, fs, os::unix::fs::MetadataExt, path::Path};

use rustix::process::geteuid;

use super::Request;
use crate::{
    Device, Result, Route,
    engine::Engine,
    error::failed,
    names::digest,
    settings::Settings,
    transport::network::{Deadline, NetworkGroup, RankInfo, RankList, Store},
};

impl Request {
    pub(super) fn join_through(
        self,
        (store, device): (Store, Device),
        is_called_off: &dyn Fn() -> bool,
    ) -> Result<Engine> {
        let Self { rank, size, has_collectives, .. } = self;
        let (store, deadline) = (store.of_group(&self.name), Deadline::after(self.join_timeout));
        let info = RankInfo::new(size, host(self.settings.dir.as_deref())?, self.settings.route);
        let list = RankList::gather(&store, (rank, info), deadline, is_called_off)?;
        let (route, neighbours) = list.route(rank)?;
        if route == Route::SharedMemory {
            // Its subgroups are on this host too.
            let settings = Settings { rendezvous: None, ..self.settings };
            return Self { join_timeout: deadline.left(), settings, ..self }
                .join_host(is_called_off);
        }

        let local = Self {
            name: format!("{:x}/{}", list.token, neighbours[0]),
            rank: neighbours.iter().take_while(|&&other| other != rank).count(),
            size: neighbours.len(),
            join_timeout: deadline.left(),
            ..self
        };
        let network = NetworkGroup::start(store, device, list.token, (rank, size), neighbours)?;
        let watch = network.watch();
        let joined = local.join_host(&|| is_called_off() || network.check().is_err());
        let mut engine =
            joined.map_err(|error| network.fail(error.renumbered(&network.neighbours)))?;
        drop(watch);
        engine.spread(network, has_collectives.then_some(deadline))?;
        Ok(engine)
    }
}

pub(super) fn boot_id() -> Result<String> {
    const FILE: &str = "/proc/sys/kernel/random/boot_id";
    let id = fs::read_to_string(FILE).map_err(failed(format_args!("read {FILE}")))?;
    Ok(id.trim().into())
}

/// Returns an id that is equal for ranks which can reach each other's socket and would accept each
/// other.
fn host(dir: Option<&Path>) -> Result<String> {
    if let Some(given) = env::var_os("MEMLANE_HOST_ID").filter(|given| !given.is_empty()) {
        return Ok(digest(&given.to_string_lossy()));
    }
    let boot = boot_id()?;
    let place = dir.unwrap_or(Path::new("/proc/thread-self/ns/net"));
    let found = fs::metadata(place).map_err(failed(format_args!("look at {place:?}")))?;
    Ok(digest(&format!("{boot} {} {} {}", geteuid().as_raw(), found.dev(), found.ino())))
}
