//! The rows that lay a strided tensor's elements end to end. Pure.

use crate::file::Rows;

/// A tensor whose gaps take more rows than this to describe isn't packed.
const MOST_ROWS: usize = 1 << 20;

/// The dimensions, from the outermost in memory to the innermost. Those of one index keep their places.
pub(super) fn memory_order(shape: &[usize], strides: &[usize]) -> Vec<usize> {
    let mut long: Vec<_> = (0..shape.len()).filter(|&dim| shape[dim] > 1).collect();
    long.sort_by_key(|&dim| strides[dim]);
    (0..shape.len()).filter_map(|dim| if shape[dim] > 1 { long.pop() } else { Some(dim) }).collect()
}

/// The strides of a tensor with no gaps whose dimensions lie in `order`, unless it is row-major.
pub(super) fn strides_in(order: &[usize], shape: &[usize]) -> Option<Vec<usize>> {
    if shape.contains(&0) || order.iter().filter(|&&dim| shape[dim] > 1).is_sorted() {
        return None;
    }
    let mut strides = vec![0; shape.len()];
    order.iter().rev().fold(1, |stride, &dim| {
        strides[dim] = stride;
        stride * shape[dim]
    });
    Some(strides)
}

/// Packs elements of `width` bytes, of which the first lies at byte `start`. Each dimension is its
/// extent, which isn't zero, and its stride, the outermost first. The error says why that can't be.
pub(super) fn rows(
    dims: impl DoubleEndedIterator<Item = (usize, usize)>,
    width: usize,
    start: usize,
) -> Result<Vec<Rows>, &'static str> {
    // Innermost first and in bytes, with those that have no gap between them as one.
    let (mut merged, mut span) = (vec![(width, 1)], width);
    for (extent, stride) in dims.rev().filter(|it| it.0 > 1).map(|it| (it.0, it.1 * width)) {
        match merged.last_mut() {
            _ if stride < span => return Err("its elements overlap, or lie in another order"),
            Some((inner, step)) if *inner * *step == stride => *inner *= extent,
            _ => merged.push((extent, stride)),
        }
        span += (extent - 1) * stride;
    }
    let (len, (count, step)) = (merged[0].0, merged.get(1).copied().unwrap_or((1, 0)));
    let mut starts = vec![start];
    for &(extent, stride) in merged.iter().skip(2).rev() {
        if starts.len() * extent > MOST_ROWS {
            return Err("its elements lie in too many pieces");
        }
        starts = starts.iter().flat_map(|at| (0..extent).map(move |it| at + it * stride)).collect();
    }
    let rows = |(index, from)| Rows::new(len, count, (from, step), (index * count * len, len));
    Ok(starts.into_iter().enumerate().filter_map(rows).collect())
}
