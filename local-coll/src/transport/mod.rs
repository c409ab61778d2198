//! The ways by which bytes get from one rank to another. Each takes a call's [plan](crate::call::Plan).
//!
//! The device transport takes its steps through shared memory. The network takes its own.

pub(crate) mod device;
pub(crate) mod network;
pub(crate) mod shm;
