//! `tenfold/*`: whether an operation's cost grows with what else the store holds. Our side is a
//! large store, and the peer is the same work in one with a tenth as much.

mod misses;
mod plans;
mod tensors;

use tiered_storage::Buffer;

use super::{
    contents::Contents,
    rig::{Budgets, Rig},
};
use crate::{
    Result,
    harness::{Case, Settings, Side, Unit, compare, nanoseconds_each},
};
use misses::{Held, Mixed};
use plans::{ManyPlans, OffPlan};
use tensors::Passes;

/// The length of a small buffer.
const SMALL: usize = 4096;

pub(super) fn cases() -> [Case; 5] {
    [
        case("tensors", Unit::MILLISECONDS, 200_000, "tensors, ten times", Passes::new),
        case("plans", Unit::MICROSECONDS, 1000, "plans", ManyPlans::new),
        case("off-plan", Unit::MICROSECONDS, 30_000, "buffers", OffPlan::new),
        case("mixed", Unit::MICROSECONDS, 20_000, "small buffers", Mixed::new),
        case("held", Unit::MICROSECONDS, 20_000, "leases held", Held::new),
    ]
}

/// How much one side's store holds.
#[derive(Clone, Copy)]
struct Scale {
    count: usize,
    /// How many times that goes into our side's count.
    divisor: usize,
}

fn case<S: Side + 'static>(
    name: &str,
    unit: Unit,
    count: usize,
    what: &'static str,
    side: fn(&Settings, Scale) -> Result<S>,
) -> Case {
    Case::new(format!("tenfold/{name}"), move |settings| {
        let side = |divisor| side(settings, Scale { count: count / divisor, divisor });
        let (mut large, mut small) = (side(1)?, side(10)?);
        // The targets are a factor of 2.5, which a few rounds settle.
        compare(true, unit, &mut large, format!("the same with {} {what}", count / 10), &mut small)
    })
}

/// A store whose buffers all have a clean copy on the host.
struct Stocked {
    rig: Rig,
    contents: Contents,
}

impl Stocked {
    /// The budgets are in bytes.
    fn new(settings: &Settings, device: usize, host: usize) -> Result<Self> {
        let rig = Rig::with(settings, Budgets { device, host, stable: 0 }, |builder| builder)?;
        Ok(Self { contents: Contents::new(&rig)?, rig })
    }

    /// Buffers on the host, in an order that has nothing to do with their ids or addresses.
    fn buffers(&mut self, count: usize, len: usize) -> Result<Vec<Buffer>> {
        let mut buffers = self.rig.buffers(count, len)?;
        buffers.iter().try_for_each(|buffer| self.contents.rewrite_on_host(buffer))?;
        fastrand::shuffle(&mut buffers);
        Ok(buffers)
    }

    fn verify(&self, buffers: &[Buffer]) -> Result {
        self.contents.verify_small(&self.rig, buffers)
    }
}

/// Takes and drops a lease on each buffer in turn, and returns the microseconds for each.
fn lease_each<'a>(rig: &Rig, buffers: impl ExactSizeIterator<Item = &'a Buffer>) -> Result<f64> {
    let nanoseconds = nanoseconds_each(buffers.len(), || {
        for buffer in buffers {
            drop(buffer.read(&rig.stream)?);
        }
        Ok(rig.stream.synchronize()?)
    });
    Ok(nanoseconds? / 1e3)
}
