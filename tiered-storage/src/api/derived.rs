//! Buffers whose bytes are parts of other buffers' files.

use std::ops::Range;

use crate::{
    Buffer, Error, Result, Store,
    file::{FileCopy, Rows},
    scheduler::Origin,
};

impl Buffer {
    /// A [derived buffer](Store#derived-buffers) of a range of this one's bytes.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the range doesn't lie within the buffer, or the buffer's bytes aren't in
    /// a file that the store was lent.
    pub fn slice(&self, range: Range<usize>) -> Result<Self> {
        let (copy, name) = self.lent_copy()?;
        if range.start > range.end || range.end > self.len() {
            let len = self.len();
            return Err(Error::Invalid(format!(
                "{range:?} isn't a range of {name}, which has {len} bytes"
            )));
        }
        let store = Store::new(self.runtime().clone());
        store.derive(&format!("{name}[{range:?}]"), copy.part(range))
    }

    /// Its copy in lent files, and its name.
    pub(crate) fn lent_copy(&self) -> Result<(FileCopy, String)> {
        self.runtime().check_process()?;
        self.runtime().lock().lent_copy(self.id())
    }
}

/// # Derived buffers
///
/// [`Tensor::slice`](crate::Tensor::slice), [`Buffer::slice`] and the calls below make a buffer of
/// bytes that lie in a checkpoint or a lent file, and read none of them. Those files are the new
/// buffer's bottom tier. A load reads the buffer's own bytes and any short gaps between them. In a
/// file from [`save`](Self::save), it also reads the rest of each checksummed range that it
/// touches.
///
/// A derived buffer is a buffer like any other, and can be derived from in turn. It shares nothing
/// with the buffers that it was made from: a write to one, or its drop, leaves the others as they
/// were.
impl Store {
    /// A derived buffer of the bytes of `parts`, which are buffers or tensors, end to end.
    ///
    /// ```no_run
    /// # use tiered_storage::{Device, Store};
    /// let store = Store::builder(&Device::auto()?).device_budget(8 << 30).build()?;
    /// let model = store.open_checkpoint("qwen/")?;
    /// let experts = store.concat((0..128).map(|n| &model[&format!("experts.{n}.up.weight")]))?;
    /// # Ok::<(), tiered_storage::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if a part belongs to another store, or its bytes aren't in a file that the
    /// store was lent.
    pub fn concat(&self, parts: impl IntoIterator<Item = impl AsRef<Buffer>>) -> Result<Buffer> {
        let (mut copies, mut first) = (Vec::new(), None);
        for part in parts {
            self.runtime().ids([part.as_ref()])?;
            let (copy, name) = part.as_ref().lent_copy()?;
            first.get_or_insert(name);
            copies.push(copy);
        }
        let name = joined_name(first.as_deref(), copies.len());
        self.derive(&name, side_by_side(copies, 1)?)
    }

    pub(crate) fn derive(&self, name: &str, copy: FileCopy) -> Result<Buffer> {
        self.add_buffer(copy.len(), Some(name), Origin::File(copy))
    }
}

impl AsRef<Self> for Buffer {
    fn as_ref(&self) -> &Self {
        self
    }
}

pub(crate) fn joined_name(first: Option<&str>, count: usize) -> String {
    match first {
        Some(first) if count > 1 => format!("{first} and {} more", count - 1),
        first => first.unwrap_or("a join of nothing").to_owned(),
    }
}

/// Treats each copy as `count` equal rows, and joins their first rows, then their second, and so
/// on.
pub(crate) fn side_by_side(copies: Vec<FileCopy>, count: usize) -> Result<FileCopy> {
    let total = copies.iter().map(|it| it.len() as u128).sum::<u128>();
    let Ok(total) = isize::try_from(total).map(isize::cast_unsigned) else {
        return Err(Error::Invalid(format!("{total} bytes is more than a buffer can hold")));
    };
    let count = count.max(1);
    let place = |at: &mut usize, copy: FileCopy| {
        let len = copy.len() / count;
        let rows = Rows::new(len, count, (0, len), (*at, total / count));
        *at += len;
        Some(rows.map(|rows| (copy, rows)))
    };
    Ok(FileCopy::derived(total, copies.into_iter().scan(0, place).flatten()))
}
