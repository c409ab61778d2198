//! The tests that depend on the GPU's runtime or on io_uring, which `test --affected` runs.

/// A test program, and filters that choose among its tests. With no filter, all of them run.
pub(crate) type Choice = (&'static str, &'static [&'static str]);

/// The backend itself, and what the other crates ask of it beyond allocations and copies: IPC,
/// virtual memory, pinning, kernels, the order of streams, and a second GPU.
pub(crate) const ON_ROCM: &[Choice] = &[
    ("device-backend.lib", &[]),
    ("device-backend.suite", &[]),
    ("shm-core.suite", &["access::"]),
    ("pool-alloc.suite", &["growth::", "shared::", "stream_order::"]),
    (
        "tiered-storage.suite",
        &["coding::by_default", "coding::a_flipped_bit", "second_gpu::", "spans::", "stable::"],
    ),
    ("local-coll.device", &[]),
    ("local-coll.channels", &["devices::"]),
    ("integration-tests.suite", &["sent_buffer::"]),
    ("cli.demo", &["ranks_hand_on_what_they_spilled"]),
];

/// A store that finds io_uring refused, and what its threads then do. The engines' own tests run
/// on both engines in every pass.
pub(crate) const WITHOUT_IO_URING: &[Choice] = &[
    ("tiered-storage.suite", &["refusals::", "spill::", "save::", "forked::", "killed::"]),
    ("cli.demo", &["rewrite_spills"]),
];

/// Test programs that would do on the stand-in just what they do on the host backend.
pub(crate) const WITH_NO_DEVICE: [&str; 7] = [
    "xtask.",
    "chart.",
    "integration-tests.bin-",
    "local-coll.lib",
    "local-coll.model",
    "local-coll.network",
    "local-coll.suite",
];
