//! The chart of an allreduce's time by size: a panel for each number of ranks, on shared log axes.

use std::collections::{BTreeMap, BTreeSet};

use plotters::prelude::*;

use crate::{
    Result,
    page::{self, Area, BLUE, GRID, ORANGE, Page},
    results::{Results, Row},
};

const FAMILY: &str = "allreduce/";
/// Each is a thousand of the one before.
const TIME_UNITS: [&str; 4] = ["ns", "us", "ms", "s"];
const PANEL_HEIGHT: usize = 250;

/// By size in bytes: our time and the peer's, as log10 of nanoseconds.
type Curves = BTreeMap<u64, [f64; 2]>;

struct Axes {
    sizes: BTreeSet<u64>,
    /// The powers of ten between which every time lies.
    decades: (i32, i32),
}

pub(super) fn draw(results: &Results) -> Result<Option<String>> {
    let mut panels = BTreeMap::<u32, Curves>::new();
    for row in results.select("coll", FAMILY)? {
        let (ranks, size, times) = parse(row).map_err(|error| format!("{}: {error}", row.place))?;
        panels.entry(ranks).or_default().insert(size, times);
    }
    if panels.is_empty() {
        return Ok(None);
    }
    let times = || panels.values().flat_map(Curves::values).flatten();
    let low = (0..=12).rev().find(|&it| times().all(|time| *time >= it.into())).unwrap_or(0);
    let high = (low + 1..13).find(|&it| times().all(|time| *time <= it.into())).unwrap_or(13);
    let sizes = panels.values().flat_map(Curves::keys).copied().collect();
    let axes = Axes { sizes, decades: (low, high) };

    let columns = panels.len().min(2);
    let rows = panels.len().div_ceil(columns);
    let page = Page {
        heading: "Time of an allreduce, by size",
        note: "A sum of f32 in ordinary slices. Both axes are logarithmic, and lower is better.",
        legend: &[(BLUE, "memlane"), (ORANGE, "The faster of Open MPI and MPICH")],
        height: PANEL_HEIGHT * rows + 8,
    };
    let draw_panels = |area: &Area| {
        let mut panels = area.split_evenly((rows, columns)).into_iter().zip(&panels);
        panels.try_for_each(|(area, (ranks, curves))| draw_panel(&area, &axes, *ranks, curves))
    };
    page.draw(draw_panels).map(Some)
}

fn parse(row: &Row) -> Result<(u32, u64, [f64; 2])> {
    let numbers = row.case.strip_prefix(FAMILY).and_then(|rest| rest.split_once('/'));
    let numbers = numbers.and_then(|(ranks, size)| ranks.parse().ok().zip(size.parse().ok()));
    let Some((ranks @ 1.., size @ 1..)) = numbers else {
        return Err(format!("{:?} is not {FAMILY}RANKS/BYTES", row.case).into());
    };
    let unit = TIME_UNITS.iter().position(|unit| *unit == row.unit);
    let unit = unit.ok_or(format!("{:?} is not a unit of time", row.unit))?;
    let times = [row.ours, row.theirs].map(|time| time.log10() + 3.0 * unit as f64);
    if !times.iter().all(|time| (0.0..=12.0).contains(time)) {
        return Err("a time must lie between 1 ns and 1000 s".into());
    }
    Ok((ranks, size, times))
}

fn draw_panel(area: &Area, axes: &Axes, ranks: u32, curves: &Curves) -> Result {
    let sizes = Vec::from_iter(axes.sizes.iter().copied());
    let (least, most) = (sizes[0], sizes[sizes.len() - 1].max(sizes[0].saturating_mul(2)));
    let (low, high) = axes.decades;
    let decades = (low..=high).map(|decade| 10f64.powi(decade)).collect();
    let mut chart = ChartBuilder::on(area)
        .caption(format!("{ranks} ranks"), page::strong(16))
        .margin_top(6)
        .margin_right(26)
        .x_label_area_size(32)
        .y_label_area_size(54)
        .build_cartesian_2d(
            (least..most).log_scale().with_key_points(sizes),
            (10f64.powi(low)..10f64.powi(high)).log_scale().with_key_points(decades),
        )?;
    chart
        .configure_mesh()
        .x_label_formatter(&|size| size_label(*size))
        .y_label_formatter(&|time| time_label(*time))
        .label_style(page::note())
        .bold_line_style(GRID)
        .axis_style(GRID)
        .draw()?;
    for (side, colour) in [(1, ORANGE), (0, BLUE)] {
        let points = curves.iter().map(|(size, times)| (*size, 10f64.powf(times[side])));
        chart
            .draw_series(LineSeries::new(points, colour.filled().stroke_width(2)).point_size(3))?;
    }
    Ok(())
}

fn time_label(nanoseconds: f64) -> String {
    let units = [(1e9, "s"), (1e6, "ms"), (1e3, "µs")];
    let whole = units.into_iter().find(|(length, _)| nanoseconds >= *length);
    let (length, unit) = whole.unwrap_or((1.0, "ns"));
    format!("{} {unit}", nanoseconds / length)
}

fn size_label(size: u64) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    let whole = units.into_iter().find(|(shift, _)| size.trailing_zeros() >= *shift);
    let (shift, unit) = whole.unwrap_or((0, "B"));
    format!("{} {unit}", size >> shift)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn panels_go_by_ranks_and_units_are_converted() {
        let results = Results::of(&[
            ("coll", "allreduce/16/4194304", "ms", 2., 4.),
            ("coll", "allreduce/2/8", "ns", 200., 400.),
            ("torch", "allreduce/4/8", "us", 1., 2.),
        ]);
        let chart = draw(&results).unwrap().unwrap();
        assert!(chart.find("\n2 ranks").unwrap() < chart.find("\n16 ranks").unwrap());
        for (text, is_there) in
            [("\n100 ns", true), ("\n10 ms", true), ("\n100 ms", false), ("\n4 ranks", false)]
        {
            assert_eq!(chart.contains(text), is_there, "{text}");
        }
    }

    #[test]
    fn a_single_point_has_a_place() {
        let chart = draw(&Results::of(&[("coll", "allreduce/2/8", "us", 1., 1.)])).unwrap();
        assert!(!chart.unwrap().contains("NaN"));
    }

    #[test]
    fn a_case_that_has_no_place_is_refused_by_its_line() {
        let bad = [("allreduce/2", "us"), ("allreduce/2/0", "us"), ("allreduce/2/8", "GB/s")];
        for (case, unit) in bad {
            let error = draw(&Results::of(&[("coll", case, unit, 1., 2.)])).unwrap_err();
            assert!(error.to_string().starts_with("file:1: "), "{error}");
        }
    }
}
