//! Draws the manual's charts from what `bench --json` wrote.

mod allreduce;
mod budget;
mod headline;
mod page;
mod results;

use std::{fs, path::PathBuf, process::ExitCode};

use clap::Parser;

use results::Results;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const CHARTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/charts");

/// Draws headline.svg, allreduce.svg and budget.svg from what `bench --json` wrote.
#[derive(Parser)]
#[command(bin_name = "cargo xtask chart", args_override_self = true)]
struct Options {
    /// Of a case that is given twice, the later counts
    #[arg(value_name = "RESULTS.jsonl", required = true)]
    files: Vec<PathBuf>,

    /// Where the charts go [default: docs/charts]
    #[arg(long, value_name = "DIR", default_value = CHARTS, hide_default_value = true)]
    out: PathBuf,
}

fn main() -> ExitCode {
    match run(Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(Options { files, out }: Options) -> Result {
    let mut results = Results::default();
    for file in files {
        let name = file.display().to_string();
        let text = fs::read(file).map_err(|error| format!("can't read {name}: {error}"))?;
        results.add(&name, &text)?;
    }
    // All are drawn before any is written, so that bad input changes nothing.
    let charts = [
        ("headline.svg", headline::draw(&results)?),
        ("allreduce.svg", allreduce::draw(&results)?),
        ("budget.svg", budget::draw(&results)?),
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
