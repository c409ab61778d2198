//! How buffers are cut into chunks, and where those lie in the staging ring. Nothing here touches memory.

use std::{collections::VecDeque, ops::Range};

use device_backend::codec::BLOCK;

/// The shortest ring.
pub(super) const LEAST_RING: usize = 512;
/// A chunk of this length hides the cost of its nodes, and one launch decodes it.
const LONGEST: usize = 32 << 20;
/// A chunk takes at most this share of the ring, so that later ones arrive while it is read.
const PARTS: usize = 4;
/// Where chunks start in the ring, which suits the copy engines and the decoder.
const ALIGNMENT: usize = 256;

/// Cuts `len` plain bytes into chunks of about equal length. A coded copy is cut at blocks, and its
/// stored bytes are never longer. `None` if the ring is too short for that.
pub(super) fn cut(
    len: usize,
    ring: usize,
    is_coded: bool,
) -> Option<impl Iterator<Item = Range<usize>>> {
    let unit = if is_coded { BLOCK } else { ALIGNMENT };
    let longest = ((ring / PARTS).min(LONGEST) / unit).max(1) * unit;
    let step = len.div_ceil(len.div_ceil(longest).max(1)).max(1).next_multiple_of(unit);
    (unit <= ring).then(|| (0..len).step_by(step).map(move |at| at..len.min(at + step)))
}

/// The chunks that lie in the ring, each with the mark `T` of the work that reads it.
pub(super) struct Places<T> {
    len: usize,
    next: usize,
    /// The oldest first.
    taken: VecDeque<(Range<usize>, T)>,
}

impl<T> Places<T> {
    pub(super) fn new(len: usize) -> Self {
        Self { len, next: 0, taken: VecDeque::new() }
    }

    /// The place of the next chunk, and the marks that its upload must wait for, the oldest first.
    /// Uploads run in order, so no mark is given twice.
    pub(super) fn take(&mut self, len: usize) -> (Range<usize>, Vec<T>) {
        let start = if self.next + len <= self.len { self.next } else { 0 };
        let place = start..start + len;
        self.next = place.end.next_multiple_of(ALIGNMENT);
        let overlaps = |it: &(Range<usize>, T)| it.0.start < place.end && place.start < it.0.end;
        let count = self.taken.iter().rposition(overlaps).map_or(0, |last| last + 1);
        (place, self.taken.drain(..count).map(|it| it.1).collect())
    }

    /// Notes the work that reads the chunk which was last given a place.
    pub(super) fn read_until(&mut self, place: Range<usize>, mark: T) {
        self.taken.push_back((place, mark));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_cover_the_buffer_and_overwrite_only_what_has_been_waited_for() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let ring = LEAST_RING + random.usize(..1 << random.clone().u32(1..28));
            let (mut places, mut unread) = (Places::new(ring), Vec::<(Range<usize>, _)>::new());
            for buffer in 0..8 {
                let (len, is_coded) = (random.usize(..3 * ring), random.bool());
                let Some(chunks) = cut(len, ring, is_coded) else {
                    assert!(is_coded && ring < BLOCK);
                    continue;
                };
                let mut end = 0;
                for chunk in chunks {
                    assert!(chunk.start == end && chunk.len() <= LONGEST);
                    assert!(!is_coded || chunk.start.is_multiple_of(BLOCK));
                    end = chunk.end;
                    let (place, marks) = places.take(random.usize(1..=chunk.len()));
                    assert!(place.end <= ring && place.start.is_multiple_of(ALIGNMENT));
                    unread.retain(|it| !marks.contains(&it.1));
                    assert!(
                        unread.iter().all(|it| it.0.end <= place.start || place.end <= it.0.start)
                    );
                    unread.push((place.clone(), (buffer, end)));
                    places.read_until(place, (buffer, end));
                }
                assert_eq!(end, len);
            }
        }
    }

    #[test]
    fn uploads_wait_for_nothing_until_the_ring_is_full() {
        let mut places = Places::new(1024);
        let waits = (0..6).map(|number| {
            let (place, marks) = places.take(256);
            places.read_until(place, number);
            marks
        });
        assert_eq!(waits.collect::<Vec<_>>(), [vec![], vec![], vec![], vec![], vec![0], vec![1]]);
    }
}
