//! Putting a region to sleep and waking it.
//!
//! A sleep first copies every slab, which can fail and gives nothing up. Only then does it have the
//! store drop the faster copies, which moves no bytes. So a failure loses nothing.

use std::sync::{Arc, atomic::Ordering::SeqCst};

use device_backend::DevicePtr;

use super::{Region, kept::Kept, slabs::Slab};
use crate::{Buffer, Error, Result, Sleep, Tier, lock, space::footprint, state::Goal};

/// # Sleep and wake
///
/// These calls block, and those of several threads take turns. Work that you queued on an
/// allocation's [address](super::Allocation::ptr) must have ended before a sleep, and none may start
/// until the wake. Through a [lease](super::Allocation::lease), that can't go wrong.
impl Region {
    /// Saves the contents, and gives the device memory back to the driver.
    ///
    /// In a sleep to the host, the slabs that exceed the host budget go to disk. A sleep to disk
    /// and a discard give the pinned memory back. A region that is asleep already can be moved from
    /// the host to disk, or be discarded. Any other second sleep does nothing.
    ///
    /// # Errors
    ///
    /// After any error the region is whole, and as awake or asleep as it was.
    ///
    /// | [`Error`] | When |
    /// |---|---|
    /// | `TooLarge`, `NoRoom`, `NoSpillDir`, `DiskFull` | The bytes have nowhere to go |
    /// | `Invalid` | A lease on an allocation is alive |
    /// | `Io`, `Device` | A copy failed |
    pub fn sleep(&self, to: Sleep) -> Result<()> {
        self.go_to_sleep(|slabs| match to {
            Sleep::Host if self.is_asleep() => Ok(()),
            Sleep::Host => self.sleep_on_host(slabs),
            Sleep::File => self.sleep_on_disk(slabs),
            Sleep::Discard => self.discard(slabs, &[]),
        })
    }

    /// [Sleeps](Self::sleep) with [`Sleep::Discard`], but keeps the bytes of some spans, each given
    /// as an address and a length. Parts of a span that lie outside the region are ignored.
    ///
    /// Their bytes wait in ordinary host memory, outside the budgets. If the region was on disk,
    /// the slabs that hold them stay there until the wake.
    pub fn discard_except(&self, spans: &[(DevicePtr, usize)]) -> Result<()> {
        self.go_to_sleep(|slabs| self.discard(slabs, spans))
    }

    /// Brings every allocation back at its address, or none. An awake region is left as it is.
    ///
    /// # Errors
    ///
    /// As for [`Store::wake`](crate::Store::wake). The region then stays asleep and takes no device
    /// memory, and the call can be tried again.
    pub fn wake(&self) -> Result<()> {
        let _turn = self.take_turn()?;
        if !self.is_asleep() {
            return Ok(());
        }
        let all = lock(&self.0.slabs).all();
        let slabs: Vec<_> = all.iter().map(Arc::as_ref).collect();
        let tiers: Vec<_> = slabs.iter().map(|it| it.buffer.state().tier()).collect();
        self.store().wake(buffers(&slabs)).wait()?;
        if let Err(error) = self.finish_wake(&slabs) {
            for (slab, tier) in slabs.iter().zip(tiers) {
                let buffer = &slab.buffer;
                tier.map_or_else(|| buffer.discard(), |tier| buffer.move_to(tier)).wait()?;
            }
            return Err(error);
        }
        let loaded = slabs.iter().zip(tiers).filter(|(_, tier)| tier.is_some());
        let mut totals = lock(&self.0.totals);
        totals.restored += loaded.map(|(slab, _)| slab.len() as u64).sum::<u64>();
        totals.wakes += 1;
        self.0.is_asleep.store(false, SeqCst);
        Ok(())
    }

    /// A hint that little changes between sleeps, so that copies are worth keeping.
    ///
    /// A frozen region keeps its copies while it is awake. A sleep takes a 64-bit
    /// [fingerprint](device_backend::Stream::fingerprint) of each slab, and saves only those that
    /// have changed. Every write lasts, frozen or not.
    pub fn set_frozen(&self, is_frozen: bool) -> Result<()> {
        let _turn = self.take_turn()?;
        self.0.is_frozen.store(is_frozen, SeqCst);
        if is_frozen || self.is_asleep() {
            return Ok(());
        }
        let slabs = lock(&self.0.slabs).all();
        self.drop_copies(slabs.iter().map(|it| &it.buffer), Tier::File)
    }
}

