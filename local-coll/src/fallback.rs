//! The record of each slower path that a rank had to take.

use std::fmt;

/// Which fast path was not available.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FallbackKind {
    /// The peers' private memory isn't read, so large moves of ordinary slices are staged.
    Staging,
    /// Channels have no IPC that works, so large messages between devices go through host memory.
    MessagesThroughHost,
    /// Some rank has no IPC that works, so collectives on device memory go through shared host memory.
    CollectivesThroughHost,
    /// Reductions of device memory run on the CPU.
    CpuReductions,
}

/// A slower path that is in use, and why.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Fallback {
    kind: FallbackKind,
    reason: String,
}

impl Fallback {
    pub(crate) fn new(kind: FallbackKind, reason: &str) -> Self {
        Self { kind, reason: reason.into() }
    }

    /// Which fast path was not available.
    pub fn kind(&self) -> FallbackKind {
        self.kind
    }

    /// Why it wasn't, the first time.
    pub fn reason(&self) -> &str {
        &self.reason
    }
}

impl fmt::Display for Fallback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.kind {
            FallbackKind::Staging => "staging instead of reading the peers' memory",
            FallbackKind::MessagesThroughHost => "channels go through the host",
            FallbackKind::CollectivesThroughHost => "collectives go through the host",
            FallbackKind::CpuReductions => "reducing device memory on the CPU",
        };
        write!(f, "{what}: {}", self.reason)
    }
}
