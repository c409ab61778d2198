//! Lets a thread look after something else while one of its blocking calls waits.

use std::{cell::Cell, time::Duration};

/// How long a call has waited when it first asks, and the longest that it sleeps in between.
const INTERVAL: Duration = Duration::from_millis(20);

type Question = Box<dyn FnMut() -> bool>;

thread_local! {
    static QUESTION: Cell<Option<Question>> = const { Cell::new(None) };
}

/// Runs `calls`. A blocking call in there that is kept waiting asks `should_stop`, on this thread and
/// at least every 20 ms, and on a yes ends as if its deadline had passed.
///
/// It is for an interpreter that has to run its signal handlers, and costs a call that doesn't wait
/// nothing. Joins, collectives between hosts and waits for a handle don't ask.
///
/// ```
/// # use local_coll::{Error, Group, interruptible};
/// # let group = Group::builder(format!("stop-{}", std::process::id()), 0, 1).join()?;
/// let silent = group.receiver("silent", 0)?;
/// assert!(matches!(interruptible(|| true, || silent.idle()), Err(Error::Timeout { .. })));
/// # Ok::<(), Error>(())
/// ```
pub fn interruptible<R>(
    should_stop: impl FnMut() -> bool + 'static,
    calls: impl FnOnce() -> R,
) -> R {
    struct Restore(Option<Question>);

    impl Drop for Restore {
        fn drop(&mut self) {
            QUESTION.set(self.0.take());
        }
    }

    let _outer = Restore(QUESTION.replace(Some(Box::new(should_stop))));
    calls()
}

/// How long a call that has waited so long may sleep, or `None` if it should stop.
pub(crate) fn limit(waited: Duration) -> Option<Duration> {
    // Taken out, since the answer may come from calls of its own.
    let Ok(Some(mut should_stop)) = QUESTION.try_with(Cell::take) else {
        return Some(Duration::MAX);
    };
    let stops = waited >= INTERVAL && should_stop();
    QUESTION.set(Some(should_stop));
    (!stops).then_some(INTERVAL)
}
