//! The backends that ship with the crate, and the choice among them.

#[cfg(feature = "cuda")]
mod cuda;
pub(crate) mod host;
#[cfg(feature = "rocm")]
mod rocm;
mod select;
#[cfg(any(feature = "cuda", feature = "rocm"))]
mod vendor;
