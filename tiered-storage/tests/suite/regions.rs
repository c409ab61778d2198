//! Regions: allocations at fixed addresses that sleep and wake together.

use device_backend::testing::{Ability, Call, Faults, Gate, in_own_process, pattern};
use tiered_storage::{
    Allocation, AllocationLease, Device, DevicePtr, Error, Region, RegionStats, Sleep, Store,
    device_backend::Error::{OutOfMemory, Unsupported},
    testing::{Io, IoFaults},
};

use crate::fixture::{Fixture, MIB, Outcome, TIERS, eventually};

const PAGE: usize = 2 * MIB;

fn store(stable_budget: usize, host_budget: usize) -> Fixture {
    Fixture::with(0, host_budget, |it| it.stable_budget(stable_budget as u64))
}

/// A region, and allocations in it that hold `pattern(len, seed + index)`.
struct Model<'a> {
    it: &'a Fixture,
    region: Region,
    parts: Vec<Allocation>,
    seed: u64,
}

impl<'a> Model<'a> {
    fn new(it: &'a Fixture, lens: &[usize]) -> Self {
        let region = Region::new(&it.store).unwrap();
        let parts = lens.iter().map(|&len| region.allocate(len).unwrap()).collect();
        let mut model = Self { it, region, parts, seed: 0 };
        model.rewrite();
        model
    }

    fn rewrite(&mut self) {
        self.seed += 1000;
        for (seed, part) in (self.seed..).zip(&self.parts) {
            self.write(part, &pattern(part.len(), seed));
        }
    }

    fn write(&self, part: &Allocation, bytes: &[u8]) {
        self.it.stream.write(&mut part.lease().unwrap(), bytes).unwrap();
    }

    fn read(&self, part: &Allocation) -> Vec<u8> {
        let mut bytes = vec![0; part.len()];
        self.it.stream.read(&part.lease().unwrap(), &mut bytes).unwrap();
        bytes
    }

    #[track_caller]
    fn assert_intact(&self) {
        for (seed, part) in (self.seed..).zip(&self.parts) {
            assert!(self.read(part) == pattern(part.len(), seed), "{part:?} has other bytes");
        }
    }

    fn cycle(&self, ways: &[Sleep]) {
        ways.iter().for_each(|&to| self.region.sleep(to).unwrap());
        self.region.wake().unwrap();
    }

    fn plain(&self) -> [usize; 3] {
        TIERS.map(|tier| usize::try_from(self.region.stats().plain(tier)).unwrap())
    }

    fn used(&self) -> [usize; 3] {
        TIERS.map(|tier| usize::try_from(self.region.stats().used(tier)).unwrap())
    }
}

#[test]
fn every_write_lasts_through_a_sleep_that_gives_the_driver_its_memory() -> Outcome {
    let it = store(64 * MIB, 32 * MIB);
    let mut model = Model::new(&it, &[0, 1, 4097, 16 * MIB + 512]);
    let (size, mapped) = (18 * MIB + 512, 20 * MIB);
    for (to, asleep, awake) in [
        (Sleep::Host, [0, size, 0], [mapped, size, 0]),
        (Sleep::Host, [0, size, 0], [mapped, size, 0]),
        (Sleep::File, [0, 0, size], [mapped, 0, 0]),
    ] {
        model.region.sleep(to)?;
        assert_eq!((model.plain(), it.faults.device_bytes()), (asleep, 0));
        assert_eq!(model.used(), it.used());
        assert!(matches!(model.parts[1].lease(), Err(Error::Invalid(_))));
        assert!(matches!(model.region.allocate(1), Err(Error::Invalid(_))));
        model.region.wake()?;
        assert_eq!((model.plain(), it.faults.device_bytes()), (awake, mapped));
        model.assert_intact();
        model.rewrite();
    }
    let stats = model.region.stats();
    assert_eq!((stats.sleeps(), stats.wakes(), stats.size()), (3, 3, size as u64));
    assert_eq!([stats.saved(), stats.restored()], [3 * size as u64; 2]);
    drop(model);
    eventually("all goes back", || it.used() == [0; 3] && it.faults.device_bytes() == 0);
    Ok(())
}

#[test]
fn pinned_memory_is_kept_for_the_next_sleep_and_goes_back_when_that_is_lower() -> Outcome {
    let it = store(64 * MIB, usize::MAX);
    let (model, pinned) = (Model::new(&it, &[5, 17 * MIB]), || it.store.stats().pinned());
    for lower in [Sleep::File, Sleep::Discard] {
        assert_eq!(pinned(), 0);
        model.cycle(&[Sleep::Host]);
        let (first, pins) = (pinned(), it.faults.calls(Call::Register));
        model.cycle(&[Sleep::Host]);
        assert!(first >= 19 << 20 && pinned() == first);
        assert_eq!(it.faults.calls(Call::Register), pins);
        model.cycle(&[lower]);
    }
    model.cycle(&[Sleep::Host]);
    drop(model);
    eventually("it goes with the last allocation", || pinned() == 0);
    Ok(())
}

