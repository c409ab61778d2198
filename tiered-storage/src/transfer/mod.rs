//! The table of routes, and what runs them.

pub(crate) mod borrow;
pub(crate) mod exchange;
pub(crate) mod once;
pub(crate) mod route;
pub(crate) mod run;
pub(crate) mod trace;
