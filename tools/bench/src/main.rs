//! Measures each case beside its peer, in one run.

mod channel;
mod coll;
mod harness;
mod pattern;
mod pool;
mod raw;
mod report;
mod tiers;

use std::{
    panic::{self, AssertUnwindSafe},
    path::PathBuf,
    process::ExitCode,
};

use clap::{Parser, builder::PossibleValuesParser};
use device_backend::{ByteSize, Device};

use harness::{Case, Settings, Skipped};
use report::Report;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// A suite's name, and what lists its cases. Listing is cheap: a case sets up when it runs.
type Suite = (&'static str, fn(&Settings) -> Result<Vec<Case>>);

const SUITES: [Suite; 4] = [
    ("tiers", |_| Ok(tiers::cases())),
    ("pool", pool::cases),
    ("coll", coll::cases),
    ("channel", channel::cases),
];

/// Measures each case beside its peer. The two take turns, and each figure is a median.
#[derive(Parser)]
#[command(name = "bench", args_override_self = true)]
struct Options {
    /// The suite to run [default: all]
    #[arg(value_parser = PossibleValuesParser::new(SUITES.map(|(name, _)| name)))]
    suite: Option<String>,
    /// Run only the cases with this in their name; may be repeated, and they run in that order
    #[arg(long = "case", value_name = "NAME")]
    cases: Vec<String>,
    /// Leave out the cases with this in their name; may be repeated
    #[arg(long, value_name = "NAME")]
    skip: Vec<String>,
    /// Also write one JSON object a line to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// A folder of CSV traces for `pool` to replay [default: generated ones]
    #[arg(long, value_name = "DIR")]
    traces: Option<PathBuf>,
    /// Fewer repeats of the same cases
    #[arg(long)]
    quick: bool,
    /// Where files go [default: a temporary directory on a real disk]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// A folder on a tmpfs, for `fast-file-to-device`
    #[arg(long, value_name = "DIR", default_value = "/dev/shm")]
    ram_dir: PathBuf,
    /// How much a case of `tiers` moves, rounded up to 64 MiB
    #[arg(long, default_value = "4GiB")]
    size: ByteSize,
    /// The ring of the stores in `tiers` [default: the library's]
    #[arg(long)]
    ring: Option<ByteSize>,
    /// Runs one round of `million-buffers` with this many, and prints its figures
    #[arg(long, hide = true)]
    count_buffers: Option<usize>,
    /// Runs `coll` and `channel` without their peers, and the device cases on any backend
    #[arg(long, hide = true)]
    ours_only: bool,
    /// Leaves the MPIs their default components and `malloc` settings
    #[arg(long, hide = true)]
    stock_mpi: bool,
    /// Prints the figure of every form of a `coll` or `channel` case, above the row of the best
    #[arg(long, hide = true)]
    each_form: bool,
    /// Serves as one rank of a `coll` job
    #[arg(long, hide = true, num_args = 3)]
    coll_rank: Option<Vec<String>>,
    /// Serves as one rank of a `channel` job in device memory
    #[arg(long, hide = true, num_args = 4)]
    device_rank: Option<Vec<String>>,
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

fn run(options: Options) -> Result {
    if let Some(count) = options.count_buffers {
        return tiers::print_cost_of_buffers(count);
    }
    if let Some(arguments) = &options.coll_rank {
        return coll::serve_as_rank(arguments);
    }
    if let Some(arguments) = &options.device_rank {
        return channel::serve_as_rank(arguments);
    }
    let settings = settings(&options)?;
    let cases = choose(&options, &settings)?;
    let mut report = Report::start(&settings, options.json.as_deref())?;
    let mut failed = Vec::new();
    for (suite, Case { name, run }) in cases {
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| run(&settings)));
        match outcome.unwrap_or_else(|_| Err("it panicked".into())) {
            Ok(comparison) => report.row(suite, &name, &comparison)?,
            Err(why) if why.is::<Skipped>() => report.no_figure(suite, &name, "skipped", &why),
            Err(error) => {
                report.no_figure(suite, &name, "FAILED", &error);
                failed.push(name);
            }
        }
    }
    if failed.is_empty() { Ok(()) } else { Err(format!("failed: {}", failed.join(", ")).into()) }
}

fn choose(options: &Options, settings: &Settings) -> Result<Vec<(&'static str, Case)>> {
    let mut cases = Vec::new();
    for (suite, list) in SUITES {
        if options.suite.as_ref().is_none_or(|wanted| wanted == suite) {
            cases.extend(list(settings)?.into_iter().map(|case| (suite, case)));
        }
    }
    let names: Vec<_> = cases.iter().map(|(_, case)| case.name.as_str()).collect();
    if let Some(typo) = options.cases.iter().find(|w| !names.iter().any(|name| name.contains(*w))) {
        return Err(format!("no case matches {typo:?}; there are {}", names.join(", ")).into());
    }
    cases.retain(|(_, case)| !options.skip.iter().any(|unwanted| case.name.contains(unwanted)));
    if !options.cases.is_empty() {
        let turn = |case: &Case| options.cases.iter().position(|wanted| case.name.contains(wanted));
        cases.retain(|(_, case)| turn(case).is_some());
        cases.sort_by_key(|(_, case)| turn(case));
    }
    Ok(cases)
}

fn settings(options: &Options) -> Result<Settings> {
    if let Some(dir) = [&options.dir, &options.traces].into_iter().flatten().find(|d| !d.is_dir()) {
        return Err(format!("{} is not a directory", dir.display()).into());
    }
    let dir = options.dir.clone().unwrap_or_else(memlane_cli::scratch::default_dir);
    if tiered_storage::probe(&dir).is_ok_and(|disk| disk.in_ram()) {
        let dir = dir.display();
        eprintln!("warning: {dir} lies in RAM, so the file cases measure no disk; set --dir");
    }
    let size = usize::try_from(options.size.0.max(1))?.checked_next_multiple_of(pattern::PIECE);
    let size = size.ok_or("--size is too large")?;
    Ok(Settings {
        device: Device::auto()?,
        dir,
        ram_dir: options.ram_dir.clone(),
        size,
        ring: options.ring.map(|it| it.0),
        traces: options.traces.clone(),
        quick: options.quick,
        ours_only: options.ours_only,
        stock_mpi: options.stock_mpi,
        each_form: options.each_form,
    })
}
