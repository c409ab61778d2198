//! What every case shares: two sides take turns, and each is judged by its median.

use std::{
    error::Error,
    fmt,
    path::PathBuf,
    time::{Duration, Instant},
};

use device_backend::Device;

use crate::Result;

/// What the command line chose.
pub(crate) struct Settings {
    pub(crate) device: Device,
    /// Where files go.
    pub(crate) dir: PathBuf,
    /// A folder on a tmpfs, which stands for an array of disks.
    pub(crate) ram_dir: PathBuf,
    /// The bytes that a case of `tiers` moves.
    pub(crate) size: usize,
    /// The stores' ring, if not the default.
    pub(crate) ring: Option<u64>,
    pub(crate) traces: Option<PathBuf>,
    pub(crate) quick: bool,
    /// Whether `coll` and `channel` leave their peers out. Their figures are then NaN.
    pub(crate) ours_only: bool,
    /// Whether the MPIs go untuned.
    pub(crate) stock_mpi: bool,
    /// Whether `coll` and `channel` print the forms that lost, too.
    pub(crate) each_form: bool,
}

type Run = Box<dyn FnOnce(&Settings) -> Result<Comparison>>;

pub(crate) struct Case {
    pub(crate) name: String,
    pub(crate) run: Run,
}

impl Case {
    pub(crate) fn new(
        name: impl Into<String>,
        run: impl FnOnce(&Settings) -> Result<Comparison> + 'static,
    ) -> Self {
        Self { name: name.into(), run: Box::new(run) }
    }
}

/// The error of a case that this machine lacks something for. It doesn't fail the run.
#[derive(Debug)]
pub(crate) struct Skipped(pub(crate) String);

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Error for Skipped {}

#[derive(Clone, Copy)]
pub(crate) struct Unit {
    pub(crate) name: &'static str,
    more_is_better: bool,
}

impl Unit {
    pub(crate) const GB_PER_SECOND: Self = Self { name: "GB/s", more_is_better: true };
    pub(crate) const MILLISECONDS: Self = Self { name: "ms", more_is_better: false };
    pub(crate) const MICROSECONDS: Self = Self { name: "us", more_is_better: false };
    pub(crate) const NANOSECONDS: Self = Self { name: "ns", more_is_better: false };
    pub(crate) const BYTES: Self = Self { name: "bytes", more_is_better: false };
}

/// One side of a case: ours, or the peer.
pub(crate) trait Side {
    /// Does the work once and returns its figure. The side holds the clock, so that it can leave
    /// its own preparation out.
    fn round(&mut self) -> Result<f64>;

    /// Checks what the last round produced.
    fn verify(&mut self) -> Result;
}

/// Times `work`, which moves `bytes`. What it returns is dropped after the clock has stopped.
pub(crate) fn gb_per_second<T>(bytes: usize, work: impl FnOnce() -> Result<T>) -> Result<f64> {
    let start = Instant::now();
    let _kept = work()?;
    Ok(bytes as f64 / 1e9 / start.elapsed().as_secs_f64())
}

/// Times `work`, which does `operations`.
pub(crate) fn nanoseconds_each(operations: usize, work: impl FnOnce() -> Result) -> Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_secs_f64() * 1e9 / operations as f64)
}

/// The figures of one side, sorted.
pub(crate) struct Samples(Vec<f64>);

impl Samples {
    pub(crate) fn new(mut figures: Vec<f64>) -> Self {
        figures.sort_by(f64::total_cmp);
        Self(figures)
    }

    pub(crate) fn rounds(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn median(&self) -> f64 {
        self.0[self.0.len() / 2]
    }

    /// The distance from the least to the greatest, as a share of the median.
    pub(crate) fn spread(&self) -> Option<f64> {
        let [least, .., greatest] = self.0[..] else { return None };
        Some((greatest - least) / self.median())
    }
}

pub(crate) struct Comparison {
    pub(crate) unit: Unit,
    pub(crate) ours: Samples,
    pub(crate) peer: String,
    pub(crate) theirs: Samples,
}

impl Comparison {
    /// Above 1 we are ahead.
    pub(crate) fn ratio(&self) -> f64 {
        let ratio = self.ours.median() / self.theirs.median();
        if self.unit.more_is_better { ratio } else { ratio.recip() }
    }
}

/// Warms both sides up, lets them take turns so that a drift in the machine's speed meets both, and
/// verifies both.
pub(crate) fn compare(
    quick: bool,
    unit: Unit,
    ours: &mut dyn Side,
    peer: String,
    theirs: &mut dyn Side,
) -> Result<Comparison> {
    let blame_peer = |error| format!("the peer ({peer}): {error}");
    let start = Instant::now();
    ours.round()?;
    theirs.round().map_err(blame_peer)?;

    let (mut our_figures, mut their_figures) = (Vec::new(), Vec::new());
    for _ in 0..rounds(quick, start.elapsed()) {
        our_figures.push(ours.round()?);
        their_figures.push(theirs.round().map_err(blame_peer)?);
    }
    ours.verify()?;
    theirs.verify().map_err(blame_peer)?;
    let (ours, theirs) = (Samples::new(our_figures), Samples::new(their_figures));
    Ok(Comparison { unit, ours, peer, theirs })
}

/// Short rounds are repeated more often. The count is odd, so the median is a figure that was seen.
pub(crate) fn rounds(quick: bool, one_round: Duration) -> u128 {
    let (least, most, seconds) = if quick { (3, 5, 3) } else { (5, 15, 10) };
    (Duration::from_secs(seconds).as_nanos() / one_round.as_nanos().max(1)).clamp(least, most) | 1
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    struct Scripted<'a> {
        mark: char,
        figures: std::vec::IntoIter<f64>,
        right: bool,
        log: &'a RefCell<String>,
    }

    impl Side for Scripted<'_> {
        fn round(&mut self) -> Result<f64> {
            self.log.borrow_mut().push(self.mark);
            Ok(self.figures.next().unwrap())
        }

        fn verify(&mut self) -> Result {
            if self.right { Ok(()) } else { Err("wrong bytes".into()) }
        }
    }

    fn run(unit: Unit, right: [bool; 2]) -> (Result<Comparison>, String) {
        let log = RefCell::default();
        let side = |mark, figures: [f64; 6], right| Scripted {
            mark,
            figures: Vec::from(figures).into_iter(),
            right,
            log: &log,
        };
        let mut ours = side('o', [900.0, 9.0, 4.0, 1.0, 5.0, 3.0], right[0]);
        let mut theirs = side('t', [0.1, 8.0, 8.0, 8.0, 8.0, 8.0], right[1]);
        (compare(true, unit, &mut ours, "peer".into(), &mut theirs), log.take())
    }

    #[test]
    fn sides_take_turns_and_the_warm_up_is_left_out() {
        let (comparison, order) = run(Unit::GB_PER_SECOND, [true; 2]);
        let comparison = comparison.unwrap();
        assert_eq!(order, "ot".repeat(6));
        assert_eq!((comparison.ours.median(), comparison.ours.spread()), (4.0, Some(2.0)));
        assert_eq!(comparison.ratio(), 0.5);
    }

    #[test]
    fn less_time_is_a_ratio_above_one() {
        let (comparison, _) = run(Unit::MILLISECONDS, [true; 2]);
        assert_eq!(comparison.unwrap().ratio(), 2.0);
    }

    #[test]
    fn a_wrong_result_on_either_side_yields_no_figure() {
        assert!(run(Unit::GB_PER_SECOND, [false, true]).0.is_err());
        assert!(run(Unit::GB_PER_SECOND, [true, false]).0.is_err());
    }
}
