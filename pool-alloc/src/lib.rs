//! A best-fit memory pool.
