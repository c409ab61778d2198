//! The collectives on device memory.
//!
//! Each rank has a staging block of two halves, which all ranks can reach. In a *round* a rank
//! copies into one half, waits on the host for that to end, and takes a step. Then it reads the
//! peers' halves while it fills its other one. So no kernel ever waits for a peer.

mod blocks;
mod calls;
mod rounds;
mod set_up;
mod work;

pub(crate) use calls::Counts;
use device_backend::Stream;
pub(super) use set_up::DeviceState;

use super::{Engine, Link, Network};
use crate::{
    Result,
    call::{Call, Kind},
    error::require,
};
use rounds::Rounds;
pub(super) use rounds::{Fold, Move};

impl Engine {
    pub(crate) fn barrier_after(&mut self, stream: &Stream) -> Result<()> {
        let call = Call { is_on_device: true, ..Call::plain(Kind::Barrier) };
        self.link.begin(call);
        match &self.network {
            None => self.link.wait_for(stream),
            Some(network) => network.wait_for(call, stream),
        }?;
        self.step()
    }

    /// It takes the engine in parts, because the plan may borrow another.
    fn carry_regions<'a>(
        (link, state, network): (
            &'a mut Link,
            &'a mut Option<DeviceState>,
            &mut Option<Box<Network>>,
        ),
        call: Call,
        stream: Option<&Stream>,
        plan: &Move<'a, '_>,
    ) -> Result<()> {
        let Some(network) = network else {
            return Self::in_rounds(link, state, (call, stream), |rounds| rounds.carry(plan));
        };
        stream.map_or(Ok(()), |stream| network.wait_for(call, stream))?;
        network.carry((call, link.call), plan)
    }

    /// Runs the rounds of a call that has begun, after the work on the caller's `stream`.
    ///
    /// They go on the group's own stream, and only once the host has seen that work end. Queued
    /// behind it they couldn't be taken back, so a slow kernel would outlast the deadline.
    fn in_rounds<'a>(
        link: &'a mut Link,
        state: &'a mut Option<DeviceState>,
        (call, stream): (Call, Option<&Stream>),
        run: impl FnOnce(&mut Rounds<'a>) -> Result<()>,
    ) -> Result<()> {
        let stream = stream.expect("host memory has algorithms of its own on one host");
        link.wait_for(stream)?;
        let state = match state {
            Some(state) => state,
            none => none.insert(DeviceState::new(link, stream.device())?),
        };
        require!(
            state.device() == stream.device(),
            "{}: this rank's calls are on {}, so one on {} needs another group",
            call.name(),
            state.device().description(),
            stream.device().description()
        );
        let (own_stream, blocks) = state.route(link, call)?;
        let mut rounds = Rounds::new(link, own_stream, blocks);
        let result = run(&mut rounds);
        rounds.close(result)
    }
}
