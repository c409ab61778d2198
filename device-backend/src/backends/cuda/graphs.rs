//! Graphs, through stream capture.

use std::ptr;

use cudarc::driver::sys::{CUgraphExec, CUstreamCaptureMode, CUstreamCaptureStatus};

use super::{context::Context, cu_stream};
use crate::{
    RawStream, Result,
    backend::{Graphs, RawGraph},
    backends::vendor::checked,
};

/// The handles of the default stream. It never captures, and asking it fails while another does.
const LEGACY_STREAMS: [RawStream; 2] = [RawStream(0), RawStream(1)];
const NONE: u32 = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE as u32;
const ACTIVE: u32 = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE as u32;
/// The driver tells no number for a capture that has been invalidated.
const SPOILED: u64 = u64::MAX;

fn cu_graph(graph: RawGraph) -> CUgraphExec {
    ptr::with_exposed_provenance_mut(graph.0)
}

// SAFETY: the driver makes each of the trait's promises.
#[expect(
    clippy::undocumented_unsafe_blocks,
    reason = "each passes on its caller's promise, with pointers to locals for the results"
)]
unsafe impl Graphs for Context {
    unsafe fn capture_of(&self, stream: RawStream) -> Result<Option<u64>> {
        if LEGACY_STREAMS.contains(&stream) {
            return Ok(None);
        }
        let (stream, mut status, mut id) = (cu_stream(stream), NONE, 0);
        self.enter(|d| unsafe {
            checked!(d, cuStreamIsCapturing(stream, &raw mut status))?;
            if status != ACTIVE {
                return Ok((status != NONE).then_some(SPOILED));
            }
            let (status, id_out) = (&raw mut status, &raw mut id);
            let (graph, nodes, count) = (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
            checked!(d, cuStreamGetCaptureInfo_v2(stream, status, id_out, graph, nodes, count))?;
            Ok(Some(id))
        })
    }

    unsafe fn begin_capture(&self, stream: RawStream) -> Result<()> {
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as u32;
        self.enter(|d| unsafe { checked!(d, cuStreamBeginCapture_v2(cu_stream(stream), mode)) })
    }

    unsafe fn end_capture(&self, stream: RawStream) -> Result<RawGraph> {
        let (mut captured, mut ready) = (ptr::null_mut(), ptr::null_mut());
        self.enter(|d| unsafe {
            checked!(d, cuStreamEndCapture(cu_stream(stream), &raw mut captured))?;
            let made = checked!(d, cuGraphInstantiateWithFlags(&raw mut ready, captured, 0));
            (d.cuGraphDestroy)(captured);
            made
        })?;
        Ok(RawGraph(ready.expose_provenance()))
    }

    unsafe fn launch_graph(&self, graph: RawGraph, stream: RawStream) -> Result<()> {
        self.enter(|d| unsafe { checked!(d, cuGraphLaunch(cu_graph(graph), cu_stream(stream))) })
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) -> Result<()> {
        self.enter(|d| unsafe { checked!(d, cuGraphExecDestroy(cu_graph(graph))) })
    }
}