#[test]
fn a_sleeping_region_only_goes_lower() -> Outcome {
    let it = store(8 * MIB, 8 * MIB);
    let model = Model::new(&it, &[MIB]);
    for to in [Sleep::Host, Sleep::Host, Sleep::File, Sleep::File, Sleep::Host] {
        model.region.sleep(to)?;
    }
    assert_eq!((model.plain(), it.written()), ([0, 0, PAGE], 2 * PAGE));
    model.cycle(&[]);
    model.assert_intact();
    model.cycle(&[Sleep::File, Sleep::Discard, Sleep::File]);
    assert!(model.read(&model.parts[0]) == vec![0; MIB]);
    assert_eq!(model.region.stats().sleeps(), 2);
    Ok(())
}

#[test]
fn what_exceeds_the_host_budget_goes_to_disk_or_is_refused() -> Outcome {
    let it = store(8 * MIB, 5 * MIB);
    let mut model = Model::new(&it, &[PAGE; 3]);
    for _ in 0..2 {
        model.rewrite();
        model.region.sleep(Sleep::Host)?;
        assert_eq!(model.plain(), [0, 2 * PAGE, PAGE]);
        model.cycle(&[]);
        model.assert_intact();
    }

    let it = Fixture::build(0, 5 * MIB, |it, _| it.stable_budget(8 << 20));
    let model = Model::new(&it, &[PAGE; 3]);
    let error = model.region.sleep(Sleep::Host).unwrap_err();
    assert!(matches!(error, Error::TooLarge { setting: "host_budget", .. }), "{error}");
    assert!(matches!(model.region.sleep(Sleep::File), Err(Error::NoSpillDir { .. })));
    model.assert_intact();
    Ok(())
}

#[test]
fn what_leases_leave_no_room_for_on_the_host_goes_to_disk() -> Outcome {
    let it = Fixture::with(0, 2 * PAGE, |it| {
        it.stable_budget(8 << 20).lease_timeout(std::time::Duration::ZERO)
    });
    let (model, _lease) = (Model::new(&it, &[PAGE; 2]), it.store.buffer(PAGE)?.write_host()?);
    model.region.sleep(Sleep::Host)?;
    assert_eq!((model.plain()[0], model.plain()[1] + model.plain()[2]), (0, 2 * PAGE));
    model.cycle(&[]);
    model.assert_intact();
    Ok(())
}

#[test]
fn a_failed_sleep_unmaps_nothing_and_keeps_no_stale_copy() -> Outcome {
    let io = IoFaults::new();
    let it = Fixture::with(0, 20 * MIB, |it| it.stable_budget(1 << 30).io_faults(&io));
    // Each is a batch of its own, so some are saved before one fails.
    let mut model = Model::new(&it, &[9 * MIB; 3]);
    // Those of the two that go to the host come first.
    let surveys = if it.took(tiered_storage::FallbackKind::Uncoded) { 0 } else { 2 };
    let troubles: [(_, &dyn Fn()); 3] = [
        (Sleep::Host, &|| it.faults.fail_nth(Call::Copy, 1 + surveys)),
        (Sleep::Host, &|| io.fail_nth(Io::Write, 1)),
        (Sleep::File, &|| io.fail_nth(Io::Write, 25)),
    ];
    for (is_frozen, (to, trouble)) in [false, true, false].into_iter().zip(troubles) {
        model.region.set_frozen(is_frozen)?;
        let maps = it.faults.calls(Call::Map);
        trouble();
        model.region.sleep(to).unwrap_err();
        assert!(!model.region.is_asleep());
        assert_eq!((it.faults.device_bytes(), it.faults.calls(Call::Map)), (30 * MIB, maps));
        model.assert_intact();
        model.rewrite();
        model.cycle(&[to]);
        model.assert_intact();
    }
    Ok(())
}

#[test]
fn a_failed_wake_takes_no_memory_and_can_be_tried_again() -> Outcome {
    let it = store(64 * MIB, 32 * MIB);
    let model = Model::new(&it, &[9 * MIB; 2]);
    for to in [Sleep::Host, Sleep::File] {
        model.region.sleep(to)?;
        it.faults.limit_memory(15 * MIB);
        assert!(matches!(model.region.wake(), Err(Error::Device(OutOfMemory { .. }))));
        assert!(model.region.is_asleep() && it.faults.device_bytes() == 0);
        it.faults.clear();
        model.region.wake()?;
        model.assert_intact();
    }
    Ok(())
}

