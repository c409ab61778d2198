//! The store through its public API, on the backend that `MEMLANE_BACKEND` names.

mod bad_disks;
mod budgets;
mod checkpoint;
mod detached;
mod fixture;
mod killed;
mod leases;
mod mishaps;
mod moves;
mod plans;
mod refusals;
mod sandbox;
mod spill;
