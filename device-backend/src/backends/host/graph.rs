//! A graph on the host, which one stream's thread runs.
//!
//! Launches alternate between two orders: the side streams run as early as their dependencies allow, or
//! as late. So a missing dependency gives wrong bytes without a GPU too.

use std::{
    collections::BinaryHeap,
    ptr,
    sync::{Arc, Mutex},
};

use super::{Host, capture::Capture, from_handle, into_handle, queue, queue::Mark, submit};
use crate::{
    RawStream, Result,
    backend::{Graphs, RawGraph, RepeatedFn},
    sync::lock,
};

pub(super) struct Node {
    pub(super) work: RepeatedFn,
    /// The nodes that it follows, each once.
    pub(super) after: Vec<usize>,
    /// Whether its stream is another than the one that began the capture.
    pub(super) is_on_side: bool,
}

/// What a graph's handle points to.
struct HostGraph {
    nodes: Arc<[Node]>,
    /// How many launches there have been, and the end of the last.
    launches: Mutex<(u64, Option<Mark>)>,
}

fn run(nodes: &[Node], are_sides_early: bool) {
    let mut followers = vec![Vec::new(); nodes.len()];
    for (number, node) in nodes.iter().enumerate() {
        node.after.iter().for_each(|&earlier| followers[earlier].push(number));
    }
    let mut awaited: Vec<_> = nodes.iter().map(|node| node.after.len()).collect();
    let rank = |number: usize| (nodes[number].is_on_side == are_sides_early, number);
    let mut ready: BinaryHeap<_> =
        (0..nodes.len()).filter(|&number| awaited[number] == 0).map(rank).collect();
    while let Some((_, number)) = ready.pop() {
        (nodes[number].work)();
        for &follower in &followers[number] {
            awaited[follower] -= 1;
            ready.extend((awaited[follower] == 0).then(|| rank(follower)));
        }
    }
}

// SAFETY: a launch is one piece of a stream's work, which runs each node after those it follows.
unsafe impl Graphs for Host {
    unsafe fn capture_of(&self, stream: RawStream) -> Result<Option<u64>> {
        // SAFETY: a live handle.
        Ok(Capture::of(unsafe { queue(stream) }).map(|it| it.id))
    }

    unsafe fn begin_capture(&self, stream: RawStream) -> Result<()> {
        // SAFETY: a live handle.
        Capture::begin(unsafe { queue(stream) });
        Ok(())
    }

    unsafe fn end_capture(&self, stream: RawStream) -> Result<RawGraph> {
        // SAFETY: a live handle.
        let nodes = Capture::end(unsafe { queue(stream) })?.into();
        Ok(RawGraph(into_handle(HostGraph { nodes, launches: Mutex::default() })))
    }

    unsafe fn capture_call(&self, stream: RawStream, function: RepeatedFn) -> Result<()> {
        // SAFETY: a live handle.
        unsafe { submit(stream, function) }
    }

    unsafe fn launch_graph(&self, graph: RawGraph, stream: RawStream) -> Result<()> {
        // SAFETY: live handles.
        let (graph, queue) =
            unsafe { (&*ptr::with_exposed_provenance::<HostGraph>(graph.0), queue(stream)) };
        let mut launches = lock(&graph.launches);
        let (nodes, (count, last)) = (graph.nodes.clone(), launches.clone());
        queue.push(Box::new(move || {
            last.iter().for_each(Mark::wait);
            run(&nodes, count.is_multiple_of(2));
        }));
        *launches = (count + 1, Some(queue.mark()));
        Ok(())
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) -> Result<()> {
        // SAFETY: a live handle, at its last use.
        drop(unsafe { from_handle::<HostGraph>(graph.0) });
        Ok(())
    }
}
