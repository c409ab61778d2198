//! The reactor against real files and the real kernel.

mod faults;
mod merging;
mod pinning;
mod rig;
mod round_trips;
mod scheduling;
