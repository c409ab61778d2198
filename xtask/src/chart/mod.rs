//! `cargo xtask chart`: draws the manual's charts from what `bench --json` wrote.

mod allreduce;
mod headline;
mod results;
mod svg;

use std::{fs, path::PathBuf};

use crate::{Result, arguments::Arguments, tool};
use results::Results;

pub(crate) fn run(mut arguments: Arguments) -> Result {
    let out = arguments.take_value("--out")?;
    let out = out.map_or_else(|| tool::checkout().join("docs/charts"), PathBuf::from);
    let files = arguments.rest();
    if files.is_empty() || files.iter().any(|word| word.as_encoded_bytes().starts_with(b"-")) {
        return Err("chart takes one or more files from `bench --json`, and --out DIR".into());
    }
    let mut results = Results::default();
    for file in files {
        let name = file.display().to_string();
        let text = fs::read(file).map_err(|error| format!("can't read {name}: {error}"))?;
        results.add(&name, &text)?;
    }
    // Both are drawn before either is written, so that bad input changes nothing.
    let charts = [
        ("headline.svg", headline::draw(&results)?),
        ("allreduce.svg", allreduce::draw(&results)?),
    ];
    if charts.iter().all(|(_, chart)| chart.is_none()) {
        return Err("the results hold no case that a chart shows".into());
    }
    for (name, chart) in charts {
        let path = out.join(name);
        let Some(chart) = chart else {
            println!("SKIPPED {name}: the results hold none of its cases");
            continue;
        };
        fs::create_dir_all(&out)
            .and_then(|()| fs::write(&path, chart))
            .map_err(|error| format!("can't write {}: {error}", path.display()))?;
        println!("wrote {}", path.display());
    }
    Ok(())
}
