//! The handles that users hold.

mod abort;
mod builder;
mod channels;
mod collectives;
mod group;
mod on_stream;
mod queue;
mod split;

pub use abort::AbortHandle;
pub use builder::GroupBuilder;
pub use channels::Channel;
pub use group::{Group, Within};
pub use on_stream::OnStream;