impl Region {
    fn go_to_sleep(&self, sleep: impl FnOnce(&[&Slab]) -> Result<()>) -> Result<()> {
        let _turn = self.take_turn()?;
        if self.0.leases.load(SeqCst) > 0 {
            return Err(Error::Invalid(
                "the region can't sleep while an allocation is leased; wait for its copies, and \
                 drop the lease"
                    .into(),
            ));
        }
        let all = lock(&self.0.slabs).all();
        let slabs: Vec<_> = all.iter().map(Arc::as_ref).collect();
        if let Err(error) = sleep(&slabs) {
            if !self.is_asleep() {
                // A copy that is still running may see later writes, and a file may fill the disk.
                slabs.iter().for_each(|slab| *lock(&slab.fingerprint) = None);
                let _ = self.drop_copies(buffers(&slabs), Tier::File);
            }
            return Err(error);
        }
        lock(&self.0.totals).sleeps += u64::from(!self.0.is_asleep.swap(true, SeqCst));
        Ok(())
    }

    fn sleep_on_host(&self, slabs: &[&Slab]) -> Result<()> {
        let (store, stats) = (self.store(), self.store().stats());
        let (budget, can_spill) = (stats.budget(Tier::Host), stats.budget(Tier::File) > 0);
        self.drop_stale_copies(slabs)?;
        if size(slabs) > budget {
            store.runtime().request(Goal::Survey, buffers(slabs), None, |_, _| Ok(())).wait()?;
        }
        let room_of = |it: &Slab| footprint(store.runtime().lock().host_len(it.buffer.id()) as u64);
        let asked = slabs.iter().map(|it| room_of(it)).sum();
        if asked > budget && !can_spill {
            let (what, setting) = ("a region with no `spill_dir`".into(), "host_budget");
            return Err(Error::TooLarge { what, tier: Tier::Host, asked, budget, setting });
        }
        // Those that are on the host already have the first claim to it.
        let (first, rest): (Vec<&Slab>, Vec<_>) = slabs.iter().partition(|it| it.is_in(Tier::Host));
        let mut room = budget;
        let fits = |it: &&Slab| room.checked_sub(room_of(it)).map(|left| room = left).is_some();
        let (mut on_host, mut on_disk): (Vec<_>, Vec<_>) =
            first.into_iter().chain(rest).partition(fits);

        // Until the device's copies have gone, the store could drop these as spare ones.
        let _pins: Vec<_> = buffers(&on_host).map(|it| it.pin(Tier::Host)).collect();
        match self.copy(&on_host, Tier::Host) {
            // Other users of the store hold a part of the budget.
            Err(Error::NoRoom { .. }) if can_spill => {
                on_disk.extend(on_host.extract_if(.., |it| !it.is_in(Tier::Host)));
            }
            outcome => outcome?,
        }
        self.copy(&on_disk, Tier::File)?;
        store.move_to(buffers(&on_disk), Tier::File).wait()?;
        store.move_to(buffers(&on_host), Tier::Host).wait()
    }

    fn sleep_on_disk(&self, slabs: &[&Slab]) -> Result<()> {
        if self.store().stats().budget(Tier::File) == 0 {
            return Err(Error::NoSpillDir { asked: size(slabs) });
        }
        if !self.is_asleep() {
            self.drop_stale_copies(slabs)?;
        }
        self.copy(slabs, Tier::File)?;
        self.leave_memory(slabs, &[])
    }

    fn discard(&self, slabs: &[&Slab], spans: &[(DevicePtr, usize)]) -> Result<()> {
        let kept = slabs.iter().map(|slab| self.take_kept(slab, spans));
        let kept = kept.collect::<Result<Vec<_>>>()?;
        let (mut on_disk, mut discarded) = (Vec::new(), Vec::new());
        for (&slab, kept) in slabs.iter().zip(kept) {
            if kept.is_in_slab() { &mut on_disk } else { &mut discarded }.push(slab);
            (*lock(&slab.kept), *lock(&slab.fingerprint)) = (kept, None);
        }
        self.leave_memory(&on_disk, &discarded)
    }

