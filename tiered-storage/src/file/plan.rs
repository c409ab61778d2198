//! Cuts the items of a job into the chunks that the disk sees. Pure: no file, thread or device.

use smallvec::SmallVec;

/// What direct I/O on a file asks for. Both numbers are powers of two.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Alignment {
    /// Of offsets and lengths in the file.
    pub block: usize,
    /// Of addresses in memory.
    pub memory: usize,
}

/// Where one item lies in a file.
#[derive(Debug, Clone, Copy)]
pub(super) struct Span {
    /// Tells the job's files apart.
    pub file: usize,
    pub alignment: Alignment,
    pub offset: u64,
    pub len: usize,
}

/// The sizes that shape a plan.
#[derive(Debug, Clone, Copy)]
pub(super) struct Limits {
    /// The longest chunk: a multiple of every file's block.
    pub chunk: usize,
    /// The shortest piece that is worth an I/O of its own to save a copy.
    pub in_place: usize,
    /// The most unwanted bytes that one I/O may span between two items. Zero for writes.
    pub gap: usize,
}

/// The part of one item that lies in a chunk.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Piece {
    /// The index of the item's span.
    pub item: usize,
    pub in_item: usize,
    pub in_chunk: usize,
    pub len: usize,
}

/// An aligned range of a file, which is read or written in one piece.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Chunk {
    pub file: usize,
    pub offset: u64,
    pub len: usize,
    /// Whether the I/O goes straight to the host memory of its one piece, not to a ring slot.
    pub in_place: bool,
    /// In ascending order of `in_chunk`.
    pub pieces: SmallVec<[Piece; 1]>,
}

impl Chunk {
    /// The bytes up to the end of the last piece. A file may end anywhere after them.
    pub(super) fn needed(&self) -> usize {
        self.pieces.iter().map(|piece| piece.in_chunk + piece.len).max().unwrap_or(0)
    }

    /// Whether one I/O can run on from this chunk into `next`. Reads of unaligned neighbours share
    /// a block, which chunks in place can't.
    pub(super) fn leads_to(&self, next: &Self) -> bool {
        let end = self.offset + self.len as u64;
        let earliest = if self.in_place { end } else { self.offset };
        (self.file, self.in_place) == (next.file, next.in_place)
            && (earliest..=end).contains(&next.offset)
    }
}

/// Covers every span with chunks, in file order.
///
/// A span that starts on a block is cut at multiples of `limits.chunk` from its own start and
/// nowhere else, whatever its neighbours and its memory. Checksums rely on that: a spilled item is
/// read in the pieces that it was written in. Any other span is cut likewise from the start of its
/// first block, which is where a saved tensor's checksums fall.
///
/// `host` takes a span's index, a byte of the span and a length. It gives the address of those
/// bytes if they are contiguous in host memory.
pub(super) fn plan(
    spans: &[Span],
    host: impl Fn(usize, usize, usize) -> Option<usize>,
    limits: Limits,
) -> Vec<Chunk> {
    let mut order: Vec<usize> = (0..spans.len()).collect();
    order.sort_by_key(|&item| (spans[item].file, spans[item].offset));

    let mut chunks: Vec<Chunk> = Vec::new();
    for item in order {
        let Span { file, alignment, offset, len: total } = spans[item];
        let mut in_item = 0;
        while in_item < total {
            let position = offset + in_item as u64;
            let lead = to_usize(position % alignment.block as u64);
            let len = (total - in_item).min(limits.chunk - lead);
            let padded = (lead + len).next_multiple_of(alignment.block);
            let in_place = padded == len
                && len >= limits.in_place
                && host(item, in_item, len).is_some_and(|it| it.is_multiple_of(alignment.memory));
            let piece = Piece { item, in_item, in_chunk: lead, len };
            let chunk = Chunk {
                file,
                offset: position - lead as u64,
                len: padded,
                in_place,
                pieces: SmallVec::from_buf([piece]),
            };
            if !chunks.last_mut().is_some_and(|last| absorb(last, &chunk, limits)) {
                chunks.push(chunk);
            }
            in_item += len;
        }
    }
    chunks
}

