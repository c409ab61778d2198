//! Promises of the API that no signature shows. They hold if this compiles.

use std::fmt::Debug;

use shm_core::*;

fn shareable<T: Send + Sync + Debug>() {}

#[test]
fn public_types_can_be_shared_and_printed() {
    shareable::<Segment>();
    shareable::<SegmentBuilder>();
    shareable::<Mapped>();
    shareable::<Error>();
}

#[test]
fn a_pending_handle_is_a_future_that_needs_no_pinning() {
    fn awaitable<T: Future + Unpin + Send + Sync + Debug>() {}
    awaitable::<Pending<Segment>>();
}

#[test]
fn a_failed_transfer_passes_through_the_question_mark() {
    fn converts<T: Into<Error>>() {}
    converts::<device_backend::Failed<()>>();
}
