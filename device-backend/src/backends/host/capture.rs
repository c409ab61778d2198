//! Stream capture on the host backend. As on CUDA, a call that can't be captured invalidates the
//! capture.

use std::sync::{
    Arc, Mutex, MutexGuard,
    atomic::{AtomicU64, Ordering},
};

use super::{graph::Node, queue::Queue};
use crate::{Error, Result, backend::RepeatedFn, sync::lock};

/// CUDA's codes for the same mistakes.
const UNSUPPORTED: i32 = 900;
const INVALIDATED: i32 = 901;
const UNMATCHED: i32 = 903;
const UNJOINED: i32 = 904;

pub(super) struct Capture {
    pub(super) id: u64,
    state: Mutex<CaptureState>,
}

#[derive(Default)]
struct CaptureState {
    nodes: Vec<Node>,
    /// Each stream, with the nodes that its next one follows. The first began the capture, and there
    /// are none once it has ended.
    streams: Vec<(Arc<Queue>, Vec<usize>)>,
    is_spoiled: bool,
}

/// The nodes that an event waits for, if it was recorded in a capture.
#[derive(Clone)]
pub(super) struct Captured {
    capture: Arc<Capture>,
    nodes: Vec<usize>,
}

fn failure(code: i32, message: impl Into<String>) -> Error {
    Error::Driver { call: "a graph's capture", code, message: message.into() }
}

impl CaptureState {
    fn place_of(&self, queue: &Arc<Queue>) -> Option<usize> {
        self.streams.iter().position(|(it, _)| Arc::ptr_eq(it, queue))
    }

    fn check(&self) -> Result<()> {
        match (self.is_spoiled, self.streams.is_empty()) {
            (_, true) => Err(failure(INVALIDATED, "it has ended")),
            (true, _) => Err(failure(INVALIDATED, "an earlier call has spoiled it")),
            _ => Ok(()),
        }
    }
}

impl Capture {
    pub(super) fn of(queue: &Queue) -> Option<Arc<Self>> {
        lock(&queue.capture).clone()
    }

    pub(super) fn begin(queue: &Arc<Queue>) {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let state = CaptureState { streams: vec![(queue.clone(), vec![])], ..Default::default() };
        let id = NEXT.fetch_add(1, Ordering::Relaxed);
        *lock(&queue.capture) = Some(Arc::new(Self { id, state: Mutex::new(state) }));
    }

    /// The state, and the stream's place in it.
    fn open(&self, queue: &Arc<Queue>) -> Result<(MutexGuard<'_, CaptureState>, usize)> {
        let state = lock(&self.state);
        state.check()?;
        let place = state.place_of(queue).expect("a stream names only a capture that it is in");
        Ok((state, place))
    }

    pub(super) fn add(&self, queue: &Arc<Queue>, work: RepeatedFn) -> Result<()> {
        let (mut state, place) = self.open(queue)?;
        let number = state.nodes.len();
        let after = std::mem::replace(&mut state.streams[place].1, vec![number]);
        state.nodes.push(Node { work, after, is_on_side: place > 0 });
        Ok(())
    }

    pub(super) fn record(self: &Arc<Self>, queue: &Arc<Queue>) -> Result<Captured> {
        let (state, place) = self.open(queue)?;
        Ok(Captured { capture: self.clone(), nodes: state.streams[place].1.clone() })
    }

    /// Invalidates the capture, and returns the error for the call that did so.
    pub(super) fn refuse(&self, what: &str) -> Error {
        lock(&self.state).is_spoiled = true;
        failure(UNSUPPORTED, format!("{what} isn't permitted in it"))
    }

    /// Ends the capture and returns its nodes, each of which depends only on earlier ones.
    pub(super) fn end(queue: &Arc<Queue>) -> Result<Vec<Node>> {
        let capture = Self::of(queue).filter(|it| lock(&it.state).place_of(queue) == Some(0));
        let capture = capture.ok_or_else(|| failure(UNMATCHED, "none began on this stream"))?;
        let state = std::mem::take(&mut *lock(&capture.state));
        state.streams.iter().for_each(|(queue, _)| *lock(&queue.capture) = None);
        state.check()?;

        let mut is_joined = vec![false; state.nodes.len()];
        state.streams[0].1.iter().for_each(|&last| is_joined[last] = true);
        for (number, node) in state.nodes.iter().enumerate().rev() {
            if !is_joined[number] {
                return Err(failure(UNJOINED, "its first stream hasn't waited for all the others"));
            }
            node.after.iter().for_each(|&earlier| is_joined[earlier] = true);
        }
        Ok(state.nodes)
    }
}

impl Captured {
    /// The error for a query or a wait by the host.
    pub(super) fn refuse_host(&self) -> Error {
        self.capture.refuse("a wait for a captured event")
    }

    /// Makes the stream's later work follow these nodes, and so takes it into the capture.
    pub(super) fn hold_back(&self, queue: &Arc<Queue>) -> Result<()> {
        if let Some(other) = Capture::of(queue).filter(|it| it.id != self.capture.id) {
            return Err(other.refuse("a wait for another capture"));
        }
        let mut state = lock(&self.capture.state);
        state.check()?;
        let place = state.place_of(queue).unwrap_or_else(|| {
            *lock(&queue.capture) = Some(self.capture.clone());
            state.streams.push((queue.clone(), Vec::new()));
            state.streams.len() - 1
        });
        let after = &mut state.streams[place].1;
        after.extend(&self.nodes);
        after.sort_unstable();
        after.dedup();
        Ok(())
    }
}
