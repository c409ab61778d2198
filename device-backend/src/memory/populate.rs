//! Faults in the pages of new memory, on many cores.
//!
//! The kernel zeroes each page, and one core does that at a sixth of the speed of a GPU's link. So
//! helper threads work through a queue of ranges, oldest first and in steps, and exit when it is empty.
//! The thread that owns a range does whatever steps are left, so the range completes even with no
//! helper.

use std::{
    collections::VecDeque,
    io,
    num::NonZero,
    ops::Range,
    ptr,
    sync::{Arc, Mutex, OnceLock, PoisonError, RwLock},
    thread,
};

use super::mapping::{HUGE_PAGE, page_size};
use crate::{
    Error, Result,
    device::numa::Node,
    process::limits::{Commitment, refused},
    sync::lock,
};

/// The bytes of one step, few enough that many threads can work on one slab.
const STEP: usize = 2 * HUGE_PAGE;
/// The queued bytes that justify one helper. For fewer, a thread costs more than it saves.
const LEAST_SHARE: usize = 2 * STEP;
/// This many helpers and a range's owner use up about all the memory bandwidth of a socket.
const MOST_HELPERS: usize = 15;

/// A queue of ranges, and the threads that work through it.
#[derive(Debug, Default)]
pub(crate) struct Helpers {
    queue: Mutex<Queue>,
    /// The most helpers to start. It is cached, since counting the cores reads files.
    most: OnceLock<usize>,
    node: Option<Node>,
}

#[derive(Debug, Default)]
struct Queue {
    jobs: VecDeque<Arc<Job>>,
    /// The sum of their lengths.
    bytes: usize,
    threads: usize,
}

#[derive(Debug)]
struct Job {
    base: usize,
    len: usize,
    commitment: Commitment,
    /// Whether helpers may touch the range. Each holds this for reading during a step.
    is_open: RwLock<bool>,
    failure: OnceLock<io::Error>,
}

/// A range that is getting its pages. Once this is gone, no helper touches the range.
#[derive(Debug)]
pub(crate) struct Populating(Arc<Job>);

impl Helpers {
    pub(crate) fn on(node: Option<&Node>) -> Arc<Self> {
        Arc::new(Self { node: node.cloned(), ..Self::default() })
    }

    /// # Safety
    ///
    /// The range is page-aligned, writable and still zero. It stays so, and nothing else uses it,
    /// until the result has been finished or dropped.
    pub(crate) unsafe fn start(self: &Arc<Self>, base: *mut u8, len: usize) -> Populating {
        let job = Arc::new(Job {
            base: base.expose_provenance(),
            len,
            commitment: Commitment::in_steps_of(len, STEP),
            is_open: RwLock::new(true),
            failure: OnceLock::new(),
        });
        let missing = self.add(&job);
        let started = (0..missing).take_while(|_| self.start_thread().is_ok()).count();
        lock(&self.queue).threads -= missing - started;
        Populating(job)
    }

    /// Queues a job. Returns how many more threads to start, and counts them as started.
    fn add(&self, job: &Arc<Job>) -> usize {
        let mut queue = lock(&self.queue);
        // Drop the jobs that their owners have finished, which would pile up if no helper is running.
        while queue.jobs.front().is_some_and(|it| Arc::strong_count(it) == 1) {
            queue.pop();
        }
        queue.jobs.push_back(job.clone());
        queue.bytes += job.len;
        let wanted = match queue.bytes / LEAST_SHARE {
            0 => 0,
            shares => shares.min(*self.most.get_or_init(spare_cores)),
        };
        let missing = wanted.saturating_sub(queue.threads);
        queue.threads += missing;
        missing
    }

    fn start_thread(self: &Arc<Self>) -> io::Result<()> {
        let this = self.clone();
        thread::Builder::new().name("memlane-pages".into()).spawn(move || this.work()).map(drop)
    }

    fn work(&self) {
        self.node.iter().for_each(Node::take_this_thread);
        let mut done = None;
        while let Some(job) = self.next(done.as_ref()) {
            while job.help() {}
            done = Some(job);
        }
    }

