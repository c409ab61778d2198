//! The record of each slower path that a store had to take.

pub(crate) use device_backend::Fallbacks;
pub use device_backend::{Fallback, FallbackKind};
