//! Channels between hosts. All keys to one peer share a connection.

mod connection;
mod relay;

pub(crate) use connection::Uplink;
pub(crate) use relay::Relay;
