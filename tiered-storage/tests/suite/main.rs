//! The store through its public API, on the backend that `MEMLANE_BACKEND` names.

mod budgets;
mod checkpoint;
mod detached;
mod fixture;
mod leases;
mod mishaps;
mod moves;
mod plans;
mod spill;
