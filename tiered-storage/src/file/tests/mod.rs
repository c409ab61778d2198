//! The reactor against real files and the real kernel.

mod cached;
mod faults;
mod merging;
mod pinning;
mod produced;
mod rig;
mod round_trips;
mod scheduling;
