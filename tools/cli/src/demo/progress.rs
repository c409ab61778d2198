//! Progress on standard error. It is drawn only on a terminal, and erased when dropped.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

static IS_HIDDEN: AtomicBool = AtomicBool::new(false);

/// Draws no bars from now on, since those of several processes would overwrite each other.
pub(crate) fn hide() {
    IS_HIDDEN.store(true, Relaxed);
}

pub(crate) fn bar(label: String, bytes: u64) -> ProgressBar {
    if IS_HIDDEN.load(Relaxed) {
        return ProgressBar::hidden();
    }
    let template = "{msg:12} {wide_bar} {binary_bytes:>10} of {binary_total_bytes} {eta:>4}";
    let style = ProgressStyle::with_template(template).expect("the template is a constant");
    ProgressBar::new(bytes)
        .with_style(style)
        .with_message(label)
        .with_finish(ProgressFinish::AndClear)
}

pub(crate) fn spinner(label: String) -> ProgressBar {
    let spinner =
        ProgressBar::new_spinner().with_message(label).with_finish(ProgressFinish::AndClear);
    spinner.enable_steady_tick(Duration::from_millis(100));
    spinner
}
