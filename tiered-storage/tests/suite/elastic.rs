//! A budget that follows the free memory, on a device of 64 MiB.

use std::cell::RefCell;

use tiered_storage::{DeviceMemory, ElasticBudget, Store, make_room};

use crate::fixture::{Fixture, MIB, Outcome};

const M: u64 = MIB as u64;

/// `None` where a change evicts every buffer.
fn small_device() -> Option<Fixture> {
    let it = Fixture::new(0, 64 * MIB);
    it.faults.limit_memory(64 * MIB);
    Some(it).filter(crate::resizing::is_in_pieces)
}

fn elastic(store: &Store, least: u64, most: u64) -> ElasticBudget {
    let budget = ElasticBudget::new(store, 8 * M);
    budget.set_range(least * M..=most * M).unwrap();
    budget
}

fn allocate(it: &Fixture, mib: usize) -> Result<DeviceMemory, tiered_storage::DeviceError> {
    make_room(&it.device, mib as u64 * M);
    it.device.alloc(mib * MIB)
}

#[test]
fn it_takes_what_can_be_spared_and_no_more_than_it_can_use() -> Outcome {
    let Some(it) = small_device() else { return Ok(()) };
    let budget = elastic(&it.store, 2, 20);
    assert_eq!(it.faults.device_bytes(), 20 * MIB);
    for (range, mib) in [(2 * M..=100 * M, 56), (60 * M..=100 * M, 60), (M..=4 * M, 4)] {
        budget.set_range(range)?;
        assert_eq!(budget.bytes(), mib * M);
    }
    assert!(budget.set_range(66 * M..=100 * M).is_err() && budget.bytes() == 4 * M);
    Ok(())
}

#[test]
fn it_gives_way_under_a_lease_and_takes_the_memory_back_from_a_cache() -> Outcome {
    let Some(it) = small_device() else { return Ok(()) };
    let budget = elastic(&it.store, 2, 48);
    let buffers: Vec<_> = (0..8).map(|seed| it.filled(MIB / 4, seed)).collect();
    let filler = it.store.buffer(45 * MIB)?;
    drop(filler.write(&it.stream)?);
    let last = it.filled(MIB, 8);
    let lease = last.read(&it.stream)?;
    filler.discard().wait()?;

    drop(allocate(&it, 10)?);
    assert_eq!(budget.bytes(), 48 * M, "half of the headroom is still free");
    let cache = RefCell::new(Some(allocate(&it, 40)?));
    assert!(budget.bytes() <= 16 * M && it.device.memory_info()?.free >= 4 * M);
    drop(lease);
    it.assert_holds(&last, 8);

    budget.begin_pass(|| panic!("the memory was needed only just now"))?;
    budget.begin_pass(|| drop(cache.take()))?;
    assert_eq!(budget.bytes(), 54 * M, "with room for the holes");
    (0..).zip(&buffers).for_each(|(seed, buffer)| it.assert_holds(buffer, seed));
    Ok(())
}

#[test]
fn it_keeps_its_least_and_gives_nothing_to_what_could_never_fit() -> Outcome {
    let Some(it) = small_device() else { return Ok(()) };
    let budget = elastic(&it.store, 8, 48);
    assert!(allocate(&it, 58).is_err() && budget.bytes() == 48 * M);
    assert!(allocate(&it, 54).is_ok() && budget.bytes() == 8 * M);
    Ok(())
}

#[test]
fn a_second_budget_gets_an_equal_share_and_the_idle_one_gives_first() -> Outcome {
    let Some(it) = small_device() else { return Ok(()) };
    let first = elastic(&it.store, 2, 100);
    let second = elastic(&Store::builder(&it.device).build()?, 2, 100);
    assert!([&first, &second].iter().all(|it| (24 * M..=32 * M).contains(&it.bytes())));
    first.begin_pass(|| {})?;
    let (running, idle) = (first.bytes(), second.bytes());
    drop(allocate(&it, 12)?);
    assert!(first.bytes() == running && second.bytes() <= idle - 8 * M);
    Ok(())
}

#[test]
fn a_stable_budget_is_not_taken_for_a_part_of_it() -> Outcome {
    let Some(it) = small_device() else { return Ok(()) };
    let store = Store::builder(&it.device).stable_budget(8 * M).build()?;
    let budget = elastic(&store, 2, 8);
    assert_eq!((budget.bytes(), store.stats().reserved()), (8 * M, 8 * M));
    Ok(())
}

#[test]
fn a_rise_is_counted_though_a_buffer_beyond_it_has_no_other_place() -> Outcome {
    let Some(it) = small_device() else { return Ok(()) };
    let store = Store::builder(&it.device).build()?;
    let budget = elastic(&store, 2, 16);
    let [filler, last] = [store.buffer(15 * MIB)?, store.buffer(MIB)?];
    drop(filler.write(&it.stream)?);
    let lease = last.write(&it.stream)?;
    filler.discard().wait()?;
    budget.set_range(2 * M..=2 * M)?;
    drop(lease);
    budget.set_range(2 * M..=8 * M)?;
    assert_eq!(budget.bytes(), 8 * M);
    Ok(())
}
