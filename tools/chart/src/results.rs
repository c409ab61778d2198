//! Reads the benchmarks' JSON lines.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::Result;

pub(super) struct Row {
    /// `FILE:LINE`, for errors.
    pub(super) place: String,
    pub(super) case: String,
    pub(super) unit: String,
    pub(super) ours: f64,
    pub(super) theirs: f64,
}

impl Row {
    /// Above 1, we are ahead.
    pub(super) fn ratio(&self) -> f64 {
        if self.unit == "GB/s" { self.ours / self.theirs } else { self.theirs / self.ours }
    }
}

/// By suite and case.
#[derive(Default)]
pub(super) struct Results(BTreeMap<(String, String), Row>);

impl Results {
    /// A case replaces an earlier one of its name, so a rerun can follow a whole run.
    pub(super) fn add(&mut self, file: &str, text: &[u8]) -> Result {
        let mut replaced = 0;
        for (number, line) in (1..).zip(text.split(|&byte| byte == b'\n')) {
            if line.trim_ascii().is_empty() {
                continue;
            }
            let place = format!("{file}:{number}");
            let (suite, row) = parse(line, &place).map_err(|error| format!("{place}: {error}"))?;
            replaced += usize::from(self.0.insert((suite, row.case.clone()), row).is_some());
        }
        if replaced > 0 {
            eprintln!("warning: {file} replaces earlier figures, in {replaced} of its lines");
        }
        Ok(())
    }

    /// One case, or all that begin with `cases` if it ends in `/`.
    pub(super) fn select(&self, suite: &str, cases: &str) -> Result<Vec<&Row>> {
        let fits = |case: &str| case == cases || cases.ends_with('/') && case.starts_with(cases);
        let rows = self.0.iter().filter(|(key, _)| key.0 == suite && fits(&key.1));
        let rows: Vec<_> = rows.map(|(_, row)| row).collect();
        // Only here, since a case that no chart shows, such as an idle rank's CPU time, may be 0.
        match rows.iter().find(|row| !row.ratio().is_normal()) {
            Some(row) => Err(format!("{}: its figures have no ratio", row.place).into()),
            None => Ok(rows),
        }
    }
}

fn parse(line: &[u8], place: &str) -> Result<(String, Row)> {
    let object: Value = serde_json::from_slice(line)
        .map_err(|error| format!("not JSON, at column {}", error.column()))?;
    let text = |key| object[key].as_str().map(String::from).ok_or(format!("{key:?} must be text"));
    let figure = |key| {
        let figure = object[key].as_f64().filter(|figure| *figure >= 0.0);
        figure.ok_or(format!("{key:?} must be a number that isn't negative"))
    };
    let suite = text("suite")?;
    let row = Row {
        place: place.into(),
        case: text("case")?,
        unit: text("unit")?,
        ours: figure("ours")?,
        theirs: figure("theirs")?,
    };
    Ok((suite, row))
}

#[cfg(test)]
impl Results {
    /// From suite, case, unit, our figure and the peer's.
    pub(super) fn of(rows: &[(&str, &str, &str, f64, f64)]) -> Self {
        let lines = rows.iter().map(|(suite, case, unit, ours, theirs)| {
            let row = serde_json::json!({
                "suite": suite, "case": case, "unit": unit,
                "ours": ours, "theirs": theirs,
            });
            format!("{row}\n")
        });
        let mut results = Self::default();
        results.add("file", lines.collect::<String>().as_bytes()).unwrap();
        results
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ratios(results: &Results, cases: &str) -> Result<Vec<f64>> {
        Ok(results.select("s", cases)?.into_iter().map(Row::ratio).collect())
    }

    #[test]
    fn more_speed_and_less_time_are_both_ahead() {
        let results = Results::of(&[("s", "a/1", "GB/s", 4., 2.), ("s", "a/2", "us", 1., 3.)]);
        assert_eq!(ratios(&results, "a/").unwrap(), [2., 3.]);
        assert!(ratios(&results, "a").unwrap().is_empty());
    }

    #[test]
    fn the_later_of_two_figures_counts() {
        let results = Results::of(&[("s", "a", "us", 1., 2.), ("s", "a", "us", 1., 5.)]);
        assert_eq!(ratios(&results, "a").unwrap(), [5.]);
    }

    #[test]
    fn a_bad_line_is_refused_by_its_number() {
        let good = r#"{"suite":"s","case":"a","unit":"us","ours":1,"peer":"p","theirs":2}"#;
        let changes = [("}", ""), (":1", ":-1"), (":2", ":null"), ("\"us\"", "3"), ("case", "c")];
        for (from, to) in changes {
            let text = format!("{good}\n\n{}\n", good.replace(from, to));
            let error = Results::default().add("file", text.as_bytes()).unwrap_err();
            assert!(error.to_string().starts_with("file:3: "), "{error}");
        }
    }

    #[test]
    fn zero_is_refused_only_where_it_would_be_drawn() {
        let results = Results::of(&[("s", "a", "us", 1., 2.), ("s", "idle", "ms", 0., 2.)]);
        assert!(ratios(&results, "a").is_ok());
        assert!(ratios(&results, "idle").unwrap_err().to_string().starts_with("file:2: "));
    }
}
