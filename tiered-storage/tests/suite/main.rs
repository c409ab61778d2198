//! The store through its public API, on the backend that `MEMLANE_BACKEND` names.

mod api;
mod bad_disks;
mod budgets;
mod checkpoint;
mod detached;
mod direct;
mod fixture;
mod forked;
mod killed;
mod leases;
mod lent;
mod mishaps;
mod model;
mod moves;
mod plans;
mod policies;
mod refusals;
mod sandbox;
mod save;
mod spans;
mod spill;
mod stable;
mod statistics;
