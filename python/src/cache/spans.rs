//! The caller's memory, as the pieces of pages.

use std::{ptr, slice, sync::Arc};

use device_backend::{Address, DeviceMemory, DevicePtr, Stream};
use pyo3::{
    prelude::*,
    types::{PyList, PyTuple},
};
use tiered_storage::Cache;

use super::{CacheCall, Key, Keys, Open};
use crate::{
    device::Place,
    dlpack::Import,
    error::{Result, invalid},
};

type Owner = Arc<dyn Send + Sync>;

/// For each page, the address and the length of each piece.
type Ranges = Vec<Vec<(usize, usize)>>;

/// Ranges that are valid while `owner` lives, and that nothing else uses until the call has ended.
pub(super) struct Spans {
    ranges: Ranges,
    owner: Owner,
    /// The stream that they are ready on, if they are a device's.
    stream: Option<Stream>,
}

impl Spans {
    /// Python's side vouches for the addresses.
    pub(super) fn of_addresses(
        open: &Open,
        ranges: Ranges,
        owner: Py<PyAny>,
        on_device: bool,
        stream: Option<usize>,
    ) -> Result<Self> {
        let is_no_memory = |&&(address, len): &&(usize, usize)| {
            let end = address.checked_add(len).filter(|_| isize::try_from(len).is_ok());
            len > 0 && (address == 0 || end.is_none())
        };
        if let Some((address, len)) = ranges.iter().flatten().find(is_no_memory) {
            return Err(invalid(format!("{len} bytes at {address:#x} can't be memory")));
        }
        let stream = match (on_device, stream) {
            (false, None) => None,
            (false, Some(_)) => return Err(invalid("a stream is only for spans `on_device`")),
            (true, None) if open.place.device.is_host() => Some(open.stream.clone()),
            (true, handle) => Some(open.place.stream(handle.unwrap_or(0))?),
        };
        Ok(Self { ranges, owner: Arc::new(owner), stream })
    }

    /// Each page is a tensor, or a list or a tuple of tensors.
    pub(super) fn of_tensors(
        open: &Open,
        pages: &Bound<'_, PyAny>,
        import: fn(&Bound<'_, PyAny>, &Place, &Stream) -> Result<Import>,
    ) -> Result<Self> {
        let (mut ranges, mut owners, mut on_device) = (Ranges::new(), Vec::new(), None);
        for page in pages.try_iter()? {
            let page = page?;
            let tensors = if page.is_instance_of::<PyList>() || page.is_instance_of::<PyTuple>() {
                page.try_iter()?.collect::<PyResult<_>>()?
            } else {
                vec![page]
            };
            let mut pieces = Vec::new();
            for tensor in &tensors {
                let tensor = import(tensor, &open.place, &open.stream)?;
                if is_elsewhere(&tensor, &open.stream) {
                    let ours = open.place.name();
                    return Err(invalid(format!(
                        "a tensor is on a GPU that isn't the cache's device, {ours}; open the \
                         cache with that `device`"
                    )));
                }
                if *on_device.get_or_insert(tensor.stream.is_some()) != tensor.stream.is_some() {
                    return Err(invalid(
                        "a call's tensors must all be on the CPU, or all on the GPU",
                    ));
                }
                pieces.push(range_of(&tensor)?);
                owners.push(tensor.into_owner());
            }
            ranges.push(pieces);
        }
        let stream = (on_device == Some(true)).then(|| open.stream.clone());
        Ok(Self { ranges, owner: Arc::new(owners), stream })
    }

    /// One page to read. If the tensor is on another GPU than `ours`, this is a copy on the host.
    pub(super) fn of_any_tensor(py: Python<'_>, tensor: Import, ours: &Stream) -> Result<Self> {
        let (range, stream) = (range_of(&tensor)?, tensor.stream.clone());
        let (Some(theirs), true) = (&stream, is_elsewhere(&tensor, ours)) else {
            let owner = Arc::new(tensor.into_owner());
            return Ok(Self { ranges: vec![vec![range]], owner, stream });
        };
        let mut bytes = vec![0u8; range.1];
        py.detach(|| {
            let from = Address::Device(DevicePtr::new(range.0 as u64));
            // SAFETY: the tensor is ready on that stream, and both sides outlive the copy.
            let queued =
                unsafe { theirs.copy_raw(Address::Host(bytes.as_mut_ptr()), from, range.1) };
            queued.and(theirs.synchronize())
        })?;
        let ranges = vec![vec![(bytes.as_ptr().expose_provenance(), bytes.len())]];
        Ok(Self { ranges, owner: Arc::new(bytes), stream: None })
    }

    pub(super) fn one_for_each(self, keys: &Keys) -> Result<Self> {
        match (keys.0.len(), self.ranges.len()) {
            (keys, pages) if keys == pages => Ok(self),
            (keys, pages) => Err(invalid(format!("there are {keys} keys for {pages} pages"))),
        }
    }

    pub(super) fn put(self, cache: &Cache, keys: &[Key]) -> CacheCall {
        match &self.stream {
            Some(on) => CacheCall::new(cache.put(keys, self.on_device(on), on), keys.len()),
            None => CacheCall::new(cache.put_host(keys, self.on_host()), keys.len()),
        }
    }

    pub(super) fn load(self, cache: &Cache, keys: &[Key]) -> CacheCall {
        match &self.stream {
            Some(on) => CacheCall::new(cache.load(keys, self.on_device(on), on), keys.len()),
            None => CacheCall::new(cache.load_host(keys, self.on_host()), keys.len()),
        }
    }

    fn on_host(&self) -> Vec<Vec<HostPiece>> {
        self.pieces(|address, len| HostPiece { address, len, _owner: self.owner.clone() })
    }

    fn on_device(&self, stream: &Stream) -> Vec<Vec<DeviceMemory>> {
        self.pieces(|address, len| {
            let (start, owner) = (DevicePtr::new(address as u64), self.owner.clone());
            // SAFETY: the type's promise. The cache begins once the stream's earlier work has ended.
            unsafe { DeviceMemory::from_raw(stream.device(), start, len, owner) }
        })
    }

    /// An empty piece is left out, since its address may be anything.
    fn pieces<T>(&self, piece: impl Fn(usize, usize) -> T) -> Vec<Vec<T>> {
        let of_page = |ranges: &Vec<(usize, usize)>| {
            ranges.iter().filter(|it| it.1 > 0).map(|it| piece(it.0, it.1)).collect()
        };
        self.ranges.iter().map(of_page).collect()
    }
}

fn is_elsewhere(tensor: &Import, ours: &Stream) -> bool {
    tensor.stream.as_ref().is_some_and(|theirs| theirs.device() != ours.device())
}

fn range_of(tensor: &Import) -> Result<(usize, usize)> {
    let address = match tensor.address {
        Address::Host(start) => start.expose_provenance(),
        Address::Device(start) => start.as_ptr().expose_provenance(),
    };
    Ok((address, tensor.layout.bytes()?))
}

/// One range of a [`Spans`] on the host. It isn't empty.
struct HostPiece {
    address: usize,
    len: usize,
    _owner: Owner,
}

impl AsRef<[u8]> for HostPiece {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the owner keeps the range, and nothing else writes to it during the call.
        unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(self.address), self.len) }
    }
}

impl AsMut<[u8]> for HostPiece {
    fn as_mut(&mut self) -> &mut [u8] {
        let start = ptr::with_exposed_provenance_mut(self.address);
        // SAFETY: the owner keeps the range. Only a load asks for this, and has the range to itself.
        unsafe { slice::from_raw_parts_mut(start, self.len) }
    }
}