    /// Returns the oldest job other than `done`. If there is none, the calling helper is counted as
    /// exited.
    fn next(&self, done: Option<&Arc<Job>>) -> Option<Arc<Job>> {
        let mut queue = lock(&self.queue);
        if queue.jobs.front().zip(done).is_some_and(|(first, done)| Arc::ptr_eq(first, done)) {
            queue.pop();
        }
        queue.threads -= usize::from(queue.jobs.is_empty());
        queue.jobs.front().cloned()
    }
}

impl Queue {
    fn pop(&mut self) {
        self.bytes -= self.jobs.pop_front().map_or(0, |job| job.len);
    }
}

fn spare_cores() -> usize {
    (thread::available_parallelism().map_or(1, NonZero::get) - 1).min(MOST_HELPERS)
}

impl Job {
    /// Does one step, and returns whether a helper should try another.
    fn help(&self) -> bool {
        let is_open = self.is_open.read().unwrap_or_else(PoisonError::into_inner);
        let step = is_open.then(|| self.commitment.next_step_if_roomy()).flatten();
        // SAFETY: the job is open, and the step is this thread's alone.
        step.is_some_and(|step| unsafe { self.take(step) })
    }

    /// Faults in the pages of one step, and returns whether all steps so far have succeeded.
    ///
    /// # Safety
    ///
    /// The job is open and stays so, and the step came from its commitment.
    unsafe fn take(&self, step: Range<usize>) -> bool {
        let start = ptr::with_exposed_provenance_mut(self.base + step.start);
        // SAFETY: the step lies in the range that `start` was promised, and no other thread has it.
        if let Err(error) = unsafe { populate(start, step.len()) } {
            let _ = self.failure.set(error);
        }
        self.failure.get().is_none()
    }

    /// Waits for the steps under way.
    fn close(&self) {
        *self.is_open.write().unwrap_or_else(PoisonError::into_inner) = false;
    }
}

impl Populating {
    /// Returns when every page is there.
    pub(crate) fn finish(self) -> Result<()> {
        let job = &self.0;
        let lack = |free| Error::OutOfMemory { kind: "host", asked: job.len as u64, free };
        while let Some(step) = job.commitment.next_step().map_err(|it| lack(Some(it.free)))? {
            // SAFETY: only this value closes the job.
            if !unsafe { job.take(step) } {
                break;
            }
        }
        job.close();
        job.failure.get().map_or(Ok(()), |error| Err(refused("madvise", job.len, error)))
    }
}