    fn take_kept(&self, slab: &Slab, spans: &[(DevicePtr, usize)]) -> Result<Kept> {
        let (mut kept, earlier) = (Kept::among(spans, slab.ptr, slab.len()), lock(&slab.kept));
        match slab.buffer.state().tier() {
            _ if kept.is_empty() => {}
            // SAFETY: the slab is mapped, and a region that falls asleep is idle.
            Some(Tier::Device) => unsafe { kept.take_from_device(&self.0.stream, slab.ptr) }?,
            Some(Tier::Host) if kept.take_from_host(&slab.buffer)? => {}
            // The host budget may have no room to read the file, so that waits for the wake.
            Some(_) if earlier.is_empty() => {}
            _ => kept = earlier.within(&kept),
        }
        Ok(kept)
    }

    /// Gives back the device memory and the pinned memory. Each of `on_disk` has its copy there.
    fn leave_memory(&self, on_disk: &[&Slab], discarded: &[&Slab]) -> Result<()> {
        let store = self.store();
        store.move_to(buffers(on_disk), Tier::File).wait()?;
        store.discard(buffers(discarded)).wait()?;
        // A trim takes the ring too, which a region that only ever sleeps on disk should keep.
        let stats = store.stats();
        if stats.pinned() == stats.used(Tier::Host) {
            return Ok(());
        }
        // The region sleeps whether or not the driver takes that memory back.
        if let Err(error) = store.trim().wait() {
            tracing::warn!(%error, "a sleeping region's pinned memory could not be given back");
        }
        Ok(())
    }

    /// Gives each slab that holds data a copy in `tier`, and keeps the others.
    fn copy(&self, slabs: &[&Slab], tier: Tier) -> Result<()> {
        let missing: Vec<_> = slabs.iter().copied().filter(|it| !it.is_in(tier)).collect();
        let outcome = self.store().copy_to(buffers(&missing), tier).wait();
        let copied: Vec<_> = missing.into_iter().filter(|it| it.is_in(tier)).collect();
        lock(&self.0.totals).saved += size(&copied);
        outcome
    }

    fn drop_copies<'a>(&self, of: impl Iterator<Item = &'a Buffer>, tier: Tier) -> Result<()> {
        self.store().runtime().drop_copies(of, tier).wait()
    }

    /// Only a fingerprint can tell that an awake slab's other copies still hold.
    fn drop_stale_copies(&self, slabs: &[&Slab]) -> Result<()> {
        let is_frozen = self.is_frozen();
        // SAFETY: the slabs are mapped and idle, and every handle is waited for.
        let start = |it: &Slab| unsafe { self.0.stream.fingerprint_raw(it.ptr, it.len()) };
        let pending: Vec<_> = slabs.iter().map(|it| is_frozen.then(|| start(it))).collect();
        let found: Vec<_> = pending.into_iter().map(|it| it.map(|it| it.wait())).collect();
        let mut stale = Vec::new();
        for (slab, found) in slabs.iter().zip(found) {
            let found = found.transpose()?;
            if found.is_none() || *lock(&slab.fingerprint) != found {
                stale.push((slab, found));
            }
        }
        for tier in [Tier::Host, Tier::File] {
            self.drop_copies(stale.iter().map(|(it, _)| &it.buffer), tier)?;
        }
        stale.into_iter().for_each(|(slab, found)| *lock(&slab.fingerprint) = found);
        Ok(())
    }

    /// After the store's wake, which has filled each slab from its copy or with zeros.
    fn finish_wake(&self, slabs: &[&Slab]) -> Result<()> {
        let has_kept = |it: &&Slab| !lock(&it.kept).is_empty();
        let patched: Vec<_> = slabs.iter().copied().filter(has_kept).collect();
        for slab in &patched {
            // SAFETY: the slab is mapped, and nobody else uses it yet.
            unsafe { lock(&slab.kept).put_back(&self.0.stream, slab.ptr, slab.len()) }?;
        }
        // Copies on the host stay even if they won't be used, as the room for the next sleep.
        let outdated = if self.is_frozen() { &patched } else { slabs };
        self.drop_copies(buffers(outdated), Tier::File)?;
        patched.iter().for_each(|slab| *lock(&slab.kept) = Kept::default());
        Ok(())
    }
}

fn buffers<'a>(slabs: &'a [&'a Slab]) -> impl Iterator<Item = &'a Buffer> {
    slabs.iter().map(|it| &it.buffer)
}

fn size(slabs: &[&Slab]) -> u64 {
    slabs.iter().map(|it| it.len() as u64).sum()
}
