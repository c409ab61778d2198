//! The traces to replay: the user's, or generated ones.

use std::{fmt::Write, fs, path::Path};

use pool_alloc::Trace;

use crate::Result;

type Named = Vec<(String, Trace)>;

pub(super) fn read(dir: &Path) -> Result<Named> {
    let mut traces = Vec::new();
    for entry in fs::read_dir(dir)? {
        let path = entry?.path();
        if path.extension().is_some_and(|it| it.eq_ignore_ascii_case("csv")) {
            let parse = || Result::<Trace>::Ok(fs::read_to_string(&path)?.parse()?);
            let trace = parse().map_err(|error| format!("{}: {error}", path.display()))?;
            traces.push((path.file_stem().unwrap_or_default().display().to_string(), trace));
        }
    }
    if traces.is_empty() {
        return Err(format!("{} has no CSV file", dir.display()).into());
    }
    traces.sort_by(|a, b| a.0.cmp(&b.0));
    Ok(traces)
}

/// A block's lifetime and bytes, from its start.
type Shape = fn(&mut fastrand::Rng, u64, u64) -> (u64, u64);

/// Three kinds of program, each at three scales.
pub(super) fn generate() -> Result<Named> {
    let shapes: [(&str, Shape); 3] = [
        // Activations pile up and go in reverse, among short-lived temporaries.
        ("training", |rng, start, scale| match start % 3 {
            0 => (2 * (300 - start % 300), scale << rng.u32(12..17)),
            _ => (rng.u64(1..4), scale << rng.u32(9..19)),
        }),
        // Caches of any length, which live as long as their requests.
        ("serving", |rng, _, scale| (rng.u64(1..400), scale * rng.u64(1..2048) * 128)),
        ("mixed", |rng, _, scale| {
            (1 << rng.u32(..10), (scale * rng.u64(1..1 << 18)) >> rng.u32(..10))
        }),
    ];
    let mut traces = Vec::new();
    for (name, shape) in shapes {
        for scale in [1, 7, 100] {
            let (mut rng, mut text) =
                (fastrand::Rng::with_seed(scale), String::from("start,end,bytes\n"));
            for start in 0..6000 {
                let (life, bytes) = shape(&mut rng, start, scale);
                writeln!(text, "{start},{},{bytes}", start + life)?;
            }
            traces.push((format!("{name}-{scale}"), text.parse()?));
        }
    }
    Ok(traces)
}
