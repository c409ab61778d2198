//! AMD's side of the collective ability.

use std::sync::Arc;

use super::gpu::Gpu;
use crate::{
    Result,
    backends::vendor::{
        Names,
        nccl::{Loader, Vendor},
    },
};

static RCCL: Loader = Loader::new(Names {
    product: "RCCL",
    setting: "MEMLANE_RCCL_LIBRARY",
    // The last is the only name that PyTorch's wheels ship.
    files: &["librccl.so.1", "librccl.so"],
    toolkit: Some(super::TOOLKIT),
    in_wheel: "torch/lib",
});

impl Vendor for Arc<Gpu> {
    fn loader(&self) -> &'static Loader {
        &RCCL
    }

    fn on_device<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        self.enter(|_| calls())
    }
}
