//! From where each item lies on disk to the chunks of a job.

use std::{collections::HashMap, ops::Range, sync::Arc};

use super::{
    data_file::DataFile,
    memory::IndexedMemory,
    pace::RUN,
    plan::{self, Chunk, Limits, Span},
    selection::Selection,
};

/// Numbers the files, in order of first use, and plans the chunks.
///
/// `locate` gives the file and offset of a byte of an item, and how many bytes follow it there.
pub(super) fn lay_out<'a>(
    items: &[IndexedMemory],
    locate: impl Fn(usize, usize) -> Option<(&'a Arc<DataFile>, u64, usize)>,
    limits: Limits,
) -> (Vec<Arc<DataFile>>, Vec<Chunk>) {
    let (mut files, mut numbers) = (Vec::new(), HashMap::new());
    // One span for each stripe, with its item and its start in that.
    let (mut spans, mut owners) =
        (Vec::with_capacity(items.len()), Vec::with_capacity(items.len()));
    for (index, item) in items.iter().enumerate() {
        let selected = item.selection().map(Selection::ranges);
        let all = selected.is_none().then_some(0..usize::MAX);
        for Range { start: mut at, end } in selected.into_iter().flatten().chain(all) {
            while at < end
                && let Some((data, offset, len)) = locate(index, at)
            {
                let len = len.min(end - at);
                let file = *numbers.entry(Arc::as_ptr(data)).or_insert_with(|| {
                    files.push(Arc::clone(data));
                    files.len() - 1
                });
                spans.push(Span { file, alignment: data.alignment(), offset, len });
                owners.push((index, at));
                at += len;
            }
        }
    }
    let host = |span: usize, at: usize, len: usize| {
        let (item, start) = owners[span];
        items[item].host_run(start + at, len).map(<*mut u8>::addr)
    };
    let mut chunks = plan::plan(&spans, host, limits);
    for piece in chunks.iter_mut().flat_map(|chunk| &mut chunk.pieces) {
        let (item, start) = owners[piece.item];
        (piece.item, piece.in_item) = (item, start + piece.in_item);
    }
    if files.len() > 1 {
        chunks = plan::interleave(chunks, files.len(), RUN);
    }
    (files, chunks)
}