#[test]
fn a_frozen_region_saves_only_the_slabs_that_changed() -> Outcome {
    let it = store(8 * MIB, 8 * MIB);
    let model = Model::new(&it, &[PAGE, 8]);
    model.region.set_frozen(true)?;
    for (count, to) in (1..).zip([Sleep::File, Sleep::Host, Sleep::File]) {
        model.cycle(&[to]);
        let before = it.written();
        model.cycle(&[to]);
        assert_eq!(it.written(), before);
        model.write(&model.parts[1], &[count; 8]);
        model.cycle(&[to]);
        assert_eq!((it.written(), model.read(&model.parts[1])), (before + PAGE, vec![count; 8]));
    }
    assert!(model.read(&model.parts[0]) == pattern(PAGE, model.seed));
    model.region.set_frozen(false)?;
    assert_eq!(it.used()[2], 0);
    Ok(())
}

#[test]
fn a_discard_spares_the_spans_that_every_discard_named() -> Outcome {
    let it = store(8 * MIB, 8 * MIB);
    let mut model = Model::new(&it, &[PAGE, 1000]);
    let start = model.parts[1].ptr();
    let first = [(start.add(50), 100), (start, 70), (start.add(300), 9), (DevicePtr::new(8), 8)];
    let second = [(start.add(20), 10), (start.add(140), 165)];
    for is_frozen in [false, true] {
        model.region.set_frozen(is_frozen)?;
        for before in [None, Some(Sleep::Host), Some(Sleep::File)] {
            model.rewrite();
            before.map(|to| model.region.sleep(to)).transpose()?;
            model.region.discard_except(&first)?;
            model.region.discard_except(&second)?;
            assert_eq!(model.plain(), [0, 0, if before == Some(Sleep::File) { PAGE } else { 0 }]);

            // The last copy of a wake is one that puts a span back.
            it.faults.fail_nth(Call::Copy, if before == Some(Sleep::File) { 7 } else { 3 });
            model.region.wake().unwrap_err();
            assert!(model.region.is_asleep() && it.faults.device_bytes() == 0);
            model.region.wake()?;

            let mut expected = vec![0; 1000];
            for kept in [20..30, 140..150, 300..305] {
                expected[kept.clone()].copy_from_slice(&pattern(1000, model.seed + 1)[kept]);
            }
            for _ in 0..2 {
                assert_eq!(model.read(&model.parts[1]), expected);
                assert!(model.read(&model.parts[0]) == vec![0; PAGE]);
                model.cycle(&[Sleep::File]);
            }
        }
    }
    Ok(())
}

#[test]
fn regions_share_a_store_and_an_awake_one_is_never_evicted() -> Outcome {
    let it = store(2 * PAGE, 2 * PAGE);
    let first = Model::new(&it, &[PAGE; 2]);
    assert!(matches!(first.region.allocate(1), Err(Error::NoRoom { .. })));
    first.region.sleep(Sleep::Host)?;
    let mut second = Model::new(&it, &[PAGE, 5]);
    second.rewrite();
    assert!(matches!(first.region.wake(), Err(Error::NoRoom { setting: "stable_budget", .. })));
    second.assert_intact();
    second.region.sleep(Sleep::Host)?;
    assert_eq!((first.plain(), second.plain()), ([0, 0, 2 * PAGE], [0, 2 * PAGE, 0]));
    for model in [first, second] {
        model.region.wake()?;
        model.assert_intact();
        model.region.sleep(Sleep::Discard)?;
    }
    Ok(())
}

#[test]
fn a_lease_is_the_only_one_and_keeps_its_region_awake_until_its_copy_ends() -> Outcome {
    let it = store(8 * MIB, 8 * MIB);
    let mut model = Model::new(&it, &[4096]);
    let (host, part) = (it.device.pinned(4096)?, model.parts.remove(0));
    let gate = Gate::hold(&it.stream)?;
    let copy = it.stream.download(part.lease()?, host);
    assert!(matches!(part.lease(), Err(Error::Invalid(_))));
    drop(part);
    assert!(matches!(model.region.sleep(Sleep::Discard), Err(Error::Invalid(_))));
    gate.open();
    assert!(*copy.wait()?.1 == pattern(4096, model.seed));
    assert_eq!(model.region.stats().size(), 0);
    Ok(model.region.sleep(Sleep::Discard)?)
}

