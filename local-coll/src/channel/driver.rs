//! Runs transfers to their end: on the caller's thread, or on one that serves all of a channel set's futures.

use std::{
    cell::Cell,
    ptr,
    sync::{Arc, Mutex, mpsc},
    thread,
    time::{Duration, Instant},
};

use device_backend::freeing_later;

use super::{
    lock,
    port::{End, Endpoint, Transfer, Turn},
    set::ChannelSet,
};
use crate::{
    Result,
    error::{failed, require},
    message::Progress,
    transport::shm::control::{Bell, Pace, Patience, Pause, WAITER},
};

/// How often a device is polled once a wait has begun to sleep.
const DEVICE_TICK: Duration = Duration::from_micros(500);

/// How often a wait on the network with no deadline checks whether its handle has been dropped, since a
/// drop doesn't wake it. Until it notices the drop, the peer's leaving ends the route.
const IDLE_TICK: Duration = Duration::from_millis(10);

/// Limits the sleeps of a wait, for events that have to be polled.
struct Hurried<'a>(&'a mut Patience, &'a Cell<Duration>);

impl Pace for Hurried<'_> {
    #[inline]
    fn spin(&mut self, is_over: impl FnMut() -> bool) -> bool {
        self.0.spin(is_over)
    }

    fn pause(&mut self) -> Pause {
        match self.0.pause() {
            Pause::Sleep(limit) => Pause::Sleep(limit.min(self.1.get())),
            other => other,
        }
    }
}

/// Waits until `has_moved`, and says whether it did in time. It may also return for no reason.
#[inline]
fn wait(channels: &ChannelSet, mut pace: Hurried<'_>, mut has_moved: impl FnMut() -> bool) -> bool {
    let doorbell = channels.doorbell();
    pace.spin(&mut has_moved) || {
        let is_over = || has_moved() || !ptr::eq(doorbell.0, channels.doorbell().0);
        doorbell.wait_until(is_over, || None, WAITER, &mut pace).is_ok()
    }
}

thread_local! {
    /// What this thread has learnt of how its core is shared.
    static PATIENCE: Cell<Patience> = Cell::default();
}

impl<E: End> Endpoint<E> {
    #[inline]
    pub(super) fn check_process(&self) -> Result<()> {
        require!(!self.channels.is_inherited(), "a forked child can't use its parent's channel");
        Ok(())
    }

    #[inline]
    pub(super) fn run<T: Transfer<End = E>>(
        &self,
        mut transfer: T,
        timeout: Duration,
    ) -> (T, Result<()>) {
        if let Err(error) = self.check_process() {
            return (transfer, Err(error));
        }
        let mut patience = PATIENCE.try_with(Cell::take).unwrap_or_default();
        patience.begin_call(timeout);
        let mut result = Ok(());
        if let Some((ticket, error)) = self.try_at_once(&mut transfer, &mut patience) {
            let mut turn = Turn::resumed(self, transfer, ticket);
            result = match error {
                Some(error) => Err(turn.fail(error)),
                None => self.run_in_turn(&mut turn, &mut patience),
            };
            transfer = turn.transfer;
        }
        let _ = PATIENCE.try_with(|kept| kept.set(patience));
        (transfer, result)
    }

    #[inline(never)]
    fn run_in_turn<T: Transfer<End = E>>(
        &self,
        turn: &mut Turn<&Self, T>,
        patience: &mut Patience,
    ) -> Result<()> {
        let (limit, timeout, mut result) = (Cell::new(Duration::MAX), patience.timeout(), None);
        while result.is_none() {
            let has_moved = || {
                match turn.poll() {
                    Ok(Progress::Done) => result = Some(Ok(())),
                    Err(error) => result = Some(Err(error)),
                    Ok(Progress::Moved) => {}
                    Ok(waiting) => {
                        let is_polling = waiting == Progress::Polling;
                        // The next sleep's limit was chosen before this look.
                        return limit.replace(if is_polling { DEVICE_TICK } else { Duration::MAX })
                            > limit.get();
                    }
                }
                true
            };
            if !wait(&self.channels, Hurried(patience, &limit), has_moved) {
                result = Some(Err(turn.time_out(timeout)));
            }
        }
        result.unwrap_or(Ok(()))
    }

    /// Puts the transfer in line now. `finish` gets it back with its result, with no lock held.
    pub(super) fn submit<T: Transfer<End = E> + Send + 'static>(
        &self,
        transfer: T,
        timeout: Duration,
        finish: impl FnOnce(T, Result<()>) + Send + 'static,
    ) {
        let inbox = match self.check_process().and_then(|()| self.channels.driver.inbox()) {
            Ok(inbox) => inbox,
            Err(error) => return finish(transfer, Err(error)),
        };
        let work = Box::new(Submitted { turn: Turn::new(self.clone(), transfer), finish });
        let (channels, now) = (self.channels.clone(), Instant::now());
        // The thread ends only when the channel set has gone.
        let _ = inbox.send(Task { work, channels, timeout, submitted: now, moved: now });
        self.channels.notify();
    }
}

