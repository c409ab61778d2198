//! Pages in their coded form, which is the [code](device_backend::codec) and then the header of each of
//! its blocks. The store's cores do the work.

use std::sync::{Arc, mpsc};

use device_backend::codec::{self, BLOCK, Header, Recipe};

use super::{
    host::{self, Host, HostPage, Room},
    line::Taker,
    record::blocks_for,
};
use crate::{
    Coding, Result,
    copy::{BufferCopy, coded},
    cores::Cores,
    transfer::{on_cpu, spread::Joint},
};

/// Codes each page for which that pays and the host has room, and waits for it.
pub(super) fn encode(
    cores: &Cores,
    host: &Host,
    coding: Coding,
    pages: &[&HostPage],
) -> Vec<Option<Room>> {
    let pays = |len: usize, stored: usize| {
        stored < len && (coding == Coding::Always || blocks_for(stored) * 10 <= blocks_for(len) * 9)
    };
    let is_promising = |plain: &BufferCopy| {
        let middle = plain.stored_len / BLOCK / 2 * BLOCK;
        // SAFETY: nothing writes to a page.
        let sample = || unsafe { coded::survey(&plain.part(middle..middle + BLOCK)) }[0];
        plain.stored_len >= BLOCK
            && match coding {
                Coding::Auto => codec::is_vectorised() && sample().stored_len() * 10 <= BLOCK * 9,
                coding => coding == Coding::Always,
            }
    };
    let (surveyed, recipes) = mpsc::channel();
    for (place, page) in pages.iter().enumerate().filter(|it| is_promising(&it.1.room.copy)) {
        let surveyed = surveyed.clone();
        // SAFETY: the page is borrowed until the last sender is gone.
        unsafe { on_cpu::survey(cores, &page.room.copy, move |it| _ = surveyed.send((place, it))) };
    }
    drop(surveyed);
    let stored_len = |it: &Recipe| it.layout().stored_len() + it.headers().len() * Header::LEN;
    let recipes = recipes.into_iter().filter_map(|(place, it)| Some((place, it?)));
    let paying = recipes.filter(|it| pays(pages[it.0].room.copy.stored_len, stored_len(&it.1)));
    let (encoded, outcomes) = mpsc::channel();
    for batch in host::batches(paying.collect(), host.batch(), |it| stored_len(&it.1)) {
        let lens: Vec<_> = batch.iter().map(|it| stored_len(&it.1)).collect();
        let rooms = host.take(Taker::Writer, &lens, None).unwrap_or_default().unwrap_or_default();
        for ((place, recipe), room) in batch.into_iter().zip(rooms) {
            let len = recipe.layout().stored_len();
            let table: Vec<_> = recipe.headers().iter().flat_map(|it| it.to_bytes()).collect();
            let headers = BufferCopy::of_host(table.as_ptr(), table.len());
            // SAFETY: no one else has the room.
            unsafe { on_cpu::copy(Some(&headers), &room.copy.part(len..len + table.len())) };
            let target = room.copy.part(0..len).coded_by(Some(&Arc::new(recipe)));
            let encoded = encoded.clone();
            let done = move |it: Result<()>| _ = encoded.send((place, it.map(|()| room).ok()));
            let plain = Some(&pages[place].room.copy);
            // SAFETY: as above, and the joint owns the target.
            unsafe { on_cpu::fill(cores, &Joint::new(false, done), plain, &target) };
        }
    }
    drop(encoded);
    let mut all: Vec<_> = pages.iter().map(|_| None).collect();
    outcomes.into_iter().for_each(|(place, room)| all[place] = room);
    all
}

/// Fills `plain` from a coded page, and then calls `done`.
///
/// # Safety
///
/// `plain` must be host memory that nothing else touches until then.
pub(super) unsafe fn decode(
    cores: &Cores,
    stored: Room,
    plain: &BufferCopy,
    done: impl FnOnce(Result<()>) + Send + 'static,
) {
    let whole = stored.copy.stored_len;
    let len = whole.saturating_sub(plain.stored_len / BLOCK * Header::LEN);
    let mut table = vec![0; whole - len];
    let target = BufferCopy::of_host(table.as_mut_ptr(), table.len());
    // SAFETY: both are this call's.
    unsafe { on_cpu::copy(Some(&stored.copy.part(len..whole)), &target) };
    let headers: Vec<_> = table.as_chunks().0.iter().map(Header::from_bytes).collect();
    let recipe = (headers.len() == plain.stored_len / BLOCK)
        .then(|| Arc::new(Recipe::new(plain.stored_len, headers)))
        .filter(|it| it.layout().stored_len() == len);
    let Some(recipe) = recipe else {
        return done(Err(crate::Error::Invalid("a coded page doesn't match its headers".into())));
    };
    let source = stored.copy.part(0..len).coded_by(Some(&recipe));
    let joint = Joint::new(true, move |outcome| {
        drop(stored);
        done(outcome);
    });
    // SAFETY: the caller's promise, and the joint owns the source.
    unsafe { on_cpu::fill(cores, &joint, Some(&source), plain) };
}
