//! `million-buffers`: whether the cost of a buffer grows with their number.
//!
//! Each round is a process of its own, so no earlier work's heap counts for or against it. It runs
//! on the host backend: what grows with the count is the store's books, which are the same on all.

use std::{
    cell::RefCell,
    env,
    process::{Command, Stdio},
    rc::Rc,
    time::Instant,
};

use device_backend::Device;
use memlane_cli::ram;
use tiered_storage::{Buffer, Store, Tier};

use crate::{
    Result,
    harness::{Case, Comparison, Samples, Unit},
};

const MILLION: usize = 1_000_000;
const LEN: usize = 512;
/// How many are leased in one call.
const SET: usize = 1000;

/// Milliseconds, and bytes of memory besides the budgets.
type Cost = [f64; 2];

/// The two cases report on the same rounds.
pub(super) fn cases() -> [Case; 2] {
    let measured = Rc::new(RefCell::new(Vec::<[Cost; 2]>::new()));
    [(0, "time", Unit::MILLISECONDS), (1, "bytes", Unit::BYTES)].map(|(figure, name, unit)| {
        let measured = Rc::clone(&measured);
        Case::new(format!("million-buffers/{name}"), move |settings| {
            let mut rounds = measured.borrow_mut();
            while rounds.len() < if settings.quick { 3 } else { 5 } {
                rounds.push([cost_of(MILLION)?, cost_of(MILLION / 10)?.map(|it| it * 10.0)]);
            }
            let [ours, theirs] =
                [0, 1].map(|side| Samples::new(rounds.iter().map(|it| it[side][figure]).collect()));
            let peer = "ten times a hundred thousand; both on the host backend".into();
            Ok(Comparison { unit, ours, peer, theirs })
        })
    })
}

fn cost_of(count: usize) -> Result<Cost> {
    let mut command = Command::new(env::current_exe()?);
    let output =
        command.arg(format!("--count-buffers={count}")).stderr(Stdio::inherit()).output()?;
    if !output.status.success() {
        return Err(format!("the round with {count} buffers failed ({})", output.status).into());
    }
    Ok(serde_json::from_slice(&output.stdout)?)
}

/// Creates, writes, evicts, leases again and drops `count` buffers, a quarter of which fit the device.
pub(crate) fn print_cost_of_buffers(count: usize) -> Result {
    let (device, on_device) = (Device::host(), count / 4 * LEN);
    let on_host = (count * LEN) as u64;
    let builder = Store::builder(&device).device_budget(on_device as u64);
    let (store, stream) =
        (builder.host_budget(on_host).host_reserved(on_host).build()?, device.stream()?);
    // The budgets grow tenfold by definition, so they are made resident first and left out.
    drop(store.buffer(on_device)?.write(&stream)?);
    stream.synchronize()?;
    let unknown = "the kernel doesn't say what is resident";
    let (before, start) = (ram::resident().ok_or(unknown)?, Instant::now());

    let buffers =
        (0..count).map(|_| store.buffer(LEN)).collect::<tiered_storage::Result<Vec<Buffer>>>()?;
    for (set, first) in buffers.chunks(SET).zip((0..).step_by(SET)) {
        let leases = store.acquire_mut(set, &stream).wait()?;
        stream.synchronize()?;
        for ((ptr, _), number) in leases.iter().zip(first..) {
            // SAFETY: the device is the host, the lease is aligned and ours, and its stream is idle.
            unsafe { ptr.as_ptr().cast::<[usize; LEN / 8]>().write([number; _]) };
        }
    }
    store.move_to(&buffers, Tier::Host).wait()?;
    for (set, first) in buffers.chunks(SET).zip((0..).step_by(SET)) {
        let leases = store.acquire(set, &stream).wait()?;
        stream.synchronize()?;
        for ((ptr, _), number) in leases.iter().zip(first..) {
            // SAFETY: as above.
            if unsafe { *ptr.as_ptr().cast::<[usize; LEN / 8]>() != [number; LEN / 8] } {
                return Err(format!("buffer {number} holds the wrong bytes").into());
            }
        }
    }
    drop(buffers);
    let is_empty = |tier| store.stats().used(tier) == 0;
    if !super::rig::settles(|| is_empty(Tier::Device) && is_empty(Tier::Host)) {
        return Err("dropped buffers kept their memory".into());
    }

    let milliseconds = start.elapsed().as_secs_f64() * 1e3;
    println!("[{milliseconds}, {}]", ram::peak_resident().ok_or(unknown)?.saturating_sub(before));
    Ok(())
}
