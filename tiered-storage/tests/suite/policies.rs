//! Pins, the caller's own policies, and who overtakes whom.

use std::time::Duration;

use device_backend::testing::Gate;
use tiered_storage::{Buffer, BufferId, Device, Error, FallbackKind, Policy, Store, Tier};

use crate::fixture::{Fixture, HEAD_START, MIB, Outcome, eventually};

const LEN: usize = 64 << 10;

/// Keeps the buffers in order of arrival, and lists them as the test says.
struct Listed(Vec<BufferId>, fn(&[BufferId]) -> Box<dyn Iterator<Item = BufferId> + '_>);

impl Policy for Listed {
    fn used(&mut self, _: BufferId) {}

    fn entered(&mut self, id: BufferId, _: usize) {
        self.0.push(id);
    }

    fn left(&mut self, id: BufferId) {
        self.0.retain(|&other| other != id);
    }

    fn victims(&self) -> Box<dyn Iterator<Item = BufferId> + '_> {
        self.1(&self.0)
    }
}

fn with_policy(list: fn(&[BufferId]) -> Box<dyn Iterator<Item = BufferId> + '_>) -> Fixture {
    Fixture::with(4 * LEN, 4 * LEN, |it| {
        let make = move |_| Listed(Vec::new(), list);
        it.policy(Tier::Device, make).policy(Tier::Host, make)
    })
}

fn filled(it: &Fixture, count: u64) -> Vec<Buffer> {
    let settled = |seed| {
        let buffer = it.filled(LEN, seed);
        // A buffer that a stream may still use is passed over, whatever its rank.
        buffer.swap(&buffer).wait().unwrap();
        buffer
    };
    (0..count).map(settled).collect()
}

#[test]
fn the_callers_policy_picks_the_victims() {
    let it = with_policy(|ids| Box::new(ids.iter().rev().copied()));
    let on_device: Vec<_> =
        filled(&it, 7).iter().map(|it| it.state().is_in(Tier::Device)).collect();
    assert_eq!(on_device, [true, true, true, false, false, false, true]);
    let refused = Store::builder(&Device::host())
        .policy(Tier::File, |_| Listed(Vec::new(), |_| unreachable!()));
    assert!(matches!(refused.build(), Err(Error::Invalid(_))));
}

#[test]
fn a_policy_that_omits_repeats_or_panics_costs_only_speed() {
    struct Bomb;

    impl Drop for Bomb {
        fn drop(&mut self) {
            std::panic::resume_unwind(Box::new("planned"));
        }
    }

    let policies = [
        with_policy(|_| Box::new(std::iter::empty())),
        with_policy(|ids| Box::new(ids.iter().copied().take(1).cycle())),
        with_policy(|_| std::panic::resume_unwind(Box::new("planned"))),
        with_policy(|_| {
            Box::new(std::iter::from_fn(|| std::panic::resume_unwind(Box::new("planned"))))
        }),
        with_policy(|ids| {
            let bomb = Bomb;
            Box::new(ids.iter().copied().inspect(move |_| _ = std::hint::black_box(&bomb)))
        }),
    ];
    for (index, it) in policies.iter().enumerate() {
        let buffers = filled(it, 12);
        it.store.acquire(&buffers[..4], &it.stream).wait().unwrap();
        (0..).zip(&buffers).for_each(|(seed, buffer)| it.assert_holds(buffer, seed));
        assert_eq!(it.took(FallbackKind::DefaultPolicy), index >= 2);
    }
}

#[test]
fn a_pinned_buffer_stays_in_its_tier_through_plans_and_scans() -> Outcome {
    let it = Fixture::new(3 * LEN, 3 * LEN);
    let (on_device, on_host) = (it.filled(LEN, 20), it.filled_in(Tier::Host, LEN, 21));
    let pins = (on_device.pin(Tier::Device), on_host.pin(Tier::Host));
    let buffers = filled(&it, 12);
    let plan = it.store.schedule(buffers.iter().chain([&on_device, &on_host]))?;
    (0..).zip(&buffers).cycle().take(24).for_each(|(seed, buffer)| it.assert_holds(buffer, seed));
    assert!(on_device.state().is_in(Tier::Device) && on_host.state().is_in(Tier::Host));

    drop((pins, plan));
    drop(it.filled(3 * LEN, 0).write_host()?);
    assert_eq!([on_device.state().tier(), on_host.state().tier()], [Some(Tier::File); 2]);
    Ok(())
}

#[test]
fn a_request_that_pins_block_names_them_or_goes_on_when_they_are_dropped() -> Outcome {
    for timeout in [Duration::ZERO, Duration::from_secs(60)] {
        let it = Fixture::with(LEN, LEN, |it| it.lease_timeout(timeout));
        let (pinned, other) =
            (it.store.build_buffer(LEN).name("embed").build()?, it.store.buffer(LEN)?);
        it.fill(&pinned, 1);
        let pin = pinned.pin(Tier::Device);
        let lease = other.write_async(&it.stream);
        if timeout.is_zero() {
            let error = lease.wait().unwrap_err();
            assert!(
                matches!(&error, Error::NoRoom { holders, .. } if holders.contains("embed")),
                "{error}"
            );
        } else {
            assert!(!lease.is_done());
            drop(pin);
            lease.wait()?;
        }
    }
    Ok(())
}

#[test]
fn a_demand_load_overtakes_queued_prefetches() -> Outcome {
    let it = Fixture::new(24 * LEN, 24 * LEN);
    let buffers: Vec<_> = (0..21).map(|seed| it.filled_in(Tier::Host, LEN, seed)).collect();
    it.faults.delay_copies(Duration::from_millis(500));
    let hint = it.store.prefetch(&buffers[..20]);
    it.faults.clear();
    it.assert_holds(&buffers[20], 20);
    assert!(!hint.is_done());
    Ok(hint.wait()?)
}

#[test]
fn a_program_that_runs_ahead_of_its_stream_loads_no_more_than_one_that_waits() -> Outcome {
    let it = Fixture::with(32 * LEN, 64 * LEN, |it| it.look_ahead(2 * LEN as u64));
    let layers: Vec<_> = (0..64).map(|seed| it.filled_in(Tier::Host, LEN, seed)).collect();
    let _plan = it.store.schedule(&layers)?;
    let passes = |count: usize| {
        layers
            .iter()
            .cycle()
            .take(count * 64)
            .try_for_each(|layer| layer.read(&it.stream).map(drop))?;
        eventually("the loads end", || layers.iter().all(|layer| layer.state().moving().is_none()));
        Ok::<_, Error>(it.moved(Tier::Host, Tier::Device) / LEN)
    };
    it.faults.delay_copies(Duration::from_micros(200));
    let (before, after) = (passes(2)?, passes(4)?);
    assert!(after - before <= 4 * 36, "{}", after - before);
    Ok(())
}

#[test]
fn a_pin_stops_an_eviction_that_has_not_started() -> Outcome {
    let it = Fixture::with(MIB, 4 * MIB, |it| it.lease_timeout(HEAD_START));
    let (other, kept) = (it.filled_in(Tier::Host, MIB, 1), it.filled(MIB, 2));
    let slow = it.device.stream()?;
    let (lease, gate) = (kept.write(&slow)?, Gate::hold(&slow)?);
    drop(lease);
    let asker = other.read_async(&it.stream);

    let _pin = kept.pin(Tier::Device);
    assert!(kept.state().is_in(Tier::Device) && kept.state().moving().is_none());
    gate.open();
    let _ = asker.wait();
    assert!(kept.state().is_in(Tier::Device), "it was evicted under its pin");
    Ok(())
}