impl Drop for Populating {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// Faults in a range's pages now, while running out of memory can still be reported as an error.
///
/// # Safety
///
/// The range is page-aligned, writable and still zero, and nothing else uses it.
pub(crate) unsafe fn commit(base: *mut u8, len: usize) -> Result<()> {
    // SAFETY: the caller's promise, which lasts until this returns.
    unsafe { Helpers::on(None).start(base, len) }.finish()
}

/// # Safety
///
/// As for [`commit`].
unsafe fn populate(start: *mut u8, len: usize) -> io::Result<()> {
    // SAFETY: each byte is in the caller's range, and is zero already.
    let touch =
        |stride| (0..len).step_by(stride).for_each(|at| unsafe { start.add(at).write_volatile(0) });
    // `MADV_POPULATE_WRITE` holds the process's `mmap_lock` while it zeroes pages. Any thread that maps
    // memory would wait for it, and all helpers would then wait for that thread. From Linux 6.4 on, a
    // page fault locks only its own mapping. So fault the huge pages in by writing, and leave only
    // small pages to the advice.
    touch(HUGE_PAGE);
    // SAFETY: this advice changes no contents.
    while unsafe { libc::madvise(start.cast(), len, libc::MADV_POPULATE_WRITE) } != 0 {
        let error = io::Error::last_os_error();
        match error.raw_os_error() {
            Some(libc::EINTR) => {}
            // Linux before 5.14
            Some(libc::EINVAL) => {
                touch(page_size());
                break;
            }
            _ => return Err(error),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        Device,
        memory::mapping::Mapping,
        testing::{skip, with_memory_limit},
    };

    const LEN: usize = 4 * LEAST_SHARE + 12_345;

    fn helpers(most: usize) -> Arc<Helpers> {
        Arc::new(Helpers { most: most.into(), ..Helpers::default() })
    }

    fn start(helpers: &Arc<Helpers>, mapping: &Mapping, len: usize) -> Populating {
        // SAFETY: each test's mappings are new, and outlive the result.
        unsafe { helpers.start(mapping.base().as_ptr(), len) }
    }

    fn missing_pages(mapping: &Mapping) -> usize {
        let mut pages = vec![0; LEN.div_ceil(page_size())];
        // SAFETY: the list has a byte for each of the mapping's pages.
        let result =
            unsafe { libc::mincore(mapping.base().as_ptr().cast(), LEN, pages.as_mut_ptr()) };
        assert_eq!(result, 0);
        pages.iter().filter(|&page| page & 1 == 0).count()
    }

    fn wait_until_idle(helpers: &Helpers) {
        while lock(&helpers.queue).threads > 0 {
            thread::yield_now();
        }
    }

    #[test]
    fn every_page_is_there_at_the_end_with_any_number_of_helpers() -> Result<()> {
        for (most, advice) in [0, 1, 5].into_iter().flat_map(|most| {
            [libc::MADV_HUGEPAGE, libc::MADV_NOHUGEPAGE].map(|advice| (most, advice))
        }) {
            let mapping = Mapping::new(LEN)?;
            // SAFETY: the range is the mapping's, and neither advice changes its contents.
            unsafe { libc::madvise(mapping.base().as_ptr().cast(), LEN, advice) };
            start(&helpers(most), &mapping, LEN).finish()?;
            assert_eq!(missing_pages(&mapping), 0, "with {most} helpers");
        }
        Ok(())
    }

    #[test]
    fn helpers_work_ahead_of_the_owner_and_then_end() -> Result<()> {
        if Device::host().memory_info()?.free < 1 << 30 {
            skip("helpers stay out of so little memory");
            return Ok(());
        }
        let (helpers, mappings) = (helpers(3), [Mapping::new(LEN)?, Mapping::new(LEN)?]);
        let _jobs = mappings.each_ref().map(|it| start(&helpers, it, LEN));
        wait_until_idle(&helpers);
        assert_eq!(mappings.each_ref().map(missing_pages), [0, 0]);
        assert_eq!(lock(&helpers.queue).bytes, 0);
        Ok(())
    }

    #[test]
    fn a_range_that_is_given_up_is_touched_no_more() -> Result<()> {
        let helpers = helpers(3);
        for _ in 0..20 {
            let mapping = Mapping::new(LEN)?;
            drop(start(&helpers, &mapping, LEN));
            let missing = missing_pages(&mapping);
            wait_until_idle(&helpers);
            assert_eq!(missing_pages(&mapping), missing);
        }
        Ok(())
    }

    #[test]
    fn many_helpers_on_many_ranges_end_at_the_limit_with_an_error() -> Result<()> {
        const LIMIT: usize = 384 << 20;
        if !with_memory_limit(LIMIT) {
            return Ok(());
        }
        let helpers = helpers(MOST_HELPERS);
        let mappings = (0..200).map(|_| Mapping::new(STEP)).collect::<Result<Vec<_>>>()?;
        let jobs: Vec<_> = mappings.iter().map(|it| start(&helpers, it, STEP)).collect();
        wait_until_idle(&helpers);
        // They leave the last of the memory to the owner, who takes one step at a time.
        assert!(Device::host().memory_info()?.free > 128 << 20);
        let given = jobs.into_iter().filter_map(|job| job.finish().ok()).count() * STEP;
        assert!((LIMIT * 3 / 4..LIMIT).contains(&given), "{given} bytes were given");
        Ok(())
    }

    #[test]
    fn small_ranges_start_no_thread_and_do_not_pile_up() -> Result<()> {
        let helpers = helpers(3);
        for _ in 0..20 {
            let mapping = Mapping::new(STEP)?;
            let job = start(&helpers, &mapping, STEP);
            let queue = lock(&helpers.queue);
            assert_eq!((queue.threads, queue.jobs.len()), (0, 1));
            job.finish()?;
        }
        Ok(())
    }
}
