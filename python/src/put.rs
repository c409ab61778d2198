//! Copies another library's tensor into a buffer.

use std::{ptr, slice};

use device_backend::{Address, DeviceMemory, DevicePtr, Stream};
use pyo3::prelude::*;
use tiered_storage::{Buffer, Tier};

use crate::{
    dlpack::Import,
    error::Result,
    store::Shared,
    wait::{self, wait},
};

/// The bytes that pass through the host at a time, between two GPUs.
const CHUNK: usize = 16 << 20;

/// Where a new buffer's bytes go, if both tiers could hold them.
#[derive(Clone, Copy)]
pub(crate) enum Preference {
    /// To the tier that the tensor is in.
    Nearest,
    /// To the device if that evicts nothing, and else to the host.
    FreeDevice,
    /// To the host, by way of the device. They then take only the room that they need when coded,
    /// which a lease on the host can't do.
    CodedHost,
    /// To the host or the spill, so that they leave no hole on the device.
    OffDevice,
}

pub(crate) fn fill(
    py: Python<'_>,
    shared: &Shared,
    buffer: &Buffer,
    source: Import,
    preference: Preference,
) -> Result<()> {
    let (Shared { store, stream: ours, .. }, len) = (shared, buffer.len());
    let (from, theirs) = (source.address, source.stream.as_ref().unwrap_or(ours));
    let is_at_home = theirs.device() == ours.device();
    let stats = store.stats();
    let fits = |tier, taken| len as u64 <= stats.budget(tier).saturating_sub(taken);
    let wants_device = match preference {
        Preference::Nearest | Preference::OffDevice => {
            is_at_home && matches!(from, Address::Device(_)) && fits(Tier::Device, 0)
        }
        Preference::FreeDevice => fits(Tier::Device, stats.used(Tier::Device)),
        Preference::CodedHost => fits(Tier::Device, 0),
    };

    let fits_neither = !fits(Tier::Host, 0) && !fits(Tier::Device, 0);
    let can_spill = stats.budget(Tier::File) > 0;
    let must_spill = fits_neither && can_spill;
    let wants_host = fits(Tier::Host, 0) && !wants_device;

    match from {
        Address::Host(from) if wants_host || must_spill => {
            let (buffer, address) = (buffer.clone(), from.expose_provenance());
            let write = move || {
                let from = ptr::with_exposed_provenance(address);
                Ok(buffer.write_from(match len {
                    0 => &[],
                    // SAFETY: the tensor has that many bytes in a row, and its owner outlives this call.
                    _ => unsafe { slice::from_raw_parts(from, len) },
                })?)
            };
            // With no spill, a full host may wait for leases however short the tensor is.
            let may_wait = !can_spill && !fits(Tier::Host, stats.used(Tier::Host));
            let owner = source.into_owner();
            return match may_wait {
                true => wait::run(py, move || write().map(|()| owner)).map(drop),
                false => wait::copy(py, len, owner, write),
            };
        }
        Address::Device(from) if must_spill && is_at_home => {
            // SAFETY: the tensor is ready on our stream, and its owner keeps it.
            let span =
                unsafe { DeviceMemory::from_raw(ours.device(), from, len, source.into_owner()) };
            return wait(py, store.gather([buffer], vec![vec![span]], ours)).map(drop);
        }
        Address::Device(_) if must_spill => {
            return py.detach(|| {
                let mut bytes = vec![0u8; len];
                // SAFETY: the source is ready on that stream, and both sides outlive the copy.
                unsafe { copy(theirs, Address::Host(bytes.as_mut_ptr()), from, len) }?;
                Ok(buffer.write_from(&bytes)?)
            });
        }
        _ => {}
    }
    if wants_host {
        let mut lease = wait(py, buffer.write_host_async())?;
        let to = Address::Host(lease.as_mut_ptr());
        // SAFETY: the source is ready on that stream, and it and the lease outlive the copy.
        return py.detach(|| unsafe { copy(theirs, to, from, len) });
    }
    let lease = wait(py, buffer.write_async(ours))?;
    let to = lease.ptr();
    // SAFETY: each side is ready on its stream, and outlives the copy.
    py.detach(|| unsafe {
        match from {
            Address::Device(from) if !is_at_home => through_host((ours, to), (theirs, from), len),
            _ => copy(ours, Address::Device(to), from, len),
        }
    })?;
    drop(lease);
    match preference {
        Preference::CodedHost => wait(py, buffer.move_to(Tier::Host)),
        Preference::OffDevice if fits(Tier::Host, 0) => wait(py, buffer.move_to(Tier::Host)),
        Preference::OffDevice if can_spill => wait(py, buffer.move_to(Tier::File)),
        _ => Ok(()),
    }
}

/// # Safety
///
/// As for [`Stream::copy_raw`].
unsafe fn copy(stream: &Stream, to: Address, from: Address, len: usize) -> Result<()> {
    // SAFETY: the caller's promise.
    Ok(unsafe { stream.copy_raw(to, from, len) }.and(stream.synchronize())?)
}

/// Works whether or not the two devices can reach each other's memory.
///
/// # Safety
///
/// As for [`Stream::copy_raw`], for each range on its own stream.
unsafe fn through_host(
    (ours, to): (&Stream, DevicePtr),
    (theirs, from): (&Stream, DevicePtr),
    len: usize,
) -> Result<()> {
    let mut staging = vec![0u8; len.min(CHUNK)];
    let host = Address::Host(staging.as_mut_ptr());
    for offset in (0..len).step_by(CHUNK) {
        let at = |start: DevicePtr| Address::Device(DevicePtr::new(start.addr() + offset as u64));
        let len = CHUNK.min(len - offset);
        // SAFETY: the caller's promise. Each copy has ended before the next begins.
        unsafe {
            copy(theirs, host, at(from), len)?;
            copy(ours, at(to), host, len)?;
        }
    }
    Ok(())
}
