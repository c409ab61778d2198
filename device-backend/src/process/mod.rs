//! Helpers for a library that must cope with forks, panics in its users' code, and resource limits.
//!
//! memlane's crates use these helpers, and other libraries can too.
//!
//! | To | Use |
//! |---|---|
//! | Detect that this process is a forked child | [`Birth`] |
//! | Keep a forked child from finding a mutex locked | [`hold_across_forks`] |
//! | Keep a forked child from holding a lock on a file, or a socket's name | [`Unshared`] |
//! | Run a user's callback on a thread that must survive it | [`contain`] |
//! | Get an error, where the kernel would kill the process | [`Commitment`], [`reserve_pages`], [`file_size_limit`] |
//! | Start no more threads than a container allows | [`cpu_quotas`] |
//! | Check whether a device has pinned some host addresses | [`is_registered`] |
//! | Expand a leading `~` in a path | [`expand_home`] |
//!
//! ```
//! use device_backend::process::{Birth, contain};
//!
//! let birth = Birth::now();
//! assert!(!birth.is_inherited()); // true only in a child that was forked after `now`
//!
//! assert_eq!(contain(|| 7), Some(7));
//! assert_eq!(contain(|| -> u8 { panic!("in a user's callback") }), None);
//! ```

mod birth;
pub(crate) mod fork;
mod held_locks;
mod home;
pub(crate) mod limits;
mod panics;
pub(crate) mod registrations;
mod unshared;

pub use birth::Birth;
pub use held_locks::install_fork_handlers;
pub use home::expand_home;
pub use limits::{
    Commitment, CpuQuota, ReserveFailure, cpu_quotas, file_size_limit, reserve_pages,
};
pub use panics::contain;
pub use registrations::is_registered;
pub use unshared::Unshared;

#[doc(inline)]
pub use crate::__hold_across_forks as hold_across_forks;
