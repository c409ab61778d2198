//! The `tracing` span of a move.

use tracing::Span;

use crate::Tier;

/// Lasts from the move's start until it is dropped. It is never entered, since no one thread does
/// the work.
pub(crate) fn span(
    from: Option<Tier>,
    to: Tier,
    bytes: usize,
    buffers: usize,
    cause: &str,
) -> Span {
    let (from, to) = (from.map_or("nothing", Tier::name), to.name());
    tracing::debug_span!(target: "tiered_storage::move", parent: None, "move", from, to, bytes, buffers, cause)
}
