//! Streams, events and memory on the host or a GPU.
