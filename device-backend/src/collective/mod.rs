//! The safe layer over the vendor's collective library.

pub(crate) mod communicator;
pub(crate) mod flights;
pub(crate) mod operation;
