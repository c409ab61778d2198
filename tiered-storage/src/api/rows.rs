//! Reading scattered rows of a buffer, such as those of an embedding table.

use std::ops::Range;

use crate::{
    Buffer, Error, Pending, Result, Tier,
    copy::{BufferCopy, Space, coded::Form},
    transfer::{spread::Joint, trace},
};

/// About so many stored bytes are in flight at once.
const WINDOW: usize = 32 << 20;
/// A read takes no further row once it is this long.
const LONGEST: usize = 4 << 20;

/// Rows that are read as one range, since each alone would read some of the same stored bytes.
struct Run {
    /// Their places in the order of the rows' starts.
    rows: Range<usize>,
    plain: Range<usize>,
    stored: Range<usize>,
}

impl Buffer {
    /// Reads one row from each byte offset in `starts`, and lays the rows end to end in `out`. Each
    /// row has `out.len() / starts.len()` bytes. Rows may come in any order, and may overlap. As
    /// [`read_into`](Self::read_into), it blocks and needs no budget.
    ///
    /// Many rows are in flight at once. From a coded copy, the call reads each block of 32 KiB that
    /// holds a part of a row. From a file with checksums, such as a spill file, it reads each such
    /// MiB.
    ///
    /// ```
    /// # use tiered_storage::{Device, Store};
    /// # let store = Store::builder(&Device::host()).host_budget(1 << 20).build()?;
    /// let table = store.buffer(8)?;
    /// table.write_from(b"aabbccdd")?;
    /// let mut rows = [0; 4];
    /// table.read_rows_into(&[6, 2], &mut rows)?;
    /// assert_eq!(&rows, b"ddbb");
    /// # Ok::<(), tiered_storage::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if `out` doesn't divide into that many rows or one ends beyond the buffer,
    /// and those of `read_into`.
    pub fn read_rows_into(&self, starts: &[usize], out: &mut [u8]) -> Result<()> {
        let len = self.row_len(starts, out.len())?;
        let runtime = self.runtime();
        let borrowed = self.wait_to_borrow()?;
        let copy = &borrowed.copies[0];
        if let (Space::File(file), None) = (&copy.space, &copy.code)
            && let Some(rows) = file.rows_if_derived(starts, len)
        {
            return borrowed.read_into(&BufferCopy::on_disk(Space::File(rows), out.len()), 0, out);
        }
        let _span = trace::span(Some(copy.tier()), Tier::Host, out.len(), 1, "read");

        let mut order: Vec<_> = (0..starts.len()).filter(|_| len > 0).collect();
        order.sort_unstable_by_key(|&row| starts[row]);
        let mut runs = runs_of(copy, order.iter().map(|&row| starts[row]..starts[row] + len));
        while !runs.is_empty() {
            let (mut batch, mut stored) = (Vec::new(), 0);
            while let Some(run) = runs.pop_if(|_| stored < WINDOW) {
                stored += run.stored.len();
                batch.push((vec![0u8; run.plain.len()], run));
            }
            let (pending, completer) = Pending::channel();
            let joint = Joint::new(true, |outcome| completer.complete(outcome));
            for (bytes, run) in batch.iter_mut().rev() {
                let target = BufferCopy::of_host(bytes.as_mut_ptr(), bytes.len());
                // SAFETY: the borrow and `batch` are held until the wait, which is for the joint's end.
                unsafe { runtime.read_part(copy, run.plain.clone(), target, joint.clone()) };
            }
            drop(joint);
            pending.wait()?;
            for (bytes, run) in &batch {
                for &row in &order[run.rows.clone()] {
                    let from = starts[row] - run.plain.start;
                    out[row * len..][..len].copy_from_slice(&bytes[from..][..len]);
                }
            }
            if copy.tier() != Tier::Host {
                let plain = batch.iter().map(|(bytes, _)| bytes.len()).sum();
                runtime.lock().count_moved(copy.tier(), Tier::Host, plain, stored);
            }
        }
        Ok(())
    }

    fn row_len(&self, starts: &[usize], total: usize) -> Result<usize> {
        let (id, count) = (self.id(), starts.len());
        let len = total.checked_div(count).unwrap_or(0);
        if len * count != total {
            return Err(Error::Invalid(format!("{total} bytes don't divide into {count} rows")));
        }
        match starts.iter().find(|start| start.checked_add(len).is_none_or(|end| end > self.len()))
        {
            Some(start) => Err(Error::Invalid(format!(
                "can't read a row of {len} bytes from byte {start} of {id}, which has {}",
                self.len()
            ))),
            None => Ok(len),
        }
    }
}

/// Joins rows, which come in the order of their starts. The last run comes first.
fn runs_of(copy: &BufferCopy, rows: impl Iterator<Item = Range<usize>>) -> Vec<Run> {
    let mut runs: Vec<Run> = Vec::new();
    for (place, plain) in rows.enumerate() {
        let stored = stored_for(copy, &plain);
        match runs.last_mut() {
            Some(run)
                if (stored.start < run.stored.end || plain.start == run.plain.end)
                    && run.plain.len() < LONGEST =>
            {
                (run.rows.end, run.plain.end, run.stored.end) = (place + 1, plain.end, stored.end);
            }
            _ => runs.push(Run { rows: place..place + 1, plain, stored }),
        }
    }
    runs.reverse();
    runs
}

/// The stored bytes that must be read to get those plain ones.
fn stored_for(copy: &BufferCopy, plain: &Range<usize>) -> Range<usize> {
    let stored = match &copy.code {
        Some(recipe) => Form::Plain.source_of(recipe.layout(), plain),
        None => plain.clone(),
    };
    match &copy.space {
        Space::File(file) => file.widen(&stored),
        _ => stored,
    }
}
