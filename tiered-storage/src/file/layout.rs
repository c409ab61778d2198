//! From where each item lies on disk to the chunks of a job.

use std::{collections::HashMap, sync::Arc};

use super::{
    data_file::DataFile,
    memory::Item,
    plan::{self, Chunk, Limits, Span},
};

/// Numbers the files, in order of first use, and plans the chunks.
///
/// `locate` gives the file and offset of a byte of an item, and how many bytes follow it there.
pub(super) fn lay_out<'a>(
    items: &[Item],
    locate: impl Fn(usize, usize) -> Option<(&'a Arc<DataFile>, u64, usize)>,
    limits: Limits,
) -> (Vec<Arc<DataFile>>, Vec<Chunk>) {
    let (mut files, mut numbers) = (Vec::new(), HashMap::new());
    // One span for each stripe, with its item and its start in that.
    let (mut spans, mut owners) =
        (Vec::with_capacity(items.len()), Vec::with_capacity(items.len()));
    for (index, item) in items.iter().enumerate() {
        let mut at = 0;
        while let Some((data, offset, len)) = locate(index, at) {
            let file = *numbers.entry(Arc::as_ptr(data)).or_insert_with(|| {
                files.push(Arc::clone(data));
                files.len() - 1
            });
            let host = item.host().map(|host| host.addr() + at);
            spans.push(Span { file, alignment: data.alignment(), offset, len, host });
            owners.push((index, at));
            at += len;
        }
    }
    let mut chunks = plan::plan(&spans, limits);
    for piece in chunks.iter_mut().flat_map(|chunk| &mut chunk.pieces) {
        let (item, start) = owners[piece.item];
        (piece.item, piece.in_item) = (item, start + piece.in_item);
    }
    if files.len() > 1 {
        chunks = plan::interleave(chunks, files.len());
    }
    (files, chunks)
}
