//! Slices and joins of the checkpoint's tensors.

use std::ops::Range;

use device_backend::Stream;
use fastrand::Rng;
use tiered_storage::{Buffer, Tier};

use super::{Model, read};
use crate::{Result, work::Work, worker::contents::verify};

impl Model {
    /// Reads a slice of a slice, and then a join of it with other slices.
    pub(in crate::worker) fn derive(&self, stream: &Stream, rng: &mut Rng) -> Result {
        let layer = self.any_layer(rng);
        let (matrix, rows) = (&layer.matrix, part_of(layer.matrix.rows, rng));
        let [left, right] = [(); 2].map(|()| part_of(matrix.row_len, rng));
        let bytes_of = |columns: &[&Range<usize>]| {
            let cut = |row| columns.iter().map(move |&it| &matrix.row(row)[it.clone()]);
            rows.clone().flat_map(cut).collect::<Vec<_>>().concat()
        };
        let band = layer.tensor.slice(0, rows.clone())?;
        let slice = band.slice(1, left.clone())?;
        load("a slice", slice.buffer(), &bytes_of(&[&left]), stream, rng)?;
        Work::Slices.count();

        let (join, expected) = if rng.bool() {
            let join = self.store.concat_along(1, [slice, band.slice(1, right.clone())?])?;
            (join.buffer().clone(), bytes_of(&[&left, &right]))
        } else {
            let other = self.any_layer(rng);
            let range = part_of(other.matrix.bytes.len(), rng);
            let join =
                self.store.concat([&other.buffer().slice(range.clone())?, slice.buffer()])?;
            (join, [&other.matrix.bytes[range], &bytes_of(&[&left])].concat())
        };
        load("a join", &join, &expected, stream, rng)?;
        Work::Joins.count();
        Ok(())
    }
}

/// A range of at least one index.
fn part_of(len: usize, rng: &mut Rng) -> Range<usize> {
    let start = rng.usize(..len);
    start..rng.usize(start + 1..=len)
}

/// Reads a buffer along one of the routes from its file.
fn load(what: &str, buffer: &Buffer, expected: &[u8], stream: &Stream, rng: &mut Rng) -> Result {
    match rng.u32(..4) {
        0 => verify(what, &buffer.read_host()?, expected),
        1 => {
            let mut found = vec![0; buffer.len()];
            buffer.read_into(0, &mut found)?;
            verify(what, &found, expected)
        }
        2 => {
            buffer.move_to(Tier::Host).wait()?;
            read(what, buffer, expected, stream)
        }
        _ => read(what, buffer, expected, stream),
    }
}
