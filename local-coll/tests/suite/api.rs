//! Promises of the API that no signature shows. They hold if this compiles.

use std::fmt::Debug;

use local_coll::*;

fn shareable<T: Send + Sync + Debug>() {}

#[test]
fn public_types_can_be_shared_and_printed() {
    shareable::<Group>();
    shareable::<GroupBuilder>();
    shareable::<Within<'_>>();
    shareable::<OnStream<'_>>();
    shareable::<GroupBuffer<f32>>();
    shareable::<AbortHandle>();
    shareable::<Channel>();
    shareable::<Sender>();
    shareable::<Receiver>();
    shareable::<TensorSpec>();
    shareable::<SharedDir>();
    shareable::<Stats>();
    shareable::<Error>();
    shareable::<Failed<Vec<f32>>>();
}

#[test]
fn a_pending_handle_is_a_future_that_needs_no_pinning() {
    fn awaitable<T: Future + Unpin + Send + Sync + Debug>() {}
    awaitable::<Pending<Group>>();
    awaitable::<Pending<Vec<f32>, Failed<Vec<f32>>>>();
}

#[test]
fn a_failed_transfer_passes_through_the_question_mark() {
    fn converts<T: Into<Error>>() {}
    converts::<device_backend::Failed<()>>();
    converts::<Failed<()>>();
}
