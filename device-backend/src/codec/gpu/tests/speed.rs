//! Prints each kernel's speed on several grids, for the choice of [`LIMITS`].

use std::{
    sync::{Arc, mpsc},
    time::Instant,
};

use super::super::{LIMITS, Limits};
use crate::{
    Address, Device, DevicePtr, Result, Stream,
    codec::{Coder, Queued},
    testing::{
        Gate,
        conformance::Bench,
        pattern, skip,
        weights::{Float, normal},
    },
};

const LEN: usize = 32 << 20;
/// Each run has this many calls, on memory of their own so that no cache holds it.
const CALLS: usize = 32;

/// In GB/s, the best of three runs, with `len` bytes to a call. Queueing isn't timed.
fn speed<T>(
    stream: &Stream,
    len: usize,
    prepare: impl Fn() -> Result<()>,
    call: impl Fn(usize) -> Queued<T>,
) -> Result<usize> {
    let mut best = 0;
    for _run in 0..3 {
        prepare()?;
        stream.synchronize()?;
        let gate = Gate::hold(stream)?;
        let (sender, start) = mpsc::channel();
        stream.call(move || _ = sender.send(Instant::now()))?;
        let queued: Vec<_> = (0..CALLS).map(&call).collect();
        let end = stream.record();
        gate.open();
        // A sleep would take as long as the work.
        while !end.is_done() {}
        let start = start.recv().expect("the stream has passed");
        let nanos = usize::try_from(start.elapsed().as_nanos()).expect("it takes no centuries");
        best = best.max(CALLS * len / nanos);
        end.wait()?;
        queued.into_iter().try_for_each(|it| it.outcome().map(drop))?;
    }
    Ok(best)
}

fn on_teams(coder: &Coder, teams: usize) -> Coder {
    let mut coder = coder.clone();
    coder.gpu.as_mut().expect("a GPU has kernels").limits =
        Limits { survey_teams: teams, encode_teams: teams, expand_teams: teams, ..LIMITS };
    coder
}

#[test]
#[ignore = "slow: it measures, and prints with --nocapture"]
fn each_kernels_speed_on_several_grids() -> Result<()> {
    let device = Device::auto()?;
    if device.is_host() {
        skip("there is no GPU");
        return Ok(());
    }
    let start = Instant::now();
    let Some(bench) = Bench::new(&device)? else { return Ok(()) };
    println!("\n{}: a coder after {:?}", device.description(), start.elapsed());
    println!("GB/s of plain bytes, in calls of 32 MiB, as teams:speed; {LIMITS:?}");
    let (stream, all, host) = (&bench.stream, device.alloc(CALLS * LEN)?, device.pinned(LEN)?);
    let (nth, out) = (|call: usize| all.ptr().add(call * LEN), host.device_ptr());
    let spread = |from: DevicePtr, at: usize| {
        (0..CALLS).map(|call| Address::Device(nth(call).add(at))).try_for_each(|to| {
            // SAFETY: here and below, the ranges lie in memory that outlives the waits.
            unsafe { stream.copy_raw(to, Address::Device(from), LEN - at) }
        })
    };
    let row = |name: String, grids: &[usize], run: &dyn Fn(&Coder) -> Result<usize>| {
        let cell =
            |&teams: &usize| Ok(format!(" {teams}:{}", run(&on_teams(&bench.coder, teams))?));
        grids.iter().map(cell).collect::<Result<String>>().map(|it| println!("{name:<28}{it}"))
    };

    let link = speed(
        stream,
        LEN,
        || Ok(()),
        |call| {
            let (to, from) = (Address::Host(host.host_ptr()), Address::Device(nth(call)));
            // SAFETY: as above.
            Queued::new(unsafe { stream.copy_raw(to, from, LEN) }, || Ok(()))
        },
    );
    println!("{:<28} {}", "a plain download", link?);
    let weights = Float::ALL.map(|it| (format!("{it:?}"), normal(it, LEN / 8, 1)));
    let others = [("zeros".into(), vec![0; LEN / 8]), ("noise".into(), pattern(LEN / 8, 1))];
    for (index, (name, bytes)) in weights.into_iter().chain(others).enumerate() {
        let grids = |all: &'static [usize], usual: usize| {
            if index == 0 { all.to_vec() } else { vec![usual] }
        };
        let plain = bench.upload(&bytes.repeat(8))?;
        let recipe = Arc::new(bench.survey(&plain)?);
        let (layout, stored) = (recipe.layout(), device.alloc(LEN)?);
        let len = layout.stored_len();
        spread(plain.ptr(), 0)?;

        row(format!("{name} survey"), &grids(&[256, 512, 1024], LIMITS.survey_teams), &|coder| {
            // SAFETY: as above.
            speed(stream, LEN, || Ok(()), |call| unsafe { coder.survey(stream, nth(call), LEN) })
        })?;
        let encode = |coder: &Coder, part: usize, out: DevicePtr| {
            speed(
                stream,
                LEN * part / len,
                || Ok(()),
                |call| {
                    // SAFETY: as above.
                    unsafe { coder.encode(stream, nth(call), &recipe, 0..part, out) }
                },
            )
        };
        let teams = grids(&[16, 32, 48, 64, 96, 128, 256], LIMITS.encode_teams);
        row(format!("{name} encode to the host"), &teams, &|it| encode(it, len, out))?;
        if index == 0 {
            row(format!("{name} the same, by 1 MiB"), &teams, &|it| encode(it, 1 << 20, out))?;
        }
        row(format!("{name} encode on the device"), &teams, &|it| encode(it, len, stored.ptr()))?;
        let teams = grids(&[32, 64, 128, 256, 384, 512, 1024], LIMITS.expand_teams);
        row(format!("{name} expand"), &teams, &|coder| {
            speed(
                stream,
                LEN,
                || spread(stored.ptr(), layout.saved()),
                |call| {
                    // SAFETY: as above.
                    unsafe { coder.expand(stream, nth(call), layout) }
                },
            )
        })?;
    }
    Ok(())
}
