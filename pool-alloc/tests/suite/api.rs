//! Promises of the API that no signature shows. They hold if this compiles.

use std::fmt::Debug;

use pool_alloc::*;

fn shareable<T: Send + Sync + Debug>() {}

#[test]
fn public_types_can_be_shared_and_printed() {
    shareable::<Pool>();
    shareable::<Pool<PinnedMemory>>();
    shareable::<Pool<SharedMemory>>();
    shareable::<PoolBuilder>();
    shareable::<PoolBuilder<PinnedMemory>>();
    shareable::<PoolBuilder<SharedMemory>>();
    shareable::<Block>();
    shareable::<Block<PinnedMemory>>();
    shareable::<Block<SharedMemory>>();
    shareable::<BlockHandle>();
    shareable::<Resolver>();
    shareable::<SharedView>();
    shareable::<Region>();
    shareable::<Ranges>();
    shareable::<Extent>();
    shareable::<Snapshot>();
    shareable::<Stats>();
    shareable::<Trace>();
    shareable::<Error>();
    shareable::<RangeError>();
}

#[test]
fn a_failed_transfer_passes_through_the_question_mark() {
    fn converts<T: Into<Error>>() {}
    converts::<device_backend::Failed<()>>();
}