/// Deals the chunks of several files out in turn, `run` at a time, so that all their disks work at
/// once.
pub(super) fn interleave(chunks: Vec<Chunk>, files: usize, run: usize) -> Vec<Chunk> {
    let mut counts = vec![0usize; files];
    let turn = |chunk: Chunk| {
        counts[chunk.file] += 1;
        (counts[chunk.file].div_ceil(run), chunk)
    };
    let mut turns: Vec<_> = chunks.into_iter().map(turn).collect();
    turns.sort_by_key(|&(turn, _)| turn);
    turns.into_iter().map(|(_, chunk)| chunk).collect()
}

/// Covers items that lie end to end in one file from `offset`, a multiple of `block`, with whole
/// chunks. The last is padded to a block.
pub(super) fn end_to_end(offset: u64, lens: &[usize], block: usize, limit: usize) -> Vec<Chunk> {
    let (mut chunks, mut position) = (Vec::<Chunk>::new(), 0);
    for (item, &total) in lens.iter().enumerate() {
        let mut in_item = 0;
        while in_item < total {
            let in_chunk = position % limit;
            if in_chunk == 0 {
                let (offset, pieces) = (offset + position as u64, SmallVec::new());
                chunks.push(Chunk { file: 0, offset, len: 0, in_place: false, pieces });
            }
            let (chunk, len) =
                (&mut chunks[position / limit], (total - in_item).min(limit - in_chunk));
            chunk.pieces.push(Piece { item, in_item, in_chunk, len });
            chunk.len = (in_chunk + len).next_multiple_of(block);
            (in_item, position) = (in_item + len, position + len);
        }
    }
    chunks
}

/// Moves the one piece of `next` into `last` if one I/O can serve both.
fn absorb(last: &mut Chunk, next: &Chunk, limits: Limits) -> bool {
    if last.file != next.file || last.in_place || next.in_place {
        return false;
    }
    // Overlapping items can step backwards.
    let Some(shift) = next.offset.checked_sub(last.offset).map(to_usize) else { return false };
    let piece = Piece { in_chunk: shift + next.pieces[0].in_chunk, ..next.pieces[0] };
    let fits = shift <= last.len + limits.gap
        && shift + next.len <= limits.chunk
        && last.pieces.last().is_some_and(|before| before.in_chunk <= piece.in_chunk);
    if fits {
        last.len = last.len.max(shift + next.len);
        last.pieces.push(piece);
    }
    fits
}

/// From one offset in a flight to a later one.
pub(super) fn distance(from: u64, to: u64) -> usize {
    to_usize(to - from)
}

