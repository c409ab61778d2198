//! Reduces and checks in a loop. Kill or stop a rank, and see what the others say.
//!
//! ```text
//! allreduce --group demo --rank 0 --size 2 --seconds 30 &
//! allreduce --group demo --rank 1 --size 2 --seconds 30
//! ```
//!
//! Under torchrun, mpirun or srun it needs no arguments. With no launcher either, it runs a few
//! ranks as threads.

use std::{
    env,
    error::Error,
    path::PathBuf,
    process::{self, ExitCode},
    thread,
    time::{Duration, Instant},
};

use clap::Parser;
use local_coll::{Group, GroupBuilder, Op};

type Outcome = Result<(), Box<dyn Error + Send + Sync>>;

/// From a few bytes to a few megabytes, which take different routes.
const COUNTS: [usize; 5] = [1, 100, 4096, 100_003, 1 << 20];

/// Reduces and checks in a loop, as one rank of a group.
#[derive(Debug, Parser)]
struct Arguments {
    /// The group's name.
    #[arg(long, requires = "rank", default_value = "allreduce")]
    group: String,
    /// This process's rank, from 0.
    #[arg(long, requires = "size")]
    rank: Option<usize>,
    /// The number of ranks.
    #[arg(long, requires = "rank")]
    size: Option<usize>,
    /// How long to go on.
    #[arg(long, value_parser = seconds, default_value = "1")]
    seconds: Duration,
    /// A directory to meet in, for containers that share nothing else.
    #[arg(long)]
    dir: Option<PathBuf>,
    /// The seconds to wait for peers [default: 10 in a call, 60 to join].
    #[arg(long, value_parser = seconds)]
    timeout: Option<Duration>,
}

fn seconds(text: &str) -> Result<Duration, Box<dyn Error + Send + Sync>> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

fn main() -> ExitCode {
    match start(&Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn start(arguments: &Arguments) -> Outcome {
    if let (Some(rank), Some(size)) = (arguments.rank, arguments.size) {
        return run(Group::builder(&arguments.group, rank, size), arguments);
    }
    let launchers = ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_STEP_ID"];
    if launchers.iter().any(|name| env::var_os(name).is_some()) {
        return run(GroupBuilder::from_env()?, arguments);
    }
    let name = format!("allreduce-{}", process::id());
    thread::scope(|scope| {
        let ranks = [0, 1, 2].map(|rank| Group::builder(&name, rank, 3));
        let threads = ranks.map(|builder| scope.spawn(|| run(builder, arguments)));
        threads.into_iter().try_for_each(|thread| thread.join().map_err(|_| "a rank panicked")?)
    })
}

fn run(mut builder: GroupBuilder, arguments: &Arguments) -> Outcome {
    if let Some(dir) = &arguments.dir {
        builder = builder.dir(dir);
    }
    let mut group = builder
        .timeout(arguments.timeout.unwrap_or(Duration::from_secs(10)))
        .join_timeout(arguments.timeout.unwrap_or(Duration::from_secs(60)))
        .join()?;

    let longest = COUNTS[COUNTS.len() - 1];
    let (mut ordinary, mut shared) = (vec![0.0; longest], group.alloc(longest)?);
    let (started, mut reductions) = (Instant::now(), 0);
    loop {
        for count in COUNTS {
            for data in [&mut ordinary[..count], &mut shared[..count]] {
                reduce_and_check(&mut group, data, reductions)?;
                reductions += 1;
            }
        }
        // Clocks differ, and a rank that stopped by its own would leave the others in a call.
        let mut is_over = [u8::from(started.elapsed() >= arguments.seconds)];
        group.all_reduce(&mut is_over, Op::Max)?;
        if is_over == [1] {
            break;
        }
    }

    let stats = group.stats();
    println!(
        "rank {} of {}: {reductions} reductions in {:.1?}, all correct ({} without staging, on {})",
        group.rank(),
        group.size(),
        started.elapsed(),
        stats.direct_calls() + stats.single_copy_calls(),
        stats.instruction_set(),
    );
    Ok(())
}

fn reduce_and_check(group: &mut Group, data: &mut [f32], round: usize) -> Outcome {
    // Small whole numbers, whose sums are exact.
    let base = |index: usize| (index + round) % 1021;
    let (rank, size) = (group.rank(), group.size());
    for (index, value) in data.iter_mut().enumerate() {
        *value = (base(index) + rank) as f32;
    }
    group.all_reduce(data, Op::Sum)?;
    for (index, &sum) in data.iter().enumerate() {
        let expected = (base(index) * size + size * (size - 1) / 2) as f32;
        if sum != expected {
            return Err(format!("reduction {round} has {sum} at {index}, not {expected}").into());
        }
    }
    Ok(())
}
