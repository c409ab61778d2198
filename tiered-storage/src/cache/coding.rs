//! Pages in their coded form, which is the [code](device_backend::codec) and then the header of each of
//! its blocks. The store's cores do the work.

use std::sync::{Arc, mpsc};

use device_backend::codec::{self, BLOCK, Header, Recipe};

use super::{host::HostPage, record::blocks_for};
use crate::{
    Coding, Result,
    copy::{BufferCopy, coded},
    cores::Cores,
    transfer::{on_cpu, spread::Joint},
};

/// Codes each page for which that pays, and waits for it.
pub(super) fn encode(cores: &Cores, coding: Coding, pages: &[&HostPage]) -> Vec<Option<Vec<u8>>> {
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
    let (mut all, (encoded, outcomes)) = (vec![None; pages.len()], mpsc::channel());
    for (place, recipe) in recipes.into_iter().filter_map(|(place, it)| Some((place, it?))) {
        let (plain, len) = (&pages[place].room.copy, recipe.layout().stored_len());
        let table = recipe.headers().len() * Header::LEN;
        if !pays(plain.stored_len, len + table) {
            continue;
        }
        let mut bytes = vec![0; len + table];
        for (out, header) in bytes[len..].as_chunks_mut().0.iter_mut().zip(recipe.headers()) {
            *out = header.to_bytes();
        }
        let target = BufferCopy::of_host(bytes.as_mut_ptr(), len).coded_by(Some(&Arc::new(recipe)));
        let encoded = encoded.clone();
        let joint = Joint::new(false, move |it| _ = encoded.send((place, it.map(|()| bytes).ok())));
        // SAFETY: as above, and the joint owns the target.
        unsafe { on_cpu::fill(cores, &joint, Some(plain), &target) };
    }
    drop(encoded);
    outcomes.into_iter().for_each(|(place, bytes)| all[place] = bytes);
    all
}

/// Fills `plain` from a coded page, and then calls `done`.
///
/// # Safety
///
/// `plain` must be host memory that nothing else touches until then.
pub(super) unsafe fn decode(
    cores: &Cores,
    stored: Vec<u8>,
    plain: &BufferCopy,
    done: impl FnOnce(Result<()>) + Send + 'static,
) {
    let len = stored.len().saturating_sub(plain.stored_len / BLOCK * Header::LEN);
    let headers: Vec<_> = stored[len..].as_chunks().0.iter().map(Header::from_bytes).collect();
    let recipe = (headers.len() == plain.stored_len / BLOCK)
        .then(|| Arc::new(Recipe::new(plain.stored_len, headers)))
        .filter(|it| it.layout().stored_len() == len);
    let Some(recipe) = recipe else {
        return done(Err(crate::Error::Invalid("a page contradicts its headers".into())));
    };
    let source = BufferCopy::of_host(stored.as_ptr(), len).coded_by(Some(&recipe));
    let joint = Joint::new(true, move |outcome| {
        drop(stored);
        done(outcome);
    });
    // SAFETY: the caller's promise, and the joint owns the source.
    unsafe { on_cpu::fill(cores, &joint, Some(&source), plain) };
}
