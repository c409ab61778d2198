//! Buffers that move between device, host and file.
