//! The lossless code by itself, on bf16 weights: with no store, and no link to cross.

mod on_device;
mod one_core;

use crate::{harness::Case, raw::Aim};
use one_core::Step;

pub(super) fn cases() -> Vec<Case> {
    let steps = [("survey", Step::Survey), ("encode", Step::Encode), ("decode", Step::Decode)];
    let on_cpu = steps.map(|(name, step)| {
        Case::new(format!("cpu-code/{name}"), move |s| one_core::beside_memcpy(s, step))
    });
    let aims = [("size", Aim::Size), ("encode", Aim::Encode), ("decode", Aim::Decode)];
    let on_gpu = aims.map(|(name, aim)| {
        Case::new(format!("gpu-code/{name}"), move |s| on_device::beside_nvcomp(s, aim))
    });
    on_cpu.into_iter().chain(on_gpu).collect()
}
