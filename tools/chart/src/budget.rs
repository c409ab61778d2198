//! The chart of tokens a second against the device budget.

use std::collections::BTreeMap;

use plotters::prelude::*;

use crate::{
    Result,
    page::{self, Area, BLUE, GRID, ORANGE, Page},
    results::{Results, Row},
};

/// The start of each model's cases, and its caption.
const MODELS: [(&str, &str); 2] =
    [("budget/llama/", "A Llama"), ("budget/mixture/", "A mixture of experts")];

/// By the budget in percent: our tokens a second, and the peer's.
type Curves = BTreeMap<u32, [f64; 2]>;

pub(super) fn draw(results: &Results) -> Result<Option<String>> {
    let mut panels = Vec::new();
    for (cases, caption) in MODELS {
        let point =
            |row: &Row| parse(row, cases).map_err(|error| format!("{}: {error}", row.place));
        let points = results.select("torch", cases)?.into_iter().map(point);
        let curves = points.collect::<std::result::Result<Curves, _>>()?;
        panels.extend((!curves.is_empty()).then_some((caption, curves)));
    }
    let speeds = panels.iter().flat_map(|it| it.1.values()).flatten();
    let Some(most) = speeds.copied().reduce(f64::max) else { return Ok(None) };
    let page = Page {
        heading: "Tokens a second, by the device budget",
        note: "Eager decoding, a token at a time. The budget is a share of the model's size.",
        legend: &[(BLUE, "memlane"), (ORANGE, "accelerate")],
        height: 300,
    };
    let draw_panels = |area: &Area| {
        let mut panels = area.split_evenly((1, panels.len())).into_iter().zip(&panels);
        panels.try_for_each(|(area, (caption, curves))| draw_panel(&area, caption, curves, most))
    };
    page.draw(draw_panels).map(Some)
}

fn parse(row: &Row, cases: &str) -> Result<(u32, [f64; 2])> {
    match row.case[cases.len()..].parse() {
        Ok(percent @ 1..=100) if row.unit == "ms" => {
            Ok((percent, [row.ours, row.theirs].map(|it| 1e3 / it)))
        }
        _ => Err(format!("{:?} is not {cases}PERCENT in ms", row.case).into()),
    }
}

fn draw_panel(area: &Area, caption: &str, curves: &Curves, most: f64) -> Result {
    let mut chart = ChartBuilder::on(area)
        .caption(caption, page::strong(16))
        .margin_top(6)
        .margin_right(26)
        .x_label_area_size(32)
        .y_label_area_size(54)
        .build_cartesian_2d(0.0..100.0, 0.0..most * 1.1)?;
    chart
        .configure_mesh()
        .x_labels(6)
        .x_label_formatter(&|percent| format!("{percent:.0}%"))
        .y_label_formatter(&|speed| format!("{speed:.0}"))
        .label_style(page::note())
        .max_light_lines(0)
        .bold_line_style(GRID)
        .axis_style(GRID)
        .draw()?;
    for (side, colour) in [(1, ORANGE), (0, BLUE)] {
        let points = curves.iter().map(|(percent, speeds)| (f64::from(*percent), speeds[side]));
        chart
            .draw_series(LineSeries::new(points, colour.filled().stroke_width(2)).point_size(3))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_model_with_cases_has_a_panel_and_times_become_speeds() {
        let results = Results::of(&[("torch", "budget/mixture/50", "ms", 20., 500.)]);
        let chart = draw(&results).unwrap().unwrap();
        assert!(chart.contains("\nA mixture") && !chart.contains("\nA Llama"));
        assert!(chart.contains("\n50\n") && !chart.contains("\n500\n"));
    }

    #[test]
    fn a_case_that_has_no_place_is_refused_by_its_line() {
        for (case, unit) in [("budget/llama/0", "ms"), ("budget/llama/50", "GB/s")] {
            let error = draw(&Results::of(&[("torch", case, unit, 1., 2.)])).unwrap_err();
            assert!(error.to_string().starts_with("file:1: "), "{error}");
        }
    }
}
