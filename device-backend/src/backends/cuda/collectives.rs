//! NVIDIA's side of the collective ability.

use std::sync::Arc;

use super::context::Context;
use crate::{
    Result,
    backends::vendor::{
        Names,
        nccl::{Loader, Vendor},
    },
};

static NCCL: Loader = Loader::new(Names {
    product: "NCCL",
    setting: "MEMLANE_NCCL_LIBRARY",
    // The first is the only name that pip's wheels ship.
    files: &["libnccl.so.2", "libnccl.so"],
    toolkit: None,
    in_wheel: "nvidia/nccl/lib",
});

impl Vendor for Arc<Context> {
    fn loader(&self) -> &'static Loader {
        &NCCL
    }

    fn on_device<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        self.enter(|_| calls())
    }
}
