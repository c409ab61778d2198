//! Calls to `load` and `spill`, and how small ones are merged so that they share chunks, I/Os,
//! fences and wake-ups.
//!
//! A merged request that fails says nothing of which member is at fault, so each is then run again
//! alone. Every caller gets the result that it would have had without the others.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{CHUNK, Done, FileCopy, Memory, Urgency, job::report};

/// The most bytes of a request that is merged with others.
const SMALL: usize = CHUNK / 4;
/// The limits of a merged request, whose members all wait for the last of them.
const MOST_BYTES: usize = CHUNK;
const MOST_MEMBERS: usize = 64;

pub(super) type Load = Request<(FileCopy, Memory), ()>;
pub(super) type Spill = Request<Memory, Vec<FileCopy>>;

pub(super) struct Request<I, T> {
    pub items: Vec<I>,
    /// It is as urgent as the most urgent of these.
    pub urgencies: SmallVec<[Urgency; 1]>,
    pub done: Done<T>,
    /// Its bytes, if it may be merged.
    small: Option<usize>,
}

/// What a request yields, which a merged one has to share out.
pub(super) trait Output: Send + 'static {
    /// Takes the part that belongs to the next `items` items.
    fn take(&mut self, items: usize) -> Self;
}

impl Output for () {
    fn take(&mut self, _: usize) {}
}

impl Output for Vec<FileCopy> {
    fn take(&mut self, items: usize) -> Self {
        self.drain(..items).collect()
    }
}

impl<I, T> Request<I, T> {
    pub(super) fn new(
        items: Vec<I>,
        len: fn(&I) -> usize,
        urgency: Urgency,
        done: Done<T>,
    ) -> Self {
        let add = |sum: usize, item| sum.checked_add(len(item)).filter(|&sum| sum <= SMALL);
        let small = items.iter().try_fold(0, add).filter(|&bytes| bytes > 0);
        Self { items, urgencies: [urgency].into(), done, small }
    }

    pub(super) fn is_small(&self) -> bool {
        self.small.is_some()
    }
}

/// Merges small requests, in their order. Those that someone waits for stay apart from the others.
/// `retry` gets each member of a merged request that has failed.
pub(super) fn merge<I: Clone + Send + 'static, T: Output>(
    requests: Vec<Request<I, T>>,
    retry: impl Fn(Request<I, T>) + Send + Sync + 'static,
) -> Vec<Request<I, T>> {
    if requests.len() < 2 {
        return requests;
    }
    let (demand, background): (Vec<_>, Vec<_>) =
        requests.into_iter().partition(|it| it.urgencies.iter().any(Urgency::is_demand));
    let retry = Arc::new(retry);
    let groups = [demand, background].into_iter().flat_map(group);
    groups.map(|members| join(members, Arc::clone(&retry))).collect()
}

fn group<I, T>(requests: Vec<Request<I, T>>) -> Vec<Vec<Request<I, T>>> {
    let (mut groups, mut bytes) = (Vec::<Vec<_>>::new(), 0);
    for request in requests {
        let len = request.small.unwrap_or(MOST_BYTES);
        bytes += len;
        match groups.last_mut() {
            Some(last) if bytes <= MOST_BYTES && last.len() < MOST_MEMBERS => last.push(request),
            _ => {
                groups.push(vec![request]);
                bytes = len;
            }
        }
    }
    groups
}

fn join<I: Clone + Send + 'static, T: Output>(
    mut members: Vec<Request<I, T>>,
    retry: Arc<impl Fn(Request<I, T>) + Send + Sync + 'static>,
) -> Request<I, T> {
    if members.len() == 1 {
        return members.remove(0);
    }
    let items = members.iter().flat_map(|it| it.items.iter().cloned()).collect();
    let urgencies = members.iter().flat_map(|it| it.urgencies.iter().cloned()).collect();
    let done = move |result: crate::Result<T>| match result {
        Ok(mut output) => {
            for Request { items, done, .. } in members {
                let part = output.take(items.len());
                drop(items);
                report(done, Ok(part));
            }
        }
        Err(_) => members.into_iter().for_each(|it| retry(Request { small: None, ..it })),
    };
    Request { items, urgencies, done: Box::new(done), small: None }
}
