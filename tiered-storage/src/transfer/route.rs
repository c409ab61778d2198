//! The table of routes: how bytes get from one copy to another.

use crate::{
    Tier,
    copy::{BufferCopy, Coding, Space},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Route {
    /// A stream writes zeros.
    ZeroDevice,
    /// The CPU writes zeros.
    ZeroHost,
    /// A stream copies, and may hand small pieces to one kernel.
    Stream,
    /// A stream copies each piece by itself, since no kernel may touch the host's side.
    StreamWithoutKernels,
    /// The CPU copies.
    WithinHost,
    Read,
    Write,
}

impl Route {
    /// With no source, the bytes are zeros. `None` if nothing takes that way.
    #[inline]
    pub(crate) fn between(from: Option<&BufferCopy>, to: &BufferCopy) -> Option<Self> {
        use Tier::{Device, File, Host};

        let (Coding::Plain, Coding::Plain) = (from.map_or(to.coding, |it| it.coding), to.coding);
        let is_lent_host = |it: &BufferCopy| matches!(it.space, Space::LentHost);
        Some(match (from.map(BufferCopy::tier), to.tier()) {
            _ if from.is_some_and(|it| matches!(it.space, Space::Spill)) => return None,
            (None, Device) => Self::ZeroDevice,
            (None, Host) => Self::ZeroHost,
            (Some(Host), Host) => Self::WithinHost,
            (Some(File), Device | Host) => Self::Read,
            (Some(Device | Host), File) if matches!(to.space, Space::Spill) => Self::Write,
            (_, File) => return None,
            _ if from.is_some_and(is_lent_host) || is_lent_host(to) => Self::StreamWithoutKernels,
            _ => Self::Stream,
        })
    }
}

#[cfg(test)]
mod tests {
    use device_backend::Device;

    use super::{Route::*, *};
    use crate::file::{Disk, DiskConfig, FileCopy};

    #[test]
    fn every_pair_of_spaces_has_its_route() {
        let disk = Disk::start(&Device::host(), DiskConfig::default()).unwrap();
        let source = disk.source(tempfile::tempfile().unwrap(), "file".as_ref()).unwrap();
        let spaces = [
            Space::Device,
            Space::Stable,
            Space::LentDevice,
            Space::Host,
            Space::LentHost,
            Space::File(FileCopy::lent(source, 0, 0)),
            Space::Spill,
        ];
        let copies = spaces.map(|space| BufferCopy::in_one_piece(space, 4096, 1));
        let row = |from| copies.each_ref().map(|to| Route::between(from, to));
        let to_memory = |[device, host, lent_host]: [Route; 3], write| {
            [Some(device), Some(device), Some(device), Some(host), Some(lent_host), None, write]
        };
        assert_eq!(row(None), to_memory([ZeroDevice, ZeroHost, ZeroHost], None));
        for from in &copies[..3] {
            let routes = [Stream, Stream, StreamWithoutKernels];
            assert_eq!(row(Some(from)), to_memory(routes, Some(Write)));
        }
        assert_eq!(row(Some(&copies[3])), to_memory([Stream, WithinHost, WithinHost], Some(Write)));
        let routes = [StreamWithoutKernels, WithinHost, WithinHost];
        assert_eq!(row(Some(&copies[4])), to_memory(routes, Some(Write)));
        assert_eq!(row(Some(&copies[5])), to_memory([Read; 3], None));
        assert_eq!(row(Some(&copies[6])), [None; 7]);
    }
}
