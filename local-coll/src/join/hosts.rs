//! Joining through a rendezvous: which ranks share a host, and what connects the rest.

use std::{env, fs, os::unix::fs::MetadataExt, path::Path};

use rustix::process::geteuid;

use super::{GroupBuilder, Settings};
use crate::{
    Device, Group, Result, Route,
    error::failed,
    names::digest,
    network::{Card, Deadline, Fabric, Roll, Store},
};

impl GroupBuilder {
    pub(super) fn join_through(
        self,
        (store, device): (Store, Device),
        is_called_off: &dyn Fn() -> bool,
    ) -> Result<Group> {
        let Self { rank, size, has_collectives, .. } = self;
        let (store, deadline) = (store.of_group(&self.name), Deadline::after(self.join_timeout));
        let card = Card::new(size, host(self.settings.dir.as_deref())?, self.settings.route);
        let roll = Roll::call(&store, (rank, card), deadline, is_called_off)?;
        let (route, neighbours) = roll.route(rank)?;
        if route == Route::SharedMemory {
            // Its subgroups are on this host too.
            let settings = Settings { rendezvous: None, ..self.settings };
            return Self { join_timeout: deadline.left(), settings, ..self }
                .join_host(is_called_off);
        }

        let local = Self {
            name: format!("{:x}/{}", roll.token, neighbours[0]),
            rank: neighbours.iter().take_while(|&&other| other != rank).count(),
            size: neighbours.len(),
            join_timeout: deadline.left(),
            ..self
        };
        let fabric = Fabric::start(store, device, roll.token, (rank, size), neighbours)?;
        let watch = fabric.watch();
        let joined = local.join_host(&|| is_called_off() || fabric.check().is_err());
        let mut group =
            joined.map_err(|error| fabric.fail(error.renumbered(&fabric.neighbours)))?;
        drop(watch);
        group.engine()?.spread(fabric, has_collectives.then_some(deadline))?;
        Ok(group)
    }
}

pub(super) fn boot_id() -> Result<String> {
    const FILE: &str = "/proc/sys/kernel/random/boot_id";
    let id = fs::read_to_string(FILE).map_err(failed(format_args!("read {FILE}")))?;
    Ok(id.trim().into())
}

/// The same for ranks that would find each other's socket, and be let in.
fn host(dir: Option<&Path>) -> Result<String> {
    if let Some(given) = env::var_os("MEMLANE_HOST_ID").filter(|given| !given.is_empty()) {
        return Ok(digest(&given.to_string_lossy()));
    }
    let boot = boot_id()?;
    let place = dir.unwrap_or(Path::new("/proc/thread-self/ns/net"));
    let found = fs::metadata(place).map_err(failed(format_args!("look at {place:?}")))?;
    Ok(digest(&format!("{boot} {} {} {}", geteuid().as_raw(), found.dev(), found.ino())))
}