#[test]
fn allocating_queues_nothing_and_freeing_gives_the_driver_its_memory_at_once() -> Outcome {
    let it = store(64 * MIB, 0);
    let region = Region::new(&it.store)?;
    let queued = || [Call::Copy, Call::Record, Call::WaitEvent].map(|call| it.faults.calls(call));
    let before = queued();
    let parts = [1, 1, 20 * MIB].map(|len| region.allocate(len).unwrap());
    assert_eq!(it.faults.device_bytes(), 22 * MIB);
    for (part, left) in parts.into_iter().zip([22 * MIB, 20 * MIB, 0]) {
        part.free();
        assert_eq!(it.faults.device_bytes(), left);
    }
    assert_eq!(queued(), before);
    Ok(())
}

#[test]
fn small_allocations_waste_little_take_few_slabs_and_reuse_holes() -> Outcome {
    let it = store(1 << 30, 0);
    let region = Region::new(&it.store)?;
    let mut parts = Vec::new();
    for count in 1..=100 {
        parts.push(region.allocate(700_000)?);
        assert!(it.faults.device_bytes() <= 2 * count * 700_000 + PAGE);
    }
    assert!(it.faults.calls(Call::Map) < 20 && it.faults.device_bytes() < 100 * MIB);
    let size = region.stats().size();
    for index in (0..100).step_by(3) {
        drop(parts.remove(index));
        parts.insert(index, region.allocate(700_000)?);
    }
    assert_eq!(region.stats().size(), size);
    parts.sort_by_key(|it| it.ptr().addr());
    assert!(parts.windows(2).all(|it| it[0].ptr().addr() + 700_000 <= it[1].ptr().addr()));
    Ok(())
}

#[test]
fn small_allocations_can_fill_the_whole_budget() -> Outcome {
    let it = store(13 * PAGE, 0);
    let region = Region::new(&it.store)?;
    let parts: Vec<_> = std::iter::from_fn(|| region.allocate(PAGE).ok()).collect();
    assert_eq!(parts.len(), 13);
    Ok(())
}

#[test]
fn allocations_may_be_dropped_while_other_threads_sleep_and_wake() {
    let it = store(64 * MIB, 64 * MIB);
    let mut model = Model::new(&it, &[PAGE; 8]);
    let (region, doomed) = (model.region.clone(), model.parts.split_off(1));
    std::thread::scope(|scope| {
        for to in [Sleep::Host, Sleep::File] {
            let model = &model;
            scope.spawn(move || (0..4).for_each(|_| model.cycle(&[to])));
        }
        for (index, part) in doomed.into_iter().enumerate() {
            eventually("a sleep", || region.stats().sleeps() > index as u64 / 2);
            if index % 2 == 0 { part.free() } else { drop(part) }
        }
    });
    model.assert_intact();
    eventually("the rest has gone", || it.faults.device_bytes() == PAGE);
}

#[test]
fn a_forked_child_is_refused_and_harms_nothing() -> Outcome {
    if !in_own_process(|_| {}) {
        return Ok(());
    }
    let it = store(8 * MIB, 0);
    let (mut model, mut status) = (Model::new(&it, &[PAGE; 2]), -1);
    model.region.sleep(Sleep::File)?;
    // SAFETY: the child takes no lock of another thread's, and the alarm ends it if it hangs.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(30);
            let is_refused = matches!(model.region.wake(), Err(Error::Invalid(_)));
            model.parts.remove(0).free();
            drop(model);
            libc::_exit((!is_refused).into());
        }
        libc::waitpid(child, &raw mut status, 0);
    }
    assert_eq!(status, 0);
    model.region.wake()?;
    model.assert_intact();
    Ok(())
}

#[test]
fn what_can_never_be_allocated_is_refused() -> Outcome {
    fn shareable<T: Send + Sync + std::fmt::Debug>() {}
    shareable::<(Region, RegionStats, Allocation, AllocationLease)>();

    let region = Region::new(&store(PAGE, 0).store)?;
    let error = region.allocate(PAGE + 1).unwrap_err();
    assert!(matches!(error, Error::TooLarge { setting: "stable_budget", .. }), "{error}");
    assert!(matches!(region.allocate(usize::MAX), Err(Error::Invalid(_))));

    let (device, faults) = Faults::wrap(&Device::auto()?);
    faults.hide(Ability::VirtualMemory);
    let store = Store::builder(&device).stable_budget(1 << 30).ring_size(0).build()?;
    assert!(matches!(Region::new(&store), Err(Error::Device(Unsupported { .. }))));
    Ok(())
}
