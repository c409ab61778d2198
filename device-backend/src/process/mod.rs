//! What a library must know of the process that it runs in: its forks, its users' panics and its limits.
//!
//! memlane's crates are built on these, and so can a library of your own be.
//!
//! | To | Use |
//! |---|---|
//! | Keep a forked child away from its parent's threads, locks and driver | [`Birth`] |
//! | Keep a forked child from holding a lock on a file, or a socket's name | [`Unshared`] |
//! | Run a user's callback on a thread that must survive it | [`contain`] |
//! | Get an error, where the kernel would kill the process | [`Commitment`], [`file_size_limit`] |
//! | Start no more threads than a container allows | [`cpu_quotas`] |
//! | Leave alone the pages that a device is using | [`is_registered`] |
//! | Take a path as a shell would | [`expand_home`] |
//!
//! ```
//! use device_backend::process::{Birth, contain};
//!
//! let birth = Birth::now();
//! assert!(!birth.is_inherited()); // it is in a child that was forked since
//!
//! assert_eq!(contain(|| 7), Some(7));
//! assert_eq!(contain(|| -> u8 { panic!("in a user's callback") }), None);
//! ```

mod birth;
pub(crate) mod fork;
mod home;
pub(crate) mod limits;
mod panics;
pub(crate) mod registrations;
mod unshared;

pub use birth::Birth;
pub use home::expand_home;
pub use limits::{Commitment, CpuQuota, cpu_quotas, file_size_limit};
pub use panics::contain;
pub use registrations::is_registered;
pub use unshared::Unshared;
