//! The bar chart of the headline ratios.

use plotters::{prelude::*, style::text_anchor::HPos};

use crate::{
    Result,
    page::{self, Area, BLUE, GREY, GRID, INK, Page},
    results::Results,
};
use Peer::{Ceiling, Rival};

/// Named here, since the results name the setting that won each case.
#[derive(Clone, Copy)]
enum Peer {
    /// The raw speed of the hardware, which we can only match.
    Ceiling(&'static str),
    Rival(&'static str),
}

const MPI: Peer = Rival("the faster of Open MPI and MPICH");
/// Suite, cases, label and peer.
const BARS: [(&str, &str, &str, Peer); 15] = [
    ("tiers", "host-to-device", "Host to device", Ceiling("one raw pinned copy")),
    ("tiers", "coded-to-device", "Weights to the device, coded", Rival("one raw pinned copy")),
    ("tiers", "file-to-device", "Disk to device, with checksums", Ceiling("raw io_uring reads")),
    ("tiers", "small-pages/", "Scattered pages to the device", Rival("a loop of raw copies")),
    ("pool", "same-stream", "Allocate and free on a stream", Rival("the driver's own pool")),
    ("coll", "allreduce/", "Allreduce", MPI),
    ("coll", "allreduce-shared/", "Allreduce in group buffers", MPI),
    ("channel", "host-round-trip/", "Message round trip", MPI),
    ("torch", "load-warm", "PyTorch: load a cached file", Rival("the fastest other loader")),
    (
        "torch",
        "offload-ceiling",
        "PyTorch: offload to the host",
        Rival("a loop written for the model"),
    ),
    ("torch", "offload-host", "PyTorch: offload to the host", Rival("accelerate")),
    ("torch", "offload-disk", "PyTorch: offload to disk", Rival("accelerate")),
    ("torch", "diffusion-step", "PyTorch: a diffusion step", Rival("diffusers' group offload")),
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
/// The height of a bar's row.
const PITCH: usize = 40;

struct Bar {
    label: &'static str,
    peer: Peer,
    ratio: f64,
}

pub(super) fn draw(results: &Results) -> Result<Option<String>> {
    let bars = bars(results)?;
    let Some(most) = bars.iter().map(|bar| bar.ratio).reduce(f64::max) else { return Ok(None) };
    let end = (2..LONGEST).find(|&end| most <= end.into()).unwrap_or(LONGEST);
    let mut legend = vec![(BLUE, "Against another way to do it")];
    if bars.iter().any(|bar| matches!(bar.peer, Ceiling(_))) {
        legend.push((GREY, "Against the hardware's raw speed, where 1 is the aim"));
    }
    let page = Page {
        heading: "memlane's speed, as a multiple of its peer's",
        note: "Past the line at 1, memlane is ahead. A bar of several cases is their geometric mean.",
        legend: &legend,
        height: PITCH * bars.len() + 44,
    };
    page.draw(|area| draw_bars(area, &bars, end)).map(Some)
}

fn draw_bars(area: &Area, bars: &[Bar], end: u8) -> Result {
    let (right, rows) = (f64::from(end), bars.len() as f64);
    let mut chart = ChartBuilder::on(area)
        .margin_top(8)
        .margin_left(256)
        .margin_right(56)
        .x_label_area_size(36)
        .build_cartesian_2d(0.0..right, 0.0..rows)?;
    chart
        .configure_mesh()
        .disable_y_mesh()
        .x_labels(usize::from(end) + 1)
        .x_label_formatter(&|ratio| format!("{ratio}×"))
        .label_style(page::note())
        .max_light_lines(0)
        .bold_line_style(GRID)
        .axis_style(GRID)
        .draw()?;

    let plot = chart.plotting_area();
    for (index, bar) in bars.iter().enumerate() {
        let y = rows - index as f64 - 0.5;
        let (colour, peer) = match bar.peer {
            Ceiling(peer) => (GREY, peer),
            Rival(peer) => (BLUE, peer),
        };
        let before = page::at(HPos::Right);
        plot.draw(
            &(EmptyElement::at((0.0, y))
                + Text::new(bar.label, (-12, -7), page::plain().pos(before))
                + Text::new(format!("against {peer}"), (-12, 8), page::note().pos(before))),
        )?;

        let length = bar.ratio.min(right);
        plot.draw(&Rectangle::new([(0.0, y + 0.275), (length, y - 0.275)], colour.filled()))?;
        let tip = if bar.ratio > right { 12 } else { 0 };
        if tip > 0 {
            let point = Polygon::new([(0, -11), (tip, 0), (0, 11)], colour.filled());
            plot.draw(&(EmptyElement::at((right, y)) + point))?;
        }
        let digits = if bar.ratio < 3.0 { 2 } else { usize::from(bar.ratio < 30.0) };
        let style = page::strong(16).pos(page::at(HPos::Left));
        let figure = Text::new(format!("{:.digits$}×", bar.ratio), (tip + 6, 0), style);
        plot.draw(&(EmptyElement::at((length.max(1.0), y)) + figure))?;
    }
    Ok(plot.draw(&PathElement::new([(1.0, 0.0), (1.0, rows)], INK.stroke_width(2)))?)
}

fn bars(results: &Results) -> Result<Vec<Bar>> {
    let mut bars = Vec::new();
    for (suite, cases, label, peer) in BARS {
        let rows = results.select(suite, cases)?;
        if !rows.is_empty() {
            let logs: f64 = rows.iter().map(|row| row.ratio().ln()).sum();
            bars.push(Bar { label, peer, ratio: (logs / rows.len() as f64).exp() });
        }
    }
    Ok(bars)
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
        assert!(chart.lines().any(|line| line == "4.0×"), "{chart}");
        assert!(draw(&Results::default()).unwrap().is_none());
    }
}
