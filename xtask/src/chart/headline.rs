//! The bar chart of the headline ratios.

use std::collections::BTreeSet;

use super::{
    results::{Results, Row},
    svg::{BLUE, GREY, GRID, INK, MARGIN, Svg},
};
use crate::Result;
use Peer::{Ceiling, Rival};

/// Named here, since the results name the setting that won each case. Those are in a bar's hint.
#[derive(Clone, Copy)]
enum Peer {
    /// The raw speed of the hardware, which we can only match.
    Ceiling(&'static str),
    Rival(&'static str),
}

const MPI: Peer = Rival("the faster of Open MPI and MPICH");
/// Suite, cases, label and peer.
const BARS: [(&str, &str, &str, Peer); 11] = [
    ("tiers", "host-to-device", "Host to device", Ceiling("one raw pinned copy")),
    ("tiers", "file-to-device", "Disk to device, with checksums", Ceiling("raw io_uring reads")),
    ("tiers", "small-pages/", "Scattered pages to the device", Rival("a loop of raw copies")),
    ("pool", "same-stream", "Allocate and free on a stream", Rival("the driver's own pool")),
    ("coll", "allreduce/", "Allreduce", MPI),
    ("coll", "allreduce-shared/", "Allreduce in group buffers", MPI),
    ("channel", "host-round-trip/", "Message round trip", MPI),
    ("torch", "offload-host", "PyTorch: offload to the host", Rival("accelerate")),
    ("torch", "offload-disk", "PyTorch: offload to disk", Rival("accelerate")),
    (
        "torch",
        "sleep-wake-host",
        "PyTorch: sleep and wake",
        Rival("torch_memory_saver, at its best"),
    ),
    ("torch", "allreduce/", "PyTorch: allreduce on the CPU", Rival("Gloo")),
];

/// A longer bar is cut and ends in a point, or it would shrink the others to nothing.
const LONGEST: u8 = 12;
const LEFT: f64 = 280.0;
const SPAN: f64 = 440.0;
const TOP: f64 = 100.0;
const PITCH: f64 = 40.0;

struct Bar<'a> {
    label: &'static str,
    peer: Peer,
    rows: Vec<&'a Row>,
    ratio: f64,
}

pub(super) fn draw(results: &Results) -> Result<Option<String>> {
    let bars = bars(results)?;
    let Some(most) = bars.iter().map(|bar| bar.ratio).reduce(f64::max) else { return Ok(None) };
    let end = (2..LONGEST).find(|&end| most <= end.into()).unwrap_or(LONGEST);
    let x = |ratio: f64| LEFT + SPAN * (ratio / f64::from(end)).min(1.0);
    let bottom = TOP + PITCH * bars.len() as f64;

    let mut svg = Svg::new(
        bottom + 36.0,
        "memlane's speed, as a multiple of its peer's",
        "Past the line at 1, memlane is ahead. A bar of several cases is their geometric mean.",
    );
    svg.key(MARGIN, BLUE, "Against another way to do it");
    if bars.iter().any(|bar| matches!(bar.peer, Ceiling(_))) {
        svg.key(LEFT, GREY, "Against the hardware's raw speed, where 1 is the aim");
    }
    for tick in (0..=end).map(f64::from) {
        svg.line(&[(x(tick), TOP), (x(tick), bottom)], GRID, 1.0);
        svg.text((x(tick), bottom + 18.0), "note middle", &format!("{tick}×"));
    }
    for (index, bar) in bars.iter().enumerate() {
        let y = TOP + PITCH * (index as f64 + 0.5);
        let (colour, peer) = match bar.peer {
            Ceiling(peer) => (GREY, peer),
            Rival(peer) => (BLUE, peer),
        };
        svg.text((LEFT - 12.0, y - 3.0), "end", bar.label);
        svg.text((LEFT - 12.0, y + 12.0), "note end", &format!("against {peer}"));

        let (right, above, below) = (x(bar.ratio), y - 11.0, y + 11.0);
        let tip = if bar.ratio > end.into() { right + 12.0 } else { right };
        let outline = [(LEFT, above), (right, above), (tip, y), (right, below), (LEFT, below)];
        svg.shape(&outline, colour, &hint(&bar.rows));
        let digits = if bar.ratio < 3.0 { 2 } else { usize::from(bar.ratio < 30.0) };
        let figure = format!("{:.digits$}×", bar.ratio);
        svg.text((tip.max(x(1.0)) + 6.0, y + 4.5), "strong", &figure);
    }
    svg.line(&[(x(1.0), TOP - 4.0), (x(1.0), bottom + 4.0)], INK, 1.5);
    Ok(Some(svg.finish()))
}

fn bars(results: &Results) -> Result<Vec<Bar<'_>>> {
    let mut bars = Vec::new();
    for (suite, cases, label, peer) in BARS {
        let rows = results.select(suite, cases)?;
        if !rows.is_empty() {
            let logs: f64 = rows.iter().map(|row| row.ratio().ln()).sum();
            bars.push(Bar { label, peer, ratio: (logs / rows.len() as f64).exp(), rows });
        }
    }
    Ok(bars)
}

fn hint(rows: &[&Row]) -> String {
    let peers: BTreeSet<_> = rows.iter().map(|row| row.peer.as_str()).collect();
    format!("Cases: {}. Against: {}", rows.len(), Vec::from_iter(peers).join("; "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_family_is_its_geometric_mean_and_absent_cases_have_no_bar() {
        let results = Results::of(&[
            ("coll", "allreduce/2/8", "us", 1., 2.),
            ("coll", "allreduce/4/8", "us", 1., 8.),
            ("torch", "sleep-wake-host/peer-defaults", "GB/s", 9., 1.),
        ]);
        assert_eq!(bars(&results).unwrap().len(), 1);
        let chart = draw(&results).unwrap().unwrap();
        assert!(chart.contains(">4.0×<") && chart.contains("&lt;a &amp; b&gt;"), "{chart}");
        assert!(draw(&Results::default()).unwrap().is_none());
    }
}
