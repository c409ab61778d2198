//! The handle to one device.

mod all_work;
pub(crate) mod numa;

use std::{
    fmt,
    sync::{Arc, Mutex, MutexGuard},
};

use numa::Node;

use crate::{
    Error, MemoryInfo, Result,
    backend::{Backend, RawEvent},
    sync::lock,
};

/// A GPU, or the host standing in for one. Clones are cheap and equal.
#[derive(Clone)]
pub struct Device(Arc<DeviceInner>);

struct DeviceInner {
    backend: Box<dyn Backend>,
    /// Creating an event costs several times as much as recording one.
    spare_events: Mutex<Vec<RawEvent>>,
    node: Option<Node>,
}

impl Device {
    /// Wraps a backend of your own.
    pub fn from_backend(backend: impl Backend) -> Self {
        let node = backend.pci_address().and_then(|address| Node::of(&address));
        Self::on_node(Box::new(backend), node)
    }

    pub(crate) fn on_node(backend: Box<dyn Backend>, node: Option<Node>) -> Self {
        Self(Arc::new(DeviceInner { backend, spare_events: Mutex::default(), node }))
    }

    /// The backend's short name: `host`, `cuda`, `rocm`, or that of a backend of your own.
    pub fn backend_name(&self) -> &'static str {
        self.backend().name()
    }

    /// The device as a person would name it.
    pub fn description(&self) -> String {
        self.backend().description()
    }

    /// Whether the CPU can read and write this device's memory through [`DevicePtr::as_ptr`].
    ///
    /// [`DevicePtr::as_ptr`]: crate::DevicePtr::as_ptr
    pub fn is_host(&self) -> bool {
        self.backend().is_host()
    }

    /// The device's free and total memory, over all processes.
    pub fn memory_info(&self) -> Result<MemoryInfo> {
        self.backend().memory_info()
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.0.backend
    }

    pub(crate) fn node(&self) -> Option<&Node> {
        self.0.node.as_ref()
    }

    pub(crate) fn lacks(&self, ability: &'static str) -> Error {
        Error::Unsupported { ability, reason: format!("{} doesn't offer it", self.description()) }
    }

    pub(crate) fn take_event(&self) -> Result<RawEvent> {
        let spare = self.spare_events().and_then(|mut spare| spare.pop());
        spare.map_or_else(|| self.backend().create_event(), Ok)
    }

    /// Takes back an event that nothing names any more. It need not have passed.
    pub(crate) fn return_event(&self, event: RawEvent) {
        match self.spare_events() {
            Some(mut spare) => spare.push(event),
            // SAFETY: this backend made the event, and nothing names it.
            None => _ = unsafe { self.backend().destroy_event(event) },
        }
    }

    /// Locks the list of spare events. The host backend only tries to, since a forked child may have
    /// inherited the list locked. A child can't use a GPU at all.
    fn spare_events(&self) -> Option<MutexGuard<'_, Vec<RawEvent>>> {
        let spare = &self.0.spare_events;
        if self.is_host() { spare.try_lock().ok() } else { Some(lock(spare)) }
    }
}

impl Drop for DeviceInner {
    fn drop(&mut self) {
        for event in lock(&self.spare_events).drain(..) {
            // SAFETY: this backend made the event, and only the list names it.
            let _ = unsafe { self.backend.destroy_event(event) };
        }
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.description()).finish()
    }
}
