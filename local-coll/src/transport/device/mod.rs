//! The collectives on device memory, between the ranks of one host.
//!
//! Each rank has a staging block of two halves, which all ranks can reach. In a *round* a rank
//! copies into one half, waits on the host for that to end, and takes a step. Then it reads the
//! peers' halves while it fills its other one. So no kernel ever waits for a peer.

mod blocks;
pub(crate) mod ipc;
pub(crate) mod packed_handle;
pub(crate) mod probe;
mod rounds;
mod set_up;
mod work;

use device_backend::Stream;

use super::shm::Link;
use crate::{
    Result,
    call::Plan,
    error::require,
    memory::region::{Readable, Writable},
};
use rounds::Rounds;
use set_up::DeviceState;

/// It is set up by the first call.
#[derive(Debug, Default)]
pub(crate) struct OnDevices(Option<DeviceState>);

impl OnDevices {
    /// Runs the rounds of a call that has begun, after the work on the caller's `stream`.
    ///
    /// They go on the group's own stream, and only once the host has seen that work end. Queued
    /// behind it they couldn't be taken back, so a slow kernel would outlast the deadline.
    pub(crate) fn run<'a>(
        &'a mut self,
        plan: Plan<'_, Readable<'a>, Writable<'a>>,
        stream: &Stream,
        link: &'a mut Link,
    ) -> Result<()> {
        link.wait_for(stream)?;
        let state = match &mut self.0 {
            Some(state) => state,
            none => none.insert(DeviceState::new(link, stream.device())?),
        };
        require!(
            state.device() == stream.device(),
            "{}: this rank's calls are on {}, so one on {} needs another group",
            plan.call().name(),
            state.device().description(),
            stream.device().description()
        );
        let (own_stream, blocks) = state.route(link, plan.call())?;
        let mut rounds = Rounds::new(link, own_stream, blocks);
        let result = match plan {
            Plan::Move(work) => rounds.carry(&work),
            Plan::Reduction(work) => rounds.reduce(work),
        };
        rounds.close(result)
    }
}
