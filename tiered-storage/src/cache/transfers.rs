//! The calls that move pages.

use std::sync::mpsc;

use device_backend::{DeviceBuffer, DeviceBufferMut, Event, Stream, drop_later};

use super::{Cache, key::Hash, put::Put, reports::Page};
use crate::{
    Error, Failed, Result, Transfer,
    copy::{BufferCopy, Extent, Space, address_of},
};

/// # Putting and loading
///
/// `spans[i]` lists the pieces of the page of `keys[i]`, end to end. Give the keys of a prefix from its
/// head to its tail: a full cache keeps the earlier ones longer. A transfer hands the pieces back when
/// nothing touches them any more.
impl Cache {
    /// Puts a page under each key, replacing any page that the key had, once the work that is
    /// queued on `stream` has ended.
    ///
    /// The transfer ends as soon as the spans have been read. From then on this process finds the
    /// pages, and others do once they have been written in the background. If it fails, the pages
    /// of some of the first keys may have been put.
    pub fn put<K: AsRef<[u8]>, D: DeviceBuffer + Send + 'static>(
        &self,
        keys: &[K],
        spans: Vec<Vec<D>>,
        stream: &Stream,
    ) -> Transfer<Vec<Vec<D>>> {
        let ready = self.behind(&spans, stream);
        self.transfer(keys, spans, move |cache, hashes, spans| {
            cache.wait_until(ready?)?;
            // SAFETY: the call owns the spans, and earlier work on them has ended.
            unsafe { cache.putting(hashes).run(spans.iter().map(|it| on_device(it)).collect()) }
        })
    }

    /// [`put`](Self::put) from host memory.
    pub fn put_host<K: AsRef<[u8]>, B: AsRef<[u8]> + Send + 'static>(
        &self,
        keys: &[K],
        spans: Vec<Vec<B>>,
    ) -> Transfer<Vec<Vec<B>>> {
        self.transfer(keys, spans, |cache, hashes, spans| {
            let piece = |it: &[u8]| (it.as_ptr(), it.len());
            let page = |pieces: &Vec<B>| on_host(pieces.iter().map(|it| piece(it.as_ref())));
            // SAFETY: the spans are borrowed.
            unsafe { cache.putting(hashes).run(spans.iter().map(page).collect()) }
        })
    }

    /// Puts one page from host memory, and waits until it has been copied.
    pub fn insert(&self, key: impl AsRef<[u8]>, bytes: &[u8]) -> Result<()> {
        self.shared()?;
        let (hashes, source) = ([self.namespace.hash(key.as_ref())], (bytes.as_ptr(), bytes.len()));
        // SAFETY: the bytes are borrowed.
        unsafe { self.putting(&hashes).run(vec![on_host([source])]) }
    }

    /// Copies each key's page into its spans, once the work that is queued on `stream` has ended. When
    /// the transfer has ended, work on any stream sees the bytes.
    ///
    /// If pages are missing or damaged, it loads the others and fails with [`Error::PagesMissing`]. The
    /// spans of a missing page are left as they were. After another error, each holds its old bytes or
    /// its page.
    pub fn load<K: AsRef<[u8]>, D: DeviceBufferMut + Send + 'static>(
        &self,
        keys: &[K],
        spans: Vec<Vec<D>>,
        stream: &Stream,
    ) -> Transfer<Vec<Vec<D>>> {
        let ready = self.behind(&spans, stream);
        self.transfer(keys, spans, move |cache, hashes, spans| {
            cache.wait_until(ready?)?;
            let target =
                |place: usize, len, _: &[u8]| fitting(on_device(&spans[place]), place, len);
            // SAFETY: the call owns the spans, and earlier work on them has ended.
            unsafe { cache.owner.shared.load(hashes, target) }
        })
    }

    /// [`load`](Self::load) into host memory.
    pub fn load_host<K: AsRef<[u8]>, B: AsMut<[u8]> + Send + 'static>(
        &self,
        keys: &[K],
        spans: Vec<Vec<B>>,
    ) -> Transfer<Vec<Vec<B>>> {
        self.transfer(keys, spans, |cache, hashes, spans| {
            let piece = |it: &mut [u8]| (it.as_mut_ptr().cast_const(), it.len());
            let page =
                |pieces: &mut Vec<B>| on_host(pieces.iter_mut().map(|it| piece(it.as_mut())));
            let targets: Vec<_> = spans.iter_mut().map(page).collect();
            let target = |place: usize, len, _: &[u8]| fitting(targets[place].clone(), place, len);
            // SAFETY: the spans are borrowed exclusively.
            unsafe { cache.owner.shared.load(hashes, target) }
        })
    }

    /// Loads one page of any length into a vector, and waits for it.
    pub fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Page>> {
        let mut page = Page::default();
        let target = |_, len, label: &[u8]| {
            page = Page { bytes: vec![0; len], label: label.into() };
            Ok(on_host([(page.bytes.as_mut_ptr().cast_const(), len)]))
        };
        // SAFETY: only the next call of `target` touches the page.
        match unsafe { self.shared()?.load(&[self.namespace.hash(key.as_ref())], target) } {
            Err(Error::PagesMissing { .. }) => Ok(None),
            outcome => outcome.map(|()| Some(page)),
        }
    }

    fn putting<'a>(&'a self, hashes: &'a [Hash]) -> Put<'a> {
        Put { shared: &self.owner.shared, namespace: &self.namespace, label: &self.label, hashes }
    }

    /// An event behind the stream's work, and behind earlier work on the spans.
    fn behind<D: DeviceBuffer>(&self, spans: &[Vec<D>], stream: &Stream) -> Result<Event> {
        let runtime = self.shared()?.store.runtime();
        runtime.check_stream(stream)?;
        for piece in spans.iter().flatten() {
            runtime.check_device(piece.device(), "a span")?;
            piece.order_on(stream)?;
        }
        Ok(stream.record())
    }

    fn wait_until(&self, event: Event) -> Result<()> {
        let (passed, outcome) = mpsc::channel();
        event.after(move |it| _ = passed.send(it));
        Ok(self.owner.shared.deadline().receive(&outcome, "the work on the caller's stream")??)
    }

    fn transfer<T: Send + 'static>(
        &self,
        keys: &[impl AsRef<[u8]>],
        mut spans: Vec<Vec<T>>,
        work: impl FnOnce(&Self, &[Hash], &mut [Vec<T>]) -> Result<()> + Send + 'static,
    ) -> Transfer<Vec<Vec<T>>> {
        let (count, lists) = (keys.len(), spans.len());
        let unequal = format_args!("there are {count} keys, but {lists} lists of spans");
        let checked =
            (count == lists).then_some(()).ok_or_else(|| Error::Invalid(unequal.to_string()));
        if let Err(error) = self.shared().and(checked) {
            return Transfer::ready(Err(Failed::new(error, spans)));
        }
        let (hashes, (transfer, completer)) = (self.namespace.hashes(keys), Transfer::channel());
        let work = move |cache: &Self| (work(cache, &hashes, &mut spans), spans);
        self.call(work, |(outcome, spans)| match outcome {
            _ if completer.is_detached() => drop_later(spans),
            Ok(()) => completer.complete(Ok(spans)),
            Err(error) => completer.complete(Err(Failed::new(error, spans))),
        });
        transfer
    }
}

fn on_device<D: DeviceBuffer>(pieces: &[D]) -> BufferCopy {
    let extent = |it: &D| Extent { start: it.ptr().addr(), len: it.len() };
    BufferCopy::in_pieces(Space::LentDevice, pieces.iter().map(extent))
}

fn on_host(pieces: impl IntoIterator<Item = (*const u8, usize)>) -> BufferCopy {
    let extent = |(ptr, len)| Extent { start: address_of(ptr), len };
    BufferCopy::in_pieces(Space::LentHost, pieces.into_iter().map(extent))
}

fn fitting(target: BufferCopy, place: usize, len: usize) -> Result<BufferCopy> {
    match target.stored_len {
        total if total == len => Ok(target),
        total => Err(Error::Invalid(format!(
            "the page of key {place} has {len} bytes, but its spans have {total}"
        ))),
    }
}
