//! Promises of the API that no signature shows. They hold if this compiles.

use std::fmt::Debug;

use tiered_storage::*;

fn shareable<T: Send + Sync + Debug>() {}

#[test]
fn public_types_can_be_shared_and_printed() {
    shareable::<Store>();
    shareable::<StoreBuilder>();
    shareable::<Buffer>();
    shareable::<BufferBuilder<'_>>();
    shareable::<PinGuard>();
    shareable::<ReadLease>();
    shareable::<WriteLease>();
    shareable::<HostReadLease>();
    shareable::<HostWriteLease>();
    shareable::<LeaseSet>();
    shareable::<WriteLeaseSet>();
    shareable::<Plan>();
    shareable::<Capture>();
    shareable::<CapturedRead<'_>>();
    shareable::<Recording>();
    shareable::<Replay>();
    shareable::<Checkpoint>();
    shareable::<OpenCheckpoint<'_>>();
    shareable::<Tensor>();
    shareable::<Save>();
    shareable::<Stats>();
    shareable::<DiskReport>();
    shareable::<Error>();
    shareable::<Failed<DeviceMemory>>();
}

#[test]
fn a_pending_handle_is_a_future_that_needs_no_pinning() {
    fn awaitable<T: Future + Unpin + Send + Sync + Debug>() {}
    awaitable::<Pending<WriteLeaseSet>>();
    awaitable::<Transfer<DeviceMemory>>();
}

#[test]
fn a_failed_transfer_passes_through_the_question_mark() {
    fn converts<T: Into<Error>>() {}
    converts::<device_backend::Failed<()>>();
    converts::<Failed<()>>();
}
