use device_backend::testing::Call;
use tiered_storage::{
    Buffer,
    Tier::{self, Device, File, Host},
};

use crate::fixture::{Fixture, Outcome, eventually};

const LAYER: usize = 64 << 10;

fn layers(it: &Fixture, tier: Tier, count: u64) -> Vec<Buffer> {
    (0..count).map(|n| it.filled_in(tier, LAYER, n)).collect()
}

/// How many layers a pass loads from `tier`, once things have settled.
fn loads_per_pass(it: &Fixture, layers: &[Buffer], tier: Tier) -> usize {
    let pass = || (0..).zip(layers).for_each(|(n, layer)| it.assert_holds(layer, n));
    (0..4).for_each(|_| pass());
    let before = it.moved(tier, Device);
    (0..4).for_each(|_| pass());
    (it.moved(tier, Device) - before) / LAYER / 4
}

#[test]
fn a_plan_keeps_what_fits_from_pass_to_pass() -> Outcome {
    let it = Fixture::with(32 * LAYER, 64 * LAYER, |it| it.look_ahead(2 * LAYER as u64));
    let layers = layers(&it, Host, 64);
    let _plan = it.store.schedule(&layers)?;
    let loads = loads_per_pass(&it, &layers, Host);
    assert!((32..=36).contains(&loads), "{loads}");
    Ok(())
}

#[test]
fn a_scan_with_no_plan_does_not_defeat_the_policy() {
    let it = Fixture::new(32 * LAYER, 64 * LAYER);
    let loads = loads_per_pass(&it, &layers(&it, Host, 64), Host);
    assert!((32..=38).contains(&loads), "{loads}");
}

#[test]
fn the_host_caches_what_the_device_does_not_keep() -> Outcome {
    let it = Fixture::with(24 * LAYER, 24 * LAYER, |it| it.look_ahead(LAYER as u64));
    let layers = layers(&it, File, 64);
    let _plan = it.store.schedule(&layers)?;
    let loads = loads_per_pass(&it, &layers, File);
    assert!((16..=24).contains(&loads), "{loads}");
    Ok(())
}

#[test]
fn a_plan_loads_ahead_by_its_look_ahead_and_no_further() -> Outcome {
    let it = Fixture::with(16 * LAYER, 0, |it| it.look_ahead(3 * LAYER as u64));
    let layers = layers(&it, File, 12);
    let plan = it.store.schedule(&layers)?;
    let loaded = || layers.iter().take_while(|layer| layer.state().is_in(Device)).count();
    eventually("the first three arrive", || loaded() == 3);
    it.assert_holds(&layers[0], 0);
    eventually("the fourth arrives", || loaded() == 4);
    drop(plan);
    it.assert_holds(&layers[1], 1);
    assert_eq!((it.used()[0], it.store.stats().hits()), (4 * LAYER, 2));
    Ok(())
}

#[test]
fn a_wrong_order_a_second_plan_and_writes_cost_only_speed() -> Outcome {
    let it = Fixture::new(6 * LAYER, 4 * LAYER);
    let layers = layers(&it, File, 20);
    let _plans = (it.store.schedule(&layers[..14])?, it.store.schedule(layers[8..].iter().rev())?);
    let mut random = fastrand::Rng::with_seed(2);
    for step in 0..300 {
        let n = if step % 3 == 0 { random.usize(..20) } else { step % 20 };
        if random.bool() {
            drop(layers[n].write(&it.stream)?);
        }
        it.assert_holds(&layers[n], n as u64);
    }
    Ok(())
}

#[test]
fn a_failed_prefetch_leaves_the_load_to_the_lease() -> Outcome {
    let it = Fixture::new(8 * LAYER, 8 * LAYER);
    let layers = layers(&it, Host, 4);
    it.faults.fail_nth(Call::Copy, 0);
    assert!(it.store.prefetch(&layers[..1]).wait().is_err());
    it.assert_holds(&layers[0], 0);
    it.faults.fail_nth(Call::Copy, 0);
    let _plan = it.store.schedule(&layers)?;
    drop(layers[0].read(&it.stream)?);
    eventually("the prefetch ends", || layers.iter().all(|it| it.state().moving().is_none()));
    (0..).zip(&layers).for_each(|(n, layer)| it.assert_holds(layer, n));
    assert_eq!(it.faults.injected(), 2);
    Ok(())
}

#[test]
fn a_prefetch_keeps_the_source_and_flushes_neither_hot_buffers_nor_itself() -> Outcome {
    let it = Fixture::new(8 * LAYER, 32 * LAYER);
    let layers = layers(&it, Host, 24);
    let (hot, rest) = layers.split_at(5);
    for (n, layer) in (0..).zip(hot).cycle().take(15) {
        it.assert_holds(layer, n);
    }
    it.store.prefetch(rest).wait()?;
    assert!(layers[..8].iter().all(|layer| layer.state().is_in(Device)));
    assert!(layers.iter().all(|layer| layer.state().is_in(Host)));
    it.assert_holds(&rest[0], 5);
    Ok(())
}
