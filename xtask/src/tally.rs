//! Runs test programs, shows their output as it comes, and sums it up at the end.

use std::{
    collections::BTreeSet,
    io::{self, Read, Write},
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use crate::Result;

/// What several test programs reported.
#[derive(Default)]
pub(crate) struct Tally {
    /// How many programs are to run, if the caller said.
    expected: usize,
    programs: Vec<String>,
    /// As the test harness counts, to which a skipped test has passed.
    passed: usize,
    ignored: usize,
    failed: Vec<String>,
    /// The test and its reason.
    skipped: BTreeSet<(String, String)>,
    unbuilt: Vec<String>,
}

impl Tally {
    /// Runs a program that prints as Rust's test harness does.
    pub(crate) fn run_tests(&mut self, name: &str, command: &mut Command) {
        self.run(name, command);
    }

    /// Runs a program that is one test, which passes by exiting with 0.
    pub(crate) fn run_example(&mut self, name: &str, command: &mut Command) {
        self.passed += usize::from(self.run(name, command));
    }

    /// Has the heading of each of the next programs say how far the run is.
    pub(crate) fn expect(&mut self, programs: usize) {
        self.expected = programs;
    }

    /// Notes tests that couldn't even be built.
    pub(crate) fn skip(&mut self, tests: &str, reason: &str) {
        self.unbuilt.push(format!("{tests}: {reason}"));
    }

    pub(crate) fn ignored(&self) -> usize {
        self.ignored
    }

    /// Prints the summary. Fails if a test did, or if there was none.
    pub(crate) fn finish(self) -> Result {
        println!("\n== summary");
        self.programs.iter().for_each(|line| println!("{line}"));
        self.failed.iter().for_each(|test| println!("FAILED {test}"));
        self.skipped.iter().for_each(|(test, reason)| println!("SKIPPED {test}: {reason}"));
        self.unbuilt.iter().for_each(|line| println!("SKIPPED {line}"));
        let skipped = self.skipped.iter().map(|(test, _)| test).collect::<BTreeSet<_>>().len();
        let (passed, failed) = (self.passed.saturating_sub(skipped), self.failed.len());
        println!("{passed} passed, {failed} failed, {skipped} skipped");
        match (self.passed, failed) {
            (0, 0) => Err("no test ran; check the filter".into()),
            (_, 0) => Ok(()),
            _ => Err("some tests failed".into()),
        }
    }

    /// Counts a program that has ended. Says whether it succeeded.
    pub(crate) fn add(&mut self, name: &str, report: Report) -> bool {
        let failed_before = self.failed.len();
        self.read(&report.stdout, &report.stderr);
        // A crash or a build error names no test, and must count all the same.
        if let Some(error) = &report.error
            && self.failed.len() == failed_before
        {
            self.failed.push(format!("{name}: {error}"));
        }
        let verdict = if report.error.is_none() { "ok" } else { "FAILED" };
        self.programs.push(format!("{verdict:6} {:6.1} s  {name}", report.time.as_secs_f64()));
        report.error.is_none()
    }

    fn run(&mut self, name: &str, command: &mut Command) -> bool {
        match self.programs.len() + 1 {
            number if number <= self.expected => {
                println!("\n== {name} ({number} of {})", self.expected)
            }
            _ => println!("\n== {name}"),
        }
        self.add(name, Report::of(command, io::stdout(), io::stderr()))
    }

    fn read(&mut self, stdout: &str, stderr: &str) {
        // The harness closes with `failures:`, their names indented, and a line of counts.
        let mut listed = Vec::new();
        for line in stdout.lines() {
            if line == "failures:" {
                listed.clear();
            } else if let Some(name) = line.strip_prefix("    ") {
                listed.push(name.to_owned());
            } else if let Some(counts) = line.strip_prefix("test result: ") {
                self.passed += count(counts, " passed");
                self.ignored += count(counts, " ignored");
                self.failed.extend(listed.drain(..).take(count(counts, " failed")));
            }
        }
        let skips =
            stderr.lines().filter_map(|line| line.split_once("SKIPPED ")?.1.split_once(": "));
        self.skipped.extend(skips.map(|(test, reason)| (test.to_owned(), reason.to_owned())));
    }
}

/// What one program printed, and how it ended.
#[derive(Default)]
pub(crate) struct Report {
    stdout: String,
    stderr: String,
    error: Option<String>,
    time: Duration,
}

impl Report {
    /// Runs the program, and passes its output on as it comes.
    pub(crate) fn of(command: &mut Command, out: impl Write, err: impl Write + Send) -> Self {
        let (start, mut report) = (Instant::now(), Self::default());
        report.error = report.watch(command, out, err).err().map(|error| error.to_string());
        Self { time: start.elapsed(), ..report }
    }

    fn watch(&mut self, command: &mut Command, out: impl Write, err: impl Write + Send) -> Result {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let (stdout, stderr) = child.stdout.take().zip(child.stderr.take()).ok_or("no pipes")?;
        thread::scope(|scope| {
            scope.spawn(|| self.stderr = relay(stderr, err));
            self.stdout = relay(stdout, out);
        });
        let status = child.wait()?;
        if status.success() { Ok(()) } else { Err(status.to_string().into()) }
    }
}

/// The number that stands before `word`.
fn count(counts: &str, word: &str) -> usize {
    let number = counts.split_once(word).and_then(|(before, _)| before.rsplit(' ').next());
    number.and_then(|number| number.parse().ok()).unwrap_or(0)
}

/// Copies without waiting for the end of a line, so that a test which hangs has shown its name.
fn relay(mut from: impl Read, mut to: impl Write) -> String {
    let (mut all, mut chunk) = (Vec::new(), [0; 8192]);
    while let Ok(len @ 1..) = from.read(&mut chunk) {
        all.extend_from_slice(&chunk[..len]);
        // Even with no one reading our output, the child's pipe must be drained.
        let _ = to.write_all(&chunk[..len]).and_then(|()| to.flush());
    }
    String::from_utf8_lossy(&all).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        command
    }

    #[test]
    fn failures_and_skips_are_read_by_name() {
        let mut tally = Tally::default();
        tally.read(
            "failures:\n\n---- a::b stdout ----\n    indented output\n\nfailures:\n    a::b\n\n\
             test result: FAILED. 12 passed; 1 failed; 2 ignored; 0 measured\n",
            "noise\nSKIPPED c::d: needs a GPU: none found\n",
        );
        assert_eq!((tally.passed, tally.ignored), (12, 2));
        assert_eq!(tally.failed, ["a::b"]);
        assert_eq!(tally.skipped, [("c::d".into(), "needs a GPU: none found".into())].into());
    }

    #[test]
    fn a_program_that_dies_silently_fails_the_run_and_the_next_still_runs() {
        let mut tally = Tally::default();
        tally.run_tests("dies", &mut shell("exit 3"));
        tally.run_example("works", &mut shell("true"));
        assert_eq!((tally.passed, tally.failed.len()), (1, 1));
        assert!(tally.finish().is_err());
    }

    #[test]
    fn a_run_with_no_test_fails() {
        assert!(Tally::default().finish().is_err());
    }
}
