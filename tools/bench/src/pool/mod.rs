//! Suite `pool`: the allocator beside other allocators.

mod blocks;
mod offsets;
mod traces;

use std::rc::Rc;

use pool_alloc::Ranges;

use crate::{
    Result,
    harness::{Case, Comparison, Samples, Settings, Unit, compare},
};
use offsets::{GRAIN, Replay, Script};

pub(crate) fn cases(settings: &Settings) -> Result<Vec<Case>> {
    let traces = settings.traces.as_deref().map_or_else(traces::generate, traces::read)?;
    let traces: Vec<_> = traces.into_iter().map(|(name, trace)| (name, Rc::new(trace))).collect();
    let mut cases = Vec::new();
    for (name, trace) in traces.clone() {
        cases
            .push(Case::new(format!("replay-time/{name}"), move |s| race(s, &Script::of(&trace)?)));
    }
    for (name, trace) in traces {
        cases.push(Case::new(format!("replay-size/{name}"), move |_| {
            let sizes = [trace.smallest_pool(GRAIN)?, offsets::smallest_for_range_alloc(&trace)?];
            let [ours, theirs] = sizes.map(|size| Samples::new(vec![size as f64]));
            Ok(Comparison { unit: Unit::BYTES, ours, peer: "range-alloc".into(), theirs })
        }));
    }
    cases.push(Case::new("million-blocks", |s| race(s, &Script::churn(1_000_000))));
    cases.push(Case::new("same-stream", |s| blocks::compare_threads(s, 1)));
    cases.extend([1, 2, 4, 8, 16].map(|count| {
        Case::new(format!("threads/{count}"), move |s| blocks::compare_threads(s, count))
    }));
    Ok(cases)
}

fn race(settings: &Settings, script: &Script) -> Result<Comparison> {
    let mut ours = Replay::<Ranges>::new(script);
    let mut theirs = Replay::<offset_allocator::Allocator>::new(script);
    compare(settings.quick, Unit::NANOSECONDS, &mut ours, "offset-allocator".into(), &mut theirs)
}
