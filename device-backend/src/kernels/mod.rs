//! The safe layer over our kernels. Their source, which is for every vendor, is in `gpu/`.

pub(crate) mod fingerprint;
pub(crate) mod op;
pub(crate) mod reduce;
pub(crate) mod spans;
