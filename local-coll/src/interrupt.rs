//! Lets a thread look after something else while one of its blocking calls waits.

use std::{
    any::Any,
    cell::Cell,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    time::Duration,
};

/// How long a call has waited when it first asks, and the longest that it sleeps in between.
const INTERVAL: Duration = Duration::from_millis(20);

struct Question {
    should_stop: Box<dyn FnMut() -> bool>,
    /// A yes stands, so that a call which moves on just then can't lose it.
    has_stopped: bool,
    /// It must not unwind through a call, whose peers may still be writing to the caller's memory.
    panic: Option<Box<dyn Any + Send>>,
}

thread_local! {
    static QUESTION: Cell<Option<Question>> = const { Cell::new(None) };
}

/// Runs `calls`. A blocking call in there that is kept waiting asks `should_stop`, on this thread and
/// at least every 20 ms, and on a yes ends as if its deadline had passed. So does each later one that
/// waits. A panic counts as a yes, and goes on once `calls` has returned.
///
/// It is for an interpreter that has to run its signal handlers, and costs a call that doesn't wait
/// nothing. Joins, collectives between hosts, and waits for a handle or for submitted calls don't ask.
/// `should_stop` must not use the channel that is waiting, since it would wait behind itself.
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
    // Taken out, since the answer may come from calls of its own.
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
