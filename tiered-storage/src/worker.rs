//! A thread of the store's, for alarms and for slow work that no caller should be held up by.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Instant,
};

use device_backend::Device;

use crate::Result;

/// The thread ends when this is dropped, after the tasks that it has been given.
pub(crate) struct Worker(mpsc::Sender<Message>);

/// The other end of a [`Worker`], until its thread is started.
pub(crate) struct Tasks(mpsc::Receiver<Message>);

enum Message {
    Task(Box<dyn FnOnce() + Send>),
    Alarm(Instant),
}

impl Worker {
    pub(crate) fn new() -> (Self, Tasks) {
        let (sender, receiver) = mpsc::channel();
        (Self(sender), Tasks(receiver))
    }

    /// Tasks run one at a time, in order.
    pub(crate) fn run(&self, task: impl FnOnce() + Send + 'static) {
        // The thread outlives every sender.
        let _ = self.0.send(Message::Task(Box::new(task)));
    }

    pub(crate) fn alarm(&self, at: Instant) {
        let _ = self.0.send(Message::Alarm(at));
    }
}

impl Tasks {
    pub(crate) fn start(
        self,
        name: &str,
        near: &Device,
        on_alarm: impl Fn() + Send + 'static,
    ) -> Result<()> {
        let near = near.clone();
        let body = move || {
            near.keep_thread_near();
            let mut alarms = BinaryHeap::<Reverse<Instant>>::new();
            loop {
                let now = Instant::now();
                let message = match alarms.peek() {
                    Some(Reverse(at)) if *at <= now => Err(RecvTimeoutError::Timeout),
                    Some(Reverse(at)) => self.0.recv_timeout(*at - now),
                    None => self.0.recv().map_err(Into::into),
                };
                // Both kinds of work can reach a waker, whose panic must not end the thread.
                match message {
                    Ok(Message::Task(task)) => _ = device_backend::process::contain(task),
                    Ok(Message::Alarm(at)) => alarms.push(Reverse(at)),
                    Err(RecvTimeoutError::Timeout) => {
                        alarms.pop();
                        device_backend::process::contain(&on_alarm);
                    }
                    Err(RecvTimeoutError::Disconnected) => return,
                }
            }
        };
        let thread = thread::Builder::new().name(name.into()).spawn(body);
        thread.map(drop).map_err(|error| crate::Error::io("start a thread for", "the store", error))
    }
}
