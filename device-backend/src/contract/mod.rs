//! What a vendor implements: the unsafe trait over opaque handles, and its optional abilities.
//! Users reach it as [`backend`](crate::backend).

pub(crate) mod ability;
pub(crate) mod backend;