trait AsyncTransfer: Send {
    fn poll(&mut self) -> Result<Progress>;
    fn time_out(&mut self, waited: Duration) -> crate::Error;
    fn finish(self: Box<Self>, result: Result<()>);
}

struct Submitted<T: Transfer, F> {
    turn: Turn<Endpoint<T::End>, T>,
    finish: F,
}

impl<T: Transfer + Send, F: FnOnce(T, Result<()>) + Send> AsyncTransfer for Submitted<T, F> {
    fn poll(&mut self) -> Result<Progress> {
        if self.turn.transfer.is_pointless() {
            return Err(self.turn.time_out(Duration::ZERO));
        }
        self.turn.poll()
    }

    fn time_out(&mut self, waited: Duration) -> crate::Error {
        self.turn.time_out(waited)
    }

    fn finish(self: Box<Self>, result: Result<()>) {
        let Self { turn, finish } = *self;
        drop(turn.endpoint);
        finish(turn.transfer, result);
    }
}

struct Task {
    work: Box<dyn AsyncTransfer>,
    channels: Arc<ChannelSet>,
    timeout: Duration,
    submitted: Instant,
    moved: Instant,
}

/// The way to a channel set's thread, which starts with the first future.
#[derive(Debug, Default)]
pub(super) struct Driver(Mutex<Option<mpsc::Sender<Task>>>);

impl Driver {
    fn inbox(&self) -> Result<mpsc::Sender<Task>> {
        let mut known = lock(&self.0);
        if let Some(inbox) = &*known {
            return Ok(inbox.clone());
        }
        let (inbox, tasks) = mpsc::channel();
        let thread = thread::Builder::new().name("memlane-channel".into());
        thread.spawn(move || freeing_later(|| serve(&tasks))).map_err(failed("start a thread"))?;
        Ok(known.insert(inbox).clone())
    }
}

/// While it has no task it doesn't hold the channel set, whose end closes `inbox`.
fn serve(inbox: &mpsc::Receiver<Task>) {
    let (mut tasks, mut ended, mut patience) = (Vec::new(), Vec::new(), Patience::default());
    let limit = Cell::new(Duration::MAX);
    loop {
        if tasks.is_empty() {
            let Ok(task) = inbox.recv() else { return };
            tasks.push(task);
        }
        let channels = tasks[0].channels.clone();
        patience.begin_call(Duration::MAX);
        wait(&channels, Hurried(&mut patience, &limit), || {
            let known = tasks.len();
            tasks.extend(inbox.try_iter());
            let is_new = tasks.len() > known;
            poll_all(&mut tasks, &mut ended, &limit) || is_new
        });
        // Drop this before the caller is woken, so that the caller's drop of the last endpoint is what
        // leaves the group.
        drop(channels);
        for (Task { work, channels, .. }, result) in ended.drain(..) {
            drop(channels);
            // A waker or a destructor is the caller's code.
            device_backend::process::contain(|| work.finish(result));
        }
    }
}

/// Says whether anything has changed, and sets how long a sleep may be.
fn poll_all(
    tasks: &mut Vec<Task>,
    ended: &mut Vec<(Task, Result<()>)>,
    limit: &Cell<Duration>,
) -> bool {
    let (now, mut soonest, mut has_moved, mut number) = (Instant::now(), Duration::MAX, false, 0);
    while let Some(task) = tasks.get_mut(number) {
        let since = |then| now.saturating_duration_since(then);
        let left = Patience::time_left(task.timeout, since(task.submitted), since(task.moved));
        let result = match task.work.poll() {
            Ok(Progress::Done) => Some(Ok(())),
            Err(error) => Some(Err(error)),
            Ok(Progress::Moved) => {
                (task.moved, has_moved) = (now, true);
                None
            }
            Ok(_) if left.is_zero() => Some(Err(task.work.time_out(task.timeout))),
            Ok(waiting) => {
                soonest = soonest.min(left);
                if waiting == Progress::Polling {
                    soonest = soonest.min(DEVICE_TICK);
                } else if task.timeout == Duration::MAX && task.channels.uplink().is_some() {
                    soonest = soonest.min(IDLE_TICK);
                }
                None
            }
        };
        match result {
            Some(result) => ended.push((tasks.remove(number), result)),
            None => number += 1,
        }
    }
    // The next sleep's limit was chosen before this look.
    let is_sooner = limit.replace(soonest) > DEVICE_TICK && soonest == DEVICE_TICK;
    has_moved || is_sooner || !ended.is_empty()
}