#[expect(clippy::cast_possible_truncation, reason = "the crate is 64-bit only")]
fn to_usize(value: u64) -> usize {
    value as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALIGNMENT: Alignment = Alignment { block: 16, memory: 8 };
    const LIMITS: Limits = Limits { chunk: 128, in_place: 32, gap: 16 };

    /// A span, and its address in host memory.
    type Placed = (Span, Option<usize>);

    fn span(offset: u64, len: usize, host: Option<usize>) -> Placed {
        (Span { file: 0, alignment: ALIGNMENT, offset, len }, host)
    }

    fn in_file(file: usize, (span, host): Placed) -> Placed {
        (Span { file, ..span }, host)
    }

    fn plan(placed: &[Placed], limits: Limits) -> Vec<Chunk> {
        let spans: Vec<_> = placed.iter().map(|&(span, _)| span).collect();
        super::plan(&spans, |span, at, _| Some(placed[span].1? + at), limits)
    }

    fn shape(spans: &[Placed], limits: Limits) -> Vec<(u64, usize, bool)> {
        plan(spans, limits).iter().map(|chunk| (chunk.offset, chunk.len, chunk.in_place)).collect()
    }

    #[test]
    fn unaligned_item_is_read_as_an_aligned_superset() {
        assert_eq!(shape(&[span(21, 200, None)], LIMITS), [(16, 128, false), (144, 80, false)]);
    }

    #[test]
    fn aligned_host_memory_skips_the_ring_except_for_a_ragged_end() {
        assert_eq!(shape(&[span(0, 130, Some(64))], LIMITS), [(0, 128, true), (128, 16, false)]);
        assert_eq!(shape(&[span(0, 128, Some(65))], LIMITS), [(0, 128, false)]);
    }

    #[test]
    fn small_neighbours_share_one_io_in_any_order() {
        let spans = [span(50, 9, None), span(3, 5, Some(8)), span(8, 20, None), span(9, 0, None)];
        assert_eq!(shape(&spans, LIMITS), [(0, 64, false)]);
    }

    #[test]
    fn write_never_spans_a_block_of_someone_else() {
        let spans = [span(0, 5, None), span(16, 16, None), span(48, 1, None)];
        assert_eq!(shape(&spans, Limits { gap: 0, ..LIMITS }), [(0, 32, false), (48, 16, false)]);
    }

    #[test]
    fn files_take_turns() {
        let spans = [span(0, 300, None), in_file(1, span(0, 200, None))];
        let chunks = interleave(plan(&spans, LIMITS), 2, 2);
        let order: Vec<_> = chunks.iter().map(|chunk| (chunk.file, chunk.offset)).collect();
        assert_eq!(order, [(0, 0), (0, 128), (1, 0), (1, 128), (0, 256)]);
    }

    #[test]
    fn items_laid_end_to_end_fill_whole_chunks() {
        let chunks = end_to_end(32, &[100, 0, 30, 127], 16, 128);
        let shape: Vec<_> = chunks.iter().map(|it| (it.offset, it.len, it.pieces.len())).collect();
        assert_eq!(shape, [(32, 128, 2), (160, 128, 2), (288, 16, 1)]);
        assert_eq!(chunks[1].pieces[0], Piece { item: 2, in_item: 28, in_chunk: 0, len: 2 });
    }

    #[test]
    fn item_over_4_gib_is_covered_to_its_end() {
        let len = (5 << 30) + 1;
        let chunks = plan(&[span(1 << 33, len, None)], Limits { chunk: 1 << 20, ..LIMITS });
        let last = chunks.last().unwrap();
        assert_eq!((chunks.len(), last.offset), (5121, 13 << 30));
        assert_eq!(last.pieces[..], [Piece { item: 0, in_item: 5 << 30, in_chunk: 0, len: 1 }]);
    }

    #[test]
    fn random_plans_cover_each_byte_once_within_the_rules() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..3000 {
            let spans: Vec<Placed> = (0..rng.usize(..8))
                .map(|_| {
                    let offset = rng.u64(..60) * rng.choice([1, 16]).unwrap();
                    let len = rng.usize(..40) * rng.choice([1, 7, 16]).unwrap();
                    let host = rng.bool().then(|| rng.usize(..9) * 4);
                    in_file(rng.usize(..2), span(offset, len, host))
                })
                .collect();
            let mut covered = vec![0; spans.len()];
            for chunk in plan(&spans, LIMITS) {
                assert!(chunk.offset % 16 == 0 && chunk.len % 16 == 0 && chunk.len <= 128);
                assert_eq!(chunk.needed().next_multiple_of(16), chunk.len);
                assert!(chunk.pieces.is_sorted_by_key(|piece| piece.in_chunk));
                for piece in &chunk.pieces {
                    let (span, host) = spans[piece.item];
                    assert_eq!((span.file, piece.in_item), (chunk.file, covered[piece.item]));
                    assert_eq!(
                        chunk.offset + piece.in_chunk as u64,
                        span.offset + piece.in_item as u64
                    );
                    covered[piece.item] += piece.len;
                    if span.offset.is_multiple_of(16) {
                        assert_eq!(piece.len, (span.len - piece.in_item).min(128));
                    }
                    if chunk.in_place {
                        assert_eq!((chunk.pieces.len(), piece.len), (1, chunk.len));
                        assert_eq!((host.unwrap() + piece.in_item) % 8, 0);
                    }
                }
            }
            assert_eq!(covered, spans.iter().map(|(span, _)| span.len).collect::<Vec<_>>());
        }
    }
}
