//! Finds the smallest pool for a trace.
//!
//! `cargo run -p pool-alloc --example size_a_pool -- [TRACE.csv]`
//!
//! With no file, it records a training loop, and also writes that trace and a snapshot for
//! <https://pytorch.org/memory_viz> into the temporary directory.

use std::error::Error;
use std::{env, fs};

use pool_alloc::{DEFAULT_ALIGNMENT, Device, Pool, Trace};

fn main() -> Result<(), Box<dyn Error>> {
    let trace: Trace = match env::args_os().nth(1) {
        Some(path) => fs::read_to_string(path)?.parse()?,
        None => record()?,
    };
    let [peak, smallest] =
        [trace.live_peak(DEFAULT_ALIGNMENT)?, trace.smallest_pool(DEFAULT_ALIGNMENT)?];
    println!(
        "{} blocks, at most {peak} bytes of them alive, need a pool of {smallest} bytes",
        trace.len()
    );
    Ok(())
}

fn record() -> Result<Trace, Box<dyn Error>> {
    let device = Device::auto()?;
    let (pool, stream) = (Pool::device(&device).grow_to(1 << 30).build()?, device.stream()?);
    pool.start_recording();
    let weights = pool.alloc_on(20 << 20, &stream)?;
    weights.set_label("weights");
    for batch in [3, 5, 4] {
        let mut activations = Vec::new();
        for layer in 1..=8 {
            let _scratch = pool.alloc_on(batch * 300_000, &stream)?;
            activations.push(pool.alloc_on(batch * layer * 100_000, &stream)?);
        }
        while let Some(activation) = activations.pop() {
            let _gradient = pool.alloc_on(activation.len(), &stream)?;
        }
    }

    let [pickle, csv] =
        ["pickle", "csv"].map(|kind| env::temp_dir().join(format!("memlane-pool.{kind}")));
    fs::write(&pickle, pool.snapshot().to_pickle())?;
    let trace = pool.stop_recording().ok_or("it was recording")?;
    fs::write(&csv, trace.to_string())?;
    println!("wrote {} and {}", pickle.display(), csv.display());
    Ok(trace)
}
