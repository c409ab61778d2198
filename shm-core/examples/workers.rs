//! A parent shares an array with three worker processes, each of which sums a third of it.

use std::{env, error::Error, process::Command, sync::atomic::Ordering::SeqCst, time::Duration};

use shm_core::Segment;

const WORKERS: u32 = 3;
const SHARE: usize = 1 << 20;
/// The total is an atomic at offset 0, and the array follows it.
const ARRAY: usize = 64;

fn main() -> Result<(), Box<dyn Error>> {
    if let [_, name, rank] = &env::args().collect::<Vec<_>>()[..] {
        let (segment, mut share) = (Segment::attach(name, Duration::from_secs(5))?, vec![0; SHARE]);
        segment.read(ARRAY + rank.parse::<usize>()? * SHARE, &mut share)?;
        segment.atomic_u64(0)?.fetch_add(share.into_iter().map(u64::from).sum(), SeqCst);
        return Ok(());
    }

    let array = vec![2; WORKERS as usize * SHARE];
    // The third worker removes the name. If this process is killed first, `sweep` does.
    let segment = Segment::builder(ARRAY + array.len()).expect_peers(WORKERS).create()?;
    segment.write(ARRAY, &array)?;
    let (program, name) = (env::current_exe()?, segment.name().ok_or("it has a name")?);
    let start = |rank: u32| Command::new(&program).args([name, &rank.to_string()]).spawn();
    for mut worker in (0..WORKERS).map(start).collect::<Result<Vec<_>, _>>()? {
        assert!(worker.wait()?.success());
    }

    let total = segment.atomic_u64(0)?.load(SeqCst);
    assert_eq!(total, 2 * array.len() as u64);
    println!("the workers summed to {total}, and {} holder is left", segment.holders()?);
    Ok(())
}
