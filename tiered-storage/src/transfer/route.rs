//! The table of routes: how bytes get from one copy to another.

use crate::{
    Tier,
    copy::{BufferCopy, Space},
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
    /// A stream copies the stored bytes to the end of the target, and a kernel expands them.
    StreamAndExpand,
    /// A kernel writes the stored bytes to the host.
    Encode,
    /// The CPU copies.
    WithinHost,
    /// The CPU encodes or decodes.
    ConvertOnHost,
    Read,
    /// The stored bytes are read to the end of the target, and expanded there.
    ReadAndExpand,
    Write,
    /// Each chunk is encoded into the ring, by whichever of the device and the CPU has the source.
    EncodeAndWrite,
}

impl Route {
    /// With no source, the bytes are zeros. `None` if nothing takes that way.
    #[inline]
    pub(crate) fn between(from: Option<&BufferCopy>, to: &BufferCopy) -> Option<Self> {
        use Tier::{Device, File, Host};

        let (from_code, to_code) = (from.is_some_and(|it| it.code.is_some()), to.code.is_some());
        if from_code != to_code {
            return Self::converting(from?, to);
        }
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

    /// One of the copies is coded. Only the store's own host memory and spill files ever are.
    fn converting(from: &BufferCopy, to: &BufferCopy) -> Option<Self> {
        use Space::{File, Host, Spill};

        let is_one_piece = to.extents.len() == 1;
        Some(match (&from.space, from.tier(), &to.space, to.tier(), to.code.is_some()) {
            (Host, _, _, Tier::Device, false) if is_one_piece => Self::StreamAndExpand,
            (Host, _, _, Tier::Host, false) | (_, Tier::Host, Host, _, true) => Self::ConvertOnHost,
            (File(_), _, _, Tier::Device | Tier::Host, false) if is_one_piece => {
                Self::ReadAndExpand
            }
            (_, Tier::Device, Host, _, true) => Self::Encode,
            (_, Tier::Device | Tier::Host, Spill, _, true) => Self::EncodeAndWrite,
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use device_backend::{Device, codec::Recipe};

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

        let recipe = Arc::new(Recipe::survey(&[]));
        let [host, file, spill] = [3, 5, 6].map(|at| copies[at].clone().coded_by(Some(&recipe)));
        let mut routes = to_memory([StreamAndExpand, ConvertOnHost, ConvertOnHost], None);
        assert_eq!(row(Some(&host)), routes);
        routes = to_memory([ReadAndExpand; 3], None);
        assert_eq!(row(Some(&file)), routes);
        let column = |to| copies.each_ref().map(|from| Route::between(Some(from), to));
        assert_eq!(column(&host), to_memory([Encode, ConvertOnHost, ConvertOnHost], None));
        assert_eq!(column(&spill), to_memory([EncodeAndWrite; 3], None));
        let pairs = [(&host, &host), (&host, &spill), (&file, &host)];
        let routes = pairs.map(|(from, to)| Route::between(Some(from), to));
        assert_eq!(routes, [WithinHost, Write, Read].map(Some));
        assert_eq!(Route::between(None, &host), None);
    }
}
