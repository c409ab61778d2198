//! The store through its public API, on the backend that `MEMLANE_BACKEND` names.

mod budgets;
mod checkpoint;
mod detached;
mod fixture;
mod leases;
mod moves;
mod plans;
