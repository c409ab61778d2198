//! The settings that a rank keeps once it has joined, and that a subgroup takes over.

use std::path::PathBuf;

use crate::{
    Device, Route,
    threads::ThreadSettings,
    transport::{network::Store, shm::HostSettings},
};

#[derive(Debug, Clone)]
pub(crate) struct Settings {
    pub(crate) dir: Option<PathBuf>,
    pub(crate) host: HostSettings,
    pub(crate) threads: ThreadSettings,
    pub(crate) rendezvous: Option<(Store, Device)>,
    pub(crate) route: Option<Route>,
}

impl Default for Settings {
    fn default() -> Self {
        let (dir, threads, rendezvous, route) = Default::default();
        let host = HostSettings { single_copy: true, device_ipc: true };
        Self { dir, host, threads, rendezvous, route }
    }
}
