//! Lets a thread interrupt its own blocking call, for example to handle a signal.

use std::{
    any::Any,
    cell::Cell,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    time::Duration,
};

/// How long a call waits before it first calls `should_stop`, and the longest that it sleeps between
/// two checks.
const INTERVAL: Duration = Duration::from_millis(20);

struct Question {
    should_stop: Box<dyn FnMut() -> bool>,
    /// Stays set once `should_stop` has returned true, so that a call which makes progress just then
    /// can't lose the request.
    has_stopped: bool,
    /// A panic of `should_stop`. It must not unwind through a call, whose peers may still be writing to
    /// the caller's memory.
    panic: Option<Box<dyn Any + Send>>,
}

thread_local! {
    static QUESTION: Cell<Option<Question>> = const { Cell::new(None) };
}

/// Runs `calls`, and lets `should_stop` interrupt the blocking calls inside it.
///
/// A call that has to wait calls `should_stop` on this thread, at least every 20 ms. Once that returns
/// true, the call fails as if it had timed out, and so does every later call that has to wait. A panic
/// in `should_stop` counts as true, and is resumed after `calls` has returned.
///
/// This is meant for an interpreter that has to run its signal handlers. It adds no cost to a call that
/// doesn't wait. Joins, collectives between hosts, and waits for a handle or for submitted calls can't
/// be interrupted. `should_stop` must not use the channel that is waiting, which would deadlock.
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

    let question = Question { should_stop: Box::new(should_stop), has_stopped: false, panic: None };
    let _outer = Restore(QUESTION.replace(Some(question)));
    let result = calls();
    QUESTION.take().and_then(|question| question.panic).map_or(result, |panic| resume_unwind(panic))
}

/// How long a call that has waited so long may sleep, or `None` if it should stop.
pub(crate) fn limit(waited: Duration) -> Option<Duration> {
    // It is taken out of the cell, since `should_stop` may itself make blocking calls.
    let Ok(Some(mut question)) = QUESTION.try_with(Cell::take) else {
        return Some(Duration::MAX);
    };
    if waited >= INTERVAL && !question.has_stopped {
        let answer = catch_unwind(AssertUnwindSafe(&mut question.should_stop));
        question.has_stopped = !matches!(answer, Ok(false));
        question.panic = answer.err();
    }
    let stops = question.has_stopped;
    QUESTION.set(Some(question));
    (!stops).then_some(INTERVAL)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DType, Error, Group, TensorSpec};

    #[test]
    fn a_panic_ends_the_call_in_good_order_and_then_goes_on() {
        let group = Group::builder(format!("panic-{}", std::process::id()), 0, 1).join().unwrap();
        let (receiver, mut outcome) = (group.receiver("key", 0).unwrap(), None);
        let call = || interruptible(|| panic!("theirs"), || outcome = Some(receiver.idle()));
        assert!(catch_unwind(AssertUnwindSafe(call)).is_err());
        assert!(matches!(outcome, Some(Err(Error::Timeout { .. }))));

        let spec = TensorSpec::new(DType::U8, &[1]).unwrap();
        group.sender("key", 0).unwrap().send(&spec, &[7u8]).unwrap();
        assert_eq!(receiver.recv::<u8>().unwrap().1, [7]);
    }

    #[test]
    fn one_yes_stands() {
        let mut answers = [true].into_iter();
        let limits = interruptible(move || answers.next().is_some(), || [INTERVAL; 2].map(limit));
        assert_eq!((limits, limit(INTERVAL)), ([None; 2], Some(Duration::MAX)));
    }
}
