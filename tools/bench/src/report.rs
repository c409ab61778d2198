//! The table and the JSON lines. Each row is written as its case ends, so a crash loses no other.

use std::{fmt::Display, fs::File, io::Write, path::Path};

use device_backend::ByteSize;
use serde::Serialize;

use crate::{
    Result,
    harness::{Comparison, Samples, Settings},
};

#[derive(Serialize)]
struct Line<'a> {
    suite: &'a str,
    case: &'a str,
    unit: &'a str,
    ours: f64,
    peer: &'a str,
    theirs: f64,
}

pub(crate) struct Report {
    json: Option<File>,
}

impl Report {
    pub(crate) fn start(settings: &Settings, json: Option<&Path>) -> Result<Self> {
        let create = |path: &Path| {
            File::create(path).map_err(|error| format!("can't create {}: {error}", path.display()))
        };
        let json = json.map(create).transpose()?;
        let Settings { device, dir, size, .. } = settings;
        let size = ByteSize(*size as u64);
        println!("{}; files in {}; {size} a move", device.description(), dir.display());
        println!("Medians, with the spread from least to greatest. Above 1, ours is ahead.\n");
        print_row([
            "case", "unit", "ours", "spread", "theirs", "spread", "ratio", "rounds", "peer",
        ]);
        Ok(Self { json })
    }

    pub(crate) fn row(&mut self, suite: &str, case: &str, comparison: &Comparison) -> Result {
        let Comparison { unit, ours, peer, theirs } = comparison;
        let spread = |samples: &Samples| {
            samples.spread().map_or("-".into(), |spread| format!("{:.0}%", spread * 100.0))
        };
        let median = |samples: &Samples| match samples.median() {
            large @ 1e4.. => format!("{large:.0}"),
            tiny @ ..1.0 => format!("{tiny:.3}"),
            small => format!("{small:.2}"),
        };
        print_row([
            &format!("{suite}:{case}"),
            unit.name,
            &median(ours),
            &spread(ours),
            &median(theirs),
            &spread(theirs),
            &format!("{:.3}", comparison.ratio()),
            &ours.rounds().to_string(),
            peer,
        ]);
        if let Some(file) = &mut self.json {
            let (unit, ours, theirs) = (unit.name, ours.median(), theirs.median());
            let line = serde_json::to_string(&Line { suite, case, unit, ours, peer, theirs })?;
            writeln!(file, "{line}").map_err(|error| format!("can't write the JSON: {error}"))?;
        }
        Ok(())
    }

    /// The JSON gets no line, since every line there has figures.
    pub(crate) fn no_figure(&self, suite: &str, case: &str, verdict: &str, why: &dyn Display) {
        println!("{:38} {verdict}: {why}", format!("{suite}:{case}"));
    }
}

fn print_row([case, unit, ours, our_spread, theirs, spread, ratio, rounds, peer]: [&str; 9]) {
    println!(
        "{case:38} {unit:5} {ours:>9} {our_spread:>6} {theirs:>9} {spread:>6} {ratio:>6} \
         {rounds:>6}  {peer}"
    );
}
