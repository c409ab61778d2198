//! One case. Every form of the call, in every job, takes turns; each side's best form stands for it.

use std::time::{Duration, Instant};

use super::{
    cores::Placement,
    job::Job,
    work::{MOST_BYTES, Operation, Work},
};
use crate::{
    Result,
    harness::{Comparison, Samples, Settings, Unit},
};

/// How long a sample should take, untimed steps included.
const SAMPLE: Duration = Duration::from_millis(4);
/// The same for ranks that share cores, where it must span many of the scheduler's slices.
const CROWDED_SAMPLE: Duration = Duration::from_millis(60);
/// In the second half of a case's time, a form sits out once its best sample is this many times the
/// worst of another on its side.
const BEATEN: f64 = 1.25;

/// One way for one job to do the work.
struct Form {
    job: usize,
    operation: &'static str,
    in_place: bool,
    repeats: usize,
    figures: Vec<f64>,
    beaten: bool,
}

impl Form {
    fn is_ours(&self) -> bool {
        self.job == 0
    }

    fn samples(&self) -> Samples {
        Samples::new(self.figures.clone())
    }

    fn beats(&self, other: &Self) -> bool {
        let far_ahead = |own: &f64| other.figures.iter().all(|&theirs| own * BEATEN < theirs);
        self.is_ours() == other.is_ours() && self.figures.iter().all(far_ahead)
    }
}

struct Race<'a> {
    jobs: Vec<&'a mut Job>,
    work: Work,
    sample: Duration,
    /// Repeats are a multiple of this.
    step: usize,
}

impl Race<'_> {
    /// Returns the slowest rank's mean, and fits the form's next sample to the time wanted.
    fn sample(&mut self, form: &mut Form) -> Result<f64> {
        let Form { operation, repeats, .. } = *form;
        let (whole, in_place) = (self.work.whole, u8::from(form.in_place));
        // One untimed repeat wins the caches back from the job that ran last, if the data fits them.
        let lead_in = u8::from(self.work.bytes() < MOST_BYTES);
        let order = format!("{operation} {whole} {in_place} {lead_in} {repeats}");
        let start = Instant::now();
        let figure = self.jobs[form.job].ask_all(&order)?;
        let fitting = repeats as u128 * self.sample.as_nanos() / start.elapsed().as_nanos().max(1);
        form.repeats = usize::try_from(fitting)?.max(1).next_multiple_of(self.step);
        Ok(figure)
    }

    fn warm_up(&mut self, form: &mut Form) -> Result {
        let start = Instant::now();
        while start.elapsed() < 2 * self.sample {
            self.sample(form)?;
        }
        Ok(())
    }

    fn describe(&self, form: &Form) -> String {
        let mut text = self.jobs[form.job].name().to_owned();
        if self.work.operation.can_be_out_of_place() {
            text += if form.in_place { ", in place" } else { ", out of place" };
        }
        text + if form.operation.ends_with("-v") { ", with counts" } else { "" }
    }
}

/// The first of `jobs` is ours.
pub(crate) fn run(
    settings: &Settings,
    placement: &Placement,
    jobs: Vec<&mut Job>,
    work: Work,
) -> Result<Comparison> {
    // Each rank is the root equally often in a sample, unless one call fills it.
    let rotates = work.operation == Operation::Broadcast && work.bytes() >= super::LARGE;
    let step = if rotates && work.bytes() < MOST_BYTES { placement.ranks() } else { 1 };
    let sample = if placement.is_crowded() { CROWDED_SAMPLE } else { SAMPLE };
    let mut forms = forms(work.operation, jobs.len(), step);
    let mut race = Race { jobs, work, sample, step };
    forms.iter_mut().try_for_each(|form| race.warm_up(form))?;

    let (least, most, time) = if settings.quick { (3, 7, 200) } else { (5, 21, 500) };
    let start = Instant::now();
    for round in 1..=most {
        for form in forms.iter_mut().filter(|form| !form.beaten) {
            let figure = race.sample(form)?;
            form.figures.push(figure);
        }
        // An odd count makes the median a figure that was seen.
        if round >= least && round % 2 == 1 && start.elapsed().as_millis() >= time {
            break;
        }
        if round > least / 2 && start.elapsed().as_millis() >= time / 2 {
            for at in 0..forms.len() {
                forms[at].beaten |= forms.iter().any(|it| !it.beaten && it.beats(&forms[at]));
            }
        }
    }

    if settings.each_form {
        for form in &forms {
            println!("{:>54.2}  {}", form.samples().median(), race.describe(form));
        }
    }
    let best = |ours: bool| {
        let side = forms.iter().filter(|form| form.is_ours() == ours && !form.beaten);
        side.min_by(|a, b| a.samples().median().total_cmp(&b.samples().median()))
    };
    let ours = best(true).ok_or("our side has no figure")?;
    let (peer, theirs) = match best(false) {
        Some(form) => (race.describe(form), form.samples()),
        None => ("none".into(), Samples::new(vec![f64::NAN])),
    };
    Ok(Comparison { unit: Unit::MICROSECONDS, ours: ours.samples(), peer, theirs })
}

fn forms(operation: Operation, jobs: usize, repeats: usize) -> Vec<Form> {
    let mut forms = Vec::new();
    for in_place in [true].into_iter().chain(operation.can_be_out_of_place().then_some(false)) {
        for job in 0..jobs {
            let names = if job == 0 { vec![operation.name()] } else { operation.names_in_mpi() };
            forms.extend(names.into_iter().map(|operation| Form {
                job,
                operation,
                in_place,
                repeats,
                figures: Vec::new(),
                beaten: false,
            }));
        }
    }
    forms
}
