//! The reactor against real files and the real kernel.

mod faults;
mod rig;
mod round_trips;
mod scheduling;
