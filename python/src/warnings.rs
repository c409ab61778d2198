//! Passes the crates' warnings, such as of a fallback, to the logger `memlane`.
//!
//! Warnings are buffered until a Python thread delivers them. The thread that warns can't take the GIL,
//! because it may hold a lock that the GIL's holder is waiting for.

use std::{
    fmt::{self, Write},
    mem,
    sync::{Mutex, MutexGuard},
};

use device_backend::process::hold_across_forks;
use pyo3::prelude::*;
use tracing::{Event, Level, Metadata, Subscriber, field::Field, level_filters::LevelFilter, span};

use crate::lock;

/// Further warnings are dropped, so that the buffer is bounded in a process that never delivers them.
const MOST_KEPT: usize = 256;

static KEPT: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// This library has its own copy of `tracing`, so that touches no other extension's.
pub(crate) fn install() {
    hold_across_forks!(MutexGuard<'static, Vec<String>> = lock(&KEPT));
    let _ = tracing::subscriber::set_global_default(Collector);
}

pub(crate) fn deliver(py: Python<'_>) -> PyResult<()> {
    let kept = mem::take(&mut *lock(&KEPT));
    for text in kept {
        let logger = py.import("logging")?.call_method1("getLogger", ("memlane",))?;
        logger.call_method1("warning", ("%s", text))?;
    }
    Ok(())
}

struct Collector;

impl Subscriber for Collector {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::WARN
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::WARN)
    }

    fn event(&self, event: &Event<'_>) {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(text, "{value:?}"),
                name => write!(text, "; {name}: {value:?}"),
            };
        });
        let mut kept = lock(&KEPT);
        if kept.len() < MOST_KEPT {
            kept.push(text);
        }
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}
