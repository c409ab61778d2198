//! Feeds a parser mutations of valid inputs, through mutatis. This is for memlane's own tests, and may change.
//!
//! A run fails, and shows the shrunk input, if the check panics, hangs or allocates much. By default it tries
//! the same few thousand inputs each time. With `MEMLANE_FUZZ_SECONDS` it tries new ones for that long.

mod allocator;
mod pieces;

use std::{
    env,
    hash::{BuildHasher, RandomState},
    io::{self, Write},
    process,
    sync::{
        Mutex,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

use mutatis::check::{Check, CheckError};

use crate::sync::lock;
pub use allocator::Allocator;
use pieces::{Format, Piece};

/// Each round starts from a sample again, since an input that has changed much is only ever refused.
const QUICK_ROUNDS: usize = 1000;
const MUTATIONS_IN_A_ROUND: usize = 3;
const SHRINKING_STEPS: usize = 200;
const LARGEST_ALLOCATION: usize = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(60);

/// Mutates bytes and aligned numbers. `check` says whether the parser accepted the input.
pub fn bytes(samples: &[impl AsRef<[u8]>], check: impl FnMut(&[u8]) -> bool) {
    run(&Vec::from_iter(samples.iter().map(AsRef::as_ref)), Format::Binary, check);
}

/// Mutates words, numbers and punctuation. `check` says whether the parser accepted the input.
pub fn text(samples: &[impl AsRef<str>], mut check: impl FnMut(&str) -> bool) {
    let samples = Vec::from_iter(samples.iter().map(|it| it.as_ref().as_bytes()));
    run(&samples, Format::Text, |input| check(&String::from_utf8_lossy(input)));
}

/// Cuts an input, or pads it with zeros, for a parser of a fixed length.
pub fn fitted<const N: usize>(input: &[u8]) -> [u8; N] {
    std::array::from_fn(|at| input.get(at).copied().unwrap_or(0))
}

fn run(samples: &[&[u8]], format: Format, mut check: impl FnMut(&[u8]) -> bool) {
    assert!(allocator::is_installed(), "make `fuzz::Allocator` the global allocator");
    let seconds = env::var("MEMLANE_FUZZ_SECONDS").ok();
    let seconds = seconds.map(|it| it.parse::<u64>().expect("MEMLANE_FUZZ_SECONDS is a number"));
    let (seed, started) = (seconds.map_or(0, |it| RandomState::new().hash_one(it)), Instant::now());
    let goes_on = |&round: &usize| {
        seconds.map_or(round < QUICK_ROUNDS, |seconds| started.elapsed().as_secs() < seconds)
    };
    let (current, mut tried, mut accepted) = (&Mutex::default(), 0u64, 0u64);
    thread::scope(|scope| {
        let (_running, ended) = mpsc::channel();
        scope.spawn(move || watch(current, &ended));
        let mut property = |pieces: &Vec<Piece>| {
            let input = pieces.concat();
            *lock(current) = Some((Instant::now(), input.clone()));
            let (is_accepted, largest) = allocator::largest_in(|| check(&input));
            if largest > LARGEST_ALLOCATION {
                return Err(format!("allocated {largest} bytes"));
            }
            if samples.contains(&&input[..]) {
                return is_accepted.then_some(()).ok_or("a sample was refused".into());
            }
            (tried, accepted) = (tried + 1, accepted + u64::from(is_accepted));
            Ok(())
        };
        for round in (0..).take_while(goes_on) {
            let split = |sample: &&[u8]| format.split(sample, round / samples.len());
            let known = Vec::from_iter(samples.iter().flat_map(split));
            let start = split(&samples[round % samples.len()]);
            let outcome = Check::new()
                .seed(seed.wrapping_add(round as u64))
                .iters(MUTATIONS_IN_A_ROUND)
                .max_shrink_iters(SHRINKING_STEPS)
                .run_with(pieces::mutator(format, &known), [start], &mut property);
            if let Err(CheckError::Failed(failure)) = &outcome {
                panic!("b\"{}\": {}", failure.value.concat().escape_ascii(), failure.message);
            }
            outcome.expect("an input can be mutated");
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

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    /// A length of four bytes, and that many more.
    const RECORD: &[u8] = b"\x05\0\0\0hello";

    #[test]
    #[should_panic = "allocated"]
    fn a_parser_that_trusts_a_length_is_caught() {
        bytes(&[RECORD], |input| {
            let len = u32::from_le_bytes(fitted(input)) as usize;
            black_box(Vec::<u8>::with_capacity(len.min(8 << 20)));
            input.len() == len + 4
        });
    }

    #[test]
    #[should_panic = "b\"\": <panicked>"]
    fn a_parser_that_reads_past_the_end_is_caught_and_its_input_shrunk() {
        bytes(&[RECORD], |input| input[..4] == RECORD[..4]);
    }

    #[test]
    #[should_panic = "<panicked>"]
    fn a_parser_that_overflows_at_one_number_is_caught() {
        text(&["first=3, last=9"], |input| {
            let last = input.rsplit_once("last=").and_then(|(_, it)| it.parse::<u64>().ok());
            last.map(|last| last.strict_add(1)).is_some()
        });
    }
}
