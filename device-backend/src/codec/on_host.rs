//! The host backend's coder. It uses several cores, since one core codes at a third of the speed at
//! which it copies.

use std::{
    num::NonZero,
    ops::Range,
    sync::{LazyLock, Mutex},
    thread,
};

use super::{BLOCK, Header, Layout, Recipe, decode_block};
use crate::{Error, Result, sync::lock};

/// How many blocks a thread takes at once. Coding them takes several times as long as starting a
/// thread.
const PART: usize = 32;

static CORES: LazyLock<usize> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, NonZero::get).min(16));

pub(super) fn survey(plain: &[u8]) -> Result<Recipe> {
    let mut headers = vec![Header::PLAIN; plain.len() / BLOCK];
    side_by_side(headers.chunks_mut(PART).zip(plain.chunks(PART * BLOCK)), |(headers, plain)| {
        headers.copy_from_slice(Recipe::survey(plain).headers());
        Ok(())
    })?;
    Ok(Recipe::new(plain.len(), headers))
}

pub(super) fn encode(
    recipe: &Recipe,
    plain: &[u8],
    part: Range<usize>,
    out: &mut [u8],
) -> Result<()> {
    side_by_side(out.chunks_mut(PART * BLOCK).enumerate(), |(index, out)| {
        let start = part.start + index * PART * BLOCK;
        recipe.encode(plain, start..start + out.len(), out)
    })
}

pub(super) fn expand(layout: &Layout, memory: &mut [u8]) -> Result<()> {
    let mut wave = layout.wave(0);
    while wave.len() > PART {
        let (front, stored) = memory.split_at_mut(layout.saved() + layout.start(wave.start));
        let stored_at = |block| layout.start(block) - layout.start(wave.start);
        let blocks = &mut front.as_chunks_mut().0[wave.clone()];
        side_by_side(blocks.chunks_mut(PART).enumerate(), |(index, blocks)| {
            (wave.start + index * PART..).zip(blocks).try_for_each(|(block, plain)| {
                decode_block(&stored[stored_at(block)..stored_at(block + 1)], plain)
            })
        })?;
        wave = layout.wave(wave.end);
    }
    let rest = wave.start * BLOCK..layout.plain_len();
    layout.slice(rest.clone()).expect("it starts at a block").1.expand(&mut memory[rest])
}

/// Decodes the whole blocks into other memory.
pub(super) fn expand_apart(layout: &Layout, stored: &[u8], plain: &mut [u8]) -> Result<()> {
    side_by_side(plain.as_chunks_mut().0.chunks_mut(PART).enumerate(), |(index, blocks)| {
        (index * PART..).zip(blocks).try_for_each(|(block, plain)| {
            decode_block(&stored[layout.start(block)..layout.start(block + 1)], plain)
        })
    })
}

/// Runs `work` on each part, on several threads. The calling thread works too, so all parts are done
/// even if no thread can be started.
fn side_by_side<T>(
    parts: impl ExactSizeIterator<Item = T> + Send,
    work: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    let (threads, parts) = (parts.len().min(*CORES), Mutex::new(parts));
    let run = || std::iter::from_fn(|| lock(&parts).next()).try_for_each(&work);
    thread::scope(|scope| {
        let start = |_| thread::Builder::new().spawn_scoped(scope, run).ok();
        let others: Vec<_> = (1..threads).map_while(start).collect();
        let ours = run();
        others
            .into_iter()
            .map(|it| it.join().unwrap_or(Err(Error::Panicked)))
            .fold(ours, Result::and)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::weights::{Float, mixture, normal};

    #[test]
    fn many_parts_and_waves_give_what_one_thread_does() -> Result<()> {
        let weights = normal(Float::Bf16, 8 * PART * BLOCK, 1);
        let plain = [&weights[..], &mixture(3 * PART * BLOCK + 77, 1)].concat();
        let recipe = survey(&plain)?;
        let (layout, all) = (recipe.layout(), 0..recipe.layout().stored_len());
        assert!(layout.wave(layout.wave(0).end).len() > PART);
        let [mut memory, mut expected] = [(); 2].map(|()| vec![0; plain.len()]);
        encode(&recipe, &plain, all.clone(), &mut memory[layout.saved()..])?;
        recipe.encode(&plain, all, &mut expected[layout.saved()..])?;
        assert!(memory == expected);
        expand(layout, &mut memory)?;
        assert!(memory == plain);

        expected[layout.saved() + layout.start(PART + 1)] = 9;
        assert!(matches!(expand(layout, &mut expected), Err(Error::Damaged)));
        Ok(())
    }
}
