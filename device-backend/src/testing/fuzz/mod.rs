//! Feeds a parser mutations of valid inputs. This is for memlane's own tests, and may change.
//!
//! A run fails, and shows the input, if the check panics, hangs or allocates much. By default it tries
//! the same few thousand inputs each time. With `MEMLANE_FUZZ_SECONDS` it tries new ones for that long.

mod allocator;
mod mutator;

use std::{
    env,
    hash::{BuildHasher, RandomState},
    io::{self, Write},
    panic::{AssertUnwindSafe, catch_unwind},
    process,
    sync::{
        Mutex,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

use crate::sync::lock;
pub use allocator::Allocator;
use mutator::Mutator;

const QUICK_RUN: u64 = 3000;
const LARGEST_ALLOCATION: usize = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(60);
/// How many accepted mutants are kept to be mutated further.
const KEPT: usize = 64;

/// Mutates bytes and aligned numbers. `check` says whether the parser accepted the input.
pub fn bytes(samples: &[impl AsRef<[u8]>], check: impl FnMut(&[u8]) -> bool) {
    run(samples.iter().map(|it| it.as_ref().into()).collect(), Mutator::change_bytes, check);
}

/// Mutates words, numbers and punctuation. `check` says whether the parser accepted the input.
pub fn text(samples: &[impl AsRef<str>], mut check: impl FnMut(&str) -> bool) {
    let samples = samples.iter().map(|it| it.as_ref().into()).collect();
    run(samples, Mutator::change_text, |input| check(&String::from_utf8_lossy(input)));
}

/// Cuts an input, or pads it with zeros, for a parser of a fixed length.
pub fn fitted<const N: usize>(input: &[u8]) -> [u8; N] {
    std::array::from_fn(|at| input.get(at).copied().unwrap_or(0))
}

fn run(
    mut corpus: Vec<Vec<u8>>,
    change: fn(&mut Mutator, &mut Vec<u8>, &[u8]),
    mut check: impl FnMut(&[u8]) -> bool,
) {
    assert!(allocator::is_installed(), "make `fuzz::Allocator` the global allocator");
    let seconds = env::var("MEMLANE_FUZZ_SECONDS").ok();
    let seconds = seconds.map(|it| it.parse::<u64>().expect("MEMLANE_FUZZ_SECONDS is a number"));
    let mut mutator = Mutator::new(seconds.map_or(0, |it| RandomState::new().hash_one(it)));
    let (samples, started, current) = (corpus.len(), Instant::now(), &Mutex::default());
    let (mut tried, mut accepted) = (0, 0);
    thread::scope(|scope| {
        let (_running, ended) = mpsc::channel();
        scope.spawn(move || watch(current, &ended));
        let mut accepts = |input: &[u8]| {
            *lock(current) = Some((Instant::now(), input.to_vec()));
            let (verdict, largest) =
                allocator::largest_in(|| catch_unwind(AssertUnwindSafe(|| check(input))));
            let input = input.escape_ascii();
            let verdict = verdict.unwrap_or_else(|_| panic!("the input was b\"{input}\""));
            assert!(largest <= LARGEST_ALLOCATION, "b\"{input}\" allocated {largest} bytes");
            verdict
        };
        assert!(corpus.iter().all(|sample| accepts(sample)), "a sample was refused");
        while seconds.map_or(tried < QUICK_RUN, |it| started.elapsed().as_secs() < it) {
            // Mutants drift, so half of the picks go back to the samples.
            let among = *mutator.pick(&[samples, corpus.len()]);
            let mut input = mutator.pick(&corpus[..among]).clone();
            for _ in 0..*mutator.pick(&[1, 1, 2, 2, 3, 6]) {
                let donor = mutator.pick(&corpus[..samples]);
                change(&mut mutator, &mut input, donor);
            }
            tried += 1;
            if accepts(&input) {
                accepted += 1;
                if corpus.len() == samples + KEPT {
                    corpus.swap_remove(samples + mutator.below(KEPT));
                }
                corpus.push(input);
            }
        }
    });
    println!("{tried} inputs, of which {accepted} were accepted");
    assert!(0 < accepted && accepted < tried, "the mutations miss the parser");
}

/// Ends the process if one input takes too long, since a thread can't be stopped.
fn watch(current: &Mutex<Option<(Instant, Vec<u8>)>>, ended: &mpsc::Receiver<()>) {
    while ended.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout) {
        if let Some((_, input)) = lock(current).as_ref().filter(|it| it.0.elapsed() > PATIENCE) {
            let _ = writeln!(io::stderr(), "a parser hangs on b\"{}\"", input.escape_ascii());
            process::abort();
        }
    }
}
