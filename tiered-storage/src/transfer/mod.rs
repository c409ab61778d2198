//! The table of routes, and what runs them.

pub(crate) mod borrow;
pub(crate) mod decoded;
pub(crate) mod exchange;
pub(crate) mod hold;
pub(crate) mod on_cpu;
pub(crate) mod on_device;
pub(crate) mod on_disk;
pub(crate) mod once;
pub(crate) mod route;
pub(crate) mod run;
pub(crate) mod scatter;
pub(crate) mod spread;
pub(crate) mod survey;
pub(crate) mod trace;
