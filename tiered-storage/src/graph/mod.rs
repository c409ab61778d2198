//! Uploads and their decoding as part of a captured graph.
//!
//! A [`Capture`] holds each buffer's stored bytes on the host. It captures their upload into a staging
//! ring on a side stream, and their decoding out of the ring on the caller's stream. An upload waits
//! only until its part of the ring has been read, so at a replay the link runs ahead of the kernels
//! with no knowledge of their order. The [`Recording`] keeps all that the graph points to.

mod capture;
mod chunks;
mod reads;
mod recording;
mod stage;
mod uploads;

pub use capture::Capture;
pub use reads::CapturedRead;
pub use recording::{Recording, Replay};
pub(crate) use stage::Stage;
