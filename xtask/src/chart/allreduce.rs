//! The chart of an allreduce's time by size: a panel for each number of ranks, on shared log axes.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    results::{Results, Row},
    svg::{BLUE, GRID, MARGIN, ORANGE, Point, Svg, WIDTH},
};
use crate::Result;

const FAMILY: &str = "allreduce/";
/// Each is a thousand of the one before.
const TIME_UNITS: [&str; 4] = ["ns", "us", "ms", "s"];
const TOP: f64 = 96.0;
const PANEL_HEIGHT: f64 = 250.0;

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
    let mut svg = Svg::new(
        TOP + PANEL_HEIGHT * panels.len().div_ceil(columns) as f64 + 8.0,
        "Time of an allreduce, by size",
        "A sum of f32 in ordinary slices. Both axes are logarithmic, and lower is better.",
    );
    svg.key(MARGIN, BLUE, "memlane");
    svg.key(MARGIN + 100.0, ORANGE, "The faster of Open MPI and MPICH");
    let width = (WIDTH - 2.0 * MARGIN) / columns as f64;
    for (index, (ranks, curves)) in panels.iter().enumerate() {
        let (row, column) = ((index / columns) as f64, (index % columns) as f64);
        let corner = (MARGIN + width * column, TOP + PANEL_HEIGHT * row);
        draw_panel(&mut svg, corner, width, &axes, *ranks, curves);
    }
    Ok(Some(svg.finish()))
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

fn draw_panel(svg: &mut Svg, corner: Point, width: f64, axes: &Axes, ranks: u32, curves: &Curves) {
    let (left, right) = (corner.0 + 50.0, corner.0 + width - 26.0);
    let (top, bottom) = (corner.1 + 28.0, corner.1 + PANEL_HEIGHT - 32.0);
    let log = |size: &u64| (*size as f64).log2();
    let [least, most] = [axes.sizes.first(), axes.sizes.last()].map(|it| it.map_or(0.0, log));
    let x = |size: &u64| left + (right - left) * (log(size) - least) / (most - least).max(1.0);
    let (low, high) = axes.decades;
    let y = |time: f64| bottom - (bottom - top) * (time - f64::from(low)) / f64::from(high - low);

    svg.text((left, top - 10.0), "strong", &format!("{ranks} ranks"));
    for decade in low..=high {
        let y = y(decade.into());
        svg.line(&[(left, y), (right, y)], GRID, 1.0);
        svg.text((left - 8.0, y + 4.0), "note end", &time_label(decade));
    }
    for size in &axes.sizes {
        svg.line(&[(x(size), top), (x(size), bottom)], GRID, 1.0);
        svg.text((x(size), bottom + 18.0), "note middle", &size_label(*size));
    }
    for (side, colour) in [(1, ORANGE), (0, BLUE)] {
        let points: Vec<_> = curves.iter().map(|(size, times)| (x(size), y(times[side]))).collect();
        svg.line(&points, colour, 2.0);
        for ((x, y), times) in points.into_iter().zip(curves.values()) {
            let diamond = [(x - 4.0, y), (x, y - 4.0), (x + 4.0, y), (x, y + 4.0)];
            svg.shape(&diamond, colour, &format!("{:.2} µs", 10f64.powf(times[side] - 3.0)));
        }
    }
}

fn time_label(decade: i32) -> String {
    let (unit, power) = match decade {
        ..3 => ("ns", decade),
        3..6 => ("µs", decade - 3),
        6..9 => ("ms", decade - 6),
        _ => ("s", decade - 9),
    };
    format!("{} {unit}", 10f64.powi(power))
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
        assert!(chart.find(">2 ranks").unwrap() < chart.find(">16 ranks").unwrap());
        for (text, is_there) in
            [(">100 ns", true), (">10 ms", true), (">100 ms", false), (">4 ranks", false)]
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
