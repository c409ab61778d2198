//! Prints a line for each check, and a verdict at the end.

use std::time::Instant;

use crate::Result;

pub(super) struct Report {
    start: Instant,
    step: &'static str,
    passed: usize,
    skipped: usize,
    failed: Vec<String>,
}

impl Report {
    pub(super) fn new() -> Self {
        Self { start: Instant::now(), step: "", passed: 0, skipped: 0, failed: Vec::new() }
    }

    pub(super) fn begin_step(&mut self, step: &'static str) {
        self.step = step;
    }

    /// Returns what the check made, if it passed.
    pub(super) fn check<T>(&mut self, what: &str, check: impl FnOnce() -> Result<T>) -> Option<T> {
        let (name, start) = (format!("{}: {what}", self.step), Instant::now());
        let outcome = check();
        let verdict = if outcome.is_ok() { "ok" } else { "FAILED" };
        println!("{verdict:7} {:6.1} s  {name}", start.elapsed().as_secs_f64());
        match &outcome {
            Ok(_) => self.passed += 1,
            Err(error) => {
                eprintln!("{error}");
                self.failed.push(name);
            }
        }
        outcome.ok()
    }

    pub(super) fn skip(&mut self, reason: &str) {
        self.skipped += 1;
        println!("{:17} {}: {reason}", "SKIPPED", self.step);
    }

    pub(super) fn finish(self) -> Result {
        println!();
        self.failed.iter().for_each(|name| println!("FAILED {name}"));
        let Self { passed, skipped, .. } = self;
        let (failed, seconds) = (self.failed.len(), self.start.elapsed().as_secs());
        println!("{passed} passed, {failed} failed, {skipped} skipped, in {seconds} s");
        if failed == 0 { Ok(()) } else { Err("some checks failed".into()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_failed_check_fails_the_run() {
        let mut report = Report::new();
        assert_eq!(report.check::<u8>("breaks", || Err("broken".into())), None);
        assert_eq!(report.check("works", || Ok(7)), Some(7));
        assert!(report.finish().is_err());
    }
}
